//! Refuses a grammar, with a reason that is short enough to send to a client.

use crate::{Error, Result};

const MAX_ERROR_CHARS: usize = 400;

/// The largest grammar, measured as it is sent to workers.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

pub(super) fn invalid(reason: impl ToString) -> Error {
    let reason = reason.to_string();
    Error::Grammar(reason.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_ERROR_CHARS).collect())
}

pub(super) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_GRAMMAR_BYTES {
        Err(invalid(format!("it is larger than {MAX_GRAMMAR_BYTES} bytes")))
    } else {
        Ok(())
    }
}

pub(super) fn unsupported_in_format(what: &str) -> Error {
    invalid(format!("{what} cannot be enforced in this model's format of calls"))
}
