//! One job under way: what is sent to its workers, and how their events become the client's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::{Job, Token};
use baton_routing::placement::WorkerId;
use baton_routing::recovery::{Attempt, Cause, End, LegId};
use baton_wire::internal::{self, Choice, Ended, Prefilled, Start, Tenant, WorkerInfo};
use tracing::Span;

use super::generation::{Mailbox, Stalled};
use super::metrics::ModelMetrics;
use super::{Failover, JobEvent, JobSummary, PromptResult, Refusal, ServedModel, SubmitOptions};

/// How many of a job's failovers are kept on its record.
const FAILOVERS_KEPT: usize = 8;
/// Another pool counts a job's failures afresh, so one that keeps failing must not go from pool to pool.
const MAX_FAILOVERS_TO_MOVE: u32 = 3;

/// How a job went, for metrics, the log and the recent requests.
#[derive(Default)]
pub struct Record {
    pub request_id: String,
    /// The tenant's name.
    pub key: Arc<str>,
    pub outcome: &'static str,
    pub summary: JobSummary,
    pub prompt_tokens: u32,
    pub generated_tokens: u32,
    /// What it asked for, if it was turned away for load or for its key's limits.
    pub refused_tokens: u64,
    /// The prompt counts as used by its key.
    pub used_prompt: bool,
    /// The prompt's results reached the client.
    pub opened: bool,
    /// The last attempt's computing and decoding workers.
    pub workers: Option<(Arc<WorkerInfo>, Arc<WorkerInfo>)>,
    pub failovers: Vec<Failover>,
    pub total: Duration,
}

/// What has arrived of the prompt's results, and the tokens that overtook them.
#[derive(Default)]
struct Held {
    export: Option<Box<Prefilled>>,
    main: Option<Box<Prefilled>>,
    /// The readings that came ahead of `main`, and those ahead of `export`.
    early: [Prefilled; 2],
    tokens: Vec<Token>,
}

pub struct Flight {
    pub job: Job,
    pub options: SubmitOptions,
    /// When its clock started: at `submit`, less the time for which the request was held.
    pub arrived: Instant,
    mailbox: Arc<Mailbox>,
    span: Span,
    /// `None` once the job is open.
    held: Option<Held>,
    summary: JobSummary,
    /// What the first attempt found or was expected to find cached. A retry also finds what that attempt computed.
    first_cached: Option<u32>,
    workers: Option<(Arc<WorkerInfo>, Arc<WorkerInfo>)>,
    exporter: Option<WorkerId>,
    failovers: Vec<Failover>,
    /// What a worker said when it ended the last leg.
    complaint: String,
    /// Why a token could not be queued for the client.
    stalled: Option<Refusal>,
    generated_tokens: u32,
    /// Set while it is on no worker and not yet open.
    unplaced_since: Option<Instant>,
    opened: Option<Instant>,
    first_token: Option<Instant>,
    last_token: Instant,
    /// Token gaps are those of the first choice.
    last_gap_mark: Option<Instant>,
}

impl Flight {
    pub fn new(job: Job, mailbox: Arc<Mailbox>, span: Span, options: SubmitOptions) -> Box<Self> {
        let arrived = Instant::now() - options.held;
        Box::new(Self {
            job,
            mailbox,
            span,
            options,
            arrived,
            held: Some(Held::default()),
            summary: JobSummary::default(),
            first_cached: None,
            workers: None,
            exporter: None,
            failovers: Vec::new(),
            complaint: String::new(),
            stalled: None,
            generated_tokens: 0,
            unplaced_since: Some(arrived),
            opened: None,
            first_token: None,
            last_token: arrived,
            last_gap_mark: None,
        })
    }

    /// The order for an attempt, without its route.
    pub fn start(
        &mut self,
        attempt: Attempt,
        computer: &Arc<WorkerInfo>,
        decoder: &Arc<WorkerInfo>,
        now: Instant,
    ) -> Box<Start> {
        self.count_unplaced_time(now);
        self.exporter = attempt.plan.exporter;
        self.workers = Some((computer.clone(), decoder.clone()));
        self.first_cached.get_or_insert(attempt.plan.cached_tokens);
        let mut job = internal::Job::from(self.job.clone());
        job.choices = attempt.choices.into_iter().map(|(index, generated)| Choice { index, generated }).collect();
        job.max_tokens = attempt.plan.max_tokens;
        if attempt.resumed {
            (job.prompt_logprobs, job.embedding) = (None, false);
            job.priority = job.priority.saturating_sub(1);
        }
        let queue_ms = attempt.patience.as_millis().try_into().unwrap_or(u32::MAX);
        let tenant = Some(Tenant { name: self.options.tenant.name.to_string(), weight: self.options.tenant.weight });
        Box::new(Start {
            job: Some(job),
            queue_ms,
            tenant,
            traceparent: self.options.traceparent.clone(),
            request_key: self.options.request_key,
            takes_prompt_outputs: true,
            ..Start::default()
        })
    }

    fn count_unplaced_time(&mut self, now: Instant) {
        self.summary.timings.queue += self.unplaced_since.take().map_or(Duration::ZERO, |since| now - since);
    }

    pub fn may_move(&self) -> bool {
        self.summary.failovers <= MAX_FAILOVERS_TO_MOVE
    }

    /// Sends it back to its client's task, to be submitted to `successor`.
    pub fn redirect(mut self: Box<Self>, successor: ServedModel) {
        self.job.adapter.clone_from(&successor.adapter);
        self.options.pin.clear();
        self.mailbox.clone().redirect(self, successor);
    }

    pub fn prompt_readings(&mut self, leg: LegId, readings: &mut Prefilled) {
        if let Some(early) = self.held.as_mut().map(|held| &mut held.early[usize::from(leg.is_export())]) {
            early.prompt_logprobs.append(&mut readings.prompt_logprobs);
            early.hidden_states.append(&mut readings.hidden_states);
        }
    }

    pub fn prefilled(&mut self, leg: LegId, mut prefilled: Box<Prefilled>) {
        self.prompt_readings(leg, &mut prefilled);
        if let Some(held) = &mut self.held {
            let all = std::mem::take(&mut held.early[usize::from(leg.is_export())]);
            (prefilled.prompt_logprobs, prefilled.hidden_states) = (all.prompt_logprobs, all.hidden_states);
            *(if leg.is_export() { &mut held.export } else { &mut held.main }) = Some(prefilled);
        }
    }

    pub fn token(&mut self, token: Token, now: Instant, metrics: &ModelMetrics) -> Result<(), Stalled> {
        if let Some(held) = &mut self.held {
            held.tokens.push(token);
            return Ok(());
        }
        if let Some(previous) = self.last_gap_mark.filter(|_| token.choice == 0) {
            metrics.token_gap.observe((now - previous).as_secs_f64());
        }
        self.deliver(token, now)
    }

    pub fn ended(&mut self, ended: Ended) {
        self.summary.verify_steps = self.summary.verify_steps.saturating_add(ended.verify_steps);
        self.summary.accepted_tokens = self.summary.accepted_tokens.saturating_add(ended.accepted_tokens);
        if ended.outcome() != baton_wire::internal::Outcome::Done {
            self.complaint = ended.message;
        }
    }

    pub fn open(&mut self, now: Instant) {
        let Some(Held { export, main, tokens, .. }) = self.held.take() else { return };
        let mut prompt = Box::<PromptResult>::default();
        self.opened = Some(now);
        self.spend(self.job.prompt.len(), now);
        let summary = &mut self.summary;
        // An importer only waits while the exporter works, so its times are not added.
        if let Some(computer) = export.as_ref().or(main.as_ref()) {
            summary.timings.queue += Duration::from_micros(computer.queue_us);
            summary.timings.prefill = Duration::from_micros(computer.prefill_us);
        }
        if let (Some(export), Some(import)) = (&export, &main) {
            summary.timings.decode_queue = Duration::from_micros(import.queue_us.min(export.queue_us));
        }
        // The exporter ran the leading rows.
        for part in export.into_iter().chain(main) {
            prompt.cached_tokens = prompt.cached_tokens.max(part.cached_tokens);
            prompt.logprobs.extend(part.prompt_logprobs.into_iter().map(Into::into));
            prompt.hidden_states.extend(part.hidden_states.into_iter().map(|state| state.values));
            prompt.embedding = part.embedding.map(|embedding| embedding.values).or(prompt.embedding.take());
            summary.timings.transfer = summary.timings.transfer.max(Duration::from_micros(part.transfer_us));
            summary.transfer_bytes = summary.transfer_bytes.max(part.transfer_bytes);
        }
        if summary.failovers > 0 {
            prompt.cached_tokens = prompt.cached_tokens.min(self.first_cached.unwrap_or(0));
        }
        summary.cached_tokens = prompt.cached_tokens;
        self.mailbox.post(JobEvent::Prompt(prompt));
        for token in tokens {
            // If these fill the mailbox, the next token finds out.
            let _ = self.deliver(token, now);
        }
    }

    pub fn retry(&mut self, cause: Cause, culprit: WorkerId, now: Instant, metrics: &ModelMetrics) {
        if let Some(held) = &mut self.held {
            if let Some(export) = held.export.as_ref().filter(|_| self.summary.failovers == 0) {
                self.first_cached = Some(export.cached_tokens);
            }
            *held = Held::default();
            self.unplaced_since = Some(now);
        }
        self.summary.failovers += 1;
        let (cause, detail) = (cause_name(cause), std::mem::take(&mut self.complaint));
        metrics.count_failover(cause);
        let exported = self.exporter == Some(culprit);
        let card = self.workers.as_ref().map(|(computer, decoder)| if exported { computer } else { decoder });
        let worker = card.map(|card| card.id.clone()).unwrap_or_default();
        tracing::info!(parent: &self.span, request_id = self.job.request_id, worker, cause, detail, "failover");
        if self.failovers.len() < FAILOVERS_KEPT {
            self.failovers.push(Failover { worker, cause: cause.to_owned() });
        }
    }

    pub fn mark_aborted(&mut self) {
        self.summary.aborted = true;
    }

    pub fn end(mut self: Box<Self>, end: End, now: Instant) {
        let complaint = std::mem::take(&mut self.complaint);
        let refusal = match end {
            End::Cancelled | End::Done if let Some(refusal) = self.stalled.take() => refusal,
            End::Cancelled if self.summary.aborted => return self.close("aborted", None, now),
            End::Cancelled => {
                let outcome = self.options.cancellation(now);
                return self.close(outcome, None, now);
            }
            End::Done => return self.close("done", None, now),
            End::Invalid => Refusal::Invalid { field: None, message: complaint },
            End::Unplaced(unplaced) => unplaced.into(),
            End::GaveUp(cause) => {
                let reason = if complaint.is_empty() { cause_name(cause) } else { &complaint };
                Refusal::Failed(format!(
                    "the request failed in {} attempts, last with: {reason}",
                    self.summary.failovers + 1
                ))
            }
        };
        self.fail(refusal, now);
    }

    pub fn fail(self: Box<Self>, refusal: Refusal, now: Instant) {
        self.close(refusal.label(), Some(refusal), now);
    }

    fn spend(&self, tokens: usize, now: Instant) {
        if let Some(reservation) = &self.options.reservation {
            reservation.spend(tokens as u64, now);
        }
    }

    /// The prompt, and the longest answer unless only the context bounds it.
    fn asked_tokens(&self) -> u64 {
        let Job { prompt, choices, max_tokens, open_ended, .. } = &self.job;
        prompt.len() as u64 + if *open_ended { 0 } else { choices.len() as u64 * u64::from(*max_tokens) }
    }

    fn deliver(&mut self, token: Token, now: Instant) -> Result<(), Stalled> {
        self.generated_tokens += 1;
        self.spend(1, now);
        self.first_token.get_or_insert(now);
        self.last_token = now;
        if token.choice == 0 {
            self.last_gap_mark = Some(now);
        }
        // After one token is refused none may follow, or the answer would have a hole.
        self.stalled = self.stalled.take().or_else(|| self.mailbox.post_token(token, now).err());
        if self.stalled.is_some() { Err(Stalled) } else { Ok(()) }
    }

    fn close(mut self: Box<Self>, outcome: &'static str, refusal: Option<Refusal>, now: Instant) {
        self.count_unplaced_time(now);
        // A worker may have computed nearly all of a prompt that is given up, so hanging up must not make it free.
        let gave_up_prompt = self.opened.is_none() && self.workers.is_some() && refusal.is_none();
        if gave_up_prompt {
            self.spend(self.job.prompt.len(), now);
        }
        // Before the client hears of the end, since it may send its next request at once.
        self.options.reservation = None;
        let is_refused = self.opened.is_none() && matches!(outcome, "overloaded" | "unavailable");
        let refused_tokens = if is_refused { self.asked_tokens() } else { 0 };
        let timings = &mut self.summary.timings;
        // In whole microseconds, as the phases are shown, so that they add up there too.
        let whole = |time: Duration| Duration::from_micros(time.as_micros() as u64);
        let start_up = whole(self.first_token.or(self.opened).unwrap_or(now) - self.arrived);
        timings.queue = if outcome == "overloaded" && self.opened.is_none() { start_up } else { whole(timings.queue) };
        timings.other = start_up.saturating_sub(timings.queue + timings.prefill + timings.transfer);
        if let Some(first) = self.first_token {
            (timings.first_token, timings.decode) = (start_up, self.last_token - first);
        }
        let last = refusal.map_or_else(|| JobEvent::Done(Box::new(self.summary.clone())), JobEvent::Failed);
        let record = Record {
            request_id: self.job.request_id,
            key: self.options.tenant.name,
            outcome,
            summary: self.summary,
            prompt_tokens: self.job.prompt.len() as u32,
            generated_tokens: self.generated_tokens,
            refused_tokens,
            used_prompt: self.opened.is_some() || gave_up_prompt,
            opened: self.opened.is_some(),
            workers: self.workers,
            failovers: self.failovers,
            total: now - self.arrived,
        };
        self.mailbox.close(last, Box::new(record));
    }
}

pub const CAUSES: [Cause; 5] =
    [Cause::WorkerLost, Cause::WorkerFailed, Cause::RoomFailed, Cause::Overloaded, Cause::Draining];

pub fn cause_name(cause: Cause) -> &'static str {
    match cause {
        Cause::WorkerLost => "worker_lost",
        Cause::WorkerFailed => "worker_failed",
        Cause::RoomFailed => "handoff_failed",
        Cause::Overloaded => "overloaded",
        Cause::Draining => "draining",
    }
}
