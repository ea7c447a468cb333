//! Errors over HTTP.

use axum::http::HeaderValue;
use axum::http::header::{ACCEPT_ENCODING, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::front::{ApiError, Kind};

/// OpenAI and vLLM clients read `error`; SGLang clients read the same keys at the top.
#[derive(Serialize, JsonSchema)]
pub struct ErrorBody<'a> {
    error: ErrorDetail<'a>,
    object: &'static str,
    #[serde(flatten)]
    flat: ErrorDetail<'a>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
struct ErrorDetail<'a> {
    message: &'a str,
    r#type: &'static str,
    /// The request field at fault.
    param: Option<&'a str>,
    code: Code,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(untagged)]
enum Code {
    /// The HTTP status.
    Status(u16),
    /// OpenAI's `rate_limit_exceeded`, past a limit of the caller's key.
    Word(&'static str),
}

pub fn error_json(error: &ApiError) -> String {
    let (status, r#type, _) = error.kind.codes();
    let (message, param) = (&error.to_string(), error.param());
    let flat = ErrorDetail { message, r#type, param: param.as_deref(), code: Code::Status(status.as_u16()) };
    let code = if error.kind == Kind::RateLimited { Code::Word("rate_limit_exceeded") } else { flat.code };
    serde_json::to_string(&ErrorBody { error: ErrorDetail { code, ..flat }, object: "error", flat }).unwrap_or_default()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.kind.codes().0, [(CONTENT_TYPE, super::JSON)], error_json(&self)).into_response();
        if let Some(seconds) = self.retry_after {
            response.headers_mut().insert(RETRY_AFTER, seconds.into());
        }
        if self.kind == Kind::Unauthenticated {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if self.kind == Kind::UnknownEncoding {
            response.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if self.kind == Kind::Internal || (self.kind == Kind::RateLimited && self.retry_after.is_none()) {
            // OpenAI's clients would send it twice more, though it may have brought its workers down, or can never fit.
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}
