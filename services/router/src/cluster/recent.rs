//! What is kept of a request that has ended: its counts, a log line, and a place among the recent ones.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tracing::Span;

use super::flight::Record;
use super::{Cluster, ServedModel};

const RECENT_REQUESTS: usize = 256;

/// A request that has ended. It holds none of the request's text.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RecentRequest {
    pub request_id: String,
    pub model: String,
    /// `done`, `cancelled`, `aborted`, `invalid`, `overloaded`, `unavailable` or `failed`.
    pub outcome: String,
    /// When it arrived, in milliseconds since 1970.
    pub started_at_ms: u64,
    /// The workers of its last attempt. They are equal unless it was split.
    pub prefill_worker: String,
    pub decode_worker: String,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub generated_tokens: u32,
    pub transfer_bytes: u64,
    pub failovers: u32,
    pub queue_ms: f64,
    pub prefill_ms: f64,
    pub transfer_ms: f64,
    pub first_token_ms: f64,
    pub decode_ms: f64,
    pub total_ms: f64,
}

#[derive(Default)]
pub(super) struct Recent(Mutex<VecDeque<RecentRequest>>);

impl Recent {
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
        let mut recent = self.0.lock();
        recent.truncate(RECENT_REQUESTS - 1);
        recent.push_front(request);
    }
}

impl Cluster {
    /// Newest first.
    pub fn recent_requests(&self) -> Vec<RecentRequest> {
        self.shared.recent.0.lock().iter().cloned().collect()
    }
}
