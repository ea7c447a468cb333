//! The objects that make up a reply of `/v1/messages`, and the events of its stream.

use baton_request::{Answer, AnswerChoice, FinishCause};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::json::LazyList;
use crate::usage::{TimingsMs, Usage};

/// A whole reply, or with no content yet, the start of a stream.
#[derive(Serialize, JsonSchema)]
pub struct MessagesReply<'a> {
    pub id: &'a str,
    pub r#type: &'static str,
    pub role: &'static str,
    pub model: &'a str,
    /// The name of the model's version, as on OpenAI's routes.
    pub system_fingerprint: &'a str,
    pub content: LazyList<'a, OutputBlock<'a>>,
    #[serde(flatten)]
    pub ending: MessageEnding<'a>,
    pub usage: MessagesUsage,
    /// A stream has them in `message_stop`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<TimingsMs>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputBlock<'a> {
    Text {
        text: &'a str,
    },
    Thinking {
        thinking: &'a str,
        signature: String,
    },
    ToolUse {
        id: &'a str,
        name: &'a str,
        #[schemars(with = "Map<String, Value>")]
        input: ToolInput<'a>,
    },
}

/// A call's arguments. They must be an object in this API, even if the model wrote none.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ToolInput<'a> {
    Empty {},
    Object(&'a RawValue),
    Invalid {
        #[serde(rename = "INVALID_JSON")]
        text: &'a str,
    },
}

impl<'a> ToolInput<'a> {
    pub fn of(text: &'a str) -> Self {
        match serde_json::from_str::<&RawValue>(text) {
            Ok(object) if object.get().starts_with('{') => Self::Object(object),
            _ if text.is_empty() => Self::Empty {},
            _ => Self::Invalid { text },
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
pub struct MessageEnding<'a> {
    /// `end_turn`, `tool_use`, `stop_sequence`, `max_tokens` or `model_context_window_exceeded`. It is null until the
    /// answer ends, and after an abort.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

impl<'a> MessageEnding<'a> {
    pub fn of(choice: &'a AnswerChoice, max_tokens: u32) -> Self {
        let (reason, stop_sequence) = match &choice.finish {
            None | Some(FinishCause::Abort) => return Self::default(),
            Some(FinishCause::Length) if choice.generated < max_tokens => ("model_context_window_exceeded", None),
            Some(FinishCause::Length) => ("max_tokens", None),
            Some(FinishCause::StopText(text)) => ("stop_sequence", Some(text.as_str())),
            Some(FinishCause::EndOfSequence(_) | FinishCause::StopToken(_)) => {
                (if choice.has_tool_calls() { "tool_use" } else { "end_turn" }, None)
            }
        };
        Self { stop_reason: Some(reason), stop_sequence }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct MessagesUsage {
    /// The prompt's tokens that were not cached.
    input_tokens: u64,
    cache_read_input_tokens: u64,
    /// Always 0, since every prompt is cached at no cost of its own.
    cache_creation_input_tokens: u64,
    output_tokens: u64,
    output_tokens_details: ThinkingTokens,
}

#[derive(Serialize, JsonSchema)]
struct ThinkingTokens {
    thinking_tokens: u64,
}

impl MessagesUsage {
    pub fn of(answer: &Answer) -> Self {
        let usage = Usage::of(&answer.prompts);
        let cached = usage.prompt_tokens_details.cached_tokens;
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(cached),
            cache_read_input_tokens: cached,
            cache_creation_input_tokens: 0,
            output_tokens: usage.completion_tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: usage.completion_tokens_details.reasoning_tokens },
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MessagesEvent<'a> {
    MessageStart { message: MessagesReply<'a> },
    ContentBlockStart { index: usize, content_block: OutputBlock<'a> },
    ContentBlockDelta { index: usize, delta: BlockDelta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: MessageEnding<'a>, usage: MessagesUsage },
    MessageStop { timings: TimingsMs },
}

impl MessagesEvent<'_> {
    /// An event's name is its `type`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::MessageStart { .. } => "message_start",
            Self::ContentBlockStart { .. } => "content_block_start",
            Self::ContentBlockDelta { .. } => "content_block_delta",
            Self::ContentBlockStop { .. } => "content_block_stop",
            Self::MessageDelta { .. } => "message_delta",
            Self::MessageStop { .. } => "message_stop",
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub enum BlockDelta<'a> {
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: &'a str },
}
