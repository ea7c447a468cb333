//! Timed transfers of filler, for `baton doctor`. A probe has its own arena, so it can touch no request's pages.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use baton_kv::{Arena, KvType, PageId, PageLayout};

use crate::{Moved, StartError, TransferError, TransferEvent, Transport, TransportConfig};

/// Pages of 512 KiB. Both ends must agree, so this and `PAGES` are part of the worker protocol.
const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 16, kv_heads: 4, key_dim: 128, value_dim: 128, kv_type: KvType::Bf16 };
const PAGES: u32 = 32;
/// The first round also pays for connecting.
const ROUNDS: usize = 3;
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);

/// Either end of one measurement. Dropping it cancels what is left.
pub struct TransferProbe {
    transport: Transport,
    events: mpsc::Receiver<TransferEvent>,
}

impl TransferProbe {
    /// The longest that [`TransferProbe::send`] waits.
    pub const TIMEOUT: Duration = ROUND_TIMEOUT.saturating_mul(ROUNDS as u32);

    pub fn start(config: TransportConfig) -> Result<Self, StartError> {
        let arena = Arena::new(LAYOUT, PAGES as usize).map_err(StartError::System)?;
        // Unwritten memory is one shared page of zeros, which would be read faster than any real pool.
        // SAFETY: the range is the whole mapping, and nothing else has the arena yet.
        #[allow(unsafe_code)]
        unsafe {
            arena.base().write_bytes(0xA5, arena.bytes());
        }
        let (sender, events) = mpsc::channel();
        let transport = Transport::start(config, Arc::new(arena), move |event| _ = sender.send(event))?;
        Ok(Self { transport, events })
    }

    /// The receiver's part: a ticket for each round. The rounds run one after another, so they share the pages.
    pub fn tickets(&self) -> Vec<Vec<u8>> {
        (0..ROUNDS as u64).map(|id| self.transport.accept(id, pages())).collect()
    }

    /// The sender's part, which blocks. Returns the fastest round, timed until the receiver has verified it.
    pub fn send(self, tickets: &[Vec<u8>]) -> Result<(Moved, Duration), TransferError> {
        let rounds = (0..).zip(tickets).take(ROUNDS).map(|(id, ticket)| self.round(id, ticket));
        let fastest = rounds.collect::<Result<Vec<_>, _>>()?.into_iter().min_by_key(|(_, time)| *time);
        fastest.ok_or_else(|| TransferError::Invalid("the probe has no ticket".into()))
    }

    fn round(&self, id: u64, ticket: &[u8]) -> Result<(Moved, Duration), TransferError> {
        let start = Instant::now();
        self.transport.open(id, ticket);
        self.transport.send(id, pages());
        self.transport.commit(id);
        let event = self.events.recv_timeout(ROUND_TIMEOUT).map_err(|_| TransferError::silence(ROUND_TIMEOUT))?;
        let (TransferEvent::Sent { result, .. } | TransferEvent::Received { result, .. }) = event;
        Ok((result?, start.elapsed()))
    }
}

fn pages() -> Vec<PageId> {
    (0..PAGES).map(PageId).collect()
}
