//! The thread that receives from one sender.
//!
//! Except on verbs this thread places every byte, so forgetting a transfer fences it. On verbs the fence is the sender's
//! `Abort`, or else the destruction of the link's UCX worker.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use crate::channel::FrameChannel;
use crate::handshake::{Intake, PeerLink, answer};
use crate::incoming::IncomingTransfer;

use crate::pieces::PieceLayout;
use crate::pinned::PinnedSlots;
use crate::protocol::{OfferClaim, PieceId, PutTargets, ReceiverMessage, SenderMessage};
use crate::table::{LinkCommand, LinkMailbox, TransferTable};
use crate::ucx::Medium;
use crate::{Moved, TransferError};

/// The most reads between two looks at the mailbox.
const TURN: usize = 32;
/// How many heartbeats are sent within a sender's timeout.
const HEARTBEATS: u32 = 10;

pub fn run(table: &TransferTable, mailbox: &Arc<LinkMailbox>, socket: TcpStream) {
    let error = match answer(table, &mailbox.waker, socket) {
        Ok(PeerLink { channel, end: intake, path }) => {
            let medium = intake.as_ref().map(|(medium, _)| *medium);
            let layout = PieceLayout::new(table.page_bytes(), medium);
            let (transfers, stopping) = Default::default();
            let mut receiver =
                ReceivingLink { table, mailbox, channel, path, medium, layout, transfers, stopping, arriving: None };
            // Dropping the intake fences the transfers that are left. It is bound after them so that it is dropped before
            // their guards and pinned slots are, even in a panic.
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

struct ReceivingLink<'a> {
    table: &'a TransferTable,
    mailbox: &'a Arc<LinkMailbox>,
    channel: FrameChannel,
    path: Arc<str>,
    medium: Option<Medium>,
    layout: PieceLayout,
    /// The transfers by their number on the link, each with the caller's id.
    transfers: HashMap<u64, (u64, IncomingTransfer)>,
    stopping: HashMap<u64, UnfencedTransfer>,
    /// On tcp, the piece whose bytes come next and how many of them have been read.
    arriving: Option<(PieceId, usize)>,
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
                Some((piece, done)) => self.read_piece(piece, done)?,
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
        match (message, self.medium) {
            (SenderMessage::Open { transfer, claim }, _) => self.open(transfer, &claim)?,
            (SenderMessage::Withdraw(claim), _) => {
                if self.table.claim(&claim, self.mailbox).is_some() {
                    self.table.finish(claim.offer, Err(abandoned()));
                }
            }
            (SenderMessage::Piece(piece), None) => self.arriving = Some((piece, 0)),
            (SenderMessage::Placed { transfer, slots }, Some(Medium::Verbs)) => {
                self.update(transfer, |incoming| incoming.record_placed(slots));
            }
            (SenderMessage::Commit { transfer, checksums }, medium) => self.update(transfer, |incoming| {
                incoming.commit(checksums)?;
                // Active messages take another way than the commit, which can overtake them.
                let ordered = matches!(medium, None | Some(Medium::Verbs));
                match incoming.shortfall() {
                    Some(error) if ordered => Err(error),
                    _ => Ok(()),
                }
            }),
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
        let Some(slots) = self.table.claim(claim, self.mailbox) else {
            self.channel.queue(&ReceiverMessage::Reject {
                transfer,
                reason: "the ticket is unknown, used or cancelled".into(),
            });
            return Ok(());
        };
        let device = self.medium.and_then(|medium| self.table.paths().context(medium)?.device());
        let pinned = device.and_then(|device| PinnedSlots::for_writing(device, slots.pages()));
        let incoming = IncomingTransfer::new(self.layout, slots, pinned);
        let targets = if self.medium == Some(Medium::Verbs) { incoming.targets() } else { PutTargets::default() };
        self.channel.queue(&ReceiverMessage::Grant { transfer, targets });
        self.transfers.insert(transfer, (claim.offer, incoming));
        Ok(())
    }

    /// Reads more of a piece straight into its page, or discards it if its transfer has ended meanwhile.
    fn read_piece(&mut self, piece: PieceId, done: usize) -> Result<bool, TransferError> {
        let index = piece.index as usize;
        let left = self.layout.locate(index).1.len() - done;
        let count = match self.transfers.get_mut(&piece.transfer).map(|(_, incoming)| incoming.place_of(index)) {
            Some(Ok(place)) => self.channel.read_payload(&mut place[done..])?,
            Some(Err(error)) => {
                self.fail(piece.transfer, error);
                return Ok(true);
            }
            None => self.channel.read_payload(&mut vec![0; left.min(64 << 10)])?,
        };
        self.arriving = (count < left).then_some((piece, done + count));
        if count == left {
            self.update(piece.transfer, |incoming| {
                incoming.record(index..index + 1);
                Ok(())
            });
        }
        Ok(count > 0)
    }

    fn place_message(&mut self, piece: PieceId, bytes: &[u8]) {
        let index = piece.index as usize;
        self.update(piece.transfer, |incoming| {
            let place = incoming.place_of(index)?;
            if bytes.len() != place.len() {
                return Err(TransferError::Damaged(format!("a piece has {} bytes, not {}", bytes.len(), place.len())));
            }
            place.copy_from_slice(bytes);
            incoming.record(index..index + 1);
            Ok(())
        });
    }

    /// Applies `change` to a transfer that has not ended, and ends the transfer if it is now complete or has failed.
    fn update(&mut self, transfer: u64, change: impl FnOnce(&mut IncomingTransfer) -> Result<(), TransferError>) {
        let Some(&mut (id, ref mut incoming)) = self.transfers.get_mut(&transfer) else { return };
        match change(incoming).and_then(|()| incoming.verdict()) {
            Ok(None) => {}
            Ok(Some(pages)) => {
                let on_device = self.transfers.remove(&transfer).is_some_and(|(_, incoming)| incoming.succeed(pages));
                self.channel.queue(&ReceiverMessage::Done { transfer });
                self.table.finish(id, Ok(Moved::new(pages, self.layout.page_bytes(), &self.path, on_device)));
            }
            Err(error) => self.fail(transfer, error),
        }
    }

    fn fail(&mut self, transfer: u64, error: TransferError) {
        let Some((id, incoming)) = self.transfers.remove(&transfer) else { return };
        self.channel.queue(&ReceiverMessage::Reject { transfer, reason: error.to_string() });
        if self.medium == Some(Medium::Verbs) {
            let deadline = Instant::now() + self.table.grace();
            self.stopping.insert(transfer, UnfencedTransfer { id, error, deadline, incoming });
        } else {
            self.end(id, incoming, error);
        }
    }

    /// Ends a transfer that is fenced. Its guards and pins are dropped before the caller may reuse its pages.
    fn end(&self, id: u64, incoming: IncomingTransfer, error: TransferError) {
        drop(incoming);
        self.table.finish(id, Err(error));
    }
}

fn abandoned() -> TransferError {
    TransferError::Refused("the sender gave it up".into())
}
