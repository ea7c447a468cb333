//! Prompts that run whole, and have no pages.

use std::sync::Arc;

use baton_kv::PagePool;
use baton_protocol::{Assignment, Job, Tenant};

use super::rig::*;
use crate::job::JobState;
use crate::scheduler::Scheduler;
use crate::*;

fn encoder() -> WorkerModel {
    WorkerModel { has_head: false, is_encoder: true, ..model() }
}

fn embedding(tokens: u32) -> Job {
    Job { prompt: (0..tokens).collect(), embedding: true, ..Job::default() }
}

/// The pool is as small as an encoder's is.
fn scheduler() -> Scheduler {
    let limits = WorkerLimits { max_running: 8, max_waiting: 100, storage: Some(WritePolicy::Through), ..LIMITS };
    Scheduler::new(limits, PagePool::new(1))
}

fn embed(scheduler: &mut Scheduler, id: u64, tenant: &str, tokens: u32) {
    let tenant = Tenant { name: tenant.into(), ..Tenant::default() };
    let spec = JobSpec::check(Assignment { tenant, ..local(embedding(tokens)) }, &encoder()).unwrap();
    scheduler.submit(JobState::new(WorkerJobId(id), address(id), Arc::new(spec), LIMITS.groups, NOW), NOW);
}

#[test]
fn a_step_takes_whole_prompts_until_its_budget_is_spent_and_caches_none() {
    let mut scheduler = scheduler();
    for (id, tokens) in [(1, 30), (2, 30), (3, 3), (4, 5), (5, 5)] {
        embed(&mut scheduler, id, "", tokens);
    }
    assert_eq!(step(&mut scheduler), [(3, 0, 3), (1, 0, 30)]);
    assert_eq!(step(&mut scheduler), [(2, 0, 30)]);
    assert_eq!(step(&mut scheduler), [(4, 0, 5), (5, 0, 5)]);
    assert!(scheduler.is_idle() && scheduler.cached_names().is_empty());
    assert_eq!((scheduler.page_counts().free, scheduler.counters().pool_hits), (1, 0));
}

#[test]
fn tenants_with_long_prompts_take_turns_and_a_quiet_one_goes_first() {
    let mut scheduler = scheduler();
    for id in (1..=5).chain(11..=15) {
        embed(&mut scheduler, id, if id < 10 { "first" } else { "second" }, 30);
    }
    let mut turns: Vec<_> = (0..4).flat_map(|_| step(&mut scheduler)).collect();
    turns.sort_unstable();
    assert_eq!(turns, [1, 2, 11, 12].map(|id| (id, 0, 30)));
    embed(&mut scheduler, 100, "quiet", 5);
    assert_eq!(step(&mut scheduler), [(100, 0, 5)]);
    assert!((0..6).all(|_| step(&mut scheduler).len() == 1) && scheduler.is_idle());
}

#[test]
fn an_encoder_neither_generates_nor_hands_over() {
    for (assignment, naming) in [(local(job(0)), "no output head"), (assigned(embedding(11), export(ROOM)), "no KV")] {
        assert!(JobSpec::check(assignment, &encoder()).unwrap_err().contains(naming));
    }
}
