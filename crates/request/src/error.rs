//! The one error that every dialect reports, each in its own shape.

use std::fmt::{self, Display};

use baton_routing::Refusal;

use crate::memory::Shortage;

/// Reasons can quote a client's text, which may be megabytes long.
pub const MAX_REASON_BYTES: usize = 1024;
const OVERFLOW_CODE: &str = " (context_length_exceeded)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    SlowClient,
    TooLarge,
    UnknownEncoding,
    Overloaded,
    /// The request is past a limit of the caller's key.
    RateLimited,
    Internal,
    Unavailable,
}

/// An error for the client. It never goes to a log, since it may quote the request.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub kind: ErrorKind,
    /// The request field at fault.
    field: Option<String>,
    /// The entry of that field that is at fault, if the field holds a batch.
    entry: Option<usize>,
    reason: String,
    /// Set if the same request may succeed after this many seconds.
    pub retry_after: Option<u64>,
    /// The tokens that a request past its key's limits is known to have asked for.
    pub refused_tokens: u64,
}

impl ApiError {
    pub fn new(kind: ErrorKind, reason: impl Display) -> Self {
        let retry_after = matches!(kind, ErrorKind::Overloaded | ErrorKind::Unavailable).then_some(1);
        Self { kind, field: None, entry: None, reason: shorten(reason.to_string()), retry_after, refused_tokens: 0 }
    }

    pub fn invalid(field: impl Into<String>, reason: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, reason).at(field)
    }

    /// Blames the `model` field for a refusal to resolve it, unless a retry may succeed.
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

    /// Says which of a batch's prompts is meant, unless there is only one.
    pub(crate) fn in_batch(self, entry: usize, prompts: usize) -> Self {
        if prompts > 1 { Self { entry: Some(entry), ..self } } else { self }
    }

    /// Tells whether the prompt, with the tokens that it asks for, does not fit the model's context.
    pub fn is_context_overflow(&self) -> bool {
        self.kind == ErrorKind::Invalid && self.reason.ends_with(OVERFLOW_CODE)
    }

    /// Gives the path of the value at fault.
    pub fn param(&self) -> Option<String> {
        let field = self.field.as_ref()?;
        Some(self.entry.map_or_else(|| field.clone(), |entry| format!("{field}[{entry}]")))
    }

    /// Gives the field the name it has in the client's dialect.
    pub fn respell(self, spelling: impl FnOnce(&str) -> String) -> Self {
        Self { field: self.field.as_deref().map(spelling), ..self }
    }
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
            Refusal::Invalid { field: None, message } => Self::new(ErrorKind::Invalid, message),
            Refusal::NotFound(message) => Self::new(ErrorKind::NotFound, message),
            Refusal::Overloaded { retry_after, .. } => {
                let seconds = retry_after.as_secs_f64().ceil().max(1.0) as u64;
                Self { retry_after: Some(seconds), ..Self::new(ErrorKind::Overloaded, &refusal) }
            }
            Refusal::Unavailable(message) => Self::new(ErrorKind::Unavailable, message),
            Refusal::Failed(message) => Self::new(ErrorKind::Internal, message),
            Refusal::TooLarge(message) => Self::new(ErrorKind::TooLarge, message),
        }
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        Refusal::from(shortage).into()
    }
}

/// Returns an "invalid request" error that names `$field` unless the condition holds.
#[macro_export]
macro_rules! require {
    ($holds:expr, $field:expr, $($reason:tt)+) => {
        match $holds {
            true => {}
            false => return Err($crate::ApiError::invalid($field, format_args!($($reason)+))),
        }
    };
}

/// Blames `field` for an error of the tokenizer, a template or a grammar, unless the error names a field itself.
pub(crate) fn text_error(field: &str, error: baton_text::Error) -> ApiError {
    use baton_text::Error;
    match error {
        Error::Files { .. } => ApiError::new(ErrorKind::Internal, error),
        Error::Message { field, reason } => ApiError::invalid(field, reason),
        Error::Grammar(reason) => ApiError::invalid(field, reason),
        Error::TooLong { limit } => too_long(field, limit, "the prompt is longer"),
        error => ApiError::invalid(field, error),
    }
}

/// LiteLLM recognizes this error by its first words, and LangChain by the code at its end.
pub(crate) fn too_long(field: &str, context: usize, excess: impl Display) -> ApiError {
    let reason = format!("this model's maximum context length is {context} tokens, but {excess}");
    ApiError::invalid(field, reason + OVERFLOW_CODE)
}
