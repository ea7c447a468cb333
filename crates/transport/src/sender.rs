//! The thread that sends to one receiver.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::handshake::{Link, dial};
use crate::hub::{Command, Hub, Mailbox};
use crate::lane::Lane;
use crate::outgoing::Outgoing;
use crate::protocol::{Reply, Request, Ticket};
use crate::{Moved, TransferError};

/// Pieces sent, or replies read, between two looks at the mailbox.
const TURN: usize = 16;
/// An unused link is closed after this long.
const IDLE_LIFE: Duration = Duration::from_secs(600);

pub fn run(hub: &Hub, mailbox: &Arc<Mailbox>, first: &Ticket) {
    // The sender is dropped before its transfers end, and that is their fence.
    let ended = dial(hub, &mailbox.bell, first).and_then(|link| {
        tracing::info!(peer = %first.address, path = %link.path, "sending pages");
        Sender { hub, mailbox, link, transfers: BTreeMap::new(), numbered: 0, stirred: Instant::now() }.serve()
    });
    match ended {
        Ok(()) => {}
        Err(TransferError::Link(reason)) => {
            hub.link_ended(mailbox, &TransferError::Link(format!("{}: {reason}", first.address)));
        }
        Err(error) => hub.link_ended(mailbox, &error),
    }
}

struct Sender<'a> {
    hub: &'a Hub,
    mailbox: &'a Arc<Mailbox>,
    /// Dropped before the transfers, whose loans it may still read.
    link: Link<Lane>,
    /// By their number on the link, so the oldest is served first.
    transfers: BTreeMap<u64, Outgoing>,
    numbered: u64,
    /// When the peer last took or said something, or began to owe us that.
    stirred: Instant,
}

impl Sender<'_> {
    /// Returns `Ok` when the link has retired for lack of use.
    fn serve(mut self) -> Result<(), TransferError> {
        let patience = self.hub.config.patience;
        while !self.hub.is_stopping() {
            let was_owed = self.is_owed();
            let commands = self.mailbox.take();
            let commanded = !commands.is_empty();
            commands.into_iter().for_each(|command| self.obey(command));
            let advanced = self.read_replies()? | self.link.end.progress()? | self.send()?;
            let wrote = self.link.channel.flush()?;

            let now = Instant::now();
            if advanced || (commanded && !was_owed) {
                self.stirred = now;
            }
            let stop_deadline = self.transfers.values().filter_map(Outgoing::stop_deadline).min();
            if stop_deadline.is_some_and(|deadline| deadline <= now) {
                return Err(TransferError::silence(self.hub.grace()));
            }
            if advanced || commanded || wrote {
                continue;
            }
            let owed = self.is_owed();
            let deadline = self.stirred + if owed { patience } else { IDLE_LIFE };
            if deadline > now {
                let deadline = stop_deadline.map_or(deadline, |stop| stop.min(deadline));
                let Link { channel, end: lane, .. } = &mut self.link;
                self.mailbox.bell.sleep_on_link(channel, lane.worker(), now - self.stirred, Some(deadline));
            } else if owed {
                return Err(TransferError::silence(patience));
            } else if self.hub.retire(self.mailbox) {
                return Ok(());
            } else {
                self.stirred = now;
            }
        }
        Err(TransferError::Cancelled)
    }

    fn is_owed(&self) -> bool {
        self.transfers.values().any(|transfer| transfer.awaits_peer(&self.link.end))
    }

    fn obey(&mut self, command: Command) {
        let deadline = Instant::now() + self.hub.grace();
        match command {
            Command::Open { id, ticket } => {
                self.numbered += 1;
                self.link.channel.queue(&Request::Open { transfer: self.numbered, claim: ticket.claim });
                let transfer = Outgoing::new(id, self.numbered, ticket.slots, self.link.end.loan());
                self.transfers.insert(self.numbered, transfer);
            }
            Command::Withdraw(claim) => self.link.channel.queue(&Request::Withdraw(claim)),
            Command::Send { id, pages } => self.with(id, |transfer| {
                if let Err(error) = transfer.add(pages) {
                    transfer.stop(error, deadline);
                }
            }),
            Command::Commit { id } => self.with(id, Outgoing::close),
            Command::Stop { id, error } => self.with(id, |transfer| transfer.stop(error, deadline)),
        }
    }

    fn with(&mut self, id: u64, change: impl FnOnce(&mut Outgoing)) {
        if let Some(transfer) = self.transfers.values_mut().find(|transfer| transfer.id == id) {
            change(transfer);
        }
    }

    /// Says whether there were any. Replies about a transfer that has ended are expected, and ignored.
    fn read_replies(&mut self) -> Result<bool, TransferError> {
        for count in 0..TURN {
            match self.link.channel.receive()? {
                None => return Ok(count > 0),
                Some(Reply::Grant { transfer, targets }) => {
                    if let Some(transfer) = self.transfers.get_mut(&transfer) {
                        transfer.grant(targets);
                    }
                }
                Some(Reply::Reject { transfer, reason }) => {
                    if let Some(transfer) = self.transfers.get_mut(&transfer) {
                        let reason = reason.chars().filter(|letter| !letter.is_control()).take(200).collect();
                        transfer.stop(TransferError::Refused(reason), Instant::now() + self.hub.grace());
                    }
                }
                Some(Reply::Done { transfer }) => {
                    if let Some(pages) = self.transfers.get(&transfer).and_then(Outgoing::committed)
                        && let Some(done) = self.transfers.remove(&transfer)
                    {
                        let (id, on_device) = done.end();
                        self.hub.finish(id, Ok(Moved::new(pages, &self.link.end.pages, &self.link.path, on_device)));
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
            stopped.extend(transfer.settle(&mut self.link)?.map(|error| (number, error)));
        }
        for (number, error) in stopped {
            if let Some((id, _)) = self.transfers.remove(&number).map(Outgoing::end) {
                self.hub.finish(id, Err(error));
            }
        }
        Ok(budget < TURN)
    }
}
