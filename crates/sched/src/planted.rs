//! Bugs that a test can switch on, to show that the simulator would catch them.
//!
//! Without the `planted-bugs` feature, which only tests enable, the compiler removes every one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerBug {
    /// The pages of an abandoned import are freed at once, and not after the fence.
    NoQuarantine,
    /// An import that failed is taken for a complete one.
    FailedImportBelieved,
    /// An exporter takes its pages without waiting for the importer to have its own.
    ExporterFirst,
    /// Pages from a worker of another arithmetic enter the prefix cache.
    ForeignPagesCached,
    /// A job runs while its grammar masks are still being made.
    MasksNotAwaited,
    /// An adapter is unloaded although a job or a step still uses it.
    AdapterUnloadedEarly,
    /// A cache hit needs only the attention layers' pages, and no snapshot.
    HitOnAttentionAlone,
    /// The state goes on from after the whole draft, even where tokens of it were rejected.
    RejectedDraftKept,
    /// The pages that a sequence lets go are reused while a step in flight still uses them.
    StepHoldsNothing,
    /// Pages keep the names that they had under the weights that the worker started with.
    NamesIgnoreUpdates,
    /// A stream that was kept through an update enters its later pages in the prefix cache.
    MixedPagesCached,
    /// A job runs although its router meant it for other weights.
    TakesJobsForOtherWeights,
}

#[cfg(feature = "planted-bugs")]
thread_local! {
    static PLANTED: std::cell::Cell<Option<WorkerBug>> = const { std::cell::Cell::new(None) };
}

/// Chooses the bug that the core has on the calling thread.
#[cfg(feature = "planted-bugs")]
pub fn plant(bug: Option<WorkerBug>) {
    PLANTED.set(bug);
}

impl WorkerBug {
    #[cfg(feature = "planted-bugs")]
    pub(crate) fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }

    #[cfg(not(feature = "planted-bugs"))]
    pub(crate) fn is_planted(self) -> bool {
        false
    }
}
