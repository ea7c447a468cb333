//! The stages in which a worker stops.

use std::time::Duration;

use crate::timeouts;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifecycle {
    #[default]
    Serving,
    /// New jobs are refused. Those that have begun go on until routers move them, or until this time.
    Draining(Duration),
    /// No job is left, but for a while peers may still fetch the pages of the streams that moved. If one comes back, the
    /// drain goes on until its own end.
    Lingering {
        until: Duration,
        drain_end: Duration,
    },
    /// Fences and writes to storage are awaited until this time.
    Stopping(Duration),
    Stopped,
}

impl Lifecycle {
    pub fn stopping(now: Duration) -> Self {
        Self::Stopping(now + timeouts::STOP)
    }

    /// A draining worker may be the last with the weights of a stream, so it still takes one that `is_resumed`.
    pub fn takes_job(self, is_resumed: bool) -> bool {
        match self {
            Self::Serving => true,
            Self::Draining(_) | Self::Lingering { .. } => is_resumed,
            Self::Stopping(_) | Self::Stopped => false,
        }
    }

    /// `is_idle` means that no job, step, transfer or write is left.
    pub fn next(self, has_jobs: bool, is_idle: bool, now: Duration) -> Self {
        match self {
            Self::Lingering { drain_end, .. } if has_jobs => Self::Draining(drain_end),
            Self::Draining(until) | Self::Lingering { until, .. } if now >= until => Self::stopping(now),
            Self::Draining(drain_end) if !has_jobs => {
                Self::Lingering { until: drain_end.min(now + timeouts::LINGER), drain_end }
            }
            Self::Stopping(until) if is_idle || now >= until => Self::Stopped,
            unchanged => unchanged,
        }
    }

    pub fn deadline(self) -> Option<Duration> {
        match self {
            Self::Draining(until) | Self::Lingering { until, .. } | Self::Stopping(until) => Some(until),
            Self::Serving | Self::Stopped => None,
        }
    }
}
