//! What a worker tells a router about an assignment.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::output::Logprobs;
use crate::weights::ServedWeights;

/// An assignment gives any `PromptOutputs`, one `Prefilled`, its tokens, and `Ended`, which may also come early.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The next part of the prompt's outputs. In one message they would hold up the tokens of other jobs.
    PromptOutputs(Box<PromptOutputs>),
    /// vLLM counts cached tokens only at an answer's end, so there a second one corrects the estimate in the first.
    Prefilled(Box<Prefilled>),
    Token(Token),
    /// Its later tokens come from these weights, which have another digest or label than its router knows of.
    Weights(Arc<ServedWeights>),
    /// Another router or a pause was asked to abort this request, so its own router must end it.
    Aborted,
    Ended(Outcome, DraftStats),
}

/// What the job asked to know about its prompt. Each position's outputs come from the worker that ran the token before.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PromptOutputs {
    pub logprobs: Vec<Logprobs>,
    pub hidden_states: Vec<Vec<f32>>,
    pub embedding: Option<Vec<f32>>,
    /// One position's follow another's.
    pub routed_experts: Vec<u16>,
}

impl PromptOutputs {
    /// Adds the outputs of the positions that follow.
    pub fn append(&mut self, mut later: Self) {
        self.logprobs.append(&mut later.logprobs);
        self.hidden_states.append(&mut later.hidden_states);
        self.routed_experts.append(&mut later.routed_experts);
        self.embedding = later.embedding.or(self.embedding.take());
    }
}

/// The prompt's KV is in place on this worker.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prefilled {
    /// Prompt tokens that nobody computed for this job. An import reports 0.
    pub cached_tokens: u32,
    /// The outputs that were not sent ahead.
    pub outputs: PromptOutputs,
    pub queue: Duration,
    pub prefill: Duration,
    /// From the end of prefill to the commit: the part of the transfer that compute did not hide.
    pub transfer: Duration,
    pub transfer_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub choice: u32,
    pub id: u32,
    /// This is set on a choice's last token.
    pub finish: Option<Finish>,
    /// This is boxed, because tokens are the commonest event and most have none.
    pub logprobs: Option<Box<Logprobs>>,
    pub entropy: Option<f32>,
    pub hidden_state: Option<Vec<f32>>,
    /// Those of the position that it was sampled from, if they are wanted.
    pub routed_experts: Vec<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop id, or the end of the grammar.
    Stop,
    Length,
}

/// How an assignment ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Cancelled,
    /// No worker could run it, so it is never retried.
    Invalid(String),
    /// The queue is full, or the job waited past its deadline.
    Overloaded(String),
    /// An import had been admitted, and gave its pages to another tenant. The router sends it again.
    Displaced,
    /// The worker is stopping. The job resumes elsewhere, and its pages can be fetched for a little longer.
    Draining,
    /// The worker gave the job back, because it is paused or has other weights. The router sends it again later.
    Retracted,
    /// The handoff failed, or was refused because it could deadlock. The router retries in a new room.
    RoomFailed(String),
    Failed(String),
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Done => "done",
            Self::Cancelled => "cancelled",
            Self::Displaced => "another tenant needed its pages",
            Self::Retracted => "the worker is paused, or has other weights",
            Self::Draining => "the worker is stopping",
            Self::Invalid(reason) | Self::Overloaded(reason) | Self::RoomFailed(reason) | Self::Failed(reason) => {
                reason
            }
        })
    }
}

/// How speculative decoding went for one job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStats {
    /// Steps that checked draft tokens.
    pub verify_steps: u32,
    pub accepted_tokens: u32,
}
