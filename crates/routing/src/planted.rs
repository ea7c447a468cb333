//! Mistakes that a test can switch on, to show that the simulator's checks catch them.
//!
//! Without the feature `planted-bugs` none can be switched on, and the compiler removes them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouterBug {
    /// A resumed job forgets the last token that its client was sent.
    ForgetsLastToken,
    /// The tokens of an attempt that was given up are still believed.
    BelievesOldAttempt,
    /// A retry continues after the tokens that the failed attempt held back, which the client never gets.
    KeepsHeldTokens,
    /// A stream whose weights are gone goes on under any others.
    ResumesOnAnyWeights,
    /// The client is not told when a stream that a pause kept goes on under new weights.
    HidesNewWeights,
}

#[cfg(feature = "planted-bugs")]
thread_local! {
    static PLANTED: std::cell::Cell<Option<RouterBug>> = const { std::cell::Cell::new(None) };
}

/// Chooses the bug that the core has on the calling thread.
#[cfg(feature = "planted-bugs")]
pub fn plant(bug: Option<RouterBug>) {
    PLANTED.set(bug);
}

impl RouterBug {
    #[cfg(feature = "planted-bugs")]
    pub(crate) fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }

    #[cfg(not(feature = "planted-bugs"))]
    pub(crate) fn is_planted(self) -> bool {
        false
    }
}
