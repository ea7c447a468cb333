//! One transfer, as its sender sees it.

use std::time::Instant;

use baton_kv::{PageId, PagePart, PartReader};

use crate::TransferError;
use crate::endpoint::{Destination, SendEndpoint, SendMark};
use crate::handshake::PeerLink;
use crate::pieces::{PieceDelivery, PieceLayout};
use crate::protocol::{PieceId, PutTargets, SenderMessage, Ticket};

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
    /// The part of the receiver's page that each slot is.
    target: PagePart,
    layout: PieceLayout,
    phase: SendPhase,
    /// This is `None` until the receiver grants the slots. Nothing is sent before that, since the ticket may have been
    /// cancelled.
    destination: Option<Destination>,
    /// The guards are held until the transfer ends, since UCX and the NIC read the pages in their own time.
    pages: PartReader,
    checksums: Vec<u64>,
    /// How many pieces have been handed to the endpoint.
    sent: usize,
    /// How many pieces the endpoint has finished with.
    settled: usize,
    /// A mark, and how many pieces are settled once it has passed.
    settling: Option<(SendMark, usize)>,
}

impl OutgoingTransfer {
    pub fn new(id: u64, transfer: u64, ticket: &Ticket, pages: PartReader, delivery: PieceDelivery) -> Self {
        Self {
            id,
            transfer,
            slots: ticket.slots,
            target: ticket.part,
            layout: PieceLayout::new(pages.part().bytes(), delivery),
            phase: SendPhase::Open,
            destination: None,
            pages,
            checksums: Vec::new(),
            sent: 0,
            settled: 0,
            settling: None,
        }
    }

    pub fn add(&mut self, pages: Vec<PageId>) -> Result<(), TransferError> {
        if !matches!(self.phase, SendPhase::Open) {
            return Err(TransferError::Invalid("pages were sent after the commit".into()));
        }
        if self.pages.slots() + pages.len() > self.slots {
            return Err(TransferError::Invalid(format!("more pages were sent than the {} offered", self.slots)));
        }
        Ok(pages.into_iter().try_for_each(|page| self.pages.push(page))?)
    }

    pub fn close(&mut self) {
        if matches!(self.phase, SendPhase::Open) {
            self.phase = SendPhase::Closing;
        }
    }

    pub fn grant(&mut self, targets: PutTargets) {
        self.destination.get_or_insert(Destination { part: self.target, targets });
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
        matches!(self.phase, SendPhase::Committed).then_some(self.pages.slots())
    }

    pub fn slot_bytes(&self) -> usize {
        self.target.bytes()
    }

    /// Drops the guards, and returns the transfer's id.
    pub fn end(self) -> u64 {
        self.id
    }

    /// The pieces of the pages added so far.
    fn pieces(&self) -> usize {
        self.pages.slots() * self.layout.pieces_per_slot()
    }

    /// Whether the next move is the receiver's, rather than the caller's.
    pub fn awaits_peer(&self) -> bool {
        self.destination.is_none() || !matches!(self.phase, SendPhase::Open) || self.settled < self.pieces()
    }

    /// Sends pieces while the endpoint takes them, counting them off `budget`.
    pub fn send(&mut self, link: &mut PeerLink<SendEndpoint>, budget: &mut usize) -> Result<(), TransferError> {
        let (Some(to), SendPhase::Open | SendPhase::Closing) = (&self.destination, &self.phase) else { return Ok(()) };
        let PeerLink { channel, end: endpoint, .. } = link;
        while *budget > 0 && self.sent < self.pieces() && endpoint.has_space(channel) {
            let piece = PieceId { transfer: self.transfer, index: self.sent as u32 };
            #[allow(unsafe_code)]
            // SAFETY: the pages are of the transport's memory. The link drops this transfer only once `settle` has seen
            // a later mark pass, or after the endpoint.
            let has_left = unsafe { endpoint.send(channel, piece, &self.pages, to)? };
            if !has_left {
                break;
            }
            self.sent += 1;
            *budget -= 1;
            // On the host a slot is checksummed right after its copy, which has brought it into the processor's cache.
            // A GPU takes all the slots that are waiting in one launch.
            if !self.pages.is_on_device() || self.sent == self.pieces() {
                let slots = self.checksums.len()..self.layout.slot_of(self.sent);
                self.checksums.extend(self.pages.checksums(slots).map_err(TransferError::device)?);
            }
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
                channel.queue(&SenderMessage::Placed { transfer, slots: self.layout.slot_of(pieces) });
            }
        }
        match &self.phase {
            SendPhase::Closing if self.destination.is_some() && self.sent == self.pieces() => {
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
