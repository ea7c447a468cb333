//! Defines the errors of loading and running a model.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot access {}: {reason}", path.display())]
    File { path: PathBuf, reason: io::Error },
    /// A checkpoint or adapter is damaged, or contradicts itself.
    #[error("{0}")]
    Malformed(String),
    /// An architecture, a setting or an option cannot be run.
    #[error("{0}")]
    Unsupported(String),
    /// A step was refused before any of it ran.
    #[error("{0}")]
    BadStep(String),
    /// Another rank of the group is gone or out of step.
    #[error("{0}")]
    Peer(String),
    #[error(transparent)]
    Backend(#[from] baton_kernels::Error),
}

impl Error {
    /// Tells whether an engine whose step gave this error is unfit for further steps.
    pub fn is_fatal(&self) -> bool {
        !matches!(self, Self::BadStep(_))
    }

    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |reason| Self::File { path: path.to_owned(), reason }
    }
}

/// Returns the given kind of error, with the formatted message, unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($message)+)));
        }
    };
}
