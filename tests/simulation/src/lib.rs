//! Runs the simulator under random faults, and holds each run to Baton's promises.

mod judge;
mod scenario;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use judge::Coverage;
use scenario::Scenario;

/// This is longer than any freeze, and shorter than the timeouts that would hide a deadlock.
const HANG: Duration = Duration::from_secs(30);
/// How long a cluster gets, after its last request, to let go of everything.
const SETTLE: Duration = Duration::from_secs(700);

/// Runs one seed, adding to `coverage`. An error names the seed and the broken promise.
pub fn check_seed(seed: u64, coverage: &mut Coverage) -> Result<(), String> {
    catch_unwind(AssertUnwindSafe(|| run(seed, coverage))).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("seed {seed}: {}", text.unwrap_or("a panic"))
    })
}

fn run(seed: u64, coverage: &mut Coverage) {
    let Scenario { mut cluster, quiet_at, excuses } = Scenario::new(seed);
    while cluster.now() < quiet_at || cluster.open_requests() > 0 {
        cluster.step();
        assert!(cluster.stalled_for() < HANG, "{} requests hang", cluster.open_requests());
        assert!(cluster.now() < quiet_at + SETTLE, "{} requests never end", cluster.open_requests());
    }
    let deadline = cluster.now() + SETTLE;
    while let Some(leftovers) = cluster.leftovers() {
        assert!(cluster.step() && cluster.now() < deadline, "after the last request, {leftovers}");
    }
    judge::judge(&cluster, excuses, coverage);
}
