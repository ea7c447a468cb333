//! What a reply means for its line, in the spelling of any route.

use std::time::Duration;

use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::request::LineError;

/// A router with the default memory budget cannot write a larger one.
pub const MAX_REPLY_BYTES: usize = 512 << 20;
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Serialize)]
pub struct LineResponse {
    pub status_code: u16,
    pub request_id: String,
    pub body: Box<RawValue>,
}

/// What is written for a line.
pub struct LineResult {
    pub response: Option<LineResponse>,
    pub error: Option<LineError>,
}

impl From<LineError> for LineResult {
    fn from(error: LineError) -> Self {
        Self { response: None, error: Some(error) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenTotals {
    pub prompt: u64,
    pub output: u64,
}

/// The few fields of a reply that a run looks at. The rest, which may be large, is skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReplyFacts {
    error: Value,
    code: Value,
    usage: Value,
    timings: Value,
    choices: Vec<ChoiceFacts>,
    status: Value,
    r#type: Value,
    stop_reason: Value,
    meta_info: Option<Box<ReplyFacts>>,
    finish_reason: Value,
    prompt_tokens: Value,
    completion_tokens: Value,
    /// SGLang answers several prompts with a list of replies.
    #[serde(skip)]
    list: Vec<ReplyFacts>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChoiceFacts {
    finish_reason: Value,
}

impl ReplyFacts {
    pub fn of(body: &RawValue) -> Self {
        if body.get().starts_with('[') {
            return Self { list: serde_json::from_str(body.get()).unwrap_or_default(), ..Self::default() };
        }
        serde_json::from_str(body.get()).unwrap_or_default()
    }

    /// This object, and those in it where SGLang keeps the same facts.
    fn parts(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.list).map(|part| part.meta_info.as_deref().unwrap_or(part))
    }

    /// A router that keeps a slow reply alive has sent its 200 before it knows of an error.
    pub fn late_error_status(&self) -> Option<StatusCode> {
        let stated = self.code.as_u64().and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        let by_type = match self.error["type"].as_str() {
            Some("invalid_request_error") => StatusCode::BAD_REQUEST,
            Some("rate_limit_error") => StatusCode::TOO_MANY_REQUESTS,
            Some("overloaded_error") => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (!self.error.is_null()).then(|| stated.unwrap_or(by_type))
    }

    /// The server's own words for an error, made safe for a log.
    pub fn error_message(&self, status: StatusCode) -> String {
        let message = self.error["message"].as_str().unwrap_or("the server gave no reason");
        let message = message.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS);
        format!("{} ({status})", message.collect::<String>())
    }

    /// A router that stops cuts its open answers short, and still gives them a 200.
    pub fn is_aborted(&self) -> bool {
        let is_cut_message = self.r#type == "message" && self.stop_reason.is_null();
        let is_cut_choice = self.choices.iter().any(|choice| choice.finish_reason == "abort");
        let is_cut_prompt = self.parts().any(|part| part.finish_reason["type"] == "abort");
        is_cut_message || is_cut_choice || is_cut_prompt || self.status == "cancelled"
    }

    pub fn queue_time(&self) -> Option<Duration> {
        let millis = self.parts().filter_map(|part| part.timings["queue_ms"].as_f64()).reduce(f64::max)?;
        Duration::try_from_secs_f64(millis / 1000.0).ok()
    }

    pub fn tokens(&self) -> TokenTotals {
        let count = |spellings: [&Value; 3]| spellings.into_iter().find_map(Value::as_u64).unwrap_or(0);
        let mut totals = TokenTotals::default();
        for Self { usage, prompt_tokens, completion_tokens, .. } in self.parts() {
            // Anthropic's `input_tokens` leave out the cached ones.
            let cached = usage["cache_read_input_tokens"].as_u64().unwrap_or(0);
            totals.add(TokenTotals {
                prompt: count([&usage["prompt_tokens"], &usage["input_tokens"], prompt_tokens]).saturating_add(cached),
                output: count([&usage["completion_tokens"], &usage["output_tokens"], completion_tokens]),
            });
        }
        totals
    }
}

impl TokenTotals {
    pub fn add(&mut self, more: Self) {
        self.prompt = self.prompt.saturating_add(more.prompt);
        self.output = self.output.saturating_add(more.output);
    }
}
