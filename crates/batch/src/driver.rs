//! The loop of a run: fill the window, take the next outcome, record it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::sync::CancellationToken;

use crate::output::ResultLog;
use crate::plan::WorkPlan;
use crate::progress::BatchProgress;
use crate::server::{BatchServer, ReadyLine, SendOutcome};
use crate::window::SendWindow;

const TICK: Duration = Duration::from_millis(100);
const SYNC_INTERVAL: Duration = Duration::from_secs(5);
/// No request is added while the open ones have this many bytes.
const MAX_OPEN_BYTES: usize = 256 << 20;

struct EndedRequest {
    line: ReadyLine,
    sent_under: usize,
    outcome: SendOutcome,
}

/// A time in which requests have come back and none was answered.
struct Standstill {
    since: Instant,
    last_cause: String,
}

pub struct BatchDriver<'a> {
    plan: &'a mut WorkPlan,
    results: &'a mut ResultLog,
    server: Arc<BatchServer>,
    window: SendWindow,
    progress: BatchProgress,
    open: JoinSet<EndedRequest>,
    open_bytes: usize,
    /// Lines that came back unanswered. They go before any new one, so there are never more than were open at once.
    returned: VecDeque<ReadyLine>,
    /// While the server is down, this holds the one task that waits for it.
    recovery: JoinSet<()>,
    standstill: Option<Standstill>,
    /// Why no more is sent, though open requests may finish.
    failure: Option<anyhow::Error>,
}

impl<'a> BatchDriver<'a> {
    pub fn new(
        plan: &'a mut WorkPlan,
        results: &'a mut ResultLog,
        server: BatchServer,
        window: SendWindow,
        progress: BatchProgress,
    ) -> Self {
        Self {
            plan,
            results,
            server: Arc::new(server),
            window,
            progress,
            open: JoinSet::new(),
            open_bytes: 0,
            returned: VecDeque::new(),
            recovery: JoinSet::new(),
            standstill: None,
            failure: None,
        }
    }

    /// Gives up after a standstill of `patience`. The lines that are left then get no result, so a later run sends them.
    pub async fn run(mut self, patience: Duration, stop: &CancellationToken) -> Result<()> {
        let (mut ticks, mut synced) = (interval(TICK), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if let Some(Standstill { since, last_cause }) = &self.standstill
                && self.open.is_empty()
                && since.elapsed() >= patience
            {
                self.failure
                    .get_or_insert_with(|| anyhow!("nothing was answered within --retry-seconds: {last_cause}"));
            }
            let is_ending = stop.is_cancelled() || self.failure.is_some();
            let is_all_sent = !is_ending && self.fill_window()?;
            if self.open.is_empty() && (is_ending || is_all_sent || self.results.counts.done >= self.plan.input.lines) {
                self.progress.finish();
                return self.failure.map_or(Ok(()), Err);
            }
            tokio::select! {
                Some(ended) = self.open.join_next() => self.take(ended?)?,
                Some(_) = self.recovery.join_next() => self.progress.aside(|| tracing::info!("the router is back")),
                _ = ticks.tick() => {
                    self.progress.show(self.results.counts, self.open.len());
                    if synced.elapsed() >= SYNC_INTERVAL {
                        self.results.sync()?;
                        synced = Instant::now();
                    }
                }
            }
        }
    }

    /// Returns whether it ran out of lines.
    fn fill_window(&mut self) -> Result<bool> {
        let sent_under = self.window.size(Instant::now());
        while self.recovery.is_empty() && self.open.len() < sent_under && self.open_bytes < MAX_OPEN_BYTES {
            let server = self.server.clone();
            let next = match self.returned.pop_front() {
                None => self.plan.next_request(&self.results.earlier, |line, request| server.prepare(line, request))?,
                returned => returned,
            };
            let Some(line) = next else { return Ok(true) };
            self.open_bytes += line.body.len();
            self.open.spawn(async move { EndedRequest { outcome: server.send(&line).await, line, sent_under } });
        }
        Ok(false)
    }

    fn take(&mut self, EndedRequest { line, sent_under, outcome }: EndedRequest) -> Result<()> {
        let now = Instant::now();
        self.open_bytes -= line.body.len();
        let last_cause = match outcome {
            SendOutcome::Answered(answer) => {
                let mut record = || self.results.record(line.line, Some(&line.custom_id), &answer.result);
                // Only a failure is logged, and redrawing the bar for every line would be slow.
                if answer.result.error.is_some() { self.progress.aside(record) } else { record() }?;
                self.progress.count(answer.tokens);
                self.window.answered(sent_under, answer.queued_share, now);
                self.standstill = None;
                return Ok(());
            }
            SendOutcome::Denied(cause) => {
                self.failure.get_or_insert_with(|| anyhow!(cause));
                return Ok(());
            }
            SendOutcome::Refused { retry_after, cause } => {
                self.window.refused(self.open.len(), retry_after, now);
                self.progress.refused(&cause);
                cause
            }
            SendOutcome::Down(cause) => {
                if self.recovery.is_empty() {
                    self.progress.aside(|| tracing::warn!("waiting for the router: {cause}"));
                    let server = self.server.clone();
                    self.recovery.spawn(async move { server.wait_until_up().await });
                }
                cause
            }
        };
        self.returned.push_back(line);
        self.standstill = Some(Standstill { since: self.standstill.take().map_or(now, |old| old.since), last_cause });
        Ok(())
    }
}
