//! An error in Anthropic's shape.

use baton_request::{ApiError, ErrorKind};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct MessagesError {
    r#type: &'static str,
    error: MessagesErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct MessagesErrorDetail {
    r#type: &'static str,
    message: String,
}

pub fn error_body(error: &ApiError) -> String {
    use ErrorKind::{Invalid, SlowClient, TooLarge, UnknownEncoding, WrongMethod};
    let r#type = match error.kind {
        Invalid | SlowClient | TooLarge | UnknownEncoding | WrongMethod => "invalid_request_error",
        ErrorKind::Unauthenticated => "authentication_error",
        ErrorKind::Forbidden => "permission_error",
        ErrorKind::NotFound => "not_found_error",
        ErrorKind::RateLimited => "rate_limit_error",
        ErrorKind::Overloaded | ErrorKind::Unavailable => "overloaded_error",
        ErrorKind::Internal => "api_error",
    };
    // Anthropic's clients know a full context by these words.
    let message = if error.is_context_overflow() { format!("prompt is too long: {error}") } else { error.to_string() };
    serde_json::to_string(&MessagesError { r#type: "error", error: MessagesErrorDetail { r#type, message } })
        .unwrap_or_default()
}
