mod fairness;

use baton_routing::planted::RouterBug;
use baton_sched::planted::WorkerBug;
use baton_simulation::{Coverage, check_seed};

fn sweep(seeds: std::ops::Range<u64>) -> Coverage {
    let mut coverage = Coverage::default();
    seeds.for_each(|seed| check_seed(seed, &mut coverage).unwrap());
    coverage
}

#[test]
fn two_thousand_seeds_keep_every_promise() {
    let Coverage(mut seen) = sweep(0..2000);
    let given_up = seen.remove("given up").unwrap_or(0) + seen.remove("outranked twice").unwrap_or(0);
    assert!(given_up * 500 < seen["answered"], "{given_up} requests were given up: {seen:?}");
    assert!(
        ["cancelled", "invalid", "refused", "unavailable", "aborted", "weights gone"]
            .iter()
            .all(|ending| seen.contains_key(ending)),
        "{seen:?}"
    );
    assert!(seen.values().all(|&count| count >= 100), "the sweep hardly reached something: {seen:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(sweep(0..30), sweep(0..30));
}

fn assert_caught(bug: impl std::fmt::Debug, symptom: &str) {
    // About one seed in 500 exposes the rarest of the bugs.
    let failure = (0..10_000).find_map(|seed| check_seed(seed, &mut Coverage::default()).err());
    let failure = failure.unwrap_or_else(|| panic!("no seed caught {bug:?}"));
    assert!(failure.starts_with("seed ") && failure.contains(symptom), "{bug:?}: {failure}");
}

#[test]
fn each_bug_planted_in_the_workers_core_is_caught() {
    for (bug, symptom) in [
        (WorkerBug::NoQuarantine, "could still write"),
        (WorkerBug::FailedImportBelieved, "got wrong"),
        (WorkerBug::ExporterFirst, "hang"),
        (WorkerBug::ForeignPagesCached, "another arithmetic"),
        (WorkerBug::MasksNotAwaited, "got wrong tokens"),
        (WorkerBug::AdapterUnloadedEarly, "an adapter that was unloaded"),
        (WorkerBug::HitOnAttentionAlone, "got wrong"),
        (WorkerBug::RejectedDraftKept, "got wrong tokens"),
        (WorkerBug::StepHoldsNothing, "a step could still use"),
        (WorkerBug::NamesIgnoreUpdates, "other weights"),
        (WorkerBug::MixedPagesCached, "other weights"),
        (WorkerBug::TakesJobsForOtherWeights, "got wrong"),
    ] {
        baton_sched::planted::plant(Some(bug));
        assert_caught(bug, symptom);
    }
    baton_sched::planted::plant(None);
}

#[test]
fn each_bug_planted_in_the_routers_core_is_caught() {
    for (bug, symptom) in [
        (RouterBug::ForgetsLastToken, " tokens: "),
        (RouterBug::BelievesOldAttempt, " tokens: "),
        (RouterBug::KeepsHeldTokens, " tokens: "),
        (RouterBug::ResumesOnAnyWeights, "mixed weights unasked"),
        (RouterBug::HidesNewWeights, "got wrong tokens"),
    ] {
        baton_routing::planted::plant(Some(bug));
        assert_caught(bug, symptom);
    }
    baton_routing::planted::plant(None);
}
