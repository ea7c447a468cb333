//! The one request that every dialect translates to, and its way to the cluster.
//!
//! Errors from here name fields as OpenAI's completions do; a dialect respells those it calls otherwise.

mod allowance;
mod alternatives;
mod caller;
mod chat;
mod cost;
mod encode;
mod grammar;
mod images;
mod lenient;
pub mod limits;
mod one_or_many;
mod preparation;
mod prepare;
mod sampling;
mod tools;

use std::fmt::Display;
use std::sync::Arc;

pub use allowance::admit_tokenizing;
pub use alternatives::Alternatives;
use baton_protocol::{LogprobsWanted, ModelInfo};
use baton_text::GrammarSpec;
pub use caller::{Caller, REQUEST_ID_HEADER};
pub use chat::{Conversation, Parsing, ReasoningText};
pub use cost::{JsonShape, decoded_bytes, pay_for_tokenizing};
pub use images::{Image, ImageFetcher, check_images};
pub use lenient::{Lenient, whole_number};
pub use one_or_many::OneOrMany;
pub use preparation::{Memos, Preparation, TOKEN_BYTES};
pub use prepare::Prepared;
pub use sampling::{Sampling, check_ids};
use serde_json::Value;
pub use tools::ToolChoice;

use crate::answer::Answer;
use crate::cluster::{Arrival, ServedModel, SubmitOptions};
use crate::front::{ApiError, Front, Kind, require};
use crate::memory::Charge;

#[derive(Debug, Default)]
pub struct Request {
    pub model: Option<String>,
    pub items: Vec<Item>,
}

/// One prompt of a request.
#[derive(Clone, Debug, Default)]
pub struct Item {
    pub id: String,
    pub prompt: Prompt,
    /// One for each image token of the prompt. A conversation brings its own.
    pub images: Vec<Image>,
    pub settings: Arc<Settings>,
    pub report: Arc<Report>,
    /// Lower runs sooner.
    pub priority: i32,
    pub cache_salt: String,
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

/// What decides the tokens. The prompts of a batch usually share it.
#[derive(Debug, Default)]
pub struct Settings {
    pub sampling: Sampling,
    pub grammar: Option<Grammar>,
    /// By default a text gets the tokenizer's special tokens, and a conversation only its template's.
    pub add_special_tokens: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct Grammar {
    /// The field that it came from.
    pub field: &'static str,
    pub spec: GrammarSpec,
}

/// What to report besides token ids.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub text: Text,
    /// Keep the prompt's ids and text for the reply.
    pub prompt: bool,
    pub logprobs: Option<LogprobsWanted>,
    pub prompt_logprobs: Option<LogprobsWanted>,
    pub prompt_logprobs_from: u32,
    pub entropy: bool,
    pub hidden_states: bool,
    /// Embed the prompt instead of continuing it.
    pub embedding: bool,
    /// Leave the embedding at the length that it has.
    pub unnormalized: bool,
    /// The width that the embedding must have.
    pub dimensions: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Text {
    #[default]
    Unwanted,
    IfPossible,
    /// Refuse, naming this field, if the model has no tokenizer.
    Required(&'static str),
}

impl Report {
    /// The logprobs and hidden-state values reported for one choice. Most replies repeat the prompt's for each.
    pub fn numbers(&self, prompt_tokens: u32, generated: u32, model: &ModelInfo) -> usize {
        let width = |wanted: &LogprobsWanted| 1 + wanted.top.min(model.vocab_size) as usize + wanted.ids.len();
        let scored = prompt_tokens.saturating_sub(self.prompt_logprobs_from);
        let hidden = if self.hidden_states { model.hidden_size as usize } else { 0 };
        scored as usize * self.prompt_logprobs.as_ref().map_or(0, width)
            + generated as usize * self.logprobs.as_ref().map_or(0, width)
            + (prompt_tokens + generated) as usize * hidden
    }
}

/// Call this before building an item for each prompt.
pub fn check_batch(prompts: usize) -> Result<(), ApiError> {
    require!((1..=limits::PROMPTS).contains(&prompts), "prompt", "a batch must have 1 to {} prompts", limits::PROMPTS);
    Ok(())
}

/// One salt from the two that some dialects have. Different pairs give different salts.
pub fn join_salts(salt: Option<&str>, extra_key: Option<&str>) -> Result<String, ApiError> {
    let (salt, extra_key, limit) = (salt.unwrap_or_default(), extra_key.unwrap_or_default(), limits::SALT_BYTES);
    require!(salt.len() <= limit, "cache_salt", "is longer than {limit} bytes");
    require!(extra_key.len() <= limit, "extra_key", "is longer than {limit} bytes");
    Ok(if salt.is_empty() && extra_key.is_empty() {
        String::new()
    } else {
        format!("{}:{salt}{extra_key}", salt.len())
    })
}

impl Request {
    /// Validates the request, which came as `bytes` bytes, and hands it to the cluster.
    pub async fn submit(self, front: &Arc<Front>, mut caller: Caller, bytes: usize) -> Result<Answer, ApiError> {
        let (id, name) = (self.items.first().map(|item| item.id.clone()), self.model.clone());
        let identity = caller.identity.clone();
        let answer = async {
            caller.check_pins()?;
            cost::pay_for_preparing(&self.items, &caller.options.memory)?;
            let (model, prepared) = self.prepare_for(front, &mut caller, bytes).await?;
            Answer::new(front, model, prepared, caller.options, caller.delivery)
        };
        let refused = |error: &ApiError| front.note_refusal(&identity, error, id.as_deref(), name.as_deref());
        answer.await.inspect_err(refused)?.start().await
    }

    async fn prepare(
        self,
        front: &Arc<Front>,
        options: &mut SubmitOptions,
        bytes: usize,
    ) -> Result<(ServedModel, Vec<Prepared>), ApiError> {
        let request_ids = &Vec::from_iter(self.items.iter().map(|item| item.id.as_str()));
        let arrival = Arrival { model: self.model.as_deref(), request_ids, bytes };
        let model = front.cluster.admit(arrival, options).await.map_err(ApiError::of_model)?;
        let preparation = Preparation { front, model: &model, tenant: &options.tenant, memory: &options.memory, bytes };
        let prepared = preparation.prepare(self.items).await?;
        Ok((model, prepared))
    }
}

/// Parses JSON that came inside a string, as schemas do in some dialects.
pub fn json_text(field: &str, text: &str, memory: &Charge) -> Result<Value, ApiError> {
    let limit = baton_text::MAX_GRAMMAR_BYTES;
    require!(text.len() <= limit, field, "is larger than {limit} bytes");
    memory.add(text.len() + JsonShape::of(text.as_bytes()).parsed_bytes())?;
    serde_json::from_str(text).map_err(|error| ApiError::invalid(field, format_args!("is not valid JSON: {error}")))
}

fn text_error(field: &str, error: baton_text::Error) -> ApiError {
    use baton_text::Error;
    match error {
        Error::Files { .. } => ApiError::new(Kind::Internal, error),
        Error::Message { field, reason } => ApiError::invalid(field, reason),
        Error::Grammar(reason) => ApiError::invalid(field, reason),
        Error::TooLong { limit } => too_long(field, limit, "the prompt is longer"),
        error => ApiError::invalid(field, error),
    }
}

/// LiteLLM recognizes this error by its first words, and LangChain by the code at its end.
fn too_long(field: &str, context: usize, excess: impl Display) -> ApiError {
    let reason = format!("this model's maximum context length is {context} tokens, but {excess}");
    ApiError::invalid(field, reason + " (context_length_exceeded)")
}
