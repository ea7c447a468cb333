//! A sender that does exactly what a test says, over a real link, whatever the receiver answers.

use std::ops::Range;
use std::time::{Duration, Instant};

use baton_kv::{PageId, PageReadGuard};

use super::node::{LONG, Node, POOL, Path, eventually};
use crate::TransferError;
use crate::checksum::checksum;
use crate::endpoint::SendEndpoint;
use crate::handshake::{PeerLink, dial};
use crate::protocol::{PieceId, PutTargets, ReceiverMessage, SenderMessage, Ticket};
use crate::wait::ThreadWaker;

/// The number of the transfer that it opens first.
pub const TRANSFER: u64 = 1;
pub const MARK: u8 = 66;

pub struct Rogue {
    pub link: PeerLink<SendEndpoint>,
    /// The transfer that it writes to and commits.
    pub transfer: u64,
    targets: PutTargets,
    /// This comes after `link`, so that UCX has stopped reading when the guards are dropped.
    pages: Vec<PageReadGuard>,
    _node: Node,
}

impl Rogue {
    /// Returns once the ticket's slots are granted.
    pub fn open(path: Path, ticket: &[u8]) -> Self {
        let ticket = Ticket::parse(ticket).unwrap();
        let node = Node::sized(path, path.config(), MARK, ticket.page_bytes);
        let link = dial(&node.transport.table, &ThreadWaker::new().unwrap(), &ticket).unwrap();
        let pages = (0..POOL).map(|page| node.arena.read(PageId(page)).unwrap()).collect();
        let mut rogue = Self { link, pages, transfer: TRANSFER, targets: PutTargets::default(), _node: node };
        rogue.say(&SenderMessage::Open { transfer: TRANSFER, claim: ticket.claim });
        let ReceiverMessage::Grant { targets, .. } = rogue.hear() else { panic!("the ticket was refused") };
        Self { targets, ..rogue }
    }

    pub fn say(&mut self, request: &SenderMessage) {
        self.link.channel.queue(request);
        self.drain();
    }

    /// Writes what is queued, unless the receiver has hung up.
    pub fn drain(&mut self) {
        let channel = &mut self.link.channel;
        eventually("the receiver reads", || channel.flush().is_err() || !channel.has_backlog());
    }

    pub fn hear(&mut self) -> ReceiverMessage {
        let mut reply = None;
        eventually("a reply", || {
            reply = self.link.channel.receive().unwrap().filter(|reply| *reply != ReceiverMessage::HEARTBEAT);
            reply.is_some()
        });
        reply.unwrap()
    }

    /// The pieces of these slots.
    pub fn pieces(&self, slots: Range<u32>) -> Range<u32> {
        let per_page = self.link.end.layout.pieces_per_page() as u32;
        slots.start * per_page..slots.end * per_page
    }

    /// Sends pieces of its own pages, slot `n` from page `n`, and waits until they have left.
    pub fn write(&mut self, pieces: impl IntoIterator<Item = u32>) -> Result<(), TransferError> {
        self.write_within(LONG / 2, pieces)
    }

    pub fn write_within(
        &mut self,
        limit: Duration,
        pieces: impl IntoIterator<Item = u32>,
    ) -> Result<(), TransferError> {
        let started = Instant::now();
        let PeerLink { channel, end: endpoint, .. } = &mut self.link;
        for index in pieces {
            let page = &self.pages[endpoint.layout.locate(index as usize).0];
            #[allow(unsafe_code)]
            // SAFETY: the guards are of this link's arena, and outlive the link.
            unsafe {
                endpoint.send(channel, PieceId { transfer: self.transfer, index }, page, None, &self.targets)?;
            }
        }
        let mark = endpoint.mark()?;
        let mut outcome = Ok(false);
        eventually("the pieces leave", || {
            outcome = channel.flush().map_err(Into::into).and_then(|_| endpoint.progress());
            if started.elapsed() > limit {
                outcome = Err(TransferError::silence(limit));
            }
            outcome.is_err() || (endpoint.has_passed(mark) && !channel.has_backlog())
        });
        outcome.map(drop)
    }

    /// On verbs, claims to have written this many slots.
    pub fn report(&mut self, slots: usize) {
        if self.link.end.is_one_sided() {
            self.say(&SenderMessage::Placed { transfer: self.transfer, slots });
        }
    }

    pub fn checksums(&self, slots: u32) -> Vec<u64> {
        (0..slots).map(|page| checksum(&self.pages[page as usize])).collect()
    }

    pub fn commit(&mut self, checksums: Vec<u64>) {
        self.say(&SenderMessage::Commit { transfer: self.transfer, checksums });
    }
}
