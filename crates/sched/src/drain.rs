//! The stages in which a worker stops.

use std::time::Duration;

use crate::timeouts;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifecycle {
    #[default]
    Serving,
    /// New jobs are refused. Those that have started go on until routers move them, or until this time.
    Draining(Duration),
    /// No job is left, but until this time peers may still fetch the pages of the streams that moved.
    Lingering(Duration),
    /// Fences and writes to storage are awaited until this time.
    Stopping(Duration),
    Stopped,
}

impl Lifecycle {
    pub fn stopping(now: Duration) -> Self {
        Self::Stopping(now + timeouts::STOP)
    }

    /// `is_idle` means that no job, step, transfer or write is left.
    pub fn next(self, has_jobs: bool, is_idle: bool, now: Duration) -> Self {
        match self {
            Self::Draining(until) | Self::Lingering(until) if now >= until => Self::stopping(now),
            Self::Draining(until) if !has_jobs => Self::Lingering(until.min(now + timeouts::LINGER)),
            Self::Stopping(until) if is_idle || now >= until => Self::Stopped,
            unchanged => unchanged,
        }
    }

    pub fn deadline(self) -> Option<Duration> {
        match self {
            Self::Draining(until) | Self::Lingering(until) | Self::Stopping(until) => Some(until),
            Self::Serving | Self::Stopped => None,
        }
    }
}
