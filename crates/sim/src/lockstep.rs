//! Workers that step together, as the ranks of a group with their own sequences do.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

/// The group's step lasts as long as the longest of those that its ranks begin at the same moment.
#[derive(Default)]
pub struct SimLockstep {
    step: Range<Duration>,
    /// The nodes that have streams.
    streaming: BTreeSet<usize>,
}

impl SimLockstep {
    /// A rank that has missed the start of a step, or has finished its own part, waits until then.
    pub fn busy_until(&self, now: Duration) -> Duration {
        if self.step.start < now { self.step.end } else { now }
    }

    pub fn join_step(&mut self, now: Duration, done_at: Duration) {
        self.step = now..self.step.end.max(done_at);
    }

    /// Notes whether a node has streams, and says whether another has.
    pub fn trade_streams(&mut self, node: usize, has_streams: bool) -> bool {
        self.streaming.remove(&node);
        let others_have = !self.streaming.is_empty();
        self.streaming.extend(has_streams.then_some(node));
        others_have
    }
}
