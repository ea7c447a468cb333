//! What placement is asked, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{Adapter, ServedWeights, TenantWeight};

use crate::client::Refusal;
use crate::ids::WorkerId;
use crate::limits::{MAX_RETRY_AFTER, MIN_RETRY_AFTER};

/// Picks out the workers of one version. In a job's terms, the default stands for the weights that most workers have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VersionKey {
    /// The digest of the weights.
    pub weights: Arc<str>,
    /// The key of the template and the generation settings. Without one, any will do.
    pub settings: Option<[u8; 32]>,
}

impl VersionKey {
    /// Picks out every worker that has these weights.
    pub fn of(weights: &ServedWeights) -> Self {
        Self { weights: weights.digest.as_str().into(), settings: None }
    }
}

/// What is left to do of a job, as far as placing it goes.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub prompt_tokens: u32,
    /// Tokens that earlier attempts generated, and that count as part of the prompt.
    pub replayed_tokens: u32,
    /// This is the limit for each choice.
    pub max_tokens: u32,
    /// The caller set no limit, so `max_tokens` is only what the largest worker could hold.
    pub open_ended: bool,
    /// A job that only scores or embeds has no choices.
    pub choices: u32,
    /// For each arithmetic, the short names of the prompt's pages that a cache may supply.
    pub names: Vec<Arc<[u64]>>,
    /// A hash of each of the prompt's media, which decides its encoders.
    pub media: Vec<u64>,
    pub adapter: Option<Adapter>,
    /// It has bad words or a thinking budget, which not every worker obeys.
    pub has_token_rules: bool,
    pub has_video_or_audio: bool,
    /// This names an output of the job that not every worker gives.
    pub training_output: Option<&'static str>,
    pub pins: PinnedWorkers,
    /// Only workers of this version are considered.
    pub version: Option<VersionKey>,
    /// This worker is considered although it takes no new jobs.
    pub last_resort: Option<WorkerId>,
    pub tenant: TenantWeight,
    /// Below 0, the job goes even to a full worker, whose queue then decides.
    pub priority: i32,
    /// How long the job may wait before it first runs.
    pub queue_timeout: Duration,
}

impl Demand {
    /// The tokens whose KV must be in place before the next one can be sampled.
    pub(crate) fn context_tokens(&self) -> u32 {
        self.prompt_tokens + self.replayed_tokens
    }

    /// A job with only one token to give needs no decode worker, since the prefill worker can give it.
    pub(super) fn decodes(&self) -> bool {
        self.choices > 0 && self.max_tokens > 1
    }

    pub(super) fn longest_sequence(&self) -> u32 {
        self.prompt_tokens.saturating_add(if self.choices > 0 { self.max_tokens } else { 0 })
    }

    /// What a worker must hold to be as good as any. Without this, the largest would get every open-ended job.
    pub(super) fn needed_length(&self) -> u32 {
        if self.open_ended { self.prompt_tokens + self.max_tokens.div_ceil(2) } else { self.longest_sequence() }
    }
}

/// The workers that a request has asked for by id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PinnedWorkers {
    pub prefill: Option<WorkerId>,
    pub decode: Option<WorkerId>,
}

impl PinnedWorkers {
    pub(crate) fn any(&self) -> bool {
        self.prefill.is_some() || self.decode.is_some()
    }

    pub(super) fn workers(self) -> impl Iterator<Item = WorkerId> + Clone {
        self.prefill.into_iter().chain(self.decode)
    }
}

/// What earlier attempts mean for the next one. The default is for a first attempt.
#[derive(Clone, Debug, Default)]
pub struct AttemptHistory {
    /// These workers failed the job, and are chosen only if no other is as fit.
    pub avoid: Vec<WorkerId>,
    /// The arithmetic that produced the tokens that the client has. Another one might continue them differently.
    pub arithmetic: Option<usize>,
    /// This draining worker holds the sequence's pages.
    pub prefix_source: Option<WorkerId>,
    /// These draining workers have ended or refused the stream, so they are no last resort for it.
    pub stopped: Vec<WorkerId>,
    pub never_split: bool,
    /// The job was accepted once, so load is no reason to refuse it now.
    pub admitted: bool,
}

/// A worker that has this many leading tokens of a prompt cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrefixHolder {
    pub worker: WorkerId,
    pub tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// This worker gives the tokens.
    pub main: WorkerId,
    /// This worker computes the prompt, if `main` does not.
    pub exporter: Option<WorkerId>,
    /// The computing worker should fetch its prefix from here.
    pub prefix_source: Option<PrefixHolder>,
    /// Tokens that the computing worker is expected to find cached, or to fetch.
    pub cached_tokens: u32,
    /// This is the job's own limit, unless `main` cannot hold that much.
    pub max_tokens: u32,
    /// As far as this router knows, nothing is ahead of the job on its workers.
    pub starts_at_once: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unplaced {
    /// No worker can take the job now, though one may come.
    NoWorker,
    /// Only workers of an earlier release are there, which would ignore these parts of the job.
    Outdated(&'static str),
    /// The job's worker could never hold it.
    TooLong { longest: u32 },
    /// The queue is full, or would take `wait`.
    Overloaded { wait: Duration },
}

impl From<Unplaced> for Refusal {
    fn from(unplaced: Unplaced) -> Self {
        match unplaced {
            Unplaced::NoWorker => Self::no_worker(),
            Unplaced::Outdated(parts) => Self::Invalid {
                field: None,
                message: format!("{parts} need a newer release than this model's workers run"),
            },
            Unplaced::TooLong { longest } => Self::Invalid {
                field: Some("max_tokens"),
                message: format!(
                    "the prompt and max_tokens together exceed the {longest} tokens that the worker can hold"
                ),
            },
            Unplaced::Overloaded { wait } => Self::overloaded(
                "the queue is full, or longer than this request may wait",
                wait.clamp(MIN_RETRY_AFTER, MAX_RETRY_AFTER),
            ),
        }
    }
}
