//! The one error that every dialect reports, each in its own shape.

use std::fmt::{self, Display};

use axum::http::{HeaderValue, StatusCode};
use baton_routing::Refusal;

use crate::memory::Shortage;
use crate::request::limits::REQUEST_ID_BYTES;

/// Reasons can quote a client's text, which may be megabytes long.
pub const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    SlowClient,
    TooLarge,
    UnknownEncoding,
    Overloaded,
    /// Past a limit of the caller's key.
    RateLimited,
    Internal,
    Unavailable,
}

impl Kind {
    /// The HTTP status, the `type` in OpenAI's error shape, and the gRPC code.
    pub fn codes(self) -> (StatusCode, &'static str, tonic::Code) {
        use tonic::Code;
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_request_error", Code::InvalidArgument),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "authentication_error", Code::Unauthenticated),
            Self::Forbidden => (StatusCode::FORBIDDEN, "permission_error", Code::PermissionDenied),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found_error", Code::NotFound),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "invalid_request_error", Code::Unimplemented),
            Self::SlowClient => (StatusCode::REQUEST_TIMEOUT, "invalid_request_error", Code::DeadlineExceeded),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "invalid_request_error", Code::InvalidArgument),
            Self::UnknownEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid_request_error", Code::Unimplemented),
            Self::Overloaded | Self::RateLimited => {
                (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", Code::ResourceExhausted)
            }
            Self::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "server_error", Code::Internal),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "server_error", Code::Unavailable),
        }
    }
}

/// Goes to the client and never to a log, since it may quote the request.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: Kind,
    /// The request field at fault.
    field: Option<String>,
    /// Which entry of that field, if it holds a batch.
    entry: Option<usize>,
    reason: String,
    /// Set if the same request may succeed after this many seconds.
    pub retry_after: Option<u64>,
    /// The tokens that a request past its key's limits is known to have asked for.
    pub refused_tokens: u64,
}

impl ApiError {
    pub fn new(kind: Kind, reason: impl Display) -> Self {
        let retry_after = matches!(kind, Kind::Overloaded | Kind::Unavailable).then_some(1);
        Self { kind, field: None, entry: None, reason: shorten(reason.to_string()), retry_after, refused_tokens: 0 }
    }

    pub fn invalid(field: impl Into<String>, reason: impl Display) -> Self {
        Self::new(Kind::Invalid, reason).at(field)
    }

    /// Why the model that a request names cannot be used.
    pub fn of_model(refusal: Refusal) -> Self {
        match Self::from(refusal) {
            error if error.retry_after.is_some() => error,
            error => error.at("model"),
        }
    }

    pub fn at(self, field: impl Into<String>) -> Self {
        Self { field: Some(shorten(field.into())), ..self }
    }

    pub fn refusing(self, refused_tokens: u64) -> Self {
        Self { refused_tokens, ..self }
    }

    /// Says which part of the field is meant.
    pub fn about(self, part: impl Display) -> Self {
        Self { reason: format!("{part}: {}", self.reason), ..self }
    }

    pub fn in_entry(self, entry: usize) -> Self {
        Self { entry: Some(entry), ..self }
    }

    /// The path of the value at fault.
    pub fn param(&self) -> Option<String> {
        let field = self.field.as_ref()?;
        Some(self.entry.map_or_else(|| field.clone(), |entry| format!("{field}[{entry}]")))
    }

    /// Gives the field the name it has in the client's dialect.
    pub fn respell(self, spelling: impl FnOnce(&str) -> String) -> Self {
        Self { field: self.field.as_deref().map(spelling), ..self }
    }
}

/// Leaves out the reason, which may quote the request.
pub fn log_refusal(route: &str, status: &str, request_id: Option<&HeaderValue>, key: Option<&str>) {
    let request_id = request_id.map(|id| String::from_utf8_lossy(&id.as_bytes()[..id.len().min(REQUEST_ID_BYTES)]));
    tracing::info!(request_id = request_id.as_deref(), key, route, status, "request refused");
}

fn shorten(mut text: String) -> String {
    if text.len() > MAX_REASON_BYTES {
        text.truncate(text.floor_char_boundary(MAX_REASON_BYTES));
        text.push('…');
        text.shrink_to_fit();
    }
    text
}

impl Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.param() {
            Some(field) => write!(formatter, "{field}: {}", self.reason),
            None => formatter.write_str(&self.reason),
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid { field: Some(field), message } => Self::invalid(field, message),
            Refusal::Invalid { field: None, message } => Self::new(Kind::Invalid, message),
            Refusal::NotFound(message) => Self::new(Kind::NotFound, message),
            Refusal::Overloaded { retry_after, .. } => {
                let seconds = retry_after.as_secs_f64().ceil().max(1.0) as u64;
                Self { retry_after: Some(seconds), ..Self::new(Kind::Overloaded, &refusal) }
            }
            Refusal::Unavailable(message) => Self::new(Kind::Unavailable, message),
            Refusal::Failed(message) => Self::new(Kind::Internal, message),
            Refusal::TooLarge(message) => Self::new(Kind::TooLarge, message),
        }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        Self::new(if shortage == Shortage::Now { Kind::Overloaded } else { Kind::TooLarge }, shortage)
    }
}

/// Returns an "invalid request" error that names `$field` unless the condition holds.
macro_rules! require {
    ($holds:expr, $field:expr, $($reason:tt)+) => {
        match $holds {
            true => {}
            false => return Err($crate::front::ApiError::invalid($field, format_args!($($reason)+))),
        }
    };
}
pub(crate) use require;
