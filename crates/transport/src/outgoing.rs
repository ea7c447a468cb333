//! One transfer, as its sender sees it.

use std::time::Instant;

use baton_kv::PageId;

use crate::TransferError;
use crate::checksum::checksum;
use crate::handshake::Link;
use crate::lane::{Lane, Mark};
use crate::loan::Loan;
use crate::protocol::{Piece, Request, Targets};

enum Phase {
    /// The caller may add pages.
    Open,
    /// The caller has committed; the commit leaves once every page has.
    Closing,
    /// Waiting for the receiver's verdict.
    Committed,
    /// Waiting until nothing reads the pages. Past the deadline the link is cut.
    Stopping { error: TransferError, deadline: Instant },
}

pub struct Outgoing {
    pub id: u64,
    /// Its number on the link.
    transfer: u64,
    slots: usize,
    phase: Phase,
    /// `None` until the receiver grants the slots. Nothing is sent before: the ticket may have been cancelled.
    targets: Option<Targets>,
    pages: Vec<PageId>,
    loan: Option<Loan>,
    checksums: Vec<u64>,
    /// Pieces handed to the lane.
    sent: usize,
    /// Pieces that the lane has finished with.
    settled: usize,
    /// When this mark passes, so many pieces are settled.
    settling: Option<(Mark, usize)>,
}

impl Outgoing {
    pub fn new(id: u64, transfer: u64, slots: usize, loan: Option<Loan>) -> Self {
        let (pages, checksums) = (Vec::new(), Vec::new());
        Self {
            id,
            transfer,
            slots,
            phase: Phase::Open,
            targets: None,
            pages,
            loan,
            checksums,
            sent: 0,
            settled: 0,
            settling: None,
        }
    }

    pub fn add(&mut self, pages: Vec<PageId>) -> Result<(), TransferError> {
        if !matches!(self.phase, Phase::Open) {
            return Err(TransferError::Invalid("pages were sent after the commit".into()));
        }
        if self.pages.len() + pages.len() > self.slots {
            return Err(TransferError::Invalid(format!("more pages were sent than the {} offered", self.slots)));
        }
        self.pages.extend(pages);
        Ok(())
    }

    pub fn close(&mut self) {
        if matches!(self.phase, Phase::Open) {
            self.phase = Phase::Closing;
        }
    }

    pub fn grant(&mut self, targets: Targets) {
        self.targets.get_or_insert(targets);
    }

    pub fn stop(&mut self, error: TransferError, deadline: Instant) {
        if self.stop_deadline().is_none() {
            self.phase = Phase::Stopping { error, deadline };
        }
    }

    pub fn stop_deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Stopping { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    /// The pages committed, once the commit has left.
    pub fn committed(&self) -> Option<usize> {
        matches!(self.phase, Phase::Committed).then_some(self.pages.len())
    }

    /// Gives back what the transfer borrowed from the GPU. Returns its id, and whether there was anything.
    pub fn end(self) -> (u64, bool) {
        (self.id, self.loan.is_some_and(|loan| !loan.is_empty()))
    }

    /// Whether the next move is the receiver's, rather than the caller's.
    pub fn awaits_peer(&self, lane: &Lane) -> bool {
        self.targets.is_none()
            || !matches!(self.phase, Phase::Open)
            || self.settled < self.pages.len() * lane.pages.pieces_per_page()
    }

    /// Sends pieces while the lane has room, counting them off `budget`.
    pub fn send(&mut self, link: &mut Link<Lane>, budget: &mut usize) -> Result<(), TransferError> {
        let (Some(targets), Phase::Open | Phase::Closing) = (&self.targets, &self.phase) else { return Ok(()) };
        let Link { channel, end: lane, .. } = link;
        while *budget > 0 && lane.has_room(channel) {
            let (slot, range) = lane.pages.locate(self.sent);
            let Some(&page) = self.pages.get(slot) else { break };
            let piece = Piece { transfer: self.transfer, index: self.sent as u32 };
            lane.send(channel, piece, page, self.loan.as_mut(), targets)?;
            if range.end == lane.pages.page_bytes() {
                // After the copy, which has brought the page into the cache.
                self.checksums.push(checksum(lane.pages.read(page)));
            }
            self.sent += 1;
            *budget -= 1;
        }
        Ok(())
    }

    /// Follows the lane, and commits or aborts when everything sent has settled. Returns the error of a transfer that
    /// has now stopped for good.
    pub fn settle(&mut self, link: &mut Link<Lane>) -> Result<Option<TransferError>, TransferError> {
        let Link { channel, end: lane, .. } = link;
        let transfer = self.transfer;
        while self.settled < self.sent {
            let (mark, pieces) = match self.settling {
                Some(settling) => settling,
                None => *self.settling.insert((lane.mark()?, self.sent)),
            };
            if !lane.has_passed(mark) {
                return Ok(None);
            }
            (self.settled, self.settling) = (pieces, None);
            if lane.is_one_sided() {
                channel.queue(&Request::Placed { transfer, slots: pieces / lane.pages.pieces_per_page() });
            }
        }
        match &self.phase {
            Phase::Closing
                if self.targets.is_some() && self.sent == self.pages.len() * lane.pages.pieces_per_page() =>
            {
                channel.queue(&Request::Commit { transfer, checksums: std::mem::take(&mut self.checksums) });
                self.phase = Phase::Committed;
            }
            Phase::Stopping { error, .. } => {
                channel.queue(&Request::Abort { transfer });
                return Ok(Some(error.clone()));
            }
            _ => {}
        }
        Ok(None)
    }
}
