//! What a simulation is given.

use std::time::Duration;

use baton_protocol::{PauseMode, Role, StepCost};
use baton_routing::RoutingSettings;
use baton_sched::WorkerLimits;

#[derive(Clone, Debug)]
pub struct SimConfig {
    pub workers: Vec<SimWorkerSpec>,
    /// Requests go to the routers in turn.
    pub routers: usize,
    pub routing: RoutingSettings,
    pub balance: bool,
    pub queue_timeout: Duration,
    /// The least time that a message takes.
    pub latency: Duration,
    /// How long after a worker's end its replacement starts.
    pub restart_time: Duration,
    pub hazards: Hazards,
    /// Whether pages have contents, and are counted after every turn. Without that, tokens are arbitrary and only times
    /// mean anything.
    pub check: bool,
}

#[derive(Clone, Debug)]
pub struct SimWorkerSpec {
    pub role: Role,
    pub pages: usize,
    pub limits: WorkerLimits,
    pub cost: StepCost,
    /// The cost of chunks of one token.
    pub decode_cost: StepCost,
    /// Whether it drafts tokens, of which most are right.
    pub speculates: bool,
    /// If set, a worker that speculates takes its drafts from its engine.
    pub has_drafter: bool,
    /// A number below 8. Workers that differ in it give the same tokens, but must not cache each other's pages.
    pub arithmetic: u8,
    /// The numbers of the adapters that it starts with.
    pub adapters: Vec<u8>,
    /// The number of the weights that it starts with, if it is not of the release that the trainer updates.
    pub release: Option<u8>,
    /// Workers with the same number step together. That changes only their times, and a fault still meets one alone.
    pub lockstep: Option<usize>,
}

impl SimWorkerSpec {
    /// A worker with nothing out of the ordinary.
    pub fn new(role: Role, pages: usize, limits: WorkerLimits, cost: StepCost) -> Self {
        Self {
            role,
            pages,
            limits,
            cost,
            decode_cost: cost,
            speculates: false,
            has_drafter: false,
            arithmetic: 0,
            adapters: Vec::new(),
            release: None,
            lockstep: None,
        }
    }

    pub(crate) fn kv_tokens(&self) -> usize {
        self.limits.groups.pool_tokens(self.pages)
    }
}

/// How badly the surroundings behave. All but `jitter` are chances, and by default nothing goes wrong.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    /// Up to this much is added to each message's time, which reorders whatever is not on one connection.
    pub jitter: Duration,
    /// A message, or a grammar's mask, takes 200 times the jitter.
    pub slow: f64,
    /// A page, or a fence, takes up to a tenth of a second more.
    pub late: f64,
    /// An order, an offer or a page comes twice.
    pub duplicate: f64,
    /// A page is lost on the wire, is missing from storage, or cannot be copied to or from the host tier.
    pub loss: f64,
    /// The engine fails a step.
    pub failed_step: f64,
}

/// Something that happens to one worker.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill,
    Freeze(Duration),
    /// Its connections break, and are made again.
    Cut,
    Drain,
    /// It drains, and comes back with the weights of this number, as in a rolling update. The trainer leaves those alone.
    Replace(u8),
    SetRole(Role),
    FlushCache,
    /// The adapter with this number is loaded anew.
    LoadAdapter(u8),
    UnloadAdapter(u8),
}

/// One pause of every worker. The trainer's updates number their weights from 1 up.
#[derive(Clone, Copy, Debug)]
pub struct TrainerRound {
    pub mode: PauseMode,
    pub purpose: PausePurpose,
    /// How long the pause goes on once its purpose is served.
    pub rest: Duration,
}

/// What the trainer does once every worker is quiet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PausePurpose {
    Nothing,
    Update,
    ReleasePages,
    SwitchTo(PauseMode),
}
