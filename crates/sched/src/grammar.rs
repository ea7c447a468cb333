//! Grammar masks, as far as the core knows them.
//!
//! The shell makes masks on other threads. Most take microseconds, so a step waits a moment for them. A job whose masks
//! are not back by then sits out, so a costly grammar slows only its own request.

use std::sync::Arc;
use std::time::Duration;

use crate::timeouts;

/// A choice that has new tokens, or has never had masks.
#[derive(Clone, Debug)]
pub struct MaskRequest {
    pub choice: u32,
    /// The generated tokens that its matcher has not been given yet.
    pub tokens: Vec<u32>,
    /// The speculator's draft tokens, which the grammar may cut short or replace with those that it forces.
    pub draft: Vec<u32>,
    /// The longest draft that is of use.
    pub max_draft: usize,
}

/// What a grammar allows one choice in its next step.
#[derive(Debug, Default)]
pub struct StepMasks {
    pub draft: Vec<u32>,
    /// The mask before the draft, and the one after each of its tokens.
    pub masks: Vec<Vec<u32>>,
}

/// The masks of each choice that they were asked for.
#[derive(Clone, Debug, Default)]
pub struct MaskBatch {
    pub choices: Vec<(u32, Arc<StepMasks>)>,
    pub processor_time: Duration,
}

/// Whether a job's masks are being made, and whether they are worth waiting for.
#[derive(Default)]
pub struct GrammarState {
    ordered_at: Option<Duration>,
    has_had_masks: bool,
    is_costly: bool,
}

impl GrammarState {
    pub fn note_order(&mut self, now: Duration) {
        self.ordered_at = Some(now);
    }

    pub fn note_masks(&mut self, processor_time: Duration) {
        // The first masks include the grammar's build, which says nothing about the later ones.
        self.is_costly = self.has_had_masks && processor_time > timeouts::MASKS / 2;
        (self.ordered_at, self.has_had_masks) = (None, true);
    }

    pub fn is_awaiting_masks(&self) -> bool {
        self.ordered_at.is_some()
    }

    /// No step waits for the masks of a costly grammar, and its job takes no drafts.
    pub fn is_costly(&self) -> bool {
        self.is_costly
    }

    /// Until when the next step should wait for the masks that are being made.
    pub fn awaited_until(&self) -> Option<Duration> {
        if self.is_costly { None } else { self.ordered_at.map(|at| at + timeouts::MASKS) }
    }
}

pub fn allows(mask: &[u32], id: u32) -> bool {
    mask.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
}

/// Whether `mask` allows a token that is not among `ids`, which are distinct.
pub fn allows_other_than(mask: &[u32], ids: &[u32]) -> bool {
    mask.iter().map(|word| word.count_ones() as usize).sum::<usize>()
        > ids.iter().filter(|&&id| allows(mask, id)).count()
}
