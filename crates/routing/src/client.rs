//! What the client of a job receives.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{Logprobs, ServedWeights, Token};

/// A job gives one `Prompt`, then tokens, then `Done`. `Failed`, or `Done` after an abort, may come at any point.
#[derive(Debug)]
pub enum JobEvent {
    Prompt(Box<PromptResult>),
    Token(Token),
    /// The next tokens come from other weights, or from the same under another label.
    Weights(Arc<ServedWeights>),
    Done(Box<JobSummary>),
    Failed(Refusal),
}

/// What computing the prompt gave. In a disaggregated attempt it is joined from both workers.
#[derive(Debug, Default, PartialEq)]
pub struct PromptResult {
    /// These computed the prompt, and give the tokens up to the first [`JobEvent::Weights`].
    pub weights: Arc<ServedWeights>,
    /// Prompt tokens that no worker computed for this job.
    pub cached_tokens: u32,
    /// The scores run from position `max(1, prompt_logprobs_from)` to the end of the prompt.
    pub logprobs: Vec<Logprobs>,
    pub hidden_states: Vec<Vec<f32>>,
    pub embedding: Option<Vec<f32>>,
    /// Those of [`Job::routed_prompt`](baton_protocol::Job::routed_prompt), one position after another.
    pub routed_experts: Vec<u16>,
}

/// The counts and times of a job that a reply may show.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSummary {
    /// An abort ended the job, so its choices may lack a last token.
    pub aborted: bool,
    pub cached_tokens: u32,
    pub timings: JobTimings,
    pub transfer_bytes: u64,
    pub verify_steps: u32,
    pub accepted_tokens: u32,
    /// How many attempts were given up for another.
    pub failovers: u32,
}

/// Where a job's time went. `queue`, `prefill`, `transfer` and `other` add up to `first_token`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobTimings {
    /// The wait for a worker, and then on that worker for the prompt's first step.
    pub queue: Duration,
    /// The part of `queue` in which a disaggregated job's decode worker had no space for it.
    pub decode_queue: Duration,
    pub prefill: Duration,
    /// The part of the transfer that prefill did not hide.
    pub transfer: Duration,
    /// The rest of the TTFT. For a job without tokens it runs to the prompt's result, or else to the job's end.
    pub other: Duration,
    /// The TTFT, counted from the job's arrival.
    pub first_token: Duration,
    /// The time from the first token to the last.
    pub decode: Duration,
}

/// Why a job, or any other call to the cluster, failed. The text is fit for the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request is wrong (400). `field` names the part at fault, when that is known.
    #[error("{message}")]
    Invalid { field: Option<&'static str>, message: String },
    /// There is no such model, worker or adapter (404).
    #[error("{0}")]
    NotFound(String),
    /// The answer needs more of the router's memory than one request may hold (413).
    #[error("{0}")]
    TooLarge(String),
    /// The same request may succeed once the load has fallen (429).
    #[error("{message}")]
    Overloaded { message: String, retry_after: Duration },
    /// No worker can take the job now (503).
    #[error("{0}")]
    Unavailable(String),
    /// The job failed on every worker that was tried, or its client stopped reading (500).
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    pub fn no_worker() -> Self {
        Self::Unavailable("no worker is available".into())
    }

    pub(crate) fn weights_gone(weights: &ServedWeights) -> Self {
        let name = if weights.label.is_empty() { format!("{:.12}", weights.digest) } else { weights.label.clone() };
        Self::Unavailable(format!("the weights that began this answer ({name}) are no longer served"))
    }

    pub fn overloaded(reason: &str, retry_after: Duration) -> Self {
        Self::Overloaded { message: format!("the cluster is overloaded: {reason}"), retry_after }
    }

    /// The `outcome` that metrics, logs and the recent requests show for it.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Invalid { .. } | Self::NotFound(_) | Self::TooLarge(_) => "invalid",
            Self::Overloaded { .. } => "overloaded",
            Self::Unavailable(_) => "unavailable",
            Self::Failed(_) => "failed",
        }
    }
}
