//! The storage tier: pages kept by name in a folder or in Redis. No call but `close` blocks, and any doubt is a miss.

mod config;

use std::sync::Arc;
use std::time::Duration;

use baton_kv::{Arena, PageId, PageName};

pub use config::{Config, RedisUrl};

/// Every `save` and every `load` ends in exactly one event, after which its pages are neither read nor written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Says nothing of success: a save that failed or was refused only raises a counter.
    Saved { id: u64 },
    /// This many leading pages are in place. The others hold arbitrary bytes.
    Loaded { id: u64, pages: usize },
}

/// Totals since the start, in pages unless named otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub hits: u64,
    pub misses: u64,
    pub written: u64,
    /// Entries that were truncated, altered or under another's name.
    pub damaged: u64,
    /// Operations that failed: a full disk, a dead server.
    pub errors: u64,
    /// Pages of saves and loads that found their queue full.
    pub refused: u64,
    /// Loads that their deadline cut short.
    pub late: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the page store {place}: {source}")]
pub struct OpenError {
    place: String,
    source: std::io::Error,
}

pub struct Store {}

impl Store {
    /// `on_event` must not block. It runs on the store's threads, or within the call that was refused.
    pub fn open(
        config: Config,
        _arena: Arc<Arena>,
        _on_event: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        Err(OpenError { place: format!("{config:?}"), source: std::io::ErrorKind::Unsupported.into() })
    }

    /// Writes those of the pages that the store lacks. They must not change until the event.
    pub fn save(&self, _id: u64, _pages: Vec<(PageName, PageId)>) {}

    /// Reads pages in order up to the first miss. The event comes by the deadline even if storage hangs.
    pub fn load(&self, _id: u64, _pages: Vec<(PageName, PageId)>, _deadline: Duration) {}

    pub fn counters(&self) -> Counters {
        Counters::default()
    }

    /// Waits up to `timeout` for queued writes, and says whether they all finished.
    pub fn close(self, _timeout: Duration) -> bool {
        true
    }
}
