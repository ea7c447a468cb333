//! The core as a shell drives it: orders, grammars, adapters, failed steps and drains.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{Adapter, AdapterId, AdapterInfo, Assignment, Job, Outcome};

use super::rig::*;
use crate::*;

const SECOND: Duration = Duration::from_secs(1);

fn give_masks(core: &mut WorkerCore, job: u64, processor_time: Duration) {
    let masks = Arc::new(StepMasks { draft: Vec::new(), masks: vec![vec![u32::MAX]] });
    core.handle(WorkerInput::Masks(WorkerJobId(job), Ok(MaskBatch { choices: vec![(0, masks)], processor_time })), NOW);
}

fn constrained() -> Assignment {
    local(Job { grammar: Some("any".into()), max_tokens: 9, ..job(0) })
}

#[test]
fn a_prompt_runs_in_short_steps_while_the_streams_of_another_rank_wait_for_them() {
    let mut core = core();
    start(&mut core, 1, local(job(0)));
    let mut step_tokens = |have_streams| {
        core.set_other_ranks(crate::OtherRanks { have_streams, token_seconds: None });
        run_step(&mut core, NOW)[0].2
    };
    assert_eq!([true, false].map(&mut step_tokens), [LIMITS.min_prefill_tokens, LIMITS.prefill_tokens]);
    assert!(core.has_streams());
}

#[test]
fn what_can_never_fit_is_refused_at_entry() {
    let refusal = JobSpec::check(local(job(0)), &WorkerModel { kv_tokens: 12, ..model() }).unwrap_err();
    assert_eq!(refusal, "it needs KV for 13 tokens, and this worker holds 12");
}

#[test]
fn an_invalid_order_ends_once_and_a_repeated_one_runs_once() {
    let mut core = core();
    (0..2).for_each(|_| start(&mut core, 1, local(Job::default())));
    (0..2).for_each(|_| start(&mut core, 2, local(job(0))));
    while !run_step(&mut core, NOW).is_empty() {}
    assert_eq!(ended(&mut core), [(1, Outcome::Invalid("the prompt is empty".into())), (2, Outcome::Done)]);
}

#[test]
fn a_job_that_lacks_masks_sits_out_while_the_others_go_on() {
    let mut core = core();
    start(&mut core, 1, constrained());
    assert_eq!((run_step(&mut core, NOW), core.load().waiting, core.load().queued), (vec![], 1, 0));
    give_masks(&mut core, 1, NOW);
    start(&mut core, 2, local(Job { max_tokens: 9, ..job(0) }));
    (0..2).for_each(|_| _ = run_step(&mut core, NOW));
    assert_eq!(run_step(&mut core, NOW), [(2, 11, 1)]);
    give_masks(&mut core, 1, NOW);
    assert_eq!(run_step(&mut core, NOW), [(1, 11, 1), (2, 12, 1)]);
}

#[test]
fn a_step_waits_a_moment_for_masks_unless_the_last_ones_were_costly() {
    let mut core = core();
    start(&mut core, 1, constrained());
    give_masks(&mut core, 1, SECOND);
    while !run_step(&mut core, NOW).is_empty() {}
    assert_eq!((core.awaited_until(NOW), core.awaited_until(SECOND)), (Some(Duration::from_millis(10)), None));
    give_masks(&mut core, 1, SECOND);
    while !run_step(&mut core, NOW).is_empty() {}
    assert_eq!(core.awaited_until(NOW), None);
}

#[test]
fn a_long_step_waits_a_moment_for_a_commits_acknowledgement() {
    let mut core = core();
    start(&mut core, 1, assigned(job(0), export(ROOM)));
    let transfer = core.take_offer(offer(ROOM, 0), NOW).unwrap();
    let mut now = NOW;
    while let Some(step) = core.plan(now) {
        now += SECOND;
        core.record(outputs(&step), NOW, now);
    }
    assert_eq!(core.awaited_until(now), None, "no step is waiting");
    start(&mut core, 2, local(job(50)));
    assert!(core.awaited_until(now).is_some());
    core.handle(WorkerInput::Sent(transfer, moved(3), now), now);
    assert_eq!((core.awaited_until(now), core.has_news()), (None, true));
}

#[test]
fn an_adapter_is_unloaded_only_after_the_step_of_its_last_job() {
    let mut core = core();
    let unloads = |core: &mut WorkerCore| {
        core.expire(NOW);
        std::iter::from_fn(|| core.next_action())
            .any(|action| matches!(action, WorkerAction::UnloadAdapter(AdapterId(5))))
    };
    let adapted = local(Job { adapter: Some(Adapter { name: "a".into(), digest: vec![1; 32] }), ..job(0) });
    core.adapters().set("a", Some(AdapterInfo { id: AdapterId(5), digest: [1; 32] }));
    start(&mut core, 1, adapted.clone());
    let step = core.plan(NOW).unwrap();
    core.adapters().set("a", None);
    core.handle(WorkerInput::Cancel { address: address(1), choice: None }, NOW);
    start(&mut core, 2, adapted);
    assert!(matches!(&ended(&mut core)[..], [(1, Outcome::Cancelled), (2, Outcome::Failed(_))]));
    assert!(!unloads(&mut core));
    core.record(outputs(&step), NOW, NOW);
    assert!(unloads(&mut core));
}

#[test]
fn a_failed_step_ends_only_its_own_jobs() {
    let mut core = core();
    (1..=2).for_each(|id| start(&mut core, id, local(job(50 * id as u32))));
    assert_eq!(chunks(&core.plan(NOW).unwrap()), [(1, 0, 8)]);
    core.fail_step("no memory");
    while !run_step(&mut core, NOW).is_empty() {}
    assert_eq!(ended(&mut core), [(1, Outcome::Failed("no memory".into())), (2, Outcome::Done)]);
    assert_eq!(core.pool().counts().in_use, 0);
}

#[test]
fn a_drain_refuses_what_has_not_started_and_lingers_after_the_rest() {
    let mut core = core();
    start(&mut core, 1, local(job(0)));
    run_step(&mut core, NOW);
    start(&mut core, 2, constrained());
    core.handle(WorkerInput::Drain, NOW);
    start(&mut core, 3, local(job(0)));
    while !run_step(&mut core, NOW).is_empty() {}
    assert_eq!(ended(&mut core), [(2, Outcome::Draining), (3, Outcome::Draining), (1, Outcome::Done)]);
    let mut now = SECOND;
    while let Some(deadline) = core.next_deadline(now) {
        now = deadline;
        core.expire(now);
    }
    assert_eq!((core.has_stopped(), now), (true, 3 * SECOND));
}
