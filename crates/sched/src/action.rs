//! What the core asks of its shell, which is the code around it that does the I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{PageId, PageName};
use baton_protocol::{AdapterId, Event, Outcome, Peer, Room};

use crate::grammar::MaskRequest;
use crate::ids::{Address, TransferId, WorkerJobId};
use crate::spec::JobSpec;

#[derive(Clone, Debug)]
pub enum WorkerAction {
    /// A job has begun, so the shell sets up what it keeps for it, such as its grammar's matcher.
    Started { job: WorkerJobId, spec: Arc<JobSpec>, received: Duration },
    /// The job's prompt is in place after phases of these lengths. Only traces need to know.
    Prefilled { job: WorkerJobId, queue: Duration, prefill: Duration, transfer: Duration },
    /// The job is over, so the shell lets go of what it keeps for it.
    Ended { job: WorkerJobId, spec: Arc<JobSpec>, outcome: Outcome, has_generated: bool },
    /// Advance the job's grammar for these choices, and answer with `Masks`.
    MakeMasks(WorkerJobId, Vec<MaskRequest>),
    /// Nothing uses this adapter any more, and no new job can.
    UnloadAdapter(AdapterId),

    /// Offer `pages` to the peer, and answer with `Received` once nothing more can land in them.
    Receive { transfer: TransferId, pages: Vec<PageId>, peer: Peer, offer: Offer },
    /// Send the transfer's next pages, which are final.
    Send { transfer: TransferId, pages: Vec<PageId> },
    /// The transfer has no more pages. Answer with `Sent` once the receiver has acknowledged them.
    Commit { transfer: TransferId },
    /// Stop a transfer in either direction, with a peer or with storage. Its answer is still due.
    Cancel { transfer: TransferId, reason: String },

    /// Ask storage which of these keys it has, and answer with `Found`. They could spare computing `tokens` tokens.
    Find { transfer: TransferId, names: Vec<PageName>, tokens: usize },
    /// Copy each pair's first page to its second, between the pool and the host tier, and answer with `Copied`. Here and
    /// in `Save`, the tier's pages are numbered after the pool's.
    Copy { transfer: TransferId, pages: Vec<(PageId, PageId)> },

    /// Read these pages from storage, and answer with `Received`. They spare computing `tokens` tokens.
    Load { transfer: TransferId, pages: Vec<(PageName, PageId)>, tokens: usize },
    /// Write these pages to storage, and answer with `Saved`.
    Save { transfer: TransferId, pages: Vec<(PageName, PageId)> },
    /// After the writes asked for so far, mark these entries in storage as used, in order. Answer with `Touched`.
    Touch { transfer: TransferId, names: Vec<PageName> },
}

/// One worker's offer of empty pages, for another to fill.
#[derive(Clone, Debug)]
pub struct Offer {
    pub wanted: Wanted,
    /// The receiver already holds the pages before this one.
    pub first_page: usize,
}

#[derive(Clone, Debug)]
pub enum Wanted {
    /// The KV that an export computes.
    Room(Room),
    /// As much of a prefix as the sender has cached. The names start at the sequence's first page.
    Prefix(Vec<PageName>),
}

/// Collects the actions for the shell and the events for routers, and numbers the transfers.
#[derive(Default)]
pub struct Outbox {
    actions: VecDeque<WorkerAction>,
    events: Vec<(Address, Event)>,
    last_transfer: u64,
}

impl Outbox {
    pub fn push(&mut self, action: WorkerAction) {
        self.actions.push_back(action);
    }

    pub fn next_action(&mut self) -> Option<WorkerAction> {
        self.actions.pop_front()
    }

    pub fn tell(&mut self, address: Address, event: Event) {
        self.events.push((address, event));
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<(Address, Event)> {
        std::mem::take(&mut self.events)
    }

    pub fn new_transfer(&mut self) -> TransferId {
        self.last_transfer += 1;
        TransferId(self.last_transfer)
    }
}
