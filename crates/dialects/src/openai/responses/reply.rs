//! The response object: a whole reply, and what the first and last events of a stream carry.

use baton_request::{Answer, ApiError, ErrorKind, FinishCause, MAX_REASON_BYTES};
use schemars::JsonSchema;
use serde::Serialize;

use super::fields::RepeatedFields;
use super::items::{ItemWriter, OutputItem, is_cut_short};
use crate::blocks::blocks;
use crate::json::LazyList;
use crate::openai::options::{ReplyOptions, unix_time};
use crate::usage::{CompletionDetails, TimingsMs, Usage};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Response")]
pub struct ResponseObject<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    completed_at: Option<u64>,
    model: &'a str,
    /// The name of the model's version, once the response has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    system_fingerprint: Option<&'a str>,
    /// `completed`, `incomplete` or after an abort `cancelled`, and in a stream also `in_progress` or `failed`.
    pub status: &'static str,
    error: Option<ResponseFailure>,
    incomplete_details: Option<IncompleteDetails>,
    output: LazyList<'a, OutputItem<'a>>,
    usage: Option<ResponseUsage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<TimingsMs>,
    /// Is false, whatever was asked for.
    store: bool,
    #[serde(flatten)]
    repeated: &'a RepeatedFields,
}

#[derive(Serialize, JsonSchema)]
struct ResponseFailure {
    /// `context_length_exceeded`, `invalid_prompt`, `rate_limit_exceeded` or `server_error`.
    code: &'static str,
    message: String,
}

#[derive(Serialize, JsonSchema)]
struct IncompleteDetails {
    /// Is `max_output_tokens`, also where the context is full.
    reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: u64,
    input_tokens_details: InputDetails,
    output_tokens: u64,
    output_tokens_details: CompletionDetails,
    total_tokens: u64,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    /// Input tokens that no worker had to compute for this request.
    cached_tokens: u64,
    /// Is 0, since caching is not counted apart from computing.
    cache_write_tokens: u64,
}

impl From<Usage> for ResponseUsage {
    fn from(usage: Usage) -> Self {
        let cached_tokens = usage.prompt_tokens_details.cached_tokens;
        Self {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.completion_tokens,
            output_tokens_details: usage.completion_tokens_details,
            total_tokens: usage.total_tokens,
        }
    }
}

/// What a response has at every stage.
pub struct ResponseHead {
    id: String,
    created: u64,
    /// For a failure, which has no answer to tell it. Until a stream starts, it is the name that the request gave.
    pub model: String,
    repeated: RepeatedFields,
}

impl ResponseHead {
    pub fn new(options: ReplyOptions, model: Option<&str>, repeated: RepeatedFields) -> Self {
        let model = model.filter(|name| name.len() <= MAX_REASON_BYTES).unwrap_or_default().to_owned();
        Self { id: options.id, created: options.created, model, repeated }
    }

    pub fn begun<'a>(&'a self, model: &'a str) -> ResponseObject<'a> {
        ResponseObject {
            id: &self.id,
            object: "response",
            created_at: self.created,
            completed_at: None,
            model,
            system_fingerprint: None,
            status: "in_progress",
            error: None,
            incomplete_details: None,
            output: LazyList::new([]),
            usage: None,
            timings: None,
            store: false,
            repeated: &self.repeated,
        }
    }

    pub fn ended<'a>(&'a self, answer: &'a Answer, items: &'a ItemWriter) -> ResponseObject<'a> {
        let choice = &answer.prompts[0].choices[0];
        let (status, reason) = match choice.finish {
            Some(FinishCause::Length) => ("incomplete", Some("max_output_tokens")),
            Some(FinishCause::Abort) => ("cancelled", None),
            _ => ("completed", None),
        };
        ResponseObject {
            system_fingerprint: Some(&answer.version),
            completed_at: (!is_cut_short(choice)).then(unix_time),
            status,
            incomplete_details: reason.map(|reason| IncompleteDetails { reason }),
            output: LazyList::new(blocks(choice).map(move |block| items.ended(block, choice))),
            usage: Some(Usage::of(&answer.prompts).into()),
            timings: Some(TimingsMs::of(&answer.prompts)),
            ..self.begun(&answer.model.name)
        }
    }

    pub fn failed(&self, error: &ApiError) -> ResponseObject<'_> {
        let code = match error.kind {
            _ if error.is_context_overflow() => "context_length_exceeded",
            ErrorKind::Overloaded | ErrorKind::RateLimited => "rate_limit_exceeded",
            ErrorKind::Internal | ErrorKind::Unavailable => "server_error",
            _ => "invalid_prompt",
        };
        let error = Some(ResponseFailure { code, message: error.to_string() });
        ResponseObject { status: "failed", error, ..self.begun(&self.model) }
    }
}
