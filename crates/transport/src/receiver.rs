//! The thread that receives from one sender.
//!
//! Unless the sender puts, this thread places every byte, so forgetting a transfer fences it. With puts the fence is the sender's
//! `Abort`, or else the destruction of the link's UCX worker.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use crate::channel::FrameChannel;
use crate::handshake::{Intake, PeerLink, answer};
use crate::incoming::IncomingTransfer;
use crate::landing::LandingBuffer;
use crate::pieces::{PieceDelivery, PieceLayout};
use crate::protocol::{OfferClaim, PieceId, PutTargets, ReceiverMessage, SenderMessage};
use crate::table::{LinkCommand, LinkMailbox, TransferTable};
use crate::{Moved, TransferError};

/// The most reads between two looks at the mailbox.
const TURN: usize = 32;
/// How many heartbeats are sent within a sender's timeout.
const HEARTBEATS: u32 = 10;

pub fn run(table: &TransferTable, mailbox: &Arc<LinkMailbox>, socket: TcpStream) {
    let error = match answer(table, &mailbox.waker, socket) {
        Ok(PeerLink { channel, end: intake, path }) => {
            let delivery = intake.as_ref().map_or(PieceDelivery::Stream, |(delivery, _)| *delivery);
            let (transfers, stopping, landing) = Default::default();
            let mut receiver =
                ReceivingLink { table, mailbox, channel, path, delivery, transfers, stopping, landing, arriving: None };
            // Dropping the intake fences the transfers that are left. It is bound after them so that it is dropped before
            // their guards are, even in a panic.
            let mut intake = intake;
            let Err(error) = receiver.serve(&mut intake);
            error
        }
        Err(error) => error,
    };
    table.link_ended(mailbox, &error);
}

/// A transfer that has failed here while its sender may still be putting.
struct UnfencedTransfer {
    id: u64,
    error: TransferError,
    deadline: Instant,
    incoming: IncomingTransfer,
}

/// On tcp, the piece whose bytes come next.
#[derive(Clone, Copy)]
struct ArrivingPiece {
    piece: PieceId,
    length: usize,
    /// How many of its bytes have been read.
    done: usize,
}

struct ReceivingLink<'a> {
    table: &'a TransferTable,
    mailbox: &'a Arc<LinkMailbox>,
    channel: FrameChannel,
    path: Arc<str>,
    delivery: PieceDelivery,
    /// The transfers by their number on the link, each with the caller's id.
    transfers: HashMap<u64, (u64, IncomingTransfer)>,
    stopping: HashMap<u64, UnfencedTransfer>,
    landing: LandingBuffer,
    arriving: Option<ArrivingPiece>,
}

impl ReceivingLink<'_> {
    fn serve(&mut self, intake: &mut Intake) -> Result<std::convert::Infallible, TransferError> {
        let peer_timeout = self.table.config.peer_timeout;
        let mut worker = intake.as_mut().map(|(_, worker)| worker);
        let (mut heard, mut next_heartbeat) = (Instant::now(), Instant::now() + peer_timeout / HEARTBEATS);
        while !self.table.is_stopping() {
            for command in self.mailbox.take() {
                if let LinkCommand::Stop { id, error } = command
                    && let Some((&transfer, _)) = self.transfers.iter().find(|(_, (other, _))| *other == id)
                {
                    self.fail(transfer, error);
                }
            }
            let mut advanced = self.read()?;
            if let Some(worker) = &mut worker {
                advanced |= worker.progress(|header, bytes| self.place_message(PieceId::from_header(header), bytes));
            }
            // Nothing more has come, so there is no reason to keep pieces from their pages.
            if !advanced && self.arriving.is_none() {
                advanced = self.unload();
            }
            let now = Instant::now();
            // Buffers on the way can hold more than a slow link carries within the timeout, so the sender must hear of
            // progress.
            if advanced && now >= next_heartbeat {
                self.channel.queue(&ReceiverMessage::HEARTBEAT);
                next_heartbeat = now + peer_timeout / HEARTBEATS;
            }
            self.channel.flush()?;

            let stop_deadline = self.stopping.values().map(|stopping| stopping.deadline).min();
            if stop_deadline.is_some_and(|deadline| deadline <= now) {
                return Err(TransferError::silence(self.table.grace()));
            }
            if advanced {
                heard = now;
                continue;
            }
            let shortfall = self.transfers.iter().find_map(|(&number, (_, it))| Some((number, it.shortfall()?)));
            let owed = shortfall.is_some() || self.arriving.is_some() || self.channel.is_midway();
            let deadline = owed.then_some(heard + peer_timeout);
            if deadline.is_some_and(|deadline| deadline <= now) {
                let (transfer, error) = shortfall.ok_or_else(|| TransferError::silence(peer_timeout))?;
                self.fail(transfer, error);
                continue;
            }
            let deadline = deadline.into_iter().chain(stop_deadline).min();
            self.mailbox.waker.sleep_on_link(&self.channel, worker.as_deref_mut(), now - heard, deadline);
        }
        Err(TransferError::Cancelled)
    }

    /// Reads from the control connection, and says whether it had anything.
    fn read(&mut self) -> Result<bool, TransferError> {
        let was_midway = self.channel.is_midway();
        for count in 0..TURN {
            let more = match self.arriving {
                Some(arriving) => self.read_piece(arriving)?,
                None => match self.channel.receive()? {
                    Some(message) => {
                        self.handle(message)?;
                        true
                    }
                    None => false,
                },
            };
            if !more {
                return Ok(count > 0 || self.channel.is_midway() != was_midway);
            }
        }
        Ok(true)
    }

    fn handle(&mut self, message: SenderMessage) -> Result<(), TransferError> {
        match (message, self.delivery) {
            (SenderMessage::Open { transfer, claim }, _) => self.open(transfer, &claim)?,
            (SenderMessage::Withdraw(claim), _) => {
                if self.table.claim(&claim, self.mailbox).is_some() {
                    self.table.finish(claim.offer, Err(abandoned()));
                }
            }
            (SenderMessage::Piece(piece), PieceDelivery::Stream) => {
                let layout = PieceLayout::new(self.table.page_bytes(), PieceDelivery::Stream);
                self.begin_piece(piece, layout.bytes_of(piece.index as usize).len());
            }
            (SenderMessage::SizedPiece(piece, length @ 1..), PieceDelivery::Stream) => {
                self.begin_piece(piece, length as usize)
            }
            (SenderMessage::Placed { transfer, slots }, PieceDelivery::Puts) => {
                self.update(transfer, |incoming| incoming.record_placed(slots));
            }
            (SenderMessage::Commit { transfer, checksums }, delivery) => {
                self.unload();
                self.update(transfer, |incoming| {
                    incoming.commit(checksums)?;
                    // Active messages take another way than the commit, which can overtake them.
                    match incoming.shortfall() {
                        Some(error) if !matches!(delivery, PieceDelivery::Messages(_)) => Err(error),
                        _ => Ok(()),
                    }
                });
            }
            (SenderMessage::Abort { transfer }, _) => {
                if let Some((id, incoming)) = self.transfers.remove(&transfer) {
                    self.end(id, incoming, abandoned());
                } else if let Some(UnfencedTransfer { id, error, incoming, .. }) = self.stopping.remove(&transfer) {
                    self.end(id, incoming, error);
                }
            }
            _ => return Err(TransferError::out_of_turn()),
        }
        Ok(())
    }

    fn open(&mut self, transfer: u64, claim: &OfferClaim) -> Result<(), TransferError> {
        if self.transfers.contains_key(&transfer) || self.stopping.contains_key(&transfer) {
            return Err(TransferError::out_of_turn());
        }
        // A sender that uses a number again must not find the pieces of its earlier transfer waiting.
        self.unload();
        let Some(slots) = self.table.claim(claim, self.mailbox) else {
            self.channel.queue(&ReceiverMessage::Reject {
                transfer,
                reason: "the ticket is unknown, used or cancelled".into(),
            });
            return Ok(());
        };
        let incoming = IncomingTransfer::new(slots, self.delivery);
        let targets = if self.delivery == PieceDelivery::Puts { incoming.targets() } else { PutTargets::default() };
        self.channel.queue(&ReceiverMessage::Grant { transfer, targets });
        self.transfers.insert(transfer, (claim.offer, incoming));
        Ok(())
    }

    /// Makes room for a piece, and fails its transfer unless the piece is due.
    fn admit(&mut self, piece: PieceId, length: usize) {
        if !self.landing.takes(piece) {
            self.unload();
        }
        self.update(piece.transfer, |incoming| incoming.expect(piece.index as usize, length));
    }

    fn begin_piece(&mut self, piece: PieceId, length: usize) {
        self.admit(piece, length);
        self.arriving = Some(ArrivingPiece { piece, length, done: 0 });
    }

    /// Reads more of a piece, if possible straight into its page. It is discarded if its transfer has ended.
    fn read_piece(&mut self, ArrivingPiece { piece, length, done }: ArrivingPiece) -> Result<bool, TransferError> {
        let (index, left) = (piece.index as usize, length - done);
        let place = self.transfers.get_mut(&piece.transfer).map(|(_, incoming)| incoming.place_of(index));
        let is_buffered = matches!(place, Some(None));
        let count = match place {
            Some(Some(place)) => self.channel.read_payload(&mut place[done..])?,
            Some(None) => self.channel.read_payload(&mut self.landing.space(length)[done..])?,
            None => self.channel.read_payload(&mut vec![0; left.min(64 << 10)])?,
        };
        self.arriving = (count < left).then_some(ArrivingPiece { piece, length, done: done + count });
        if count == left && is_buffered {
            self.landing.add(piece, length);
        } else if count == left {
            self.update(piece.transfer, |incoming| incoming.record(index..index + 1));
        }
        Ok(count > 0)
    }

    fn place_message(&mut self, piece: PieceId, bytes: &[u8]) {
        self.admit(piece, bytes.len());
        if self.table.memory.device().is_none() {
            let index = piece.index as usize;
            self.update(piece.transfer, |incoming| incoming.write(index..index + 1, bytes));
        } else if self.transfers.contains_key(&piece.transfer) {
            self.landing.space(bytes.len()).copy_from_slice(bytes);
            self.landing.add(piece, bytes.len());
        }
    }

    /// Copies the pieces in the landing buffer to their pages, and says whether there were any.
    fn unload(&mut self) -> bool {
        let Some((transfer, pieces, bytes)) = self.landing.empty() else { return false };
        if let Some((_, incoming)) = self.transfers.get_mut(&transfer) {
            let written = incoming.write(pieces, bytes);
            self.update(transfer, |_| written);
        }
        true
    }

    /// Applies `change` to a transfer that has not ended, and ends the transfer if it is now complete or has failed.
    fn update(&mut self, transfer: u64, change: impl FnOnce(&mut IncomingTransfer) -> Result<(), TransferError>) {
        let Some(&mut (id, ref mut incoming)) = self.transfers.get_mut(&transfer) else { return };
        match change(incoming).and_then(|()| incoming.verdict()) {
            Ok(None) => {}
            Ok(Some(pages)) => {
                let on_device = self.delivery == PieceDelivery::Puts && self.table.memory.device().is_some();
                let moved = Moved::new(pages, incoming.slot_bytes(), &self.path, on_device);
                self.transfers.remove(&transfer);
                self.channel.queue(&ReceiverMessage::Done { transfer });
                self.table.finish(id, Ok(moved));
            }
            Err(error) => self.fail(transfer, error),
        }
    }

    fn fail(&mut self, transfer: u64, error: TransferError) {
        let Some((id, incoming)) = self.transfers.remove(&transfer) else { return };
        self.channel.queue(&ReceiverMessage::Reject { transfer, reason: error.to_string() });
        if self.delivery == PieceDelivery::Puts {
            let deadline = Instant::now() + self.table.grace();
            self.stopping.insert(transfer, UnfencedTransfer { id, error, deadline, incoming });
        } else {
            self.end(id, incoming, error);
        }
    }

    /// Ends a transfer that is fenced. Its guards are dropped before the caller may reuse its pages.
    fn end(&self, id: u64, incoming: IncomingTransfer, error: TransferError) {
        drop(incoming);
        self.table.finish(id, Err(error));
    }
}

fn abandoned() -> TransferError {
    TransferError::Refused("the sender gave it up".into())
}
