//! Pairs of workers that both answer the router, but seem unable to reach each other.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::WorkerId;

/// A quicker failure costs little, and is most likely a refusal or a damaged page.
const SLOW_FAILURE: Duration = Duration::from_secs(2);
const MAX_FAILURES: u32 = 3;
const MEMORY: Duration = Duration::from_secs(30);

/// The exporter, then the importer.
pub type Pair = (WorkerId, WorkerId);

/// Without this, every request on a cut link would wait out its handoff before trying another way.
#[derive(Debug, Default)]
pub struct Links {
    /// Slow failures with no success between them, and when they are forgotten.
    failures: FxHashMap<Pair, (u32, Duration)>,
}

impl Links {
    pub fn is_cut(&self, pair: Pair) -> bool {
        self.failures.get(&pair).is_some_and(|&(count, _)| count >= MAX_FAILURES)
    }

    pub fn failed(&mut self, pair: Pair, began: Duration, now: Duration) {
        if now >= began + SLOW_FAILURE {
            let (count, until) = self.failures.entry(pair).or_default();
            (*count, *until) = (*count + 1, now + MEMORY);
        }
    }

    pub fn worked(&mut self, pair: Pair) {
        self.failures.remove(&pair);
    }

    pub fn expire(&mut self, now: Duration) {
        self.failures.retain(|_, (_, until)| now < *until);
    }
}
