//! Brings the engines' memory to what a trainer has asked for.

use std::time::Duration;

use baton_engine::Engine;
use baton_protocol::MemoryParts;

/// Memory that could not be had is asked for again this often, since a trainer may be about to free it.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct MemoryKeeper {
    /// What was wanted at the last try that failed, why it did, and when.
    failure: Option<(MemoryParts, String, Duration)>,
}

impl MemoryKeeper {
    /// Says why the memory is not as `wanted`, if that has been tried.
    pub fn failure(&self, wanted: MemoryParts) -> Option<&str> {
        self.failure.as_ref().filter(|(tried, ..)| *tried == wanted).map(|(_, reason, _)| reason.as_str())
    }

    pub fn may_try(&self, wanted: MemoryParts, now: Duration) -> bool {
        self.failure.as_ref().is_none_or(|(tried, _, at)| *tried != wanted || now >= *at + RETRY)
    }

    pub fn forget_failure(&mut self) {
        self.failure = None;
    }

    pub fn note(&mut self, wanted: MemoryParts, outcome: Result<(), String>, now: Duration) {
        match outcome {
            Ok(()) => {
                tracing::info!(weights = wanted.weights, kv = wanted.kv, "this memory is now released");
                self.failure = None;
            }
            Err(reason) => {
                if self.failure(wanted) != Some(reason.as_str()) {
                    tracing::warn!("{reason}");
                }
                self.failure = Some((wanted, reason, now));
            }
        }
    }
}

/// The engines must be idle, and hold no page if their pages are to go.
pub fn bring_to(wanted: MemoryParts, engines: &mut [&mut dyn Engine]) -> Result<(), String> {
    let outcome = engines.iter_mut().try_for_each(|engine| {
        engine.release_memory(wanted.without(engine.released()))?;
        engine.resume_memory(engine.released().without(wanted))
    });
    outcome.map_err(|error| format!("cannot release or resume memory: {error}"))
}
