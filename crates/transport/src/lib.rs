//! Moves KV pages between workers.
//!
//! The receiver calls [`Transport::accept`] and hands the ticket to the sender, which calls [`Transport::open`],
//! [`Transport::send`] as pages become ready, and [`Transport::commit`]. Each `accept` and each `open` ends in exactly
//! one [`Event`]. No call blocks. Ids are the caller's, one space for both directions, and are not reused.

mod config;
mod event;

use std::sync::Arc;

use baton_kv::{Arena, PageId};

pub use config::{Config, Kind, PortRange};
pub use event::{Event, Moved, StartError, TransferError};

/// Dropping it cancels every transfer, delivers their events and joins its thread.
pub struct Transport {}

impl Transport {
    /// `on_event` runs on the transport's thread, and must not block.
    pub fn start(
        config: Config,
        _arena: Arc<Arena>,
        _on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, StartError> {
        Err(StartError::Unavailable { kind: config.kind, reason: "this build has no paths".into() })
    }

    /// The path of the latest transfer; before the first, the configured kind.
    pub fn path(&self) -> Arc<str> {
        "tcp".into()
    }

    /// Returns a ticket that lets one sender fill these slots. It holds a secret: keep it out of logs.
    pub fn accept(&self, _id: u64, _pages: Vec<PageId>) -> Vec<u8> {
        Vec::new()
    }

    /// Starts sending to the ticket's issuer.
    pub fn open(&self, _id: u64, _ticket: &[u8]) {}

    /// Fills the next slots, in order. The pages must not change until the event.
    pub fn send(&self, _id: u64, _pages: Vec<PageId>) {}

    /// Ends the transfer with the slots sent so far, which may be fewer than were offered, or none.
    pub fn commit(&self, _id: u64) {}

    /// Either side; harmless twice or after the event. The event follows with no help from the peer.
    pub fn cancel(&self, _id: u64) {}
}
