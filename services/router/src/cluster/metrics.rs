//! The router's Prometheus counters and histograms.

use baton_protocol::{Assignment, Route};
use baton_routing::{FailoverCause, JobRecord, JobTimings};
use parking_lot::Mutex;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::version_metrics::VersionMetrics;

const OUTCOMES: [&str; 8] =
    ["done", "cancelled", "timed_out", "aborted", "invalid", "overloaded", "unavailable", "failed"];
const PHASES: [&str; 7] = ["queue", "prefill", "transfer", "other", "first_token", "decode", "total"];

pub type Labels = Vec<(&'static str, String)>;
type CounterFamily = Family<Labels, Counter>;
type HistogramFamily = Family<Labels, Histogram, fn() -> Histogram>;

pub struct RouterMetrics {
    pub versions: VersionMetrics,
    registry: Mutex<Registry>,
    requests: CounterFamily,
    attempts: CounterFamily,
    peer_fetches: CounterFamily,
    failovers: CounterFamily,
    prompt_tokens: CounterFamily,
    cached_tokens: CounterFamily,
    generated_tokens: CounterFamily,
    role_changes: CounterFamily,
    phases: HistogramFamily,
    token_gap: HistogramFamily,
}

/// One model's series, looked up once. They exist from the start, so that a first increase shows as one.
pub struct ModelMetrics {
    pub generated_tokens: Counter,
    pub token_gap: Histogram,
    pub role_changes: Counter,
    requests: [(&'static str, Counter); OUTCOMES.len()],
    failovers: [(&'static str, Counter); FailoverCause::ALL.len()],
    local_attempts: Counter,
    split_attempts: Counter,
    peer_fetches: Counter,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    phases: [Histogram; PHASES.len()],
}

impl RouterMetrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("baton");
        let versions = VersionMetrics::new(&mut registry, &OUTCOMES);
        let mut counters = |name, help| {
            let family = CounterFamily::default();
            registry.register(name, help, family.clone());
            family
        };
        let metrics = Self {
            versions,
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

    pub fn register(&self, register: impl FnOnce(&mut Registry)) {
        register(&mut self.registry.lock());
    }

    /// Gives these series and then the `gauges`, as OpenMetrics text.
    pub fn encode(&self, gauges: &Registry) -> String {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry.lock())
            .and_then(|()| encode(&mut text, gauges))
            .expect("writing to a string cannot fail");
        text
    }

    pub fn for_model(&self, name: &str) -> ModelMetrics {
        let model = vec![("model", name.to_owned())];
        let with = |label, value: &str| [&model[..], &[(label, value.to_owned())]].concat();
        ModelMetrics {
            generated_tokens: self.generated_tokens.get_or_create_owned(&model),
            token_gap: self.token_gap.get_or_create_owned(&model),
            role_changes: self.role_changes.get_or_create_owned(&model),
            requests: OUTCOMES.map(|outcome| (outcome, self.requests.get_or_create_owned(&with("outcome", outcome)))),
            failovers: FailoverCause::ALL
                .map(FailoverCause::label)
                .map(|cause| (cause, self.failovers.get_or_create_owned(&with("cause", cause)))),
            local_attempts: self.attempts.get_or_create_owned(&with("placement", "local")),
            split_attempts: self.attempts.get_or_create_owned(&with("placement", "split")),
            peer_fetches: self.peer_fetches.get_or_create_owned(&model),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(&model),
            cached_tokens: self.cached_tokens.get_or_create_owned(&model),
            phases: PHASES.map(|phase| self.phases.get_or_create_owned(&with("phase", phase))),
        }
    }
}

impl ModelMetrics {
    /// An attempt is counted by the one of its assignments that computes the prompt.
    pub fn count_assignment(&self, assignment: &Assignment) {
        match assignment.route {
            Route::Local => self.local_attempts.inc(),
            Route::Export(..) => self.split_attempts.inc(),
            Route::Import(..) => return,
        };
        self.peer_fetches.inc_by(assignment.prefix_source.is_some().into());
    }

    pub fn count_failover(&self, cause: &str) {
        increase(&self.failovers, cause);
    }

    pub fn count_request(&self, outcome: &str, record: &JobRecord) {
        increase(&self.requests, outcome);
        if !record.opened {
            return;
        }
        self.prompt_tokens.inc_by(record.prompt_tokens.into());
        self.cached_tokens.inc_by(record.summary.cached_tokens.into());
        let JobTimings { queue, prefill, transfer, other, first_token, decode, .. } = record.summary.timings;
        let times = [queue, prefill, transfer, other, first_token, decode, record.total];
        for ((phase, histogram), time) in PHASES.into_iter().zip(&self.phases).zip(times) {
            // A phase that a request did not have would only drag the quantiles to zero, but every request queues.
            if !time.is_zero() || phase == "queue" {
                histogram.observe(time.as_secs_f64());
            }
        }
    }
}

fn increase(counters: &[(&str, Counter)], label: &str) {
    if let Some((_, counter)) = counters.iter().find(|(name, _)| *name == label) {
        counter.inc();
    }
}
