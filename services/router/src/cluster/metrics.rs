//! The router's Prometheus metrics, its log line for each request, and the timeline of recent ones.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use baton_wire::internal::{Load, Role};
use parking_lot::Mutex;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tracing::Span;

use super::flight::{CAUSES, Record, cause_name};
use super::{Cluster, Pool, RecentRequest, ServedModel};

const RECENT_REQUESTS: usize = 256;
const OUTCOMES: [&str; 7] = ["done", "cancelled", "aborted", "invalid", "overloaded", "unavailable", "failed"];
const PHASES: [&str; 6] = ["queue", "prefill", "transfer", "first_token", "decode", "total"];

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Mutex<Registry>,
    requests: Counters,
    attempts: Counters,
    peer_fetches: Counters,
    failovers: Counters,
    prompt_tokens: Counters,
    cached_tokens: Counters,
    generated_tokens: Counters,
    role_changes: Counters,
    phases: Histograms,
    token_gap: Histograms,
    recent: Mutex<VecDeque<RecentRequest>>,
}

/// One model's series, looked up once. They exist from the start, so that a first increase shows as one.
pub struct ModelMetrics {
    pub generated_tokens: Counter,
    pub token_gap: Histogram,
    pub role_changes: Counter,
    requests: [(&'static str, Counter); OUTCOMES.len()],
    failovers: [(&'static str, Counter); CAUSES.len()],
    /// Local, then split.
    attempts: [Counter; 2],
    peer_fetches: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    phases: [Histogram; PHASES.len()],
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("baton");
        let mut counters = |name, help| {
            let family = Counters::default();
            registry.register(name, help, family.clone());
            family
        };
        let metrics = Self {
            requests: counters("requests", "Prompts that have ended, by outcome"),
            attempts: counters("attempts", "Attempts sent to one worker, or split over two"),
            peer_fetches: counters("peer_fetches", "Attempts told to fetch their prefix from a peer"),
            failovers: counters("failovers", "Attempts given up for another, by cause"),
            prompt_tokens: counters("prompt_tokens", "Tokens of prompts that were served"),
            cached_tokens: counters("cached_tokens", "Prompt tokens that no worker had to compute"),
            generated_tokens: counters("generated_tokens", "Tokens received from workers"),
            role_changes: counters("role_changes", "Role changes made by this router"),
            phases: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20))),
            token_gap: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 1.5, 24))),
            registry: Mutex::default(),
            recent: Mutex::default(),
        };
        registry.register("request_phase_seconds", "Time in each phase of a finished request", metrics.phases.clone());
        registry.register("token_gap_seconds", "Time between two tokens of a stream", metrics.token_gap.clone());
        Self { registry: Mutex::new(registry), ..metrics }
    }

    pub fn for_model(&self, name: &str) -> ModelMetrics {
        let model = vec![("model", name.to_owned())];
        let with = |label, value: &str| [&model[..], &[(label, value.to_owned())]].concat();
        ModelMetrics {
            generated_tokens: self.generated_tokens.get_or_create_owned(&model),
            token_gap: self.token_gap.get_or_create_owned(&model),
            role_changes: self.role_changes.get_or_create_owned(&model),
            requests: OUTCOMES.map(|outcome| (outcome, self.requests.get_or_create_owned(&with("outcome", outcome)))),
            failovers: CAUSES
                .map(cause_name)
                .map(|cause| (cause, self.failovers.get_or_create_owned(&with("cause", cause)))),
            attempts: ["local", "split"].map(|how| self.attempts.get_or_create_owned(&with("placement", how))),
            peer_fetches: self.peer_fetches.get_or_create_owned(&model),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(&model),
            cached_tokens: self.cached_tokens.get_or_create_owned(&model),
            phases: PHASES.map(|phase| self.phases.get_or_create_owned(&with("phase", phase))),
        }
    }

    pub fn account(&self, model: &ServedModel, record: Record, span: &Span) {
        model.pool.metrics.count_request(&record);
        let (summary, timings) = (&record.summary, &record.summary.timings);
        let millis = |time: Duration| time.as_micros() as f64 / 1e3;
        let (prefill_worker, decode_worker) =
            record.workers.map(|(one, other)| (one.id.clone(), other.id.clone())).unwrap_or_default();
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let request = RecentRequest {
            request_id: record.request_id,
            model: model.name().to_owned(),
            outcome: record.outcome.to_owned(),
            started_at_ms: since_1970.saturating_sub(record.total).as_millis() as u64,
            prefill_worker,
            decode_worker,
            prompt_tokens: record.prompt_tokens,
            cached_tokens: summary.cached_tokens,
            generated_tokens: record.generated_tokens,
            transfer_bytes: summary.transfer_bytes,
            failovers: summary.failovers,
            queue_ms: millis(timings.queue),
            prefill_ms: millis(timings.prefill),
            transfer_ms: millis(timings.transfer),
            first_token_ms: millis(timings.first_token),
            decode_ms: millis(timings.decode),
            total_ms: millis(record.total),
        };
        if matches!(record.outcome, "failed" | "unavailable") {
            span.record("otel.status_code", "error");
        }
        tracing::info!(
            parent: span,
            request_id = request.request_id,
            outcome = record.outcome,
            prompt_tokens = request.prompt_tokens,
            cached_tokens = request.cached_tokens,
            generated_tokens = request.generated_tokens,
            first_token_ms = request.first_token_ms,
            total_ms = request.total_ms,
            "request ended"
        );
        let mut recent = self.recent.lock();
        recent.truncate(RECENT_REQUESTS - 1);
        recent.push_front(request);
    }
}

impl ModelMetrics {
    pub fn count_attempt(&self, split: bool, has_donor: bool) {
        self.attempts[usize::from(split)].inc();
        self.peer_fetches.inc_by(has_donor.into());
    }

    pub fn count_failover(&self, cause: &str) {
        increase(&self.failovers, cause);
    }

    fn count_request(&self, record: &Record) {
        increase(&self.requests, record.outcome);
        if record.opened {
            self.prompt_tokens.inc_by(record.prompt_tokens.into());
            self.cached_tokens.inc_by(record.summary.cached_tokens.into());
            let timings = &record.summary.timings;
            // A phase that a request did not have would only drag the quantiles to zero.
            let times = [timings.prefill, timings.transfer, timings.first_token, timings.decode, record.total];
            let times = [Some(timings.queue)].into_iter().chain(times.map(|time| (!time.is_zero()).then_some(time)));
            for (histogram, time) in self.phases.iter().zip(times) {
                time.into_iter().for_each(|time| histogram.observe(time.as_secs_f64()));
            }
        }
    }
}

fn increase(counters: &[(&str, Counter)], label: &str) {
    if let Some((_, counter)) = counters.iter().find(|(name, _)| *name == label) {
        counter.inc();
    }
}

/// Gauges, read afresh at each scrape so that a worker that left leaves no series behind.
#[derive(Default)]
struct Snapshot {
    registry: Registry,
    families: Vec<(&'static str, Gauges)>,
}

impl Snapshot {
    fn set(&mut self, name: &'static str, help: &str, labels: &Labels, value: f64) {
        let known = self.families.iter().position(|(known, _)| *known == name);
        let position = known.unwrap_or_else(|| {
            let family = Family::default();
            self.registry.register(name, help, family.clone());
            self.families.push((name, family));
            self.families.len() - 1
        });
        self.families[position].1.get_or_create(labels).set(value);
    }

    fn add(&mut self, pool: &Pool) {
        let loads: Vec<Load> = pool.members().into_iter().map(|(member, _)| member.load).collect();
        let sum = |counts: &dyn Fn(&Load) -> bool, value: &dyn Fn(&Load) -> f64| {
            loads.iter().filter(|load| counts(load)).fold(0.0, |sum, load| sum + value(load))
        };
        let name = pool.model.served_name.clone();
        let model = vec![("model", name.clone())];
        self.set("baton_requests_open", "Prompts that this router has under way", &model, pool.open_jobs() as f64);
        self.set(
            "baton_cache_index_pages",
            "Cached pages that this router knows of",
            &model,
            pool.indexed_pages() as f64,
        );
        for role in [Role::Prefill, Role::Decode, Role::Both] {
            let labels = vec![("model", name.clone()), ("role", role.name().to_owned())];
            let mut gauge = |name, help, value: &dyn Fn(&Load) -> f64| {
                self.set(name, help, &labels, sum(&|load| load.role() == role, value))
            };
            gauge("baton_workers", "Workers that take requests", &|load| (!load.draining).into());
            gauge("baton_requests_running", "Requests running on the role's workers", &|load| load.running.into());
            gauge("baton_requests_waiting", "Requests waiting on the role's workers", &|load| load.waiting.into());
            gauge("baton_prefill_backlog_tokens", "Prompt tokens yet to be computed", &|load| {
                load.prefill_backlog as f64
            });
        }

        // Gateways see the cluster as one vLLM server. A split request counts once, on its decode worker.
        let splits = loads.iter().any(|load| load.role() != Role::Prefill);
        let decoding = |value: &dyn Fn(&Load) -> f64| sum(&|load| !splits || load.role() != Role::Prefill, value);
        let model = vec![("model_name", name)];
        let pages = decoding(&|load| load.pages.unwrap_or_default().total.into());
        let used = decoding(&|load| load.pages.unwrap_or_default().in_use.into());
        self.set("vllm:num_requests_running", "Requests running", &model, decoding(&|load| load.running.into()));
        self.set("vllm:num_requests_waiting", "Requests waiting", &model, decoding(&|load| load.waiting.into()));
        self.set("vllm:kv_cache_usage_perc", "The share of pages in use, from 0 to 1", &model, used / pages.max(1.0));
        let page_tokens = pool.founder.pairing.as_ref().map_or(0, |pairing| pairing.page_tokens);
        let sizes = [model, vec![("block_size", page_tokens.to_string()), ("num_gpu_blocks", pages.to_string())]];
        self.set("vllm:cache_config_info", "The size and number of pages", &sizes.concat(), 1.0);
        let adapters: Vec<_> = pool.offer().adapters.iter().map(|adapter| adapter.name.clone()).collect();
        if !adapters.is_empty() {
            let labels = vec![
                ("max_lora", adapters.len().to_string()),
                ("running_lora_adapters", adapters.join(",")),
                ("waiting_lora_adapters", String::new()),
            ];
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            self.set("vllm:lora_requests_info", "The loaded adapters; the value is the time", &labels, now);
        }
    }
}

impl Cluster {
    /// Newest first.
    pub fn recent_requests(&self) -> Vec<RecentRequest> {
        self.shared.metrics.recent.lock().iter().cloned().collect()
    }

    /// Adds a front's own metrics. Their names get the prefix `baton_`.
    pub fn register_metrics(&self, register: impl FnOnce(&mut Registry)) {
        register(&mut self.shared.metrics.registry.lock());
    }

    /// Every series, as OpenMetrics text.
    pub fn metrics(&self) -> String {
        let mut snapshot = Snapshot::default();
        // A model that has lost its workers shows zeros, unless another pool serves it.
        let known = self.shared.pools.read().clone();
        let serving = self.shared.serving_pools();
        let unserved =
            known.iter().filter(|pool| serving.iter().all(|other| other.model.served_name != pool.model.served_name));
        unserved.chain(&serving).for_each(|pool| snapshot.add(pool));
        let unreachable = self.shared.unreachable.lock().len() as f64;
        snapshot.set(
            "baton_workers_unreachable",
            "Listed workers that this router cannot use",
            &Labels::new(),
            unreachable,
        );
        let mut text = String::new();
        encode_registry(&mut text, &self.shared.metrics.registry.lock())
            .and_then(|()| encode(&mut text, &snapshot.registry))
            .expect("writing to a string cannot fail");
        text
    }
}
