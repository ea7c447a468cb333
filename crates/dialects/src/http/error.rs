//! How an error is told over HTTP: its status, its headers and its usual JSON body.

use std::fmt::Display;

use axum::http::header::{ACCEPT_ENCODING, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use baton_request::{ApiError, ErrorKind};
use schemars::JsonSchema;
use serde::Serialize;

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
    code: ErrorCode,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Code")]
enum ErrorCode {
    /// The HTTP status.
    Status(u16),
    /// OpenAI's `rate_limit_exceeded`, past a limit of the caller's key.
    Word(&'static str),
}

/// Gives the HTTP status of an error, and its `type` in OpenAI's error shape.
fn status_and_type(kind: ErrorKind) -> (StatusCode, &'static str) {
    match kind {
        ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid_request_error"),
        ErrorKind::Unauthenticated => (StatusCode::UNAUTHORIZED, "authentication_error"),
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "permission_error"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found_error"),
        ErrorKind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error"),
        ErrorKind::SlowClient => (StatusCode::REQUEST_TIMEOUT, "invalid_request_error"),
        ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "invalid_request_error"),
        ErrorKind::UnknownEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_request_error"),
        ErrorKind::Overloaded | ErrorKind::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error"),
        ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "server_error"),
    }
}

/// Writes an error in the shape that the clients of OpenAI, vLLM and SGLang all read.
pub fn error_json(error: &ApiError) -> String {
    let (status, r#type) = status_and_type(error.kind);
    let (message, param) = (&error.to_string(), error.param());
    let flat = ErrorDetail { message, r#type, param: param.as_deref(), code: ErrorCode::Status(status.as_u16()) };
    let code = if error.kind == ErrorKind::RateLimited { ErrorCode::Word("rate_limit_exceeded") } else { flat.code };
    serde_json::to_string(&ErrorBody { error: ErrorDetail { code, ..flat }, object: "error", flat }).unwrap_or_default()
}

/// Puts an error's JSON `body` into a response. The status and headers are the same in every dialect.
pub fn error_response(error: &ApiError, body: String) -> Response {
    let mut response = (status_and_type(error.kind).0, [(CONTENT_TYPE, "application/json")], body).into_response();
    let headers = response.headers_mut();
    if let Some(seconds) = error.retry_after {
        headers.insert(RETRY_AFTER, seconds.into());
    }
    if error.kind == ErrorKind::Unauthenticated {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if error.kind == ErrorKind::UnknownEncoding {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    }
    if error.kind == ErrorKind::Internal || (error.kind == ErrorKind::RateLimited && error.retry_after.is_none()) {
        // OpenAI's clients would send it twice more, though it may have brought its workers down, or can never fit.
        headers.insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response
}

/// An error that a handler can return, and that is written as [`error_json`] does.
#[derive(Clone)]
pub struct HttpError(ApiError);

pub type HttpResult<T> = Result<T, HttpError>;

impl HttpError {
    pub fn new(kind: ErrorKind, reason: impl Display) -> Self {
        Self(ApiError::new(kind, reason))
    }

    /// Writes it in another shape, which `error_body` gives.
    pub fn into_response_as(self, error_body: fn(&ApiError) -> String) -> Response {
        error_response(&self.0, error_body(&self.0))
    }
}

impl<E: Into<ApiError>> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        self.into_response_as(error_json)
    }
}
