//! Grammar masks for the coming step.
//!
//! Most take microseconds and are made on the engine thread. A job whose masks take longer sits out while another
//! thread makes them, so that a costly grammar slows only its own request.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_sched::worker::{JobId, Outcome};
use baton_text::Matcher;

use super::Driver;
use crate::inbox::Input;

/// The most that one job's masks may add to a step, give or take one mask.
const INLINE_BUDGET: Duration = Duration::from_millis(10);

/// A choice's place in its grammar.
#[derive(Clone)]
pub struct Constraint {
    pub matcher: Matcher,
    /// Made since the last token.
    ready: Option<Vec<u32>>,
}

impl Constraint {
    pub fn new(matcher: Matcher) -> Self {
        Self { matcher, ready: None }
    }

    pub fn mask(&mut self) -> baton_text::Result<&[u32]> {
        let mask = self.ready.take().map_or_else(|| self.matcher.mask(), Ok)?;
        Ok(self.ready.insert(mask))
    }

    pub fn accept(&mut self, token: u32) -> baton_text::Result<()> {
        self.ready = None;
        self.matcher.accept(token)
    }
}

/// Constraints with their masks made, by choice, and how long that took.
pub type Masked = baton_text::Result<(Vec<(u32, Constraint)>, Duration)>;

impl Driver {
    pub(super) fn make_masks(&mut self) {
        let mut due = BTreeMap::<JobId, Vec<u32>>::new();
        for sequence in self.parts.scheduler.decoding() {
            if self.legs.get(&sequence.job).is_some_and(|leg| leg.request.grammar.is_some()) {
                due.entry(sequence.job).or_default().push(sequence.choice);
            }
        }
        for (job, choices) in due {
            if let Err(error) = self.make_masks_of(job, &choices) {
                self.abort(job, &Outcome::Invalid(error.to_string()));
            }
        }
    }

    fn make_masks_of(&mut self, job: JobId, choices: &[u32]) -> baton_text::Result<()> {
        let Some(leg) = self.legs.get_mut(&job) else { return Ok(()) };
        let (start, mut costly) = (Instant::now(), Vec::new());
        for index in choices {
            let Some(slot) = leg.choices.get_mut(index).map(|choice| &mut choice.constraint) else { continue };
            if let Some(constraint) = slot.as_mut().filter(|_| !leg.costly_grammar) {
                constraint.mask()?;
                leg.costly_grammar = start.elapsed() > INLINE_BUDGET;
            }
            costly.extend(slot.take_if(|constraint| constraint.ready.is_none()).map(|taken| (*index, taken)));
        }
        if !costly.is_empty() {
            self.parts.scheduler.set_paused(job, true);
            let inbox = self.parts.inbox.clone();
            tokio::task::spawn_blocking(move || {
                let start = Instant::now();
                let made = costly.iter_mut().try_for_each(|(_, constraint)| constraint.mask().map(drop));
                inbox.send(Input::Masked(job, made.map(|()| (costly, start.elapsed()))));
            });
        }
        Ok(())
    }

    pub(super) fn masked(&mut self, job: JobId, masked: Masked) {
        match (self.legs.get_mut(&job), masked) {
            (Some(leg), Ok((constraints, time))) => {
                leg.costly_grammar = time > INLINE_BUDGET / 2;
                for (index, constraint) in constraints {
                    leg.choices.entry(index).and_modify(|choice| choice.constraint = Some(constraint));
                }
                self.parts.scheduler.set_paused(job, false);
            }
            (_, Err(error)) => self.abort(job, &Outcome::Invalid(error.to_string())),
            (None, Ok(_)) => {}
        }
    }
}
