//! The router's Prometheus counters and histograms.

use parking_lot::Mutex;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::flight::{CAUSES, Record, cause_name};
use super::{Cluster, gauges};

const OUTCOMES: [&str; 8] =
    ["done", "cancelled", "timed_out", "aborted", "invalid", "overloaded", "unavailable", "failed"];
const PHASES: [&str; 7] = ["queue", "prefill", "transfer", "other", "first_token", "decode", "total"];

pub type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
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
}

impl ModelMetrics {
    pub fn count_attempt(&self, split: bool, has_donor: bool) {
        self.attempts[usize::from(split)].inc();
        self.peer_fetches.inc_by(has_donor.into());
    }

    pub fn count_failover(&self, cause: &str) {
        increase(&self.failovers, cause);
    }

    pub fn count_request(&self, record: &Record) {
        increase(&self.requests, record.outcome);
        if record.opened {
            self.prompt_tokens.inc_by(record.prompt_tokens.into());
            self.cached_tokens.inc_by(record.summary.cached_tokens.into());
            let timings = &record.summary.timings;
            // A phase that a request did not have would only drag the quantiles to zero.
            let times =
                [timings.prefill, timings.transfer, timings.other, timings.first_token, timings.decode, record.total];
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

impl Cluster {
    /// Adds a front's own metrics. Their names get the prefix `baton_`.
    pub fn register_metrics(&self, register: impl FnOnce(&mut Registry)) {
        register(&mut self.shared.metrics.registry.lock());
    }

    /// Every series, as OpenMetrics text.
    pub fn metrics(&self) -> String {
        let gauges = gauges::read(&self.shared);
        let mut text = String::new();
        encode_registry(&mut text, &self.shared.metrics.registry.lock())
            .and_then(|()| encode(&mut text, &gauges))
            .expect("writing to a string cannot fail");
        text
    }
}
