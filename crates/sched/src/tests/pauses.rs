//! What each mode of a pause, and a change of weights, does with jobs and pages.

use std::sync::Arc;

use baton_kv::PagePool;
use baton_protocol::{Assignment, Event, Job, Outcome, PauseMode, Role, ServedWeights, StepCost};

use super::rig::*;
use crate::*;

fn weights(digest: &str, continues: &[&str]) -> ServedWeights {
    ServedWeights {
        digest: digest.into(),
        continues: continues.iter().map(|&it| it.into()).collect(),
        ..ServedWeights::default()
    }
}

fn meant_for(weights: ServedWeights, job: Job) -> Assignment {
    Assignment { weights: Some(Arc::new(weights)), ..local(job) }
}

/// Under the weights "a", job 1 streams, job 2 is in the middle of its prompt, and job 3 is in the queue.
fn busy_core() -> WorkerCore {
    let mut core = core();
    core.set_weights(weights("a", &[]));
    start(&mut core, 1, local(Job { max_tokens: 12, ..job(0) }));
    (0..2).for_each(|_| _ = run_step(&mut core, NOW));
    start(&mut core, 2, local(job(50)));
    assert_eq!(run_step(&mut core, NOW).len(), 2);
    start(&mut core, 3, local(job(100)));
    assert_eq!(ended(&mut core), []);
    core
}

fn events(core: &mut WorkerCore) -> Vec<(u64, Event)> {
    core.reports(core.load()).into_iter().flat_map(|(_, report)| report.events).map(|(id, it)| (id.0, it)).collect()
}

fn is_quiet(core: &WorkerCore) -> bool {
    core.load().pause.unwrap().is_quiet
}

fn finish(core: &mut WorkerCore) {
    while !run_step(core, NOW).is_empty() {}
}

#[test]
fn each_mode_sends_back_its_own_choice_of_jobs_and_every_new_one() {
    for (mode, sent_back, finished) in [
        (PauseMode::Retract, &[1, 2, 3, 4][..], &[][..]),
        (PauseMode::Keep, &[2, 3, 4], &[]),
        (PauseMode::Wait, &[3, 4], &[2, 1]),
    ] {
        let mut core = busy_core();
        core.set_pause(Some(mode));
        start(&mut core, 4, local(job(150)));
        assert_eq!(is_quiet(&core), finished.is_empty());
        finish(&mut core);
        let expected = sent_back.iter().map(|&id| (id, Outcome::Retracted));
        let expected = Vec::from_iter(expected.chain(finished.iter().map(|&id| (id, Outcome::Done))));
        assert_eq!((ended(&mut core), is_quiet(&core)), (expected, true), "{mode:?}");
    }
}

#[test]
fn a_worker_that_waits_for_its_jobs_takes_a_resumed_stream_until_it_is_quiet() {
    let (mut core, resumed) = (busy_core(), Assignment { is_resumed: true, ..local(job(150)) });
    core.set_pause(Some(PauseMode::Wait));
    start(&mut core, 4, resumed.clone());
    finish(&mut core);
    start(&mut core, 5, resumed);
    let endings = ended(&mut core);
    assert!(endings.contains(&(4, Outcome::Done)) && endings.contains(&(5, Outcome::Retracted)), "{endings:?}");
}

#[test]
fn an_abort_tells_the_routers_and_is_quiet_only_after_the_step_in_flight() {
    let mut core = busy_core();
    let step = core.plan(NOW).unwrap();
    core.set_pause(Some(PauseMode::Abort));
    let aborted = events(&mut core).into_iter().filter(|(_, event)| *event == Event::Aborted);
    assert_eq!(Vec::from_iter(aborted.map(|(id, _)| id)), [1, 2, 3]);
    assert!(!is_quiet(&core) && !core.drop_pages());
    core.record(outputs(&step), NOW, NOW);
    assert!(is_quiet(&core) && core.drop_pages());
}

#[test]
fn a_kept_stream_goes_on_from_its_pages_and_none_of_them_is_cached() {
    let (mut core, new) = (busy_core(), weights("b", &["a"]));
    core.set_pause(Some(PauseMode::Keep));
    events(&mut core);
    core.set_weights(new.clone());
    core.set_pause(None);
    assert_eq!(events(&mut core), [(1, Event::Weights(Arc::new(new)))]);
    assert_eq!(run_step(&mut core, NOW), [(1, 12, 1)]);
    finish(&mut core);
    assert_eq!((ended(&mut core), core.pool().names()), (vec![(1, Outcome::Done)], Vec::new()));
}

#[test]
fn a_kept_stream_goes_back_if_the_new_weights_do_not_continue_it() {
    let mut core = busy_core();
    core.set_pause(Some(PauseMode::Keep));
    events(&mut core);
    core.set_weights(weights("b", &["z"]));
    assert_eq!(ended(&mut core), [(1, Outcome::Retracted)]);
}

#[test]
fn pages_are_named_by_the_current_weights_and_other_weights_are_refused() {
    let mut core = core();
    let mut names = Vec::new();
    for (id, digest) in [(1, "a"), (2, "b")] {
        core.set_weights(weights(digest, &[]));
        start(&mut core, id, meant_for(weights(digest, &[]), job(0)));
        start(&mut core, id + 10, meant_for(weights("c", &[]), job(0)));
        assert!(matches!(run_step(&mut core, NOW)[..], [(_, 0, 8)]), "nothing is cached");
        finish(&mut core);
        assert_eq!(ended(&mut core), [(id + 10, Outcome::Retracted), (id, Outcome::Done)]);
        names.push(core.pool().names());
    }
    assert!(!names[0].is_empty() && names[0].iter().all(|name| !names[1].contains(name)));
}

#[test]
fn a_new_label_needs_no_pause_and_reaches_jobs_that_were_on_their_way() {
    let (mut core, renamed) = (busy_core(), ServedWeights { label: "v2".into(), ..weights("a", &[]) });
    core.set_weights(renamed.clone());
    start(&mut core, 4, meant_for(weights("a", &[]), job(150)));
    assert_eq!(events(&mut core), [1, 2, 3, 4].map(|id| (id, Event::Weights(Arc::new(renamed.clone())))));
    assert!(!core.pool().names().is_empty());
}

#[test]
fn pages_are_dropped_only_once_no_transfer_or_write_can_touch_them() {
    let limits = WorkerLimits { storage: Some(WritePolicy::Through), ..LIMITS };
    let mut core = WorkerCore::new(limits, PagePool::new(64), Role::Both, StepCost::default());
    core.handle(WorkerInput::Connected(ConnectionId(0)), NOW);
    let actions = |core: &mut WorkerCore| Vec::from_iter(std::iter::from_fn(|| core.next_action()));
    start(&mut core, 1, local(job(0)));
    start(&mut core, 2, assigned(job(50), import(ROOM)));
    let mut answers = Vec::new();
    for _ in 0..4 {
        run_step(&mut core, NOW);
        for action in actions(&mut core) {
            match action {
                WorkerAction::Load { transfer, .. } => core.handle(WorkerInput::Received(transfer, moved(0)), NOW),
                WorkerAction::Receive { transfer, .. } => answers.push(WorkerInput::Received(transfer, moved(0))),
                WorkerAction::Save { transfer, .. } => answers.push(WorkerInput::Saved(transfer, 0)),
                _ => {}
            }
        }
    }
    assert!(answers.len() >= 2 && !core.drop_pages());
    core.set_pause(Some(PauseMode::Keep));
    assert!(is_quiet(&core), "a change of weights need not wait for a peer or for storage");
    for answer in answers {
        assert!(!core.drop_pages());
        core.handle(answer, NOW);
    }
    assert!(core.drop_pages());
    assert!(!actions(&mut core).iter().any(|action| matches!(action, WorkerAction::Save { .. })));
}

#[test]
fn a_draining_worker_takes_a_resumed_stream_and_keeps_it_for_the_whole_drain() {
    let mut core = core();
    start(&mut core, 1, local(job(0)));
    run_step(&mut core, NOW);
    core.handle(WorkerInput::Drain, NOW);
    finish(&mut core);
    core.expire(NOW);
    start(&mut core, 2, Assignment { is_resumed: true, ..local(job(50)) });
    run_step(&mut core, NOW);
    (0..2).for_each(|_| core.expire(LIMITS.drain / 2));
    assert_eq!(ended(&mut core), [(1, Outcome::Done)]);
    core.expire(LIMITS.drain);
    assert_eq!(ended(&mut core), [(2, Outcome::Draining)]);
}
