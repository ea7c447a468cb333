//! The weights that a worker runs, and the pause in which a trainer changes them.

/// A worker's weights can change while it lives, so it reports them in its [`Load`](crate::Load).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServedWeights {
    /// The checkpoint's fingerprint. Workers of earlier releases leave it empty, and give it only in their pairing.
    pub digest: String,
    /// What an operator or a trainer calls these weights. It may be empty.
    pub label: String,
    /// This rises with every update in place, and is 0 before the first.
    pub epoch: u64,
    /// The digests of earlier weights whose streams may go on under these, because a trainer's pause asked for that.
    pub continues: Vec<String>,
}

impl ServedWeights {
    /// Whether replies would name the two alike.
    pub fn is_named_like(&self, other: &Self) -> bool {
        self.digest == other.digest && self.label == other.label
    }
}

/// What a pause does with the jobs that have begun. New jobs wait, whatever the mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PauseMode {
    /// They end with the tokens that they have.
    Abort,
    /// They run to their ends.
    Wait,
    /// They give up their pages, and are computed again after the pause.
    Retract,
    /// They keep their pages, and go on from them after the pause, even under other weights.
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pause {
    pub mode: PauseMode,
    /// No step is in flight and none will start, so the weights may change.
    pub is_quiet: bool,
}
