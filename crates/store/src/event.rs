//! What the store reports: the end of each job, and totals for metrics.

use baton_kv::PageName;

/// Every `save`, `touch`, `find` and `load` ends in exactly one event, after which its pages are neither read nor written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreEvent {
    /// The store has this many leading pages.
    Saved { id: u64, pages: usize },
    /// The entries that were found to be absent, in the order given. A failure leaves the list short.
    Touched { id: u64, missing: Vec<PageName> },
    /// Whether each entry is present, in the order given. A failure leaves the list short.
    Found { id: u64, present: Vec<bool> },
    /// This many leading pages are in place. The others are unchanged.
    Loaded { id: u64, pages: usize },
}

/// Totals since the start. They count pages, but for `errors` and `late`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreCounters {
    pub hits: u64,
    pub misses: u64,
    pub written: u64,
    /// Entries that were truncated, altered or stored under the wrong name.
    pub damaged: u64,
    /// Operations that failed, as on a full disk or with a dead server.
    pub errors: u64,
    /// Pages of saves and loads that found their queue full, and of loads that came while storage hung.
    pub refused: u64,
    /// Loads that their deadline cut short.
    pub late: u64,
}
