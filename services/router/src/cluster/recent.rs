//! What is kept of a request that has ended: its counts, a log line, and a place among the recent ones.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_routing::{Failover, JobRecord};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::Span;

use super::usage::UsageByKey;

const RECENT_REQUESTS: usize = 256;
/// A refused request's id and model are whatever its client sent, so they are cut to this length.
const MAX_NAME_CHARS: usize = 256;

/// A request that has ended. It holds none of the request's text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecentRequest {
    pub request_id: String,
    /// The name of the caller's key.
    pub key: String,
    pub model: String,
    /// The version of the model that gave its last token, or that it was meant for. Empty if it never got one.
    #[serde(default)]
    pub weight_version: String,
    /// `done`, `cancelled`, `timed_out`, `aborted`, `invalid`, `rate_limited`, `overloaded`, `unavailable` or `failed`.
    pub outcome: String,
    /// When it arrived, in milliseconds since 1970.
    pub started_at_ms: u64,
    /// The workers of its last attempt. They are equal unless it was split.
    pub prefill_worker: String,
    pub decode_worker: String,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub generated_tokens: u32,
    /// What it asked for, if it was turned away for load or for its key's limits.
    pub refused_tokens: u64,
    pub transfer_bytes: u64,
    pub failovers: u32,
    /// The first 8 failovers.
    pub failed_over_from: Vec<FailoverView>,
    /// With `prefill_ms`, `transfer_ms` and `other_ms`, it adds up to `first_token_ms`.
    pub queue_ms: f64,
    /// The part of `queue_ms` in which a split request's decode worker had no space for it.
    pub decode_queue_ms: f64,
    pub prefill_ms: f64,
    pub transfer_ms: f64,
    pub other_ms: f64,
    /// Null if it gave no token.
    pub first_token_ms: Option<f64>,
    pub decode_ms: f64,
    pub total_ms: f64,
}

/// An attempt that was given up for another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Failover")]
pub struct FailoverView {
    pub worker: String,
    /// `worker_lost`, `worker_failed`, `handoff_failed`, `overloaded` or `draining`.
    pub cause: String,
}

/// A request that was turned away before it reached the cluster.
pub struct Refused<'a> {
    pub request_id: &'a str,
    pub key: &'a Arc<str>,
    /// The name as the client gave it.
    pub model: Option<&'a str>,
    /// The served model that this means, if any.
    pub base: Option<&'a str>,
    pub outcome: &'static str,
    pub tokens: u64,
}

#[derive(Default)]
pub struct RequestLog {
    requests: Mutex<VecDeque<RecentRequest>>,
    usage: Arc<UsageByKey>,
}

impl RecentRequest {
    fn new(model: &str, version: &str, outcome: &str, record: JobRecord) -> Self {
        let (summary, timings) = (&record.summary, &record.summary.timings);
        let millis = |time: Duration| time.as_micros() as f64 / 1e3;
        let view = |Failover { worker, cause }| FailoverView { worker, cause: cause.label().to_owned() };
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            request_id: record.request_id.chars().take(MAX_NAME_CHARS).collect(),
            key: record.tenant.to_string(),
            model: model.chars().take(MAX_NAME_CHARS).collect(),
            weight_version: version.to_owned(),
            outcome: outcome.to_owned(),
            started_at_ms: since_1970.saturating_sub(record.total).as_millis() as u64,
            prefill_worker: record.prefill_worker,
            decode_worker: record.decode_worker,
            prompt_tokens: record.prompt_tokens,
            cached_tokens: summary.cached_tokens,
            generated_tokens: record.generated_tokens,
            refused_tokens: record.refused_tokens,
            transfer_bytes: summary.transfer_bytes,
            failovers: summary.failovers,
            failed_over_from: record.failovers.into_iter().map(view).collect(),
            queue_ms: millis(timings.queue),
            decode_queue_ms: millis(timings.decode_queue),
            prefill_ms: millis(timings.prefill),
            transfer_ms: millis(timings.transfer),
            other_ms: millis(timings.other),
            first_token_ms: (record.generated_tokens > 0).then(|| millis(timings.first_token)),
            decode_ms: millis(timings.decode),
            total_ms: millis(record.total),
        }
    }
}

impl RequestLog {
    /// `base` is the served model that `model` means, if any.
    pub fn account(
        &self,
        model: &str,
        base: Option<&str>,
        version: &str,
        outcome: &str,
        record: JobRecord,
        span: &Span,
    ) {
        self.usage.count(base, outcome, &record);
        let request = RecentRequest::new(model, version, outcome, record);
        if matches!(outcome, "failed" | "unavailable") {
            span.record("otel.status_code", "error");
        }
        tracing::info!(
            parent: span,
            request_id = request.request_id,
            key = request.key,
            model = request.model,
            weight_version = request.weight_version,
            outcome,
            prompt_tokens = request.prompt_tokens,
            cached_tokens = request.cached_tokens,
            generated_tokens = request.generated_tokens,
            refused_tokens = request.refused_tokens,
            prefill_worker = request.prefill_worker,
            decode_worker = request.decode_worker,
            failovers = request.failovers,
            queue_ms = request.queue_ms,
            decode_queue_ms = request.decode_queue_ms,
            prefill_ms = request.prefill_ms,
            transfer_ms = request.transfer_ms,
            other_ms = request.other_ms,
            first_token_ms = request.first_token_ms,
            decode_ms = request.decode_ms,
            total_ms = request.total_ms,
            "request ended"
        );
        self.push(request);
    }

    pub fn note_refusal(&self, Refused { request_id, key, model, base, outcome, tokens }: Refused) {
        let (request_id, tenant) = (request_id.to_owned(), key.clone());
        let record = JobRecord { request_id, tenant, refused_tokens: tokens, ..JobRecord::default() };
        if outcome == "invalid" {
            // What an invalid request gives as its model may be any text, which must stay out of the log.
            self.usage.count(base, outcome, &record);
            self.push(RecentRequest::new(model.unwrap_or_default(), "", outcome, record));
        } else {
            let model = model.filter(|name| !name.is_empty()).or(base).unwrap_or_default();
            self.account(model, base, "", outcome, record, &Span::none());
        }
    }

    pub fn usage(&self) -> &Arc<UsageByKey> {
        &self.usage
    }

    pub fn recent(&self) -> Vec<RecentRequest> {
        self.requests.lock().iter().cloned().collect()
    }

    fn push(&self, request: RecentRequest) {
        let mut recent = self.requests.lock();
        recent.truncate(RECENT_REQUESTS - 1);
        recent.push_front(request);
    }
}
