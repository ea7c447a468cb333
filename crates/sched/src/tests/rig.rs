use std::sync::Arc;
use std::time::Duration;

use baton_kv::{CacheGroups, PagePool};
use baton_protocol::{
    Assignment, AssignmentId, Event, Job, JobChoice, Outcome, Peer, Pick, Role, Room, RoomId, Route, RowOutput, Step,
    StepCost,
};

use crate::job::JobState;
use crate::pacing::StepBudget;
use crate::scheduler::Scheduler;
use crate::*;

pub const NOW: Duration = Duration::ZERO;
pub const ROOM: Room = Room { id: RoomId([1; 16]), tokens: 10 };
pub const BUDGET: StepBudget =
    StepBudget { prefill_tokens: 8, mixed_prefill_tokens: 3, decode_positions: usize::MAX, chain_tokens: 0 };
pub const LIMITS: WorkerLimits = WorkerLimits {
    groups: CacheGroups::full(4),
    overlaps: false,
    max_running: 4,
    max_waiting: 2,
    prefill_tokens: 8,
    min_prefill_tokens: 3,
    mixed_prefill: Duration::ZERO,
    depth: 1,
    stages: 1,
    host_pages: 0,
    storage: None,
    drain: Duration::from_secs(25),
};

pub fn scheduler(pages: usize) -> Scheduler {
    Scheduler::new(LIMITS, PagePool::new(pages))
}

pub fn export(room: Room) -> Route {
    Route::Export(room, Peer::default())
}

pub fn import(room: Room) -> Route {
    Route::Import(room, Peer::default())
}

pub fn offer(room: Room, first_page: usize) -> Offer {
    Offer { wanted: Wanted::Room(room), first_page }
}

pub fn moved(pages: usize) -> Result<Transferred, String> {
    Ok(Transferred { pages, bytes: 0 })
}

pub fn choices(count: u32) -> Vec<JobChoice> {
    (0..count).map(|index| JobChoice { index, generated: Vec::new() }).collect()
}

/// A prompt of 11 tokens that starts at `first`.
pub fn job(first: u32) -> Job {
    Job { prompt: (first..first + 11).collect(), choices: choices(1), max_tokens: 2, ..Job::default() }
}

pub fn assigned(job: Job, route: Route) -> Assignment {
    Assignment { job, route, queue_timeout: Duration::from_secs(5), ..Assignment::default() }
}

pub fn local(job: Job) -> Assignment {
    assigned(job, Route::Local)
}

pub fn model() -> WorkerModel {
    WorkerModel { vocab_size: 10_000, max_length: 10_000, kv_tokens: 10_000, has_head: true, ..WorkerModel::default() }
}

pub fn address(id: u64) -> Address {
    Address { connection: ConnectionId(0), assignment: AssignmentId(id) }
}

pub fn state(id: u64, assignment: Assignment) -> JobState {
    JobState::new(
        WorkerJobId(id),
        address(id),
        Arc::new(JobSpec::check(assignment, &model()).unwrap()),
        LIMITS.groups,
        NOW,
    )
}

pub fn submit(scheduler: &mut Scheduler, id: u64, assignment: Assignment) {
    scheduler.submit(state(id, assignment), NOW);
}

/// Every sample gives the token 7.
pub fn outputs(step: &Step) -> Vec<Vec<RowOutput>> {
    let output =
        |pick: &Pick| RowOutput { token: if let Pick::Sample(_) = pick { 7 } else { 0 }, ..RowOutput::default() };
    step.chunks.iter().map(|chunk| chunk.outputs.iter().map(|spec| output(&spec.pick)).collect()).collect()
}

/// Each chunk's job, start and length.
pub fn chunks(step: &Step) -> Vec<(u64, usize, usize)> {
    step.chunks.iter().map(|chunk| (chunk.sequence.0, chunk.start, chunk.tokens.len())).collect()
}

pub fn step_within(scheduler: &mut Scheduler, budget: StepBudget) -> Vec<(u64, usize, usize)> {
    let Some(step) = scheduler.plan(budget, NOW) else { return Vec::new() };
    scheduler.record(outputs(&step), NOW);
    chunks(&step)
}

pub fn step(scheduler: &mut Scheduler) -> Vec<(u64, usize, usize)> {
    step_within(scheduler, BUDGET)
}

pub fn actions(scheduler: &mut Scheduler) -> Vec<WorkerAction> {
    std::iter::from_fn(|| scheduler.outbox().next_action()).collect()
}

pub fn endings(scheduler: &mut Scheduler) -> Vec<(u64, Outcome)> {
    let events = scheduler.outbox().take_events().into_iter();
    let ending = |(address, event): (Address, Event)| match event {
        Event::Ended(outcome, _) => Some((address.assignment.0, outcome)),
        _ => None,
    };
    events.filter_map(ending).collect()
}

pub fn core() -> WorkerCore {
    let mut core = WorkerCore::new(LIMITS, PagePool::new(64), Role::Both, StepCost::default());
    core.handle(WorkerInput::Connected(ConnectionId(0)), NOW);
    core
}

pub fn start(core: &mut WorkerCore, id: u64, assignment: Assignment) {
    let spec = JobSpec::check(assignment, &model()).map(Arc::new);
    core.handle(WorkerInput::Start { address: address(id), spec, received: NOW }, NOW);
}

pub fn run_step(core: &mut WorkerCore, now: Duration) -> Vec<(u64, usize, usize)> {
    core.order_masks(now);
    let Some(step) = core.plan(now) else { return Vec::new() };
    core.record(outputs(&step), NOW, now);
    chunks(&step)
}

pub fn ended(core: &mut WorkerCore) -> Vec<(u64, Outcome)> {
    let events = core.reports(core.load()).into_iter().flat_map(|(_, report)| report.events);
    events
        .filter_map(|(id, event)| if let Event::Ended(outcome, _) = event { Some((id.0, outcome)) } else { None })
        .collect()
}
