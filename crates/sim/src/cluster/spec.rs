//! What a simulation is given, and what it gives back.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{Role, StepCost, TenantWeight};
use baton_routing::RoutingSettings;
use baton_sched::Limits;

#[derive(Clone, Debug)]
pub struct Config {
    pub nodes: Vec<NodeSpec>,
    /// Requests go to them in turn.
    pub routers: usize,
    pub settings: RoutingSettings,
    pub balance: bool,
    /// How long a request may wait in a queue.
    pub patience: Duration,
    /// The least time that a message takes.
    pub latency: Duration,
    /// How long after a worker's end its replacement starts.
    pub restart_time: Duration,
    pub hazards: Hazards,
    /// Keep the pages' contents, check every answer, and count the pages after every turn. Without it tokens
    /// are arbitrary, and only times mean anything.
    pub check: bool,
    pub bug: Option<Bug>,
}

#[derive(Clone, Debug)]
pub struct NodeSpec {
    pub role: Role,
    pub pages: usize,
    /// How many of them may be held at once.
    pub resident_pages: usize,
    pub limits: Limits,
    pub cost: StepCost,
    /// For chunks of one token.
    pub decode_cost: StepCost,
    /// Guess tokens, of which most are right.
    pub speculates: bool,
}

/// How badly the surroundings behave. All but `jitter` are chances. The default is a perfect network.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    /// Added at random to each message's time, which reorders whatever is not on one stream.
    pub jitter: Duration,
    /// A message takes 200 times the jitter.
    pub slow: f64,
    /// A page, or a fence, takes up to a tenth of a second more.
    pub late: f64,
    /// An order, an offer or a page comes twice.
    pub duplicate: f64,
    /// A page is lost on the wire, or missing from storage.
    pub loss: f64,
}

/// A mistake planted in the surroundings' use of the scheduler, to show that the checks catch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// The pages of a cancelled import are freed at once, and not after the fence.
    NoQuarantine,
    /// A commit is believed without waiting for the pages before it.
    EarlyCommit,
    /// An exporter takes its pages without waiting for the importer to have its own.
    ExporterFirst,
}

/// Each names a worker by its place in [`Config::nodes`].
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(usize),
    Freeze(usize, Duration),
    /// Its connections break, and are made again.
    Cut(usize),
    Drain(usize),
    SetRole(usize, Role),
    Flush(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub prompt: Arc<[u32]>,
    /// 0 to only read the prompt.
    pub choices: u32,
    pub max_tokens: u32,
    pub stop_ids: Vec<u32>,
    /// The first prompt position whose output is wanted, as for prompt logprobs.
    pub read_from: Option<usize>,
    pub seed: u64,
    pub salt: u64,
    pub tenant: TenantWeight,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Done,
    Cancelled,
    Refused,
    GaveUp,
}

/// What a client saw.
#[derive(Clone, Debug)]
pub struct Record {
    pub sent: Duration,
    /// For each choice, its tokens and when each came.
    pub tokens: Vec<Vec<(u32, Duration)>>,
    /// Choices that the client ended itself.
    pub stopped: Vec<u32>,
    pub cached_tokens: usize,
    /// Attempts that were given up, and how many of those because a worker was lost.
    pub retries: u32,
    pub workers_lost: u32,
    /// How many gave their pages to another tenant.
    pub displaced: u32,
    pub end: Option<(End, Duration)>,
}

impl Record {
    pub(super) fn new(sent: Duration, ask: &Ask) -> Self {
        let tokens = vec![Vec::new(); ask.choices as usize];
        Self {
            sent,
            tokens,
            stopped: Vec::new(),
            cached_tokens: 0,
            retries: 0,
            workers_lost: 0,
            displaced: 0,
            end: None,
        }
    }
}
