//! The thread that sends to one receiver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_kv::PartReader;

use crate::endpoint::SendEndpoint;
use crate::handshake::{PeerLink, dial};
use crate::outgoing::OutgoingTransfer;
use crate::protocol::{ReceiverMessage, SenderMessage, Ticket};
use crate::table::{LinkCommand, LinkMailbox, TransferTable};
use crate::{Moved, TransferError};

/// The most pieces sent, or replies read, between two looks at the mailbox.
const TURN: usize = 16;
/// An unused link is closed after this long.
const IDLE_LIFE: Duration = Duration::from_secs(600);

pub fn run(table: &TransferTable, mailbox: &Arc<LinkMailbox>, first: &Ticket) {
    // The link is dropped before its transfers are announced as ended, and that is their fence.
    let ended = dial(table, &mailbox.waker, first).and_then(|link| {
        tracing::info!(peer = %first.address, path = %link.path, "sending pages");
        SendingLink { table, mailbox, link, transfers: BTreeMap::new(), last_number: 0, last_activity: Instant::now() }
            .serve()
    });
    match ended {
        Ok(()) => {}
        Err(TransferError::Link(reason)) => {
            table.link_ended(mailbox, &TransferError::Link(format!("{}: {reason}", first.address)));
        }
        Err(error) => table.link_ended(mailbox, &error),
    }
}

struct SendingLink<'a> {
    table: &'a TransferTable,
    mailbox: &'a Arc<LinkMailbox>,
    /// This must be dropped before `transfers`, since UCX may read their pages until then.
    link: PeerLink<SendEndpoint>,
    /// The transfers by their number on the link, so that the oldest is served first.
    transfers: BTreeMap<u64, OutgoingTransfer>,
    last_number: u64,
    /// When the peer last took or said something, or when we began to wait for it.
    last_activity: Instant,
}

impl SendingLink<'_> {
    /// Returns `Ok` when the link has retired for lack of use.
    fn serve(mut self) -> Result<(), TransferError> {
        let peer_timeout = self.table.config.peer_timeout;
        while !self.table.is_stopping() {
            let was_owed = self.is_owed();
            let commands = self.mailbox.take();
            let commanded = !commands.is_empty();
            for command in commands {
                self.apply(command);
            }
            let advanced = self.read_replies()? | self.link.end.progress()? | self.send()?;
            let wrote = self.link.channel.flush()?;

            let now = Instant::now();
            if advanced || (commanded && !was_owed) {
                self.last_activity = now;
            }
            let stop_deadline = self.transfers.values().filter_map(OutgoingTransfer::stop_deadline).min();
            if stop_deadline.is_some_and(|deadline| deadline <= now) {
                return Err(TransferError::silence(self.table.grace()));
            }
            if advanced || commanded || wrote {
                continue;
            }
            let owed = self.is_owed();
            let deadline = self.last_activity + if owed { peer_timeout } else { IDLE_LIFE };
            if deadline > now {
                let deadline = stop_deadline.map_or(deadline, |stop| stop.min(deadline));
                let PeerLink { channel, end: endpoint, .. } = &mut self.link;
                self.mailbox.waker.sleep_on_link(channel, endpoint.worker(), now - self.last_activity, Some(deadline));
            } else if owed {
                return Err(TransferError::silence(peer_timeout));
            } else if self.table.retire(self.mailbox) {
                return Ok(());
            } else {
                self.last_activity = now;
            }
        }
        Err(TransferError::Cancelled)
    }

    fn is_owed(&self) -> bool {
        self.transfers.values().any(OutgoingTransfer::awaits_peer)
    }

    fn apply(&mut self, command: LinkCommand) {
        let table = self.table;
        let deadline = Instant::now() + table.grace();
        match command {
            LinkCommand::Open { id, ticket, part } => {
                self.last_number += 1;
                self.link.channel.queue(&SenderMessage::Open { transfer: self.last_number, claim: ticket.claim });
                let pages = PartReader::new(&table.memory, part);
                let transfer = OutgoingTransfer::new(id, self.last_number, &ticket, pages, self.link.end.delivery);
                self.transfers.insert(self.last_number, transfer);
            }
            LinkCommand::Withdraw(claim) => self.link.channel.queue(&SenderMessage::Withdraw(claim)),
            LinkCommand::Send { id, pages } => self.with(id, |transfer| {
                if let Err(error) = transfer.add(pages) {
                    transfer.stop(error, deadline);
                }
            }),
            LinkCommand::Commit { id } => self.with(id, OutgoingTransfer::close),
            LinkCommand::Stop { id, error } => self.with(id, |transfer| transfer.stop(error, deadline)),
        }
    }

    fn with(&mut self, id: u64, change: impl FnOnce(&mut OutgoingTransfer)) {
        if let Some(transfer) = self.transfers.values_mut().find(|transfer| transfer.id == id) {
            change(transfer);
        }
    }

    /// Reads replies, and says whether there were any. Those about a transfer that has ended are expected, and ignored.
    fn read_replies(&mut self) -> Result<bool, TransferError> {
        for count in 0..TURN {
            match self.link.channel.receive()? {
                None => return Ok(count > 0),
                Some(ReceiverMessage::Grant { transfer, targets }) => {
                    if let Some(transfer) = self.transfers.get_mut(&transfer) {
                        transfer.grant(targets);
                    }
                }
                Some(ReceiverMessage::Reject { transfer, reason }) => {
                    if let Some(transfer) = self.transfers.get_mut(&transfer) {
                        let reason = reason.chars().filter(|letter| !letter.is_control()).take(200).collect();
                        transfer.stop(TransferError::Refused(reason), Instant::now() + self.table.grace());
                    }
                }
                Some(ReceiverMessage::Done { transfer }) => {
                    if let Some(pages) = self.transfers.get(&transfer).and_then(OutgoingTransfer::committed)
                        && let Some(done) = self.transfers.remove(&transfer)
                    {
                        let on_device = self.table.memory.device().is_some() && self.link.end.puts_from_pages();
                        let moved = Moved::new(pages, done.slot_bytes(), &self.link.path, on_device);
                        self.table.finish(done.end(), Ok(moved));
                    }
                }
                Some(_) => return Err(TransferError::out_of_turn()),
            }
        }
        Ok(true)
    }

    /// Moves every transfer on, and says whether a piece left.
    fn send(&mut self) -> Result<bool, TransferError> {
        let mut budget = TURN;
        let mut stopped = Vec::new();
        for (&number, transfer) in &mut self.transfers {
            transfer.send(&mut self.link, &mut budget)?;
            if let Some(error) = transfer.settle(&mut self.link)? {
                stopped.push((number, error));
            }
        }
        for (number, error) in stopped {
            if let Some(id) = self.transfers.remove(&number).map(OutgoingTransfer::end) {
                self.table.finish(id, Err(error));
            }
        }
        Ok(budget < TURN)
    }
}
