//! Times transfers of filler, for `baton doctor`. A probe has its own memory, so it can touch no request's pages.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use baton_kv::{KvMemory, KvType, PageId, PageLayout};

use crate::{Moved, StartError, TransferError, TransferEvent, Transport, TransportConfig};

/// A page has 512 KiB. Both ends must agree, so this and `PAGES` are part of the worker protocol.
const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 16, kv_heads: 4, key_dim: 128, value_dim: 128, kv_type: KvType::Bf16 };
const PAGES: u32 = 32;
/// The first round also pays for connecting.
const ROUNDS: u32 = 3;
const ROUND_TIMEOUT: Duration = Duration::from_secs(10);

/// Either end of one measurement. Dropping it cancels what is left.
pub struct TransferProbe {
    transport: Transport,
    events: mpsc::Receiver<TransferEvent>,
}

impl TransferProbe {
    /// The longest that [`TransferProbe::send`] waits.
    pub const TIMEOUT: Duration = ROUND_TIMEOUT.saturating_mul(ROUNDS);

    /// Starts the sending end.
    pub fn start(config: TransportConfig) -> Result<Self, StartError> {
        Self::with_pages(config, PAGES)
    }

    /// Starts the receiving end, and returns it with a ticket for each round. Each round has pages of its own, since a
    /// page can be offered only once at a time.
    pub fn listen(config: TransportConfig) -> Result<(Self, Vec<Vec<u8>>), StartError> {
        let probe = Self::with_pages(config, ROUNDS * PAGES)?;
        let tickets = (0..ROUNDS).map(|round| probe.transport.accept(round.into(), pages_of(round))).collect();
        Ok((probe, tickets))
    }

    fn with_pages(config: TransportConfig, pages: u32) -> Result<Self, StartError> {
        let memory = Arc::new(KvMemory::host(LAYOUT, pages as usize).map_err(StartError::System)?);
        // Unwritten memory is one shared page of zeros, which would be read faster than any real pool.
        for page in 0..pages {
            memory
                .write(PageId(page))
                .expect("nothing else has the memory yet")
                .host_mut()
                .into_iter()
                .for_each(|bytes| bytes.fill(0xA5));
        }
        let (sender, events) = mpsc::channel();
        let transport = Transport::start(config, memory, move |event| _ = sender.send(event))?;
        Ok(Self { transport, events })
    }

    /// Sends a round for each ticket, and blocks. Returns the fastest round, timed until the receiver has verified it.
    pub fn send(self, tickets: &[Vec<u8>]) -> Result<(Moved, Duration), TransferError> {
        let rounds = (0..).zip(tickets).take(ROUNDS as usize).map(|(id, ticket)| self.round(id, ticket));
        let fastest = rounds.collect::<Result<Vec<_>, _>>()?.into_iter().min_by_key(|(_, time)| *time);
        fastest.ok_or_else(|| TransferError::Invalid("the probe has no ticket".into()))
    }

    fn round(&self, id: u64, ticket: &[u8]) -> Result<(Moved, Duration), TransferError> {
        let start = Instant::now();
        self.transport.open(id, ticket);
        self.transport.send(id, pages_of(0));
        self.transport.commit(id);
        let event = self.events.recv_timeout(ROUND_TIMEOUT).map_err(|_| TransferError::silence(ROUND_TIMEOUT))?;
        let (TransferEvent::Sent { result, .. } | TransferEvent::Received { result, .. }) = event;
        Ok((result?, start.elapsed()))
    }
}

fn pages_of(round: u32) -> Vec<PageId> {
    (round * PAGES..(round + 1) * PAGES).map(PageId).collect()
}
