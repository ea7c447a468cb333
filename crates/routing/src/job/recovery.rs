//! The rules for whether and when a job is tried again, and how long it may wait.

use std::time::Duration;

use crate::ids::WorkerId;
use crate::limits::{
    MAX_ATTEMPTS, MAX_FAILURES, MAX_FAILURES_IN_A_ROW, MAX_ROOM_FAILURES, MIN_QUEUE_TIMEOUT, PAUSE_WAIT,
    RESUME_TIMEOUT, RETRY_PAUSE, START_ALLOWANCE, WORKER_GRACE,
};
use crate::placement::{AttemptHistory, Demand, Placement};
use crate::record::FailoverCause;

/// What is known of an attempt that failed.
pub struct AttemptFailure {
    pub cause: FailoverCause,
    /// The next attempt avoids this worker.
    pub suspect: WorkerId,
    /// This draining worker still holds the sequence's pages.
    pub prefix_source: Option<WorkerId>,
    /// The attempt's arithmetic, if the client has been sent anything.
    pub sent_arithmetic: Option<usize>,
    /// The job had been admitted, and gave its pages to another tenant.
    pub was_displaced: bool,
    /// The suspect ended or refused it because it is stopping.
    pub was_stopped: bool,
}

pub enum RetryDecision {
    After(Duration),
    Overloaded,
    GiveUp,
}

#[derive(Debug, Default)]
pub struct Recovery {
    history: AttemptHistory,
    /// The job must be out of every queue by then.
    queue_deadline: Duration,
    /// The job waits until then for a worker, should none be able to take it.
    worker_deadline: Duration,
    attempts: u16,
    failures_in_a_row: u32,
    failures: u32,
    room_failures: u32,
    /// A worker has turned the job away for load.
    was_refused: bool,
    /// Since when the job has waited for a pause to end.
    paused_since: Option<Duration>,
}

impl Recovery {
    pub fn new(queue_timeout: Duration, worker_wait: Duration, now: Duration) -> Self {
        Self {
            queue_deadline: now.saturating_add(queue_timeout),
            worker_deadline: now.saturating_add(worker_wait),
            ..Self::default()
        }
    }

    pub fn history(&self) -> &AttemptHistory {
        &self.history
    }

    pub fn may_wait_for_worker(&self, now: Duration) -> bool {
        now < self.worker_deadline
    }

    pub fn is_paused(&self) -> bool {
        self.paused_since.is_some()
    }

    /// The job waits for a pause to end. Returns false once it has waited too long.
    pub fn wait_for_pause(&mut self, now: Duration) -> bool {
        now < *self.paused_since.get_or_insert(now) + PAUSE_WAIT
    }

    /// If the job has waited for a pause, that time does not count against it.
    pub fn end_pause(&mut self, queue_timeout: Duration, now: Duration) {
        if self.paused_since.take().is_some() {
            self.queue_deadline = now.saturating_add(queue_timeout);
            self.worker_deadline = self.worker_deadline.max(now + WORKER_GRACE);
        }
    }

    /// A worker gave the job back, which is nobody's failure. Returns whether the job may have another attempt.
    pub fn retracted(&mut self, sent_arithmetic: Option<usize>, now: Duration) -> bool {
        self.history.admitted = true;
        self.history.prefix_source = None;
        self.history.arithmetic = self.history.arithmetic.or(sent_arithmetic);
        self.paused_since = Some(now);
        self.attempts < MAX_ATTEMPTS
    }

    /// Counts an attempt, and gives its number.
    pub fn begin_attempt(&mut self) -> u16 {
        self.attempts += 1;
        self.attempts - 1
    }

    /// How long an attempt that starts now may wait on its workers.
    pub fn queue_timeout(&self, placement: &Placement, now: Duration) -> Duration {
        let least = if placement.starts_at_once { START_ALLOWANCE } else { MIN_QUEUE_TIMEOUT };
        self.queue_deadline.saturating_sub(now).max(least)
    }

    /// A token has reached the client, so the job is not simply killing every worker that it meets.
    pub fn advanced(&mut self) {
        self.failures_in_a_row = 0;
    }

    pub fn decide(&mut self, failure: &AttemptFailure, demand: &Demand, now: Duration) -> RetryDecision {
        let history = &mut self.history;
        history.admitted |= failure.was_displaced;
        history.prefix_source = failure.prefix_source;
        history.arithmetic = history.arithmetic.or(failure.sent_arithmetic);
        if !history.avoid.contains(&failure.suspect) {
            history.avoid.push(failure.suspect);
        }

        if failure.was_stopped && failure.sent_arithmetic.is_some() {
            history.stopped.push(failure.suspect);
        }

        let mut pause = Duration::ZERO;
        // Workers that run nothing without a handoff get one even after `never_split`, so their failures must count.
        let is_forced = history.never_split && failure.cause == FailoverCause::RoomFailed;
        match if is_forced { FailoverCause::WorkerFailed } else { failure.cause } {
            FailoverCause::WorkerLost | FailoverCause::WorkerFailed => {
                pause = RETRY_PAUSE * self.failures_in_a_row;
                self.failures_in_a_row += 1;
                self.failures += 1;
            }
            FailoverCause::RoomFailed => {
                self.room_failures += 1;
                history.never_split = self.room_failures >= MAX_ROOM_FAILURES;
            }
            FailoverCause::Overloaded => {
                // A new job may ask one more worker, unless it chose its own. An admitted one asks until its deadline.
                let may_ask_again = history.admitted || !(self.was_refused || demand.pins.any());
                if now >= self.queue_deadline || !may_ask_again {
                    return RetryDecision::Overloaded;
                }
                if self.was_refused {
                    pause = RETRY_PAUSE;
                }
                self.was_refused = true;
            }
            FailoverCause::Draining => {}
        }
        if self.failures_in_a_row >= MAX_FAILURES_IN_A_ROW
            || self.failures >= MAX_FAILURES
            || self.attempts >= MAX_ATTEMPTS
        {
            return RetryDecision::GiveUp;
        }

        let is_streaming = failure.sent_arithmetic.is_some();
        if failure.cause != FailoverCause::Overloaded {
            history.admitted = true;
            self.queue_deadline = now.saturating_add(if is_streaming { RESUME_TIMEOUT } else { demand.queue_timeout });
        }
        let grace = now + WORKER_GRACE;
        self.worker_deadline = if is_streaming { grace } else { self.worker_deadline.max(grace) };
        RetryDecision::After(pause)
    }
}
