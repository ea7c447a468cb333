//! Moves KV pages between workers.
//!
//! The receiver calls [`Transport::accept`] and hands the ticket to the sender, which calls [`Transport::open`],
//! [`Transport::send`] as pages become ready, and [`Transport::commit`]. Each `accept` and each `open` ends in exactly
//! one [`TransferEvent`]. No call blocks. Ids are the caller's, one space for both directions, and are not reused.
//!
//! A `Transport` serves the pages of one device. A worker uses a [`JoinedTransport`], which has one in each of its ranks.

mod agent;
mod channel;
mod config;
mod endpoint;
mod event;
pub mod exchange;
mod handshake;
mod incoming;
mod joined;
mod landing;
mod legs;
mod listener;
mod outgoing;
mod paths;
mod pieces;
mod probe;
mod protocol;
mod receiver;
mod sender;
mod staging;
mod table;
#[cfg(test)]
mod tests;
pub mod ucx;
mod wait;

use std::net::SocketAddr;
use std::sync::Arc;

use baton_kv::{KvMemory, PageId, PagePart, PartWriter};

pub use agent::{TransferAgent, TransferCommand, TransferReport};
pub use config::{PortRange, TransportConfig, TransportKind};
pub use event::{Moved, StartError, TransferError, TransferEvent};
pub use joined::{EventCallback, JoinedTransport, PendingOffer, RankAgents, ReportCallback};
pub use legs::OfferedPart;
use paths::{Paths, media_of};
pub use probe::TransferProbe;
use protocol::{MAX_SLOTS, OfferClaim, Ticket};
use table::{LinkCommand, TransferTable};
use ucx::Medium;

/// Dropping it cancels every transfer, delivers their events and joins its threads.
pub struct Transport {
    table: Arc<TransferTable>,
    address: SocketAddr,
}

impl Transport {
    /// `on_event` must not block. It runs on the transport's threads, or within a call that ends a transfer at once.
    pub fn start(
        config: TransportConfig,
        memory: Arc<KvMemory>,
        on_event: impl Fn(TransferEvent) + Send + Sync + 'static,
    ) -> Result<Self, StartError> {
        Self::start_with(media_of(config.kind), config, memory, Box::new(on_event))
    }

    fn start_with(
        media: &[Medium],
        config: TransportConfig,
        memory: Arc<KvMemory>,
        on_event: Box<dyn Fn(TransferEvent) + Send + Sync>,
    ) -> Result<Self, StartError> {
        let listener = listener::bind(&config)?;
        let address = SocketAddr::new(config.advertise, listener.local_addr().map_err(StartError::System)?.port());
        let unavailable = |reason| StartError::Unavailable { kind: config.kind, reason };
        let paths = match config.kind {
            TransportKind::Tcp if !config.rdma_devices.is_empty() => {
                return Err(unavailable("RDMA devices are named".into()));
            }
            TransportKind::Tcp => Some(Paths::tcp_only()),
            TransportKind::Auto if config.rdma_devices.is_empty() => {
                // Loading UCX swaps signal handlers for a moment, so it must not race with the rest of start-up.
                let _ = ucx::library();
                None
            }
            _ => Some(Paths::with_ucx(&config, media, Some(&memory)).map_err(unavailable)?),
        };
        let table = Arc::new(TransferTable::new(config, memory, media, paths, on_event));
        let shared = table.clone();
        table
            .spawn("kv-listen", move |mailbox| listener::run(&shared, &listener, &mailbox.waker))
            .map_err(StartError::System)?;
        Ok(Self { table, address })
    }

    /// Where senders connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Takes write guards on `pages`, and returns a ticket that lets one sender fill them. The ticket holds a secret:
    /// keep it out of logs.
    ///
    /// A sender that never connects, or that pauses between pages, is not timed here: the caller cancels.
    pub fn accept(&self, id: u64, pages: Vec<PageId>) -> Vec<u8> {
        self.accept_parts(&pages, &[(id, PagePart::whole(self.table.page_bytes()))]).remove(0)
    }

    /// Accepts a transfer for each of some parts of `pages`, which must not overlap, and returns their tickets. The
    /// guards last until all of these transfers have ended.
    pub fn accept_parts(&self, pages: &[PageId], transfers: &[(u64, PagePart)]) -> Vec<Vec<u8>> {
        let parts: Vec<PagePart> = transfers.iter().map(|&(_, part)| part).collect();
        let mut writers = if pages.len() > MAX_SLOTS {
            Err(TransferError::Invalid(format!("{} pages exceed the limit of {MAX_SLOTS}", pages.len())))
        } else {
            PartWriter::split(&self.table.memory, pages, &parts).map(Vec::into_iter).map_err(TransferError::from)
        };
        let accept = |&(id, part)| {
            let claim = OfferClaim { offer: id, secret: rand::random() };
            let offered = match &mut writers {
                Ok(writers) => self.table.offer(claim, writers.next().expect("each part has a writer")),
                Err(error) => Err(error.clone()),
            };
            if let Err(error) = offered {
                self.table.announce(TransferEvent::Received { id, result: Err(error) });
            }
            Ticket { address: self.address, receiver: self.table.identity, claim, slots: pages.len(), part }.to_bytes()
        };
        transfers.iter().map(accept).collect()
    }

    /// Starts sending whole pages to the ticket's issuer.
    pub fn open(&self, id: u64, ticket: &[u8]) {
        self.open_part(id, ticket, PagePart::whole(self.table.page_bytes()));
    }

    /// Starts sending one part of each page to the ticket's issuer.
    pub fn open_part(&self, id: u64, ticket: &[u8], part: PagePart) {
        let opened = Ticket::parse(ticket).and_then(|ticket| {
            let (ours, theirs) = (part.bytes(), ticket.part.bytes());
            if ours != theirs {
                return Err(TransferError::Invalid(format!("our pages have {ours} bytes, and the peer's {theirs}")));
            }
            let table = self.table.clone();
            self.table.open(id, ticket.clone(), part, move |mailbox| sender::run(&table, &mailbox, &ticket))
        });
        if let Err(error) = opened {
            self.table.announce(TransferEvent::Sent { id, result: Err(error) });
        }
    }

    /// Fills the next slots, in order. The pages must not change until the event, and get read guards when their turn
    /// comes.
    pub fn send(&self, id: u64, pages: Vec<PageId>) {
        self.table.forward(id, LinkCommand::Send { id, pages });
    }

    /// Ends the transfer with the slots sent so far, which may be fewer than were offered, or none.
    pub fn commit(&self, id: u64) {
        self.table.forward(id, LinkCommand::Commit { id });
    }

    /// Cancels a transfer on either side. Doing so twice, or after the event, is harmless. The event follows with no
    /// help from the peer.
    pub fn cancel(&self, id: u64) {
        self.table.stop(id, TransferError::Cancelled);
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.table.shut_down();
    }
}
