//! Checks many seeds on every core: `sweep [COUNT [FIRST]]`. To replay a failure, give a count of 1 and its seed.

use std::process::ExitCode;
use std::thread;

use baton_simulation::{Coverage, check_seed};

/// Each thread stops after this many, since one bug usually fails many seeds.
const MOST_FAILURES: usize = 5;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let (count, first) = match numbers.as_deref() {
        Ok([]) => (1_000_000, 0),
        Ok(&[count]) => (count, 0),
        Ok(&[count, first]) => (count, first),
        _ => {
            eprintln!("usage: sweep [COUNT [FIRST]]");
            return ExitCode::FAILURE;
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let sweep = |thread: usize| {
        let seeds = (first..first + count).skip(thread).step_by(threads);
        let mut coverage = Coverage::default();
        let failures = seeds.filter_map(|seed| check_seed(seed, &mut coverage).err()).take(MOST_FAILURES);
        (failures.inspect(|failure| println!("{failure}")).count(), coverage)
    };
    let (mut failed, mut total) = (0, Coverage::default());
    thread::scope(|scope| {
        for handle in Vec::from_iter((0..threads).map(|thread| scope.spawn(move || sweep(thread)))) {
            let (failures, Coverage(counts)) = handle.join().expect("a seed's panic is caught");
            failed += failures;
            counts.into_iter().for_each(|(what, count)| total.add(what, count));
        }
    });
    for (what, count) in total.0 {
        println!("{count:>12} {what}");
    }
    if failed > 0 {
        println!("at least {failed} of {count} seeds failed");
        return ExitCode::FAILURE;
    }
    println!("all {count} seeds passed");
    ExitCode::SUCCESS
}
