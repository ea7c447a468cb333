//! The scheduler's transfers on the real transport, peers and storage.

use std::time::{Duration, Instant};

use baton_kv::{PageId, PageName};
use baton_sched::{JobId, Source, TransferId};
use baton_store::Store;
use baton_transport::{Moved, TransferError, Transport};
use baton_wire::internal::{PageOffer, Transfer};
use rustc_hash::FxHashMap;
use tokio::task::AbortHandle;

use crate::inbox::Call;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::request::Peer;

/// Until a transfer has been timed: 1 GB/s.
const FIRST_SECONDS_PER_BYTE: f64 = 1e-9;
/// Smaller transfers measure latency and not speed.
const LEAST_TIMED_BYTES: u64 = 1 << 20;
/// Storage is waited for no longer than computing would take, but at least this long.
const LEAST_STORAGE_WAIT: Duration = Duration::from_millis(500);

struct Incoming {
    job: JobId,
    offer: AbortHandle,
}

struct Outgoing {
    call: Call,
    /// Why this worker cancelled it.
    reason: Option<String>,
    /// When the latest pages were handed over, and how many they were.
    last_send: (Instant, usize),
    committed: Option<Instant>,
}

pub struct Transfers {
    transport: Transport,
    store: Option<Store>,
    peers: Peers,
    storage_deadline: Duration,
    metrics: Metrics,
    incoming: FxHashMap<TransferId, Incoming>,
    outgoing: FxHashMap<TransferId, Outgoing>,
    bytes_sent: u64,
    bytes_received: u64,
    seconds_per_byte: f64,
}

impl Transfers {
    pub fn new(
        transport: Transport,
        store: Option<Store>,
        peers: Peers,
        storage_deadline: Duration,
        metrics: Metrics,
    ) -> Self {
        Self {
            transport,
            store,
            peers,
            storage_deadline,
            metrics,
            incoming: FxHashMap::default(),
            outgoing: FxHashMap::default(),
            bytes_sent: 0,
            bytes_received: 0,
            seconds_per_byte: FIRST_SECONDS_PER_BYTE,
        }
    }

    /// Offers `pages` to the peer that is to fill them.
    pub fn accept(
        &mut self,
        transfer: TransferId,
        job: JobId,
        pages: Vec<PageId>,
        source: &Source,
        peer: Option<Peer>,
    ) {
        let ticket = self.transport.accept(transfer.0, pages);
        let (offer, peer) = match (source, peer) {
            (Source::Room(offer), Some(peer)) => {
                let (room, tokens) = (offer.room.id.0.to_vec(), offer.room.tokens as u32);
                (PageOffer { ticket, first_page: offer.first_page as u32, room, tokens, ..PageOffer::default() }, peer)
            }
            (Source::Donor { names, first_page }, Some(peer)) => {
                let names = names.iter().flat_map(|name| name.0).collect();
                (PageOffer { ticket, first_page: *first_page as u32, names, ..PageOffer::default() }, peer)
            }
            _ => return self.transport.cancel(transfer.0),
        };
        self.incoming.insert(transfer, Incoming { job, offer: self.peers.offer(transfer, peer, offer) });
    }

    /// Books the end of an incoming transfer, and returns its job.
    pub fn received(&mut self, transfer: TransferId, result: &Result<Moved, TransferError>) -> Option<JobId> {
        let incoming = self.incoming.remove(&transfer)?;
        match result {
            // The offer's call ends by itself, once the sender has heard.
            Ok(moved) => {
                self.bytes_received += moved.bytes;
                self.metrics.moved("received", &moved.path, moved.bytes);
            }
            Err(error) => {
                self.count_failure(error);
                incoming.offer.abort();
            }
        }
        Some(incoming.job)
    }

    pub fn open(&mut self, transfer: TransferId, ticket: &[u8], call: Call) {
        self.outgoing
            .insert(transfer, Outgoing { call, reason: None, last_send: (Instant::now(), 0), committed: None });
        self.transport.open(transfer.0, ticket);
    }

    pub fn of_call(&self, call: u64) -> Option<TransferId> {
        self.outgoing.iter().find(|(_, outgoing)| outgoing.call.id == call).map(|(&transfer, _)| transfer)
    }

    pub fn send(&mut self, transfer: TransferId, pages: Vec<PageId>) {
        if let Some(outgoing) = self.outgoing.get_mut(&transfer) {
            outgoing.last_send = (Instant::now(), pages.len());
        }
        self.transport.send(transfer.0, pages);
    }

    pub fn commit(&mut self, transfer: TransferId) {
        self.outgoing.entry(transfer).and_modify(|outgoing| outgoing.committed = Some(Instant::now()));
        self.transport.commit(transfer.0);
    }

    /// The time of the oldest commit that has no answer yet and is younger than `age`.
    pub fn awaited_commit(&self, age: Duration) -> Option<Instant> {
        self.outgoing.values().filter_map(|outgoing| outgoing.committed).filter(|at| at.elapsed() < age).min()
    }

    /// Books the end of an outgoing transfer, which came at `at`, and answers the peer's call.
    pub fn sent(
        &mut self,
        transfer: TransferId,
        result: Result<Moved, TransferError>,
        at: Instant,
    ) -> Result<(), String> {
        let Some(Outgoing { call, reason, last_send: (since, pages), .. }) = self.outgoing.remove(&transfer) else {
            return Err("the transfer is unknown".into());
        };
        let result = result.inspect_err(|error| self.count_failure(error));
        let result = result.map_err(|error| reason.unwrap_or_else(|| error.to_string())).map(|moved| {
            let time = at.saturating_duration_since(since);
            self.bytes_sent += moved.bytes;
            self.metrics.moved("sent", &moved.path, moved.bytes);
            self.metrics.committed(&moved.path, time);
            let timed_bytes = moved.bytes / moved.pages.max(1) as u64 * pages as u64;
            if timed_bytes >= LEAST_TIMED_BYTES {
                let measured = (time.as_secs_f64() / timed_bytes as f64).min(4.0 * self.seconds_per_byte);
                self.seconds_per_byte += 0.25 * (measured - self.seconds_per_byte);
            }
        });
        let _ = call.reply.send(result.clone());
        result
    }

    pub fn cancel(&mut self, transfer: TransferId, reason: String) {
        if let Some(incoming) = self.incoming.get(&transfer) {
            incoming.offer.abort();
        }
        if let Some(outgoing) = self.outgoing.get_mut(&transfer) {
            outgoing.reason.get_or_insert(reason);
        }
        // Each ignores an id that is the other's.
        self.transport.cancel(transfer.0);
        if let Some(store) = &self.store {
            store.cancel(transfer.0);
        }
    }

    fn count_failure(&self, error: &TransferError) {
        if !matches!(error, TransferError::Cancelled | TransferError::Refused(_)) {
            self.metrics.transfer_failed();
        }
    }

    pub fn has_storage(&self) -> bool {
        self.store.is_some()
    }

    /// `compute` is how long it would take to compute the pages instead.
    pub fn load(&self, transfer: TransferId, pages: Vec<(PageName, PageId)>, compute: Duration) {
        if let Some(store) = &self.store {
            store.load(transfer.0, pages, compute.max(LEAST_STORAGE_WAIT).min(self.storage_deadline));
        }
    }

    pub fn save(&self, transfer: TransferId, pages: Vec<(PageName, PageId)>) {
        if let Some(store) = &self.store {
            store.save(transfer.0, pages);
        }
    }

    pub fn touch(&self, transfer: TransferId, names: Vec<PageName>) {
        if let Some(store) = &self.store {
            store.touch(transfer.0, names);
        }
    }

    pub fn storage(&self) -> baton_store::StoreCounters {
        self.store.as_ref().map(Store::counters).unwrap_or_default()
    }

    pub fn totals(&self) -> Transfer {
        let transport = self.transport.path().to_string();
        Transfer { transport, bytes_sent: self.bytes_sent, bytes_received: self.bytes_received }
    }

    pub fn seconds_per_byte(&self) -> f64 {
        self.seconds_per_byte
    }

    pub fn close(self) {
        if self.store.is_some_and(|store| !store.close(Duration::from_secs(2))) {
            tracing::warn!("stopped before every page was written to storage");
        }
    }
}
