//! Workers that step together, as the ranks of a group with their own sequences do.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use baton_sched::{OtherRanks, WorkerCore};

/// The group's step lasts as long as the longest of those that its ranks begin at the same moment.
#[derive(Default)]
pub struct SimLockstep {
    step: Range<Duration>,
    /// For each node that has jobs, whether it has streams, and its cost of a token.
    busy: BTreeMap<usize, (bool, f64)>,
}

impl SimLockstep {
    /// A rank that has missed the start of a step, or has finished its own part, waits until then.
    pub fn busy_until(&self, now: Duration) -> Duration {
        if self.step.start < now { self.step.end } else { now }
    }

    pub fn join_step(&mut self, now: Duration, done_at: Duration) {
        self.step = now..self.step.end.max(done_at);
    }

    /// Notes a node's state, and gives that of the others.
    pub fn meet(&mut self, node: usize, core: &WorkerCore) -> OtherRanks {
        self.busy.remove(&node);
        let others = OtherRanks {
            have_streams: self.busy.values().any(|&(has_streams, _)| has_streams),
            token_seconds: self.busy.values().map(|&(_, seconds)| seconds).reduce(f64::min),
        };
        self.busy.extend((core.job_count() > 0).then(|| (node, (core.has_streams(), core.cost().token))));
        others
    }
}
