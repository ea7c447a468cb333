//! What the operator and the engine allow a worker.

use std::time::Duration;

use baton_kv::CacheGroups;

/// The most draft tokens that follow one sequence's last token in a step.
pub const MAX_DRAFT_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct WorkerLimits {
    pub groups: CacheGroups,
    /// The sequences that decode in one step, and the slots for sequences that hold pages. Exports have as many slots
    /// again, so that imports can never crowd them out.
    pub max_running: usize,
    pub max_waiting: usize,
    /// The most prompt tokens in one step. Draft tokens count among them.
    pub prefill_tokens: usize,
    /// However slow the machine is, a step may take this many prompt tokens.
    pub min_prefill_tokens: usize,
    /// About how long prompts may take in a step that also decodes. This bounds the ITL.
    pub mixed_prefill: Duration,
    /// How many steps may be in flight at once.
    pub depth: usize,
    /// The number of pipeline stages, which is how many of those steps compute at the same time.
    pub stages: usize,
    /// Whether a decode step may be planned while the one before it runs. The engine then supplies each sequence's token.
    pub overlaps: bool,
    /// The size of the host tier, which may be 0.
    pub host_pages: usize,
    /// `None` for a worker without storage.
    pub storage: Option<WritePolicy>,
    /// How long running jobs may go on once the worker drains.
    pub drain: Duration,
}

impl WorkerLimits {
    pub fn page_tokens(&self) -> usize {
        self.groups.page_tokens()
    }
}

/// When a cached page is written to storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    /// As soon as it is full.
    Through,
    /// When a second request uses it.
    Hot,
    /// Shortly before it would be evicted, and at a clean stop.
    Eviction,
}
