mod fairness;

use baton_sim::{Bug, Coverage, check_seed};

fn sweep(seeds: std::ops::Range<u64>) -> Coverage {
    let mut coverage = Coverage::default();
    seeds.for_each(|seed| check_seed(seed, None, &mut coverage).unwrap());
    coverage
}

#[test]
fn a_thousand_seeds_keep_every_promise() {
    let seen = sweep(0..1000);
    let reached = [
        seen.answered,
        seen.cancelled,
        seen.refused,
        seen.retries,
        seen.preemptions,
        seen.displaced,
        seen.pool_hits,
        seen.peer_hits,
        seen.storage_hits,
        seen.accepted_guesses,
    ];
    assert!(reached.iter().all(|&count| count >= 100), "the sweep hardly reached something: {seen:?}");
    assert!(seen.given_up * 1000 < seen.answered, "{seen:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(sweep(0..30), sweep(0..30));
}

fn first_failure(bug: Bug) -> String {
    // About one seed in 500 exposes the rarest of the bugs.
    let failure = (0..10_000).find_map(|seed| check_seed(seed, Some(bug), &mut Coverage::default()).err());
    failure.expect("no seed caught the bug")
}

#[test]
fn freeing_pages_before_the_fence_is_caught() {
    let failure = first_failure(Bug::NoQuarantine);
    assert!(failure.starts_with("seed ") && failure.contains("got wrong"), "{failure}");
}

#[test]
fn an_early_commit_is_caught() {
    let failure = first_failure(Bug::EarlyCommit);
    assert!(failure.contains("got wrong"), "{failure}");
}

#[test]
fn taking_the_exporters_pages_first_is_caught() {
    let failure = first_failure(Bug::ExporterFirst);
    assert!(failure.contains("hang"), "{failure}");
}
