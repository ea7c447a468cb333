//! Stories about the calls on an encoder.

use std::sync::Arc;

use baton_kv::PagePool;
use baton_protocol::{Assignment, Outcome, PauseMode, Role, ServedWeights, StepCost};

use super::rig::*;
use crate::{ConnectionId, JobSpec, WorkerAction, WorkerCore, WorkerInput, WorkerJobId};

fn weights(digest: &str) -> ServedWeights {
    ServedWeights { digest: digest.into(), ..ServedWeights::default() }
}

fn encoder() -> WorkerCore {
    let mut core = WorkerCore::new(LIMITS, PagePool::new(1), Role::Encoder, StepCost::default());
    core.set_weights(weights("a"));
    core
}

fn call(core: &mut WorkerCore, digest: &str) -> Result<WorkerJobId, Outcome> {
    let assignment = Assignment { weights: Some(Arc::new(weights(digest))), ..local(job(0)) };
    core.take_encoding(Arc::new(JobSpec::check(assignment, &model()).unwrap()), NOW)
}

#[test]
fn an_encoder_refuses_jobs_other_weights_and_calls_beyond_its_places() {
    let mut core = encoder();
    core.handle(WorkerInput::Connected(ConnectionId(0)), NOW);
    start(&mut core, 1, local(job(0)));
    assert_eq!(ended(&mut core), [(1, Outcome::Draining)]);
    assert_eq!(call(&mut core, "b"), Err(Outcome::Retracted));

    let open = Vec::from_iter((0..LIMITS.max_running).map(|_| call(&mut core, "a").unwrap()));
    assert!(matches!(call(&mut core, "a"), Err(Outcome::Overloaded(_))));
    assert_eq!((core.load().running, core.load().waiting, core.unscheduled(open[0])), (4, 0, Some(0..11)));
    assert!(core.plan(NOW).is_none());
    core.end(open[0], Outcome::Cancelled);
    assert_eq!(core.unscheduled(open[0]), None);
    assert!(call(&mut core, "a").is_ok());
}

#[test]
fn every_pause_ends_the_calls_and_is_quiet_at_once() {
    for mode in [PauseMode::Wait, PauseMode::Keep, PauseMode::Retract, PauseMode::Abort] {
        let mut core = encoder();
        let id = call(&mut core, "a").unwrap();
        core.set_pause(Some(mode));
        let last = std::iter::from_fn(|| core.next_action()).last();
        assert!(matches!(last, Some(WorkerAction::Ended { job, outcome: Outcome::Retracted, .. }) if job == id));
        assert!(core.pause().unwrap().is_quiet);
        assert_eq!(call(&mut core, "a"), Err(Outcome::Retracted));
    }
}

#[test]
fn a_drain_waits_for_the_open_calls_and_takes_no_more() {
    let mut core = encoder();
    let id = call(&mut core, "a").unwrap();
    core.handle(WorkerInput::Drain, NOW);
    assert_eq!(call(&mut core, "a"), Err(Outcome::Draining));
    let halfway = NOW + LIMITS.drain / 2;
    (0..3).for_each(|_| core.expire(halfway));
    assert!(!core.has_stopped() && core.unscheduled(id).is_some());
    core.end(id, Outcome::Done);
    (0..3).for_each(|_| core.expire(NOW + LIMITS.drain));
    assert!(core.has_stopped());
}
