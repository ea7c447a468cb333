//! Checks many seeds: `sweep [COUNT [FIRST]]`. To replay a failure, give a count of 1 and its seed.

use std::process::ExitCode;

use baton_sim::{Coverage, check_seed};

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let (count, first) = match numbers.as_deref() {
        Ok([]) => (100_000, 0),
        Ok(&[count]) => (count, 0),
        Ok(&[count, first]) => (count, first),
        _ => {
            eprintln!("usage: sweep [COUNT [FIRST]]");
            return ExitCode::FAILURE;
        }
    };
    let mut coverage = Coverage::default();
    let failures = (first..first + count).filter_map(|seed| check_seed(seed, None, &mut coverage).err());
    let failed = failures.take(10).inspect(|failure| println!("{failure}")).count();
    println!("{coverage:#?}\n{failed} of {count} seeds failed");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
