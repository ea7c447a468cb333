//! Carries out the core's transfers, on the real transport, host tier and storage.

use std::time::Duration;

use baton_kv::{PageId, PageName};
use baton_protocol::{Load, Peer, StorageTotals, TransferTotals};
use baton_sched::{Offer, TransferId, Transferred, WorkerInput};
use baton_store::{HostTier, Store, StoreCounters, StoreEvent};
use baton_transport::{JoinedTransport, Moved, OfferedPart, TransferError, TransferEvent};
use rustc_hash::FxHashMap;
use tokio::task::AbortHandle;

use crate::inbox::OfferCall;
use crate::metrics::WorkerMetrics;
use crate::peers::PeerClients;

/// Until a transfer has been timed, the speed is taken to be 1 GB/s.
const FIRST_SECONDS_PER_BYTE: f64 = 1e-9;
/// Smaller transfers measure latency and not speed.
const LEAST_TIMED_BYTES: u64 = 1 << 20;
/// Storage is waited for no longer than computing would take, but at least this long.
const LEAST_STORAGE_WAIT: Duration = Duration::from_millis(500);
/// How long a stopping worker waits for its last writes to storage.
const STORAGE_CLOSE_WAIT: Duration = Duration::from_secs(2);

/// A peer's offer that this worker is filling.
struct OpenOffer {
    call: OfferCall,
    /// Why this worker cancelled the transfer, if it did.
    cancel_reason: Option<String>,
    /// When the latest pages were handed to the transport, and how many they were.
    last_send: (Duration, usize),
}

pub struct Transfers {
    transport: JoinedTransport,
    store: Option<Store>,
    host: Option<HostTier>,
    peers: PeerClients,
    storage_deadline: Duration,
    metrics: WorkerMetrics,
    /// This worker's own `Offer` calls. Aborting one withdraws it.
    incoming: FxHashMap<TransferId, AbortHandle>,
    outgoing: FxHashMap<TransferId, OpenOffer>,
    bytes_sent: u64,
    bytes_received: u64,
    seconds_per_byte: f64,
}

impl Transfers {
    pub fn new(
        transport: JoinedTransport,
        store: Option<Store>,
        host: Option<HostTier>,
        peers: PeerClients,
        storage_deadline: Duration,
        metrics: WorkerMetrics,
    ) -> Self {
        Self {
            transport,
            store,
            host,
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

    pub fn set_weights(&mut self, digest: &str) {
        self.peers.set_weights(digest);
    }

    /// Offers `pages` to the peer that is to fill them.
    pub fn receive(&mut self, transfer: TransferId, pages: Vec<PageId>, peer: Peer, offer: Offer) {
        let pending = self.transport.receive(transfer.0, pages);
        self.incoming.insert(transfer, self.peers.offer(transfer, peer, offer, pending));
    }

    /// Opens a transfer that fills a peer's offer.
    pub fn open(&mut self, transfer: TransferId, parts: Vec<OfferedPart>, call: OfferCall, now: Duration) {
        self.transport.open(transfer.0, parts);
        self.outgoing.insert(transfer, OpenOffer { call, cancel_reason: None, last_send: (now, 0) });
    }

    pub fn of_call(&self, call: u64) -> Option<TransferId> {
        self.outgoing.iter().find(|(_, offer)| offer.call.id == call).map(|(&transfer, _)| transfer)
    }

    pub fn send(&mut self, transfer: TransferId, pages: Vec<PageId>, now: Duration) {
        if let Some(offer) = self.outgoing.get_mut(&transfer) {
            offer.last_send = (now, pages.len());
        }
        self.transport.send(transfer.0, pages);
    }

    pub fn commit(&mut self, transfer: TransferId) {
        self.transport.commit(transfer.0);
    }

    pub fn cancel(&mut self, transfer: TransferId, reason: String) {
        if let Some(call) = self.incoming.get(&transfer) {
            call.abort();
        }
        if let Some(offer) = self.outgoing.get_mut(&transfer) {
            offer.cancel_reason.get_or_insert(reason);
        }
        // The transport and the store each ignore an id that is the other's.
        self.transport.cancel(transfer.0);
        if let Some(store) = &self.store {
            store.cancel(transfer.0);
        }
    }

    /// Accounts for a transfer that ended at `at`, and gives what the core must hear of it.
    pub fn finish(&mut self, event: TransferEvent, at: Duration) -> WorkerInput {
        let (TransferEvent::Received { result, .. } | TransferEvent::Sent { result, .. }) = &event;
        if result.as_ref().is_err_and(|error| !matches!(error, TransferError::Cancelled | TransferError::Refused(_))) {
            self.metrics.transfer_failed();
        }
        match event {
            TransferEvent::Received { id, result } => {
                WorkerInput::Received(TransferId(id), self.received(TransferId(id), result))
            }
            TransferEvent::Sent { id, result } => {
                WorkerInput::Sent(TransferId(id), self.sent(TransferId(id), result, at), at)
            }
        }
    }

    fn received(&mut self, transfer: TransferId, result: Result<Moved, TransferError>) -> Result<Transferred, String> {
        // After a success the offer's call ends by itself, once the sender has heard.
        if let (Some(call), Err(_)) = (self.incoming.remove(&transfer), &result) {
            call.abort();
        }
        let Moved { pages, bytes, path, .. } = result.map_err(|error| error.to_string())?;
        self.bytes_received += bytes;
        self.metrics.moved("received", &path, bytes);
        Ok(Transferred { pages, bytes })
    }

    /// This also answers the peer's call.
    fn sent(
        &mut self,
        transfer: TransferId,
        result: Result<Moved, TransferError>,
        at: Duration,
    ) -> Result<Transferred, String> {
        let OpenOffer { call, cancel_reason, last_send } =
            self.outgoing.remove(&transfer).ok_or("the transfer is unknown")?;
        let result = result.map_err(|error| cancel_reason.unwrap_or_else(|| error.to_string()));
        let _ = call.reply.send(result.as_ref().map(drop).map_err(String::clone));
        let Moved { pages, bytes, path, .. } = result?;
        let (time, last_pages) = (at.saturating_sub(last_send.0), last_send.1);
        self.bytes_sent += bytes;
        self.metrics.moved("sent", &path, bytes);
        self.metrics.committed(&path, time);
        // Earlier pages went while the prompt was still being computed, so only the last ones show the speed.
        // A page counts once, however many of the peer's ranks got a copy, since that is how routers count.
        let timed_bytes = self.peers.page_bytes() * last_pages as u64;
        if timed_bytes >= LEAST_TIMED_BYTES {
            let measured = (time.as_secs_f64() / timed_bytes as f64).min(4.0 * self.seconds_per_byte);
            self.seconds_per_byte += 0.25 * (measured - self.seconds_per_byte);
        }
        Ok(Transferred { pages, bytes })
    }

    pub fn copy(&self, transfer: TransferId, pages: Vec<(PageId, PageId)>) {
        if let Some(host) = &self.host {
            host.copy(transfer.0, pages);
        }
    }

    pub fn load(&self, transfer: TransferId, pages: Vec<(PageName, PageId)>, time_to_compute: Duration) {
        if let Some(store) = &self.store {
            store.load(transfer.0, pages, self.storage_wait(time_to_compute));
        }
    }

    pub fn find(&self, transfer: TransferId, names: Vec<PageName>, time_to_compute: Duration) {
        if let Some(store) = &self.store {
            store.find(transfer.0, names, self.storage_wait(time_to_compute));
        }
    }

    fn storage_wait(&self, time_to_compute: Duration) -> Duration {
        time_to_compute.max(LEAST_STORAGE_WAIT).min(self.storage_deadline)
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

    pub fn storage(&self) -> StoreCounters {
        self.store.as_ref().map(Store::counters).unwrap_or_default()
    }

    /// Adds the totals of transfers and storage to the core's load.
    pub fn complete_load(&self, load: Load, pages_dropped: u64) -> Load {
        let storage = self.store.as_ref().map(Store::counters).map(|counters| StorageTotals {
            pages_loaded: counters.hits,
            pages_written: counters.written,
            pages_dropped,
            failures: counters.errors + counters.late,
        });
        let transport = self.transport.path().to_string();
        let transfer = TransferTotals { transport, bytes_sent: self.bytes_sent, bytes_received: self.bytes_received };
        Load { transfer, transfer_byte: Some(self.seconds_per_byte), storage, ..load }
    }

    pub fn close(self) {
        if self.store.is_some_and(|store| !store.close(STORAGE_CLOSE_WAIT)) {
            tracing::warn!("stopped before every page was written to storage");
        }
    }
}

/// What the core must hear of an answer from storage.
pub fn storage_input(event: StoreEvent) -> WorkerInput {
    match event {
        StoreEvent::Loaded { id, pages } => WorkerInput::Received(TransferId(id), Ok(Transferred { pages, bytes: 0 })),
        StoreEvent::Found { id, present } => WorkerInput::Found(TransferId(id), present),
        StoreEvent::Saved { id, pages } => WorkerInput::Saved(TransferId(id), pages),
        StoreEvent::Touched { id, missing } => WorkerInput::Touched(TransferId(id), missing),
    }
}
