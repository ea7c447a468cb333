//! Keeps a job's counts and times while it runs, and makes its record at the end.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{DraftStats, Job, Prefilled, ServedWeights, Tenant};

use crate::client::{PromptResult, Refusal};
use crate::record::{Ending, Failover, FailoverCause, JobRecord};

const FAILOVERS_KEPT: usize = 8;

#[derive(Debug)]
pub struct Recorder {
    record: JobRecord,
    arrived: Duration,
    /// The prompt, plus the longest answer unless only the context bounds it.
    asked_tokens: u64,
    /// What the first attempt found, or was expected to find, cached. It is `None` until there has been an attempt.
    first_cached: Option<u32>,
    /// An attempt has been given up before the client had anything.
    has_restarted: bool,
    failures: u32,
    /// This is set while the job is on no worker and its client has nothing yet.
    unplaced_since: Option<Duration>,
    opened: Option<Duration>,
    first_token: Option<Duration>,
    last_token: Duration,
    last_token_of_first_choice: Option<Duration>,
}

impl Recorder {
    pub fn new(job: &Job, tenant: &Tenant, arrived: Duration) -> Self {
        let answer_tokens = if job.open_ended { 0 } else { job.choices.len() as u64 * u64::from(job.max_tokens) };
        let record = JobRecord {
            request_id: job.request_id.clone(),
            tenant: tenant.name.clone(),
            prompt_tokens: job.prompt.len() as u32,
            ..JobRecord::default()
        };
        Self {
            record,
            arrived,
            asked_tokens: job.prompt.len() as u64 + answer_tokens,
            first_cached: None,
            has_restarted: false,
            failures: 0,
            unplaced_since: Some(arrived),
            opened: None,
            first_token: None,
            last_token: arrived,
            last_token_of_first_choice: None,
        }
    }

    pub fn failovers(&self) -> u32 {
        self.record.summary.failovers
    }

    /// How many workers have died or failed under the job, in any dispatcher.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn placed(&mut self, prefill_worker: &str, decode_worker: &str, cached_tokens: u32, now: Duration) {
        self.end_unplaced_time(now);
        self.first_cached.get_or_insert(cached_tokens);
        prefill_worker.clone_into(&mut self.record.prefill_worker);
        decode_worker.clone_into(&mut self.record.decode_worker);
    }

    pub fn weights(&self) -> Option<&Arc<ServedWeights>> {
        self.record.weights.as_ref()
    }

    /// Notes the weights of the next token, and says whether the client would know them by another name than the last.
    pub fn note_weights(&mut self, weights: &Arc<ServedWeights>) -> bool {
        if self.weights().is_some_and(|last| Arc::ptr_eq(last, weights)) {
            return false;
        }
        self.record.weights.replace(weights.clone()).is_some_and(|last| !last.is_named_like(weights))
    }

    /// Takes the times from both assignments' reports, and joins their outputs into the prompt's result.
    pub fn open(&mut self, export: Option<Prefilled>, main: Prefilled, now: Duration) -> PromptResult {
        self.opened = Some(now);
        let summary = &mut self.record.summary;
        let whole = match export {
            Some(mut export) => {
                // An importer only waits while the exporter works, so its times are not added to the exporter's.
                summary.timings.decode_queue = main.queue.min(export.queue);
                export.cached_tokens = export.cached_tokens.max(main.cached_tokens);
                export.transfer = export.transfer.max(main.transfer);
                export.transfer_bytes = export.transfer_bytes.max(main.transfer_bytes);
                export.outputs.append(main.outputs);
                export
            }
            None => main,
        };
        summary.timings.queue += whole.queue;
        summary.timings.prefill = whole.prefill;
        summary.timings.transfer = whole.transfer;
        summary.transfer_bytes = whole.transfer_bytes;
        summary.cached_tokens = whole.cached_tokens;
        if self.has_restarted {
            // A retry also finds cached what the first attempt computed for this very job.
            summary.cached_tokens = summary.cached_tokens.min(self.first_cached.unwrap_or(0));
        }
        PromptResult {
            weights: self.record.weights.clone().unwrap_or_default(),
            cached_tokens: summary.cached_tokens,
            logprobs: whole.outputs.logprobs,
            hidden_states: whole.outputs.hidden_states,
            embedding: whole.outputs.embedding,
            routed_experts: whole.outputs.routed_experts,
        }
    }

    /// Replaces an estimate with the worker's own count. That of a retry would include what the job itself computed.
    pub fn correct_cached(&mut self, cached_tokens: u32) {
        if self.failovers() == 0 {
            self.record.summary.cached_tokens = cached_tokens.min(self.record.prompt_tokens);
        }
    }

    /// Counts a token for the client. For the first choice, it gives the time since that choice's previous token.
    pub fn token(&mut self, choice: u32, now: Duration) -> Option<Duration> {
        self.record.generated_tokens += 1;
        self.first_token.get_or_insert(now);
        self.last_token = now;
        if choice != 0 {
            return None;
        }
        self.last_token_of_first_choice.replace(now).map(|previous| now.saturating_sub(previous))
    }

    pub fn add_drafts(&mut self, drafts: DraftStats) {
        let summary = &mut self.record.summary;
        summary.verify_steps = summary.verify_steps.saturating_add(drafts.verify_steps);
        summary.accepted_tokens = summary.accepted_tokens.saturating_add(drafts.accepted_tokens);
    }

    /// An attempt is given up. `exporter_cached` is what its exporter found cached, if it got that far.
    pub fn interrupted(&mut self, exporter_cached: Option<u32>, now: Duration) {
        if self.opened.is_none() {
            self.unplaced_since = Some(now);
            if !std::mem::replace(&mut self.has_restarted, true) {
                self.first_cached = exporter_cached.or(self.first_cached);
            }
        }
    }

    pub fn failover(&mut self, failover: Failover) {
        self.failures += u32::from(matches!(failover.cause, FailoverCause::WorkerLost | FailoverCause::WorkerFailed));
        self.record.summary.failovers += 1;
        if self.record.failovers.len() < FAILOVERS_KEPT {
            self.record.failovers.push(failover);
        }
    }

    pub fn finish(mut self, ending: &Ending, now: Duration) -> JobRecord {
        self.end_unplaced_time(now);
        let mut record = self.record;
        record.summary.aborted = *ending == Ending::Aborted;
        record.total = now.saturating_sub(self.arrived);
        record.opened = self.opened.is_some();
        let was_placed = self.first_cached.is_some();
        record.used_prompt = record.opened || (was_placed && !matches!(ending, Ending::Failed(_)));

        // The phases are shown in whole microseconds, and must add up there too.
        let whole = |time: Duration| Duration::from_micros(time.as_micros() as u64);
        let start_up = whole(self.first_token.or(self.opened).unwrap_or(now).saturating_sub(self.arrived));
        let timings = &mut record.summary.timings;
        timings.queue = whole(timings.queue);
        match ending {
            Ending::Failed(Refusal::Overloaded { .. }) if !record.opened => {
                record.refused_tokens = self.asked_tokens;
                timings.queue = start_up;
            }
            Ending::Failed(Refusal::Unavailable(_)) if !record.opened => record.refused_tokens = self.asked_tokens,
            _ => {}
        }
        timings.other = start_up.saturating_sub(timings.queue + timings.prefill + timings.transfer);
        if let Some(first_token) = self.first_token {
            timings.first_token = start_up;
            timings.decode = self.last_token.saturating_sub(first_token);
        }
        record
    }

    fn end_unplaced_time(&mut self, now: Duration) {
        if let Some(since) = self.unplaced_since.take() {
            self.record.summary.timings.queue += now.saturating_sub(since);
        }
    }
}
