//! Pairs of workers that both answer the router, but seem unable to reach each other.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::ids::WorkerId;
use crate::limits::{MAX_PAIR_FAILURES, PAIR_FAILURE_MEMORY, SLOW_HANDOFF_FAILURE};

/// The two ends of a transfer of pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerPair {
    pub sender: WorkerId,
    pub receiver: WorkerId,
}

/// Without this, every job on such a pair would wait out its handoff before trying another way.
#[derive(Debug, Default)]
pub struct UnreachablePairs {
    /// Each pair has a count of slow failures with no success between them, and a time when they are forgotten.
    failures: FxHashMap<WorkerPair, (u32, Duration)>,
}

impl UnreachablePairs {
    pub fn contains(&self, sender: WorkerId, receiver: WorkerId) -> bool {
        self.failures.get(&WorkerPair { sender, receiver }).is_some_and(|&(count, _)| count >= MAX_PAIR_FAILURES)
    }

    pub fn failed(&mut self, pair: WorkerPair, began: Duration, now: Duration) {
        if now >= began + SLOW_HANDOFF_FAILURE {
            let (count, until) = self.failures.entry(pair).or_default();
            *count += 1;
            *until = now + PAIR_FAILURE_MEMORY;
        }
    }

    pub fn worked(&mut self, pair: WorkerPair) {
        self.failures.remove(&pair);
    }

    pub fn expire(&mut self, now: Duration) {
        self.failures.retain(|_, (_, until)| now < *until);
    }
}
