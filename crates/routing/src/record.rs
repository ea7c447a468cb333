//! How a job ended, and what is kept of it for metrics, the log and the recent requests.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::ServedWeights;

use crate::client::{JobSummary, Refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Done,
    /// Its client hung up.
    Cancelled,
    /// An abort call named its request.
    Aborted,
    Failed(Refusal),
}

/// Why an attempt was given up for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverCause {
    WorkerLost,
    WorkerFailed,
    RoomFailed,
    Overloaded,
    Draining,
}

impl FailoverCause {
    pub const ALL: [Self; 5] =
        [Self::WorkerLost, Self::WorkerFailed, Self::RoomFailed, Self::Overloaded, Self::Draining];

    /// The `cause` that metrics, logs and the recent requests show.
    pub fn label(self) -> &'static str {
        match self {
            Self::WorkerLost => "worker_lost",
            Self::WorkerFailed => "worker_failed",
            Self::RoomFailed => "handoff_failed",
            Self::Overloaded => "overloaded",
            Self::Draining => "draining",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failover {
    /// The id of the worker that most likely caused it.
    pub worker: String,
    pub cause: FailoverCause,
}

#[derive(Debug, Default, PartialEq)]
pub struct JobRecord {
    pub request_id: String,
    pub tenant: Arc<str>,
    pub summary: JobSummary,
    pub prompt_tokens: u32,
    pub generated_tokens: u32,
    /// The tokens that it asked for, if it was turned away for load or for its key's limits.
    pub refused_tokens: u64,
    /// The prompt's result reached the client.
    pub opened: bool,
    /// The prompt counts against its tenant. A worker may have computed nearly all of a prompt that is given up, so
    /// hanging up does not make it free.
    pub used_prompt: bool,
    /// The ids of the last attempt's workers. They are equal unless it was disaggregated, and empty if there was none.
    pub prefill_worker: String,
    pub decode_worker: String,
    /// The weights of its last token, or without one those of its last attempt.
    pub weights: Option<Arc<ServedWeights>>,
    /// Only the first few are listed. The summary counts them all.
    pub failovers: Vec<Failover>,
    pub total: Duration,
}
