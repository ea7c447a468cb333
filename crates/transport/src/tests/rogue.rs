//! A sender that does exactly what a test says, over a real link, whatever the receiver answers.

use std::ops::Range;
use std::time::{Duration, Instant};

use baton_kv::{PageId, PartReader};

use super::node::{LONG, Node, POOL, Path, eventually};
use crate::TransferError;
use crate::endpoint::{Destination, SendEndpoint};
use crate::handshake::{PeerLink, dial};
use crate::pieces::PieceLayout;
use crate::protocol::{PieceId, PutTargets, ReceiverMessage, SenderMessage, Ticket};
use crate::wait::ThreadWaker;

/// The number of the transfer that it opens first.
pub const TRANSFER: u64 = 1;
pub const MARK: u8 = 66;

pub struct Rogue {
    pub link: PeerLink<SendEndpoint>,
    /// The transfer that it writes to and commits.
    pub transfer: u64,
    to: Destination,
    /// This comes after `link`, so that UCX has stopped reading when the guards are dropped.
    pages: PartReader,
    _node: Node,
}

impl Rogue {
    /// Returns once the ticket's slots are granted.
    pub fn open(path: Path, ticket: &[u8]) -> Self {
        let ticket = Ticket::parse(ticket).unwrap();
        let node = Node::sized(path, path.config(), MARK, ticket.part.bytes());
        let link = dial(&node.transport.table, &ThreadWaker::new().unwrap(), &ticket).unwrap();
        let mut pages = PartReader::new(&node.memory, ticket.part);
        (0..POOL).for_each(|page| pages.push(PageId(page)).unwrap());
        let to = Destination { part: ticket.part, targets: PutTargets::default() };
        let mut rogue = Self { link, pages, transfer: TRANSFER, to, _node: node };
        rogue.say(&SenderMessage::Open { transfer: TRANSFER, claim: ticket.claim });
        let ReceiverMessage::Grant { targets, .. } = rogue.hear() else { panic!("the ticket was refused") };
        rogue.to.targets = targets;
        rogue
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
        let per_page = PieceLayout::new(self.to.part.bytes(), self.link.end.delivery).pieces_per_slot() as u32;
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
            #[allow(unsafe_code)]
            // SAFETY: the guards are of this link's memory, and outlive the link.
            unsafe {
                endpoint.send(channel, PieceId { transfer: self.transfer, index }, &self.pages, &self.to)?;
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
        self.pages.checksums(0..slots as usize).unwrap()
    }

    pub fn commit(&mut self, checksums: Vec<u64>) {
        self.say(&SenderMessage::Commit { transfer: self.transfer, checksums });
    }
}
