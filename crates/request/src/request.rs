//! The request that every dialect translates to. Nothing in it has been checked against a model yet.

use std::sync::Arc;

use baton_protocol::{ExpertShape, LogprobsMode, LogprobsWanted, ModelInfo};
use baton_text::{GrammarSpec, Truncation};

use crate::conversation::Conversation;
use crate::error::ApiError;
use crate::media_source::{MediaSource, VideoSource};
use crate::sampling::SamplingOptions;
use crate::{limits, require};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub model: Option<String>,
    pub items: Vec<RequestItem>,
    pub delivery: Delivery,
}

/// How the answer reaches the client, which decides how long the router keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// One reply is written when every choice has ended.
    #[default]
    Whole,
    /// Each event of a stream holds only what is new, which is then forgotten.
    Incremental,
    /// Each event of a stream may repeat all that its choice has produced.
    Cumulative,
}

/// One prompt of a request. Validation turns it into one job.
#[derive(Clone, Debug, Default)]
pub struct RequestItem {
    pub id: String,
    pub prompt: Prompt,
    /// One image for each image token of the prompt. A conversation names its images in its messages instead.
    pub images: Vec<MediaSource>,
    /// These two follow the same rule.
    pub videos: Vec<VideoSource>,
    pub audio: Vec<MediaSource>,
    pub settings: Arc<GenerationSettings>,
    pub outputs: Arc<OutputsWanted>,
    /// By default a prompt that is too long is refused.
    pub truncation: Truncation,
    /// A lower number runs sooner.
    pub priority: i32,
    pub cache_salt: String,
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
    /// A query and a document, to be scored. Neighbouring pairs may share their query.
    Pair(Arc<str>, String),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

/// Everything but the prompt that decides which tokens are generated. The prompts of a batch usually share one.
#[derive(Debug, Default)]
pub struct GenerationSettings {
    pub sampling: SamplingOptions,
    pub grammar: Option<RequestedGrammar>,
    /// By default a text gets the tokenizer's special tokens, and a conversation only its template's.
    pub add_special_tokens: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct RequestedGrammar {
    /// The request field that an error in the grammar is blamed on.
    pub field: &'static str,
    pub spec: GrammarSpec,
}

/// What the reply is to hold besides token ids.
#[derive(Clone, Debug, Default)]
pub struct OutputsWanted {
    pub text: TextWanted,
    /// Keeps the prompt's ids and text for the reply.
    pub prompt: bool,
    /// What the dialect itself keeps of the request for the reply, which the answer has to pay for.
    pub kept_bytes: usize,
    pub logprobs: Option<LogprobsWanted>,
    pub prompt_logprobs: Option<LogprobsWanted>,
    pub prompt_logprobs_from: u32,
    /// The request's own mode comes first, then that of `--logprobs-mode`, and then the usual one of its route.
    pub logprobs_mode: Option<LogprobsMode>,
    pub usual_logprobs_mode: LogprobsMode,
    pub routed_experts: ExpertsWanted,
    pub routed_experts_from: u32,
    pub entropy: bool,
    pub hidden_states: bool,
    /// Reduces the prompt to one vector instead of continuing it.
    pub pooled: Option<PooledOutput>,
    /// Whether to scale an embedding to unit length, or to activate a classifier's logits. By default the checkpoint
    /// decides.
    pub use_activation: Option<bool>,
    /// The width that the embedding must have.
    pub dimensions: Option<u32>,
}

/// What a prompt's one vector is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PooledOutput {
    Embedding,
    /// A classifier's logits.
    Labels,
    /// Whichever of those two the model gives.
    Either,
    /// The score of a pair. An embedding model embeds the document for it.
    Score,
    /// The embedding that the documents after it are compared with.
    Query,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TextWanted {
    #[default]
    Unwanted,
    IfPossible,
    /// If the model has no tokenizer, the request is refused with this field's name.
    Required(&'static str),
}

/// Whether a reply has routed experts, and why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExpertsWanted {
    #[default]
    Unwanted,
    /// Validation turns this into `Enabled` under `--enable-return-routed-experts`, if the model has experts.
    IfEnabled,
    Enabled,
    /// The request itself asks, and is refused if the model has none.
    Requested,
}

impl ExpertsWanted {
    pub fn are_given(self) -> bool {
        matches!(self, Self::Enabled | Self::Requested)
    }
}

impl OutputsWanted {
    /// Counts the routed experts that the reply has for each position.
    pub(crate) fn expert_width(&self, model: &ModelInfo) -> usize {
        model.experts.filter(|_| self.routed_experts.are_given()).map_or(0, ExpertShape::width)
    }

    /// Counts the routed experts that the reply has for a sequence of this length.
    pub(crate) fn experts(&self, tokens: usize, model: &ModelInfo) -> usize {
        tokens.saturating_sub(1 + self.routed_experts_from as usize) * self.expert_width(model)
    }

    /// Counts the logprobs and hidden-state values of one choice. Most replies repeat the prompt's for each choice.
    pub(crate) fn numbers(&self, prompt_tokens: u32, generated: u32, model: &ModelInfo) -> usize {
        let width = |wanted: &LogprobsWanted| 1 + wanted.top.min(model.vocab_size) as usize + wanted.ids.len();
        let scored = prompt_tokens.saturating_sub(self.prompt_logprobs_from);
        let hidden = if self.hidden_states { model.hidden_size as usize } else { 0 };
        scored as usize * self.prompt_logprobs.as_ref().map_or(0, width)
            + generated as usize * self.logprobs.as_ref().map_or(0, width)
            + (prompt_tokens + generated) as usize * hidden
    }
}

/// Bounds the size of a batch. A dialect calls this before it builds an item for each prompt.
pub fn check_batch(prompts: usize) -> Result<(), ApiError> {
    require!((1..=limits::PROMPTS).contains(&prompts), "prompt", "a batch must have 1 to {} prompts", limits::PROMPTS);
    Ok(())
}

/// Makes one cache salt of the two that some dialects have. Different pairs give different salts.
pub fn join_salts(salt: Option<&str>, extra_key: Option<&str>) -> Result<String, ApiError> {
    let (salt, extra_key, limit) = (salt.unwrap_or_default(), extra_key.unwrap_or_default(), limits::SALT_BYTES);
    require!(salt.len() <= limit, "cache_salt", "is longer than {limit} bytes");
    require!(extra_key.len() <= limit, "extra_key", "is longer than {limit} bytes");
    if salt.is_empty() && extra_key.is_empty() {
        return Ok(String::new());
    }
    Ok(format!("{}:{salt}{extra_key}", salt.len()))
}
