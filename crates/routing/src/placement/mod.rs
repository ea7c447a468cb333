//! Which workers serve a job: one router's view of the workers of one model, and the choice among them.

mod choose;
mod fleet;
mod index;
mod links;
mod load;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use fleet::{Booking, Fleet, Worker};
pub use index::CacheIndex;
pub(crate) use links::{Links, Pair};

use baton_protocol::{StepCost, TenantLoad, TenantWeight};

/// One session with one worker. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WorkerId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    Prefill,
    Decode,
    #[default]
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disaggregate {
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    PredictedTime,
    RoundRobin,
    ShortestQueue,
    FewestTokens,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub policy: Policy,
    pub disaggregate: Disaggregate,
    pub first_token_target: Duration,
    pub token_gap_target: Duration,
    pub page_tokens: u32,
    pub page_bytes: u64,
}

/// What does not change while a worker lives.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Orders workers in the same way on every router.
    pub order: u64,
    /// Workers with equal numbers share page names, and give bit-identical answers.
    pub arithmetic: usize,
    /// The longest sequence that both its context and its pool hold.
    pub max_length: u32,
    pub kv_tokens: u64,
    pub max_running: u32,
    pub max_waiting: u32,
}

/// What a worker last said of itself. It counts every router's jobs.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub role: Role,
    pub role_epoch: u64,
    pub draining: bool,
    pub running: u32,
    pub waiting: u32,
    /// Those of `waiting` that lack pages or a place on this worker.
    pub queued: u32,
    /// Prompt tokens accepted and not yet computed.
    pub prefill_backlog: u64,
    /// The size of the pages in use.
    pub used_tokens: u64,
    pub cost: StepCost,
    /// Seconds for each byte of pages, once it has timed a transfer.
    pub transfer_byte: Option<f64>,
    pub adapters: Vec<u64>,
    pub tenants: Vec<TenantLoad>,
}

/// A worker in doubt gets new work only when no other can take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Present,
    /// Gone from discovery, but still reporting.
    Unlisted,
    /// Late with its report.
    Quiet,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pin {
    pub prefill: Option<WorkerId>,
    pub decode: Option<WorkerId>,
}

/// A job, as far as placing it goes.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub prompt_tokens: u32,
    /// For each choice.
    pub max_tokens: u32,
    /// `max_tokens` is only what the largest worker could hold.
    pub open_ended: bool,
    /// 0 for a job that only scores or embeds.
    pub choices: u32,
    /// For each arithmetic, the short names of the prompt's pages that a cache may supply.
    pub names: Vec<Arc<[u64]>>,
    /// The answer includes scores or states of the prompt, which only the computing worker has.
    pub reads_prompt: bool,
    pub adapter: Option<u64>,
    pub pin: Pin,
    pub tenant: TenantWeight,
    /// Below 0, the job goes even to a full worker, whose queue then decides.
    pub priority: i32,
    /// How long it may wait before it first runs.
    pub patience: Duration,
    /// How long it may wait for a worker while none can take it.
    pub worker_wait: Duration,
}

/// What earlier attempts mean for the next one. The default is a first attempt.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// Generated tokens that count as part of the prompt: those of a sole remaining choice.
    pub replayed: u32,
    /// Workers that failed this job, and are taken only for want of an equal.
    pub avoid: Vec<WorkerId>,
    /// That of the tokens sent so far.
    pub arithmetic: Option<usize>,
    /// A draining worker that holds the sequence's pages.
    pub donor: Option<WorkerId>,
    pub never_split: bool,
    /// The job was accepted once, so load is no reason to refuse it now.
    pub admitted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Donor {
    pub worker: WorkerId,
    pub tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Gives the tokens.
    pub main: WorkerId,
    /// Computes the prompt, if `main` does not.
    pub exporter: Option<WorkerId>,
    /// Where the computing worker should fetch its prefix.
    pub donor: Option<Donor>,
    /// Tokens that the computing worker is expected to find cached, or to fetch.
    pub cached_tokens: u32,
    /// The job's own, unless it is resumed and only a smaller worker is left.
    pub max_tokens: u32,
    /// As far as this router knows, nothing is ahead of the job on its workers.
    pub starts_at_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unplaced {
    NoWorker,
    /// No worker could ever hold it.
    TooLong {
        longest: u32,
    },
    /// The queue is full, or would take `wait`.
    Overloaded {
        wait: Duration,
    },
}

impl From<Unplaced> for crate::Refusal {
    fn from(unplaced: Unplaced) -> Self {
        match unplaced {
            Unplaced::NoWorker => Self::no_worker(),
            Unplaced::TooLong { longest } => Self::Invalid {
                field: Some("max_tokens"),
                message: format!(
                    "the prompt and max_tokens together exceed the {longest} tokens that the worker can hold"
                ),
            },
            Unplaced::Overloaded { wait } => Self::overloaded(
                "the queue is full, or longer than this request may wait",
                wait.clamp(Duration::from_secs(1), Duration::from_secs(30)),
            ),
        }
    }
}

impl Demand {
    /// With one token to give, the prefill worker gives it.
    fn decodes(&self) -> bool {
        self.choices > 0 && self.max_tokens > 1
    }
}
