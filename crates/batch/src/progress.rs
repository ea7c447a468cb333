//! Shows how far a run is: as a bar on a terminal, and otherwise in the log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::output::ResultCounts;
use crate::reply::TokenTotals;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct BatchProgress {
    bar: ProgressBar,
    lines: u64,
    /// Rates leave out the lines that were done before this run.
    done_before: u64,
    start: Instant,
    tokens: TokenTotals,
    logged: Instant,
    refusal_logged: Option<Instant>,
}

impl BatchProgress {
    pub fn new(lines: u64, done_before: u64) -> Self {
        tracing::info!("sending {} of {lines} lines", lines - done_before);
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(lines).with_style(style).with_finish(ProgressFinish::AndClear);
        let (start, tokens) = (Instant::now(), TokenTotals::default());
        Self { bar, lines, done_before, start, tokens, logged: start, refusal_logged: None }
    }

    pub fn count(&mut self, tokens: TokenTotals) {
        self.tokens.add(tokens);
    }

    pub fn show(&mut self, ResultCounts { done, failed }: ResultCounts, open: usize) {
        let seconds = self.start.elapsed().as_secs_f64();
        let tokens_per_s = (self.tokens.prompt.saturating_add(self.tokens.output) as f64 / seconds) as u64;
        let left = seconds * self.lines.saturating_sub(done) as f64 / (done - self.done_before) as f64;
        let left = Duration::try_from_secs_f64(left).ok();
        if !self.bar.is_hidden() {
            let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
            self.bar.set_position(done);
            self.bar.set_message(format!("{failed} failed, {open} open, {tokens_per_s} tokens/s{left}"));
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            let seconds_left = left.map(|left| left.as_secs());
            tracing::info!(done, lines = self.lines, failed, open, tokens_per_s, seconds_left, "progress");
        }
    }

    pub fn refused(&mut self, cause: &str) {
        if self.refusal_logged.is_none_or(|logged| logged.elapsed() >= LOG_INTERVAL) {
            self.refusal_logged = Some(Instant::now());
            self.aside(|| tracing::info!("slowing down: {cause}"));
        }
    }

    /// Runs `log` with the bar out of its way.
    pub fn aside<T>(&self, log: impl FnOnce() -> T) -> T {
        self.bar.suspend(log)
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        let seconds = self.start.elapsed().as_millis() as f64 / 1000.0;
        tracing::info!(prompt_tokens = self.tokens.prompt, output_tokens = self.tokens.output, seconds, "sent");
    }
}
