//! What a shell tells the core.

use std::sync::Arc;
use std::time::Duration;

use baton_kv::PageName;

use crate::grammar::MaskBatch;
use crate::ids::{Address, ConnectionId, TransferId, WorkerJobId};
use crate::spec::JobSpec;

/// Calls that have an answer, such as a peer's offer, are methods of the core instead.
#[derive(Clone, Debug)]
pub enum WorkerInput {
    Connected(ConnectionId),
    /// The router is gone, so its jobs are cancelled.
    Disconnected(ConnectionId),
    Start {
        address: Address,
        /// The result of [`JobSpec::check`].
        spec: Result<Arc<JobSpec>, String>,
        /// When the order came. The core may have been in a long step then.
        received: Duration,
    },
    /// Ends one choice, or without one the whole job.
    Cancel {
        address: Address,
        choice: Option<u32>,
    },
    /// The answer to `MakeMasks`. An error says why the job's grammar cannot be followed.
    Masks(WorkerJobId, Result<MaskBatch, String>),
    /// The sender of an incoming transfer has another arithmetic. This must come before the sender can write.
    Foreign(TransferId),
    /// The sender of an incoming transfer refused it or is gone. This is no fence, so `Received` is still due.
    SenderFailed(TransferId, String),
    /// The receiver of an outgoing transfer gave up. `Sent` is still due.
    Withdrawn(TransferId),
    /// An incoming transfer or a load is over and fenced: nothing more can land in its pages.
    Received(TransferId, Result<Transferred, String>),
    /// An outgoing transfer was over at this time, and its pages are no longer read.
    Sent(TransferId, Result<Transferred, String>, Duration),
    /// Says for each key of a `Find` whether storage has it. The list may stop short.
    Found(TransferId, Vec<bool>),
    /// A copy to or from the host tier is over, and this many of its leading pages arrived.
    Copied(TransferId, usize),
    /// A write is over, and storage has this many of its leading pages.
    Saved(TransferId, usize),
    /// A touch is over, and storage lacks these pages.
    Touched(TransferId, Vec<PageName>),
    /// The worker is to stop: it refuses new jobs, and runs the others until routers move them or time is up.
    Drain,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Transferred {
    /// How many leading pages arrived whole.
    pub pages: usize,
    /// The bytes that went between workers.
    pub bytes: u64,
}
