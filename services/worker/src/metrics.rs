//! A worker's Prometheus metrics.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_engine::{ExpertMeter, ExpertWork};
use baton_protocol::{Load, Role, TransferTotals};
use baton_sched::WorkerCounters;
use baton_wire::internal::WorkerInfo;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type WorkerLabels = Vec<(&'static str, String)>;

/// The engine thread's figures at the end of a turn.
#[derive(Clone, Default)]
pub struct LoopSnapshot {
    pub load: Load,
    pub counters: WorkerCounters,
    pub storage: baton_store::StoreCounters,
}

/// The series that are not part of a [`LoopSnapshot`]. Clones share them.
#[derive(Clone)]
pub struct WorkerMetrics {
    step_seconds: Histogram,
    transfer_seconds: Family<WorkerLabels, Histogram>,
    transfer_bytes: Family<WorkerLabels, Counter>,
    transfer_failures: Counter,
    prepared: Family<WorkerLabels, Counter>,
    embedding_hits: Counter,
    embedding_cache_bytes: Gauge,
    embedding_bytes: Family<WorkerLabels, Counter>,
    encoder_calls: Family<WorkerLabels, Counter>,
    experts: Arc<OnceLock<ExpertMeter>>,
}

impl Default for WorkerMetrics {
    fn default() -> Self {
        let seconds = || Histogram::new(exponential_buckets(0.0005, 2.0, 17));
        Self {
            step_seconds: seconds(),
            transfer_seconds: Family::new_with_constructor(seconds),
            transfer_bytes: Family::default(),
            transfer_failures: Counter::default(),
            prepared: totals("kind", &[("grammar", 0), ("image", 0), ("tile", 0)]),
            embedding_hits: Counter::default(),
            embedding_cache_bytes: Gauge::default(),
            embedding_bytes: totals("direction", &[("sent", 0), ("received", 0)]),
            encoder_calls: totals("result", &[("done", 0), ("failed", 0)]),
            experts: Arc::default(),
        }
    }
}

impl WorkerMetrics {
    pub fn watch_experts(&self, meter: ExpertMeter) {
        self.experts.get_or_init(|| meter);
    }

    pub fn step(&self, time: Duration) {
        self.step_seconds.observe(time.as_secs_f64());
    }

    pub fn moved(&self, direction: &str, transport: &str, bytes: u64) {
        let labels = vec![("direction", direction.into()), ("transport", transport.into())];
        self.transfer_bytes.get_or_create(&labels).inc_by(bytes);
    }

    pub fn committed(&self, transport: &str, time: Duration) {
        self.transfer_seconds.get_or_create(&vec![("transport", transport.into())]).observe(time.as_secs_f64());
    }

    pub fn transfer_failed(&self) {
        self.transfer_failures.inc();
    }

    pub fn prepared(&self, kind: &str) {
        self.prepared.get_or_create(&vec![("kind", kind.into())]).inc();
    }

    pub fn embeddings_found(&self) {
        self.embedding_hits.inc();
    }

    pub fn embeddings_cached(&self, bytes: usize) {
        self.embedding_cache_bytes.set(bytes as i64);
    }

    pub fn embeddings_moved(&self, direction: &str, bytes: usize) {
        self.embedding_bytes.get_or_create(&vec![("direction", direction.into())]).inc_by(bytes as u64);
    }

    pub fn encoder_call(&self, result: &str) {
        self.encoder_calls.get_or_create(&vec![("result", result.into())]).inc();
    }

    /// An encoder moves no pages, so its load shows the embeddings in their place.
    pub fn encoder_transfers(&self) -> TransferTotals {
        let bytes_sent = self.embedding_bytes.get_or_create(&vec![("direction", "sent".into())]).get();
        TransferTotals { transport: "grpc".into(), bytes_sent, bytes_received: 0 }
    }

    pub fn render(
        &self,
        worker: Option<&WorkerInfo>,
        LoopSnapshot { load, counters, storage }: &LoopSnapshot,
    ) -> String {
        let mut registry = Registry::with_prefix("baton_worker");
        if let Some(worker) = worker {
            let info = Family::<WorkerLabels, Gauge>::default();
            let model = worker.model.as_ref().map_or("", |model| &model.served_name);
            let labels = [
                ("id", &*worker.id),
                ("model", model),
                ("role", load.role.name()),
                ("device", &worker.device),
                ("version", &worker.version),
            ];
            info.get_or_create(&labels.map(|(name, value)| (name, value.to_owned())).to_vec()).set(1);
            registry.register("info", "Always 1; the labels describe the worker", info);
        }
        let pages = load.pages;
        let usage = (pages.in_use + pages.quarantined) as f64 / pages.total.max(1) as f64;
        for (name, help, value) in [
            ("requests_running", "Requests being computed", f64::from(load.running)),
            ("requests_waiting", "Requests not yet running", f64::from(load.waiting)),
            (
                "requests_waiting_for_capacity",
                "Waiting requests that lack pages or a place",
                waiting_for_capacity(load),
            ),
            ("prefill_backlog_tokens", "Prompt tokens that wait for this worker", load.prefill_backlog as f64),
            ("kv_usage_ratio", "The share of pages that cannot be evicted", usage),
            ("paused", "1 while it starts no job", f64::from(load.pause.is_some())),
            ("asleep", "1 while it has given memory back", f64::from(load.training.is_asleep)),
            ("behind", "1 while it lacks its model's weights or memory", f64::from(load.training.behind.is_some())),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        let by_state = Family::<WorkerLabels, Gauge>::default();
        for (state, count) in [
            ("free", pages.free),
            ("cached", pages.cached),
            ("in_use", pages.in_use),
            ("quarantined", pages.quarantined),
        ] {
            by_state.get_or_create(&vec![("state", state.into())]).set(count as i64);
        }
        registry.register("pages", "KV pages by state", by_state);

        let phases = [("prefill", counters.prefilled), ("decode", counters.generated)];
        registry.register("tokens", "Tokens computed", totals("phase", &phases));
        let tiers = [("pool", counters.pool_hits), ("peer", counters.peer_hits), ("storage", counters.storage_hits)];
        registry.register("cache_hit_tokens", "Tokens whose KV was found, by where", totals("tier", &tiers));
        let drafts = [("accepted", counters.accepted), ("rejected", counters.drafted - counters.accepted)];
        registry.register("speculated_tokens", "Guessed and grammar-forced tokens", totals("result", &drafts));
        let results = [
            ("hit", storage.hits),
            ("miss", storage.misses),
            ("written", storage.written),
            ("dropped", counters.dropped_pages),
            ("damaged", storage.damaged),
            ("refused", storage.refused),
        ];
        registry.register("storage_pages", "Pages asked of storage or given to it", totals("result", &results));
        let failures = [("error", storage.errors), ("deadline", storage.late)];
        registry.register("storage_failures", "Storage operations that failed", totals("cause", &failures));
        registry.register("preemptions", "Sequences that gave up their pages", ConstCounter::new(counters.preemptions));
        registry.register("prepared", "Grammars built, images decoded and tiles encoded", self.prepared.clone());
        registry.register("embedding_cache_hits", "Tiles whose embeddings were cached", self.embedding_hits.clone());
        registry.register("embedding_cache_bytes", "Cached embeddings of media", self.embedding_cache_bytes.clone());
        registry.register("embedding_bytes", "Embeddings moved from encoders to workers", self.embedding_bytes.clone());
        registry.register("encoder_calls", "Calls that this worker made to encoders", self.encoder_calls.clone());
        registry.register("step_seconds", "Time for one pass through the model", self.step_seconds.clone());
        registry.register("transfer_bytes", "Bytes of pages moved between workers", self.transfer_bytes.clone());
        let help = "Time from a transfer's last page being ready to the receiver's acknowledgement";
        registry.register("transfer_seconds", help, self.transfer_seconds.clone());
        registry.register("transfer_failures", "Transfers that broke or were damaged", self.transfer_failures.clone());
        if let Some(ranks) = self.experts.get().map(ExpertMeter::read).filter(|ranks| !ranks.is_empty()) {
            register_experts(&mut registry, &ranks);
        }

        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn register_experts(registry: &mut Registry, ranks: &[ExpertWork]) {
    let [slots, busiest, loaded]: [Family<WorkerLabels, Counter>; 3] = Default::default();
    let copies = Family::<WorkerLabels, Gauge>::default();
    for (rank, work) in ranks.iter().enumerate() {
        let labels = vec![("rank", rank.to_string())];
        slots.get_or_create(&labels).inc_by(work.slots);
        busiest.get_or_create(&labels).inc_by(work.busiest_slots);
        loaded.get_or_create(&labels).inc_by(work.copies_loaded);
        copies.get_or_create(&labels).set(work.copies as i64);
    }
    registry.register("expert_slots", "Visits of tokens to the rank's experts", slots);
    registry.register("expert_busiest_slots", "The visits to its stage's busiest rank, layer by layer", busiest);
    registry.register("expert_copies", "Copies of hot experts that the rank holds", copies);
    registry.register("expert_copies_loaded", "Copies of hot experts that the rank has received", loaded);
}

fn totals(label: &'static str, values: &[(&str, u64)]) -> Family<WorkerLabels, Counter> {
    let family = Family::<WorkerLabels, Counter>::default();
    for &(value, total) in values {
        family.get_or_create(&vec![(label, value.into())]).inc_by(total);
    }
    family
}

/// Imports that wait for their prompts hold a decode worker's pages too, and more decode workers would not speed them
/// up. So its queue counts only by the share of its jobs that are streams.
fn waiting_for_capacity(load: &Load) -> f64 {
    let filling = if load.role == Role::Decode { load.waiting.saturating_sub(load.queued) } else { 0 };
    let streams_share = 1.0 - f64::from(filling) / f64::from((load.running + filling).max(1));
    f64::from(load.queued) * streams_share
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_behind_unfinished_prompts_does_not_ask_for_decode_workers() {
        let gauge = |role: Role, running, filling: u32| {
            waiting_for_capacity(&Load { role, running, waiting: 20 + filling, queued: 20, ..Load::default() })
        };
        assert_eq!(
            [(4, 0), (2, 2), (0, 4)].map(|(running, filling)| gauge(Role::Decode, running, filling)),
            [20.0, 10.0, 0.0]
        );
        assert_eq!(gauge(Role::Prefill, 0, 4), 20.0);
    }
}
