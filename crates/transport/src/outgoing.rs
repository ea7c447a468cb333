//! One transfer, as its sender sees it.

use std::sync::Arc;
use std::time::Instant;

use baton_kv::{Arena, PageId, PageReadGuard};

use crate::TransferError;
use crate::checksum::checksum;
use crate::endpoint::{SendEndpoint, SendMark};
use crate::handshake::PeerLink;
use crate::pinned::PinnedSlots;
use crate::protocol::{PieceId, PutTargets, SenderMessage};

enum SendPhase {
    /// The caller may add pages.
    Open,
    /// The caller has committed; the commit leaves once every page has.
    Closing,
    /// The commit has left, and the receiver has yet to answer.
    Committed,
    /// The transfer has failed, and waits until nothing reads its pages. Past the deadline the link is cut.
    Stopping { error: TransferError, deadline: Instant },
}

pub struct OutgoingTransfer {
    pub id: u64,
    /// The transfer's number on the link.
    transfer: u64,
    slots: usize,
    phase: SendPhase,
    /// This is `None` until the receiver grants the slots. Nothing is sent before that, since the ticket may have been
    /// cancelled.
    targets: Option<PutTargets>,
    /// The guards are held until the transfer ends, since UCX and the NIC read the pages in their own time.
    pages: Vec<PageReadGuard>,
    pinned: Option<PinnedSlots>,
    checksums: Vec<u64>,
    /// How many pieces have been handed to the endpoint.
    sent: usize,
    /// How many pieces the endpoint has finished with.
    settled: usize,
    /// A mark, and how many pieces are settled once it has passed.
    settling: Option<(SendMark, usize)>,
}

impl OutgoingTransfer {
    pub fn new(id: u64, transfer: u64, slots: usize, pinned: Option<PinnedSlots>) -> Self {
        let (pages, checksums) = (Vec::new(), Vec::new());
        Self {
            id,
            transfer,
            slots,
            phase: SendPhase::Open,
            targets: None,
            pages,
            pinned,
            checksums,
            sent: 0,
            settled: 0,
            settling: None,
        }
    }

    pub fn add(&mut self, arena: &Arc<Arena>, pages: Vec<PageId>) -> Result<(), TransferError> {
        if !matches!(self.phase, SendPhase::Open) {
            return Err(TransferError::Invalid("pages were sent after the commit".into()));
        }
        if self.pages.len() + pages.len() > self.slots {
            return Err(TransferError::Invalid(format!("more pages were sent than the {} offered", self.slots)));
        }
        for page in pages {
            self.pages.push(arena.read(page)?);
        }
        Ok(())
    }

    pub fn close(&mut self) {
        if matches!(self.phase, SendPhase::Open) {
            self.phase = SendPhase::Closing;
        }
    }

    pub fn grant(&mut self, targets: PutTargets) {
        self.targets.get_or_insert(targets);
    }

    pub fn stop(&mut self, error: TransferError, deadline: Instant) {
        if self.stop_deadline().is_none() {
            self.phase = SendPhase::Stopping { error, deadline };
        }
    }

    pub fn stop_deadline(&self) -> Option<Instant> {
        match self.phase {
            SendPhase::Stopping { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    /// The pages committed, once the commit has left.
    pub fn committed(&self) -> Option<usize> {
        matches!(self.phase, SendPhase::Committed).then_some(self.pages.len())
    }

    /// Drops the guards and pins. Returns the transfer's id, and whether any page left straight from the GPU.
    pub fn end(self) -> (u64, bool) {
        (self.id, self.pinned.is_some_and(|pinned| !pinned.is_empty()))
    }

    /// Whether the next move is the receiver's, rather than the caller's.
    pub fn awaits_peer(&self, endpoint: &SendEndpoint) -> bool {
        self.targets.is_none()
            || !matches!(self.phase, SendPhase::Open)
            || self.settled < self.pages.len() * endpoint.layout.pieces_per_page()
    }

    /// Sends pieces while the endpoint takes them, counting them off `budget`.
    pub fn send(&mut self, link: &mut PeerLink<SendEndpoint>, budget: &mut usize) -> Result<(), TransferError> {
        let (Some(targets), SendPhase::Open | SendPhase::Closing) = (&self.targets, &self.phase) else { return Ok(()) };
        let PeerLink { channel, end: endpoint, .. } = link;
        while *budget > 0 && endpoint.has_space(channel) {
            let (slot, range) = endpoint.layout.locate(self.sent);
            let Some(page) = self.pages.get(slot) else { break };
            let piece = PieceId { transfer: self.transfer, index: self.sent as u32 };
            #[allow(unsafe_code)]
            // SAFETY: the guard is of the transport's arena. The link drops this transfer only once `settle` has seen a
            // later mark pass, or after the endpoint.
            unsafe {
                endpoint.send(channel, piece, page, self.pinned.as_mut(), targets)?;
            }
            if range.end == endpoint.layout.page_bytes() {
                // The checksum comes after the copy, which has brought the page into the processor's cache.
                self.checksums.push(checksum(page));
            }
            self.sent += 1;
            *budget -= 1;
        }
        Ok(())
    }

    /// Notes what the endpoint has finished with, and commits or aborts once that is everything. Returns the error of a
    /// transfer that has now stopped for good.
    pub fn settle(&mut self, link: &mut PeerLink<SendEndpoint>) -> Result<Option<TransferError>, TransferError> {
        let PeerLink { channel, end: endpoint, .. } = link;
        let transfer = self.transfer;
        while self.settled < self.sent {
            let (mark, pieces) = match self.settling {
                Some(settling) => settling,
                None => *self.settling.insert((endpoint.mark()?, self.sent)),
            };
            if !endpoint.has_passed(mark) {
                return Ok(None);
            }
            (self.settled, self.settling) = (pieces, None);
            if endpoint.is_one_sided() {
                channel.queue(&SenderMessage::Placed { transfer, slots: pieces / endpoint.layout.pieces_per_page() });
            }
        }
        match &self.phase {
            SendPhase::Closing
                if self.targets.is_some() && self.sent == self.pages.len() * endpoint.layout.pieces_per_page() =>
            {
                channel.queue(&SenderMessage::Commit { transfer, checksums: std::mem::take(&mut self.checksums) });
                self.phase = SendPhase::Committed;
            }
            SendPhase::Stopping { error, .. } => {
                channel.queue(&SenderMessage::Abort { transfer });
                return Ok(Some(error.clone()));
            }
            _ => {}
        }
        Ok(None)
    }
}
