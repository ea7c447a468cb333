//! The figures of one run, worked out from when each chunk came.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::load::positive;

/// The version of a saved report.
const FORMAT: u32 = 1;
const MAX_ERROR_KINDS: usize = 8;

#[derive(Args, Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[command(next_help_heading = "Targets")]
pub struct LatencyTargets {
    /// A request counts as goodput only if its first token came within this time
    #[arg(long, default_value_t = 2000.0, value_name = "MS", value_parser = positive)]
    pub first_token_target_ms: f64,
    /// The same for the mean gap between its tokens; any single gap above this is a stall
    #[arg(long, default_value_t = 100.0, value_name = "MS", value_parser = positive)]
    pub token_gap_target_ms: f64,
}

/// What one request saw, in seconds from the start of the run.
#[derive(Debug, Clone, Default)]
pub struct RequestTiming {
    pub sent: f64,
    /// When each chunk of text came. A server may put several tokens in one.
    pub chunks: Vec<f64>,
    pub usage: Option<ReportedUsage>,
    /// This is `None` if the run ended before the request did.
    pub outcome: Option<Result<(), String>>,
    /// Whether this is a steady stream of a mixed load. If there are any, ITL is measured on them and TTFT on the other
    /// requests.
    pub background: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ReportedUsage {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// A distribution of times, in milliseconds. Percentiles are by the nearest-rank method.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub count: usize,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Latency {
    fn of(mut millis: Vec<f64>) -> Option<Self> {
        millis.sort_by(f64::total_cmp);
        let (count, max) = (millis.len(), *millis.last()?);
        let at = |percent: usize| millis[(percent * count).div_ceil(100) - 1];
        Some(Self {
            count,
            mean: millis.iter().sum::<f64>() / count as f64,
            p50: at(50),
            p90: at(90),
            p99: at(99),
            max,
        })
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BenchReport {
    pub format: u32,
    pub label: String,
    pub model: String,
    pub load: String,
    pub targets: LatencyTargets,
    pub seconds: f64,
    pub completed: usize,
    pub failed: usize,
    /// How often each failure came.
    pub errors: BTreeMap<String, usize>,
    /// Totals over the completed requests, by the server's count.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub first_token_ms: Option<Latency>,
    pub token_gap_ms: Option<Latency>,
    /// The share of streaming time spent in gaps above the target.
    pub stalled_share: f64,
    pub output_tokens_per_s: f64,
    pub requests_per_s: f64,
    /// Requests a second that met both targets.
    pub goodput_per_s: f64,
}

impl RequestTiming {
    fn first_token_ms(&self) -> Option<f64> {
        Some(1000.0 * (self.chunks.first()? - self.sent))
    }

    fn output_tokens(&self) -> u64 {
        self.usage.map_or(self.chunks.len() as u64, |usage| usage.output_tokens)
    }

    pub(crate) fn starts_in_time(&self, targets: LatencyTargets) -> bool {
        self.first_token_ms().is_some_and(|ms| ms <= targets.first_token_target_ms)
    }

    pub(crate) fn streams_in_time(&self, targets: LatencyTargets) -> bool {
        let streaming_ms = self.chunks.first().zip(self.chunks.last()).map_or(0.0, |(a, b)| 1000.0 * (b - a));
        streaming_ms <= targets.token_gap_target_ms * self.output_tokens().saturating_sub(1) as f64
    }

    fn meets(&self, targets: LatencyTargets) -> bool {
        self.starts_in_time(targets) && self.streams_in_time(targets)
    }
}

impl BenchReport {
    /// Measures the time in `window`. The label, model and load are left for the caller to fill in.
    pub fn new(timings: &[RequestTiming], window: Range<f64>, targets: LatencyTargets) -> Self {
        let seconds = window.end - window.start;
        let ratio = |part: f64, whole: f64| if part > 0.0 && whole > 0.0 { part / whole } else { 0.0 };
        let inside = |time: &f64| (window.start..=window.end).contains(time);
        let completed: Vec<_> = timings.iter().filter(|timing| timing.outcome == Some(Ok(()))).collect();
        let counted = completed.iter().filter(|timing| !timing.background || timing.chunks.last().is_some_and(inside));
        let usage = || completed.iter().filter_map(|timing| timing.usage);

        let has_background = timings.iter().any(|timing| timing.background);
        let gaps: Vec<f64> = timings
            .iter()
            .filter(|timing| timing.background == has_background)
            .flat_map(|timing| timing.chunks.windows(2))
            .filter(|pair| pair[1] > window.start && pair[0] < window.end)
            .map(|pair| 1000.0 * (pair[1] - pair[0]))
            .collect();
        let stalled = gaps.iter().filter(|&&gap| gap > targets.token_gap_target_ms).sum();

        // A stream that was cut off has no count of its own, so chunks are weighed by the completed ones.
        let output_tokens: u64 = completed.iter().map(|timing| timing.output_tokens()).sum();
        let completed_chunks: usize = completed.iter().map(|timing| timing.chunks.len()).sum();
        let tokens_per_chunk = if completed_chunks > 0 { output_tokens as f64 / completed_chunks as f64 } else { 1.0 };
        let chunks = timings.iter().flat_map(|timing| &timing.chunks).filter(|time| inside(time)).count();

        let errors = count_errors(timings);
        Self {
            format: FORMAT,
            label: String::new(),
            model: String::new(),
            load: String::new(),
            targets,
            seconds,
            completed: completed.len(),
            failed: errors.values().sum(),
            errors,
            prompt_tokens: usage().map(|usage| usage.prompt_tokens).sum(),
            cached_tokens: usage().map(|usage| usage.cached_tokens).sum(),
            output_tokens,
            first_token_ms: Latency::of(
                timings.iter().filter(|s| !s.background).filter_map(RequestTiming::first_token_ms).collect(),
            ),
            stalled_share: ratio(stalled, gaps.iter().sum()),
            token_gap_ms: Latency::of(gaps),
            output_tokens_per_s: ratio(chunks as f64 * tokens_per_chunk, seconds),
            requests_per_s: ratio(counted.clone().count() as f64, seconds),
            goodput_per_s: ratio(counted.filter(|timing| timing.meets(targets)).count() as f64, seconds),
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let parse = |text: &str| {
            let saved: Value = serde_json::from_str(text)?;
            ensure!(saved["format"] == FORMAT, "its `format` is {}, and this version reads {FORMAT}", saved["format"]);
            Ok(serde_json::from_value(saved)?)
        };
        parse(&crate::files::read_text(path)?).with_context(|| format!("{} is not a saved run", path.display()))
    }
}

fn count_errors(timings: &[RequestTiming]) -> BTreeMap<String, usize> {
    let mut errors = BTreeMap::new();
    for error in timings.iter().filter_map(|timing| timing.outcome.as_ref()?.as_ref().err()) {
        let has_space = errors.len() < MAX_ERROR_KINDS || errors.contains_key(error);
        *errors.entry(if has_space { error.clone() } else { "other errors".into() }).or_default() += 1;
    }
    errors
}
