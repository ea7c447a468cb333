//! Work that would stall other streams if it ran on their threads, and whose cost follows from its size: large bodies,
//! prompts and replies. Work of unknown cost belongs in the sandbox.

use std::num::NonZero;

use baton_protocol::Tenant;

use super::error::{ApiError, Kind};
use super::lanes::Lanes;

const MAX_WAITING: usize = 1024;
const MIN_LANES: usize = 4;
/// Work on up to this many bytes takes about a tenth of a second at most.
pub const BRIEF_BYTES: usize = 256 << 10;

pub struct HeavyWork {
    lanes: Lanes,
    /// Larger work needs one of these as well. They are fewer, so it always leaves lanes for brief work.
    long_lanes: Lanes,
}

impl HeavyWork {
    pub fn new() -> Self {
        let lanes = std::thread::available_parallelism().map_or(1, NonZero::get).max(MIN_LANES);
        Self { lanes: Lanes::new(lanes, MAX_WAITING), long_lanes: Lanes::new(lanes - lanes / MIN_LANES, MAX_WAITING) }
    }

    /// Runs work that reads or writes about `bytes` bytes. A hang-up stops it only while it waits, so work that can be
    /// cut into turns should be.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        bytes: usize,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let long_lane = if bytes > BRIEF_BYTES { Some(self.long_lanes.take(tenant).await?) } else { None };
        let lanes = (self.lanes.take(tenant).await?, long_lane);
        let finished = tokio::task::spawn_blocking(move || (work(), drop(lanes)).0).await;
        finished.unwrap_or_else(|_| Err(ApiError::new(Kind::Internal, "the request could not be prepared")))
    }
}
