//! What the fronts give to the cluster with a job, and what they get back.

use std::time::Duration;

use baton_protocol::{Logprobs, Token};
use baton_request::Shortage;
use baton_routing::placement::Unplaced;

/// A job gives one `Prompt`, then tokens, then `Done`. `Failed`, or `Done` after an abort, may come at any point.
#[derive(Debug)]
pub enum Event {
    Prompt(Box<PromptResult>),
    Token(Token),
    Done(Box<Summary>),
    Failed(Refusal),
}

/// What computing the prompt gave, joined from both workers.
#[derive(Debug, Default)]
pub struct PromptResult {
    /// Prompt tokens that no worker computed for this request.
    pub cached_tokens: u32,
    /// From position `max(1, prompt_logprobs_from)` to the end of the prompt.
    pub logprobs: Vec<Logprobs>,
    pub hidden_states: Vec<Vec<f32>>,
    pub embedding: Option<Vec<f32>>,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// Ended by `abort` or `abort_all`, so choices may lack a last token.
    pub aborted: bool,
    pub cached_tokens: u32,
    pub timings: Timings,
    pub transfer_bytes: u64,
    pub verify_steps: u32,
    pub accepted_tokens: u32,
    /// How often the job was started again elsewhere.
    pub failovers: u32,
}

/// `queue`, `prefill`, `transfer` and `other` add up to `first_token`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    /// Waiting for a worker, and then on it for the prompt's first step.
    pub queue: Duration,
    /// The part of `queue` in which a split job's decode worker had no room for it.
    pub decode_queue: Duration,
    pub prefill: Duration,
    /// The part of the transfer that prefill did not hide.
    pub transfer: Duration,
    /// The rest of the time to the first token. Without one, to the prompt's results or else the end.
    pub other: Duration,
    /// From `submit` to the first token, plus the time for which the request was held.
    pub first_token: Duration,
    /// From the first token to the last.
    pub decode: Duration,
}

/// Why a call to the cluster failed. The text is fit for the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// 400. `field` names the part of the request, when it is known.
    #[error("{message}")]
    Invalid { field: Option<&'static str>, message: String },
    /// 404: no such model, worker or adapter.
    #[error("{0}")]
    NotFound(String),
    /// 429, with `Retry-After`.
    #[error("the cluster is overloaded: {message}")]
    Overloaded { message: String, retry_after: Duration },
    /// 503, with `Retry-After`: no worker can take it now.
    #[error("{0}")]
    Unavailable(String),
    /// 500: it failed on every worker that was tried, or the client stopped reading.
    #[error("{0}")]
    Failed(String),
    /// 413 or 429: its tokens could not be paid for while they waited for the client.
    #[error(transparent)]
    Memory(#[from] Shortage),
}

impl Refusal {
    pub(super) fn no_worker() -> Self {
        Self::Unavailable("no worker is available".into())
    }

    /// Its label in metrics, logs and the recent requests.
    pub(super) fn outcome(&self) -> &'static str {
        match self {
            Self::Invalid { .. } | Self::NotFound(_) | Self::Memory(Shortage::Never { .. }) => "invalid",
            Self::Overloaded { .. } | Self::Memory(Shortage::Now) => "overloaded",
            Self::Unavailable(_) => "unavailable",
            Self::Failed(_) => "failed",
        }
    }
}

impl From<Unplaced> for Refusal {
    fn from(unplaced: Unplaced) -> Self {
        match unplaced {
            Unplaced::NoWorker => Self::no_worker(),
            Unplaced::TooLong { longest } => Self::Invalid {
                field: Some("max_tokens"),
                message: format!(
                    "the prompt and max_tokens together exceed the {longest} tokens that the worker can hold"
                ),
            },
            Unplaced::Overloaded { wait } => Self::Overloaded {
                message: "the queue is full, or longer than this request may wait".into(),
                retry_after: wait.clamp(Duration::from_secs(1), Duration::from_secs(30)),
            },
        }
    }
}
