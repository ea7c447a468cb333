//! One prompt of a request, as the router has validated it.

use std::ops::Range;
use std::sync::Arc;

use baton_kv::{MediaKind, MediaSpan};
use bytes::Bytes;

use crate::foreign::ForeignTerms;
use crate::output::LogprobsWanted;
use crate::sampling::{LogprobsMode, SamplingParams};
use crate::thinking::ThinkingBudget;

/// A validated prompt, with every default filled in. Its large parts are shared, so a clone is cheap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    pub request_id: String,
    pub prompt: Arc<[u32]>,
    /// The choices that have not finished. A job that only scores or embeds has none.
    pub choices: Vec<JobChoice>,
    pub sampling: Arc<SamplingParams>,
    /// The limit for each choice, counting what it has already generated.
    pub max_tokens: u32,
    pub min_tokens: u32,
    /// The caller set no `max_tokens`, so a worker with a smaller pool will do.
    pub open_ended: bool,
    /// Ids that end a choice: the request's, plus the model's unless the request ignores them.
    pub stop_ids: Vec<u32>,
    /// No choice generates one of these runs of tokens: its last is banned wherever the others have just come.
    pub bad_words: Arc<[Vec<u32>]>,
    pub thinking_budget: Option<ThinkingBudget>,
    /// A grammar as `baton-text` serializes it.
    pub grammar: Option<Arc<str>>,
    pub output_logprobs: Option<LogprobsWanted>,
    pub prompt_logprobs: Option<LogprobsWanted>,
    /// The first prompt position to score. Position 0 has no score, so 0 and 1 are alike.
    pub prompt_logprobs_from: u32,
    /// The scored part of the prompt counts as an answer, and gets the logprobs that `sampling` would have given it.
    /// Otherwise they are raw. Such a job has no choices.
    pub scales_prompt_logprobs: bool,
    pub entropy: bool,
    /// Asks for the routed experts of each position from this one on. Those of the prompt's last position come with each
    /// choice's first token, since every token brings those of the position that it was sampled from.
    pub routed_experts_from: Option<u32>,
    /// Asks for the final hidden state of every prompt token, and the one that each generated token was sampled from.
    pub hidden_states: bool,
    /// Asks for the prompt's hidden states, pooled as the checkpoint says, or for a classifier's logits.
    pub embedding: bool,
    /// The embedding is not scaled to unit length.
    pub unnormalized: bool,
    /// In a pair of texts, the position from which the tokens have type 1. Only an encoder reads it.
    pub second_segment: Option<u32>,
    /// Among a tenant's jobs, lower runs sooner.
    pub priority: i32,
    pub cache_salt: String,
    pub adapter: Option<Adapter>,
    /// These are in the order of the prompt.
    pub media: Vec<Media>,
    /// This is present if foreign engines serve the model.
    pub foreign: Option<Arc<ForeignTerms>>,
}

impl Job {
    /// Whether it needs a worker with [`Capabilities::token_rules`](crate::Capabilities::token_rules).
    pub fn has_token_rules(&self) -> bool {
        !self.bad_words.is_empty() || self.thinking_budget.is_some()
    }

    /// Names what it asks for that needs [`Capabilities::training_outputs`](crate::Capabilities::training_outputs).
    pub fn training_output(&self) -> Option<&'static str> {
        if self.routed_experts_from.is_some() {
            return Some("routed experts");
        }
        (self.sampling.logprobs_mode != LogprobsMode::Raw).then_some("logprobs in any mode but raw_logprobs")
    }

    /// Whether it needs a worker with [`Capabilities::video_and_audio`](crate::Capabilities::video_and_audio).
    pub fn has_video_or_audio(&self) -> bool {
        self.media.iter().any(|item| item.kind != MediaKind::Image)
    }

    /// The prompt positions whose routed experts are among the prompt's outputs.
    pub fn routed_prompt(&self) -> Range<usize> {
        let last = self.prompt.len().saturating_sub(1);
        self.routed_experts_from.map_or(last, |from| last.min(from as usize))..last
    }
}

/// One of the `n` answers to a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobChoice {
    pub index: u32,
    /// What earlier attempts generated. A worker replays it, and reports only what follows.
    pub generated: Vec<u32>,
}

/// A LoRA adapter. A worker whose adapter of this name has other contents refuses the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Adapter {
    pub name: String,
    pub digest: Vec<u8>,
}

/// An image, one tile of a video, or a clip of audio.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Media {
    pub kind: MediaKind,
    /// An image is its file. A video's tile is a PNG of its scaled frames, one below the other. Audio is mono samples
    /// at the model's rate, as little-endian `f32`.
    pub data: Bytes,
    /// With `length`, the span of the prompt that holds its placeholder tokens.
    pub start: u32,
    pub length: u32,
    /// Its columns and rows of tokens. There are none for a model whose tiles are all alike.
    pub grid: Option<(u32, u32)>,
    /// See [`ImageGrid::time`](crate::ImageGrid::time).
    pub time: Option<u32>,
}

impl Media {
    /// Returns what it adds to the names of pages.
    pub fn span(&self) -> MediaSpan {
        let span = MediaSpan::new(self.start as usize, self.length as usize, &self.data);
        self.grid.map_or(span, |grid| span.with_grid(grid)).with_kind(self.kind, self.time)
    }
}
