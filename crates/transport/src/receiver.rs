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
use crate::paths::piece_limit;
use crate::pieces::Pages;
use crate::pinned::PinnedSlots;
use crate::protocol::{OfferClaim, PieceId, PutTargets, ReceiverMessage, SenderMessage};
use crate::table::{LinkCommand, LinkMailbox, TransferTable};
use crate::ucx::Medium;
use crate::{Moved, TransferError};

/// Reads between two looks at the mailbox.
const TURN: usize = 32;
/// Heartbeats within the time for which a sender bears silence.
const HEARTBEATS: u32 = 10;

pub fn run(table: &TransferTable, mailbox: &Arc<LinkMailbox>, socket: TcpStream) {
    let error = match answer(table, &mailbox.waker, socket) {
        Ok(PeerLink { channel, end: mut intake, path }) => {
            let medium = intake.as_ref().map(|(medium, _)| *medium);
            let pages = Pages::new(table.memory.arena.clone(), piece_limit(medium));
            let (transfers, stopping) = Default::default();
            let mut receiver =
                Receiver { table, mailbox, channel, path, medium, pages, transfers, stopping, arriving: None };
            let Err(error) = receiver.serve(&mut intake);
            // The fence for every transfer that is left, which must come before their loans end.
            drop(intake);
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

struct Receiver<'a> {
    table: &'a TransferTable,
    mailbox: &'a Arc<LinkMailbox>,
    channel: FrameChannel,
    path: Arc<str>,
    medium: Option<Medium>,
    pages: Pages,
    /// By their number on the link, with the caller's id.
    transfers: HashMap<u64, (u64, IncomingTransfer)>,
    stopping: HashMap<u64, UnfencedTransfer>,
    /// On tcp: the piece whose bytes come next, and how many of them have been read.
    arriving: Option<(PieceId, usize)>,
}

impl Receiver<'_> {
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
            // Buffers on the way can hold more than a slow link carries before the sender gives up.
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
                None => self.channel.receive()?.map(|request| self.handle(request)).transpose()?.is_some(),
            };
            if !more {
                return Ok(count > 0 || self.channel.is_midway() != was_midway);
            }
        }
        Ok(true)
    }

    fn handle(&mut self, request: SenderMessage) -> Result<(), TransferError> {
        match (request, self.medium) {
            (SenderMessage::Open { transfer, claim }, _) => self.open(transfer, &claim)?,
            (SenderMessage::Withdraw(claim), _) => {
                if self.table.claim(&claim, self.mailbox).is_some() {
                    self.table.finish(claim.offer, Err(abandoned()));
                }
            }
            (SenderMessage::Piece(piece), None) => self.arriving = Some((piece, 0)),
            (SenderMessage::Placed { transfer, slots }, Some(Medium::Verbs)) => {
                self.update(transfer, |incoming, pages| incoming.record_placed(slots, pages));
            }
            (SenderMessage::Commit { transfer, checksums }, medium) => self.update(transfer, |incoming, _| {
                incoming.commit(checksums)?;
                // Active messages take another way than the commit, which can overtake them.
                let ordered = matches!(medium, None | Some(Medium::Verbs));
                incoming.shortfall().filter(|_| ordered).map_or(Ok(()), Err)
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
        let pinned = device.and_then(|device| PinnedSlots::for_writing(device, &slots));
        let incoming = IncomingTransfer::new(slots, pinned, &self.pages);
        let targets = if self.medium == Some(Medium::Verbs) { incoming.targets() } else { PutTargets::default() };
        self.channel.queue(&ReceiverMessage::Grant { transfer, targets });
        self.transfers.insert(transfer, (claim.offer, incoming));
        Ok(())
    }

    /// Reads more of a piece straight into its page, or discards it if its transfer has ended meanwhile.
    fn read_piece(&mut self, piece: PieceId, done: usize) -> Result<bool, TransferError> {
        let index = piece.index as usize;
        let left = self.pages.locate(index).1.len() - done;
        let count = match self.transfers.get(&piece.transfer).map(|(_, it)| it.place_of(index, &self.pages)) {
            Some(Ok((page, range))) => self.channel.read_payload(&mut self.pages.write(page)[range][done..])?,
            Some(Err(error)) => {
                self.fail(piece.transfer, error);
                return Ok(true);
            }
            None => self.channel.read_payload(&mut vec![0; left.min(64 << 10)])?,
        };
        self.arriving = (count < left).then_some((piece, done + count));
        if count == left {
            self.update(piece.transfer, |incoming, pages| {
                incoming.record(index..index + 1, pages);
                Ok(())
            });
        }
        Ok(count > 0)
    }

    fn place_message(&mut self, piece: PieceId, bytes: &[u8]) {
        let index = piece.index as usize;
        self.update(piece.transfer, |incoming, pages| {
            let (page, range) = incoming.place_of(index, pages)?;
            if bytes.len() != range.len() {
                return Err(TransferError::Damaged(format!("a piece has {} bytes, not {}", bytes.len(), range.len())));
            }
            pages.write(page)[range].copy_from_slice(bytes);
            incoming.record(index..index + 1, pages);
            Ok(())
        });
    }

    /// Changes a transfer, unless it has ended, and ends it if that decides it.
    fn update(
        &mut self,
        transfer: u64,
        change: impl FnOnce(&mut IncomingTransfer, &mut Pages) -> Result<(), TransferError>,
    ) {
        let Some(&mut (id, ref mut incoming)) = self.transfers.get_mut(&transfer) else { return };
        match change(incoming, &mut self.pages).and_then(|()| incoming.verdict()) {
            Ok(None) => {}
            Ok(Some(pages)) => {
                let on_device = self.transfers.remove(&transfer).is_some_and(|(_, incoming)| incoming.succeed(pages));
                self.channel.queue(&ReceiverMessage::Done { transfer });
                self.table.finish(id, Ok(Moved::new(pages, &self.pages, &self.path, on_device)));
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

    /// For a transfer that is fenced. Its loan ends before the caller may reuse its pages.
    fn end(&self, id: u64, incoming: IncomingTransfer, error: TransferError) {
        drop(incoming);
        self.table.finish(id, Err(error));
    }
}

fn abandoned() -> TransferError {
    TransferError::Refused("the sender gave it up".into())
}
