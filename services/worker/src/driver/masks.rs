//! Grammar masks for the coming step.
//!
//! Background threads make them all. Most take microseconds, so the step waits a moment. A job whose masks are not back
//! by then sits out, and a costly grammar slows only its own request.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_sched::{JobId, Outcome};

use super::Driver;
use crate::grammar::{MASK_DEADLINE, Masked};

/// The most that masks may add to a step.
const MASK_WAIT: Duration = Duration::from_millis(10);

/// The speculator's guesses, by job and choice.
pub type Guesses = BTreeMap<(JobId, u32), Vec<u32>>;

impl Driver {
    /// Takes the guesses of jobs with a grammar, and proposes the drafts that their grammars make of them.
    pub(super) fn make_masks(&mut self, guesses: &mut Guesses) {
        let due: Vec<_> = self.legs.iter().filter(|(_, leg)| leg.needs_masks()).map(|(job, _)| *job).collect();
        due.iter().for_each(|&job| self.order_masks(job, guesses));

        let deadline = Instant::now() + MASK_WAIT;
        for job in due {
            while self.legs.get(&job).is_some_and(|leg| leg.awaits_masks() && !leg.costly_grammar) {
                let Some(left) = deadline.checked_duration_since(Instant::now()) else { break };
                let Ok(input) = self.parts.inputs.recv_timeout(left) else { break };
                self.handle(input);
            }
        }
        for sequence in self.parts.scheduler.decoding() {
            let choice = self.legs.get(&sequence.job).and_then(|leg| leg.choices.get(&sequence.choice));
            if let Some(lookahead) = choice.and_then(|choice| choice.lookahead.as_ref()) {
                guesses.insert((sequence.job, sequence.choice), lookahead.draft.clone());
            }
        }
    }

    pub(super) fn order_masks(&mut self, job: JobId, guesses: &mut Guesses) {
        let Some(leg) = self.legs.get_mut(&job) else { return };
        let Some(follower) = leg.guide.as_mut().and_then(|guide| guide.follower.take()) else { return };
        let choices = leg.take_advances(|choice| guesses.remove(&(job, choice)).unwrap_or_default());
        self.parts.scheduler.set_paused(job, true);
        self.parts.grammars.advance(job, leg.request.key, follower, choices);
    }

    pub(super) fn masked(&mut self, job: JobId, masked: Result<Box<Masked>, String>) {
        let now = self.now();
        let Some(leg) = self.legs.get_mut(&job) else { return };
        let Masked { follower, lookaheads, processor_time } = match masked {
            Ok(masked) => *masked,
            Err(reason) => return self.end(job, Outcome::Invalid(reason)),
        };
        // The first masks include the grammar's build, which says nothing about the later ones.
        leg.costly_grammar = leg.has_started() && processor_time > MASK_WAIT / 2;
        leg.keep_masks(follower, lookaheads);
        if !leg.has_started() {
            self.schedule(job, now);
        } else if leg.needs_masks() {
            // In a pipeline, some of its other choices were in a step meanwhile.
            self.order_masks(job, &mut Guesses::new());
        } else {
            self.parts.scheduler.set_paused(job, false);
        }
    }

    pub(super) fn end_overdue_masks(&mut self) {
        let overdue = self.legs.iter().filter(|(_, leg)| leg.guide.as_ref().is_some_and(|guide| guide.is_overdue()));
        for job in overdue.map(|(job, _)| *job).collect::<Vec<_>>() {
            let reason = format!("grammar: one token's mask took over {} s of processor time", MASK_DEADLINE.as_secs());
            self.end(job, Outcome::Invalid(reason));
        }
    }
}
