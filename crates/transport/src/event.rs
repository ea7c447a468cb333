//! The events with which transfers end, and the transport's errors.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::PageAccessError;
use serde::{Deserialize, Serialize};

use crate::ucx;

/// The end of one transfer. The event is the fence: after it, nothing reads or writes the transfer's pages, and their
/// guards are gone.
#[derive(Debug, Serialize, Deserialize)]
pub enum TransferEvent {
    /// The result is `Ok` only if every committed slot arrived and its checksum matches.
    Received { id: u64, result: Result<Moved, TransferError> },
    /// The result is `Ok` only if the receiver said that it has everything.
    Sent { id: u64, result: Result<Moved, TransferError> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    /// How many leading slots were filled.
    pub pages: usize,
    pub bytes: u64,
    /// The path that the bytes took: `tcp`, `ucx/sysv`, `ucx/rc_verbs` and so on. It ends in `+cuda` if at this
    /// end they left or entered a GPU directly.
    pub path: Arc<str>,
}

impl Moved {
    pub(crate) fn new(count: usize, slot_bytes: usize, path: &Arc<str>, on_device: bool) -> Self {
        let path = if on_device { format!("{path}+cuda").into() } else { path.clone() };
        Self { pages: count, bytes: (count * slot_bytes) as u64, path }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum TransferError {
    #[error("the transfer was cancelled")]
    Cancelled,
    /// The ticket is damaged, or the caller made a mistake, such as naming a page that another transfer is writing.
    #[error("invalid transfer: {0}")]
    Invalid(String),
    /// The peer cancelled or refused this transfer, or found it incomplete.
    #[error("the peer ended the transfer: {0}")]
    Refused(String),
    /// A page is missing, doubled or out of range, or its checksum differs.
    #[error("the transfer is damaged: {0}")]
    Damaged(String),
    /// The connection could not be made, broke or fell silent. Every transfer on it ends this way.
    #[error("lost the transfer peer: {0}")]
    Link(String),
}

impl TransferError {
    pub(crate) fn silence(waited: Duration) -> Self {
        Self::Link(format!("no answer within {waited:?}"))
    }

    pub(crate) fn device(error: io::Error) -> Self {
        Self::Damaged(format!("the GPU cannot reach its pages: {error}"))
    }

    pub(crate) fn out_of_turn() -> Self {
        Self::Link("the peer broke the transfer protocol".into())
    }
}

impl From<io::Error> for TransferError {
    fn from(error: io::Error) -> Self {
        Self::Link(error.to_string())
    }
}

impl From<PageAccessError> for TransferError {
    fn from(error: PageAccessError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<ucx::Error> for TransferError {
    fn from(error: ucx::Error) -> Self {
        Self::Link(error.to_string())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen for transfers on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("--transport {kind} is not available: {reason}")]
    Unavailable { kind: crate::TransportKind, reason: String },
    #[error("cannot start the transport: {0}")]
    System(io::Error),
}
