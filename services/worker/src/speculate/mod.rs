//! Guessing the next tokens, so that one step can check several.
//!
//! A guess is kept only if the sampler draws the same token, so nothing here can change an answer. Each guess
//! is made only while its chance of being right is worth the time that it adds to the step.

mod draft_model;
mod ngram;

use std::sync::Arc;

use baton_engine::SamplingParams;
use baton_protocol::StepCost;

pub use draft_model::DraftModel;

/// The positions that all sequences together may add to their n-gram indexes in one step.
const INDEXED_PER_STEP: usize = 1 << 16;

/// One sequence's state, which goes when the sequence does.
#[derive(Default)]
pub struct Guesser {
    index: ngram::Index,
    draft: draft_model::Context,
}

/// A sequence that is about to decode.
pub struct Candidate<'a> {
    pub tokens: &'a [u32],
    /// The most guesses that it can take.
    pub most: usize,
    pub choice: u32,
    pub params: &'a Arc<SamplingParams>,
    pub guesser: &'a mut Guesser,
}

/// Seconds, for one sequence of the coming step.
#[derive(Clone, Copy)]
struct Prices {
    /// Its share of a step with no guesses.
    token: f64,
    /// What each guess adds.
    guess: f64,
    /// The number of guesses that the operator asked for, whatever they cost.
    fixed: Option<usize>,
}

impl Prices {
    /// Guesses must raise the expected rate by this factor to be made at all.
    const MARGIN: f64 = 1.03;

    /// The number of guesses that gives the most tokens a second, and the factor by which it beats none.
    /// `chances` has, for each guess, the chance that it is right if those before it are.
    fn best(self, chances: impl Iterator<Item = f64>) -> (usize, f64) {
        if let Some(count) = self.fixed {
            return (chances.take(count).count(), f64::INFINITY);
        }
        let (mut all_right, mut tokens, mut best) = (1.0, 1.0, (0, Self::MARGIN));
        for (count, chance) in (1..).zip(chances) {
            all_right *= chance;
            tokens += all_right;
            let gain = tokens * self.token / (self.token + count as f64 * self.guess);
            if gain > best.1 {
                best = (count, gain);
            }
        }
        best
    }
}

pub struct Speculator {
    odds: ngram::Odds,
    draft_model: Option<DraftModel>,
    fixed: Option<usize>,
}

impl Speculator {
    pub fn new(draft_model: Option<DraftModel>, fixed: Option<usize>) -> Self {
        Self { odds: ngram::Odds::default(), draft_model, fixed }
    }

    /// Guesses for each candidate of a step that decodes `batch` sequences. A repeat of earlier text costs nothing
    /// to find, so the draft model is asked only where there is none.
    pub fn guess(&mut self, candidates: &mut [Candidate], batch: usize, cost: &StepCost) -> Vec<Vec<u32>> {
        let prices = |length: usize| {
            let guess = cost.token + cost.attention * length as f64;
            Prices { token: cost.step / batch as f64 + guess, guess, fixed: self.fixed }
        };
        // Each gets an equal part of what is left, so that long prompts do not starve the streams behind them.
        let (mut left, count) = (INDEXED_PER_STEP, candidates.len());
        for (place, it) in candidates.iter_mut().enumerate() {
            left -= it.guesser.index.catch_up(it.tokens, left / (count - place));
        }
        let repeat =
            |it: &mut Candidate| it.guesser.index.guess(it.tokens, it.most, &mut self.odds, prices(it.tokens.len()));
        let mut guesses: Vec<Vec<u32>> = candidates.iter_mut().map(repeat).collect();
        if let Some(model) = &mut self.draft_model {
            model.guess(candidates, &mut guesses, prices);
        }
        guesses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_long_prompts_are_indexed_over_several_steps() {
        let tokens: Vec<u32> = (0..INDEXED_PER_STEP as u32 / 2).chain([20_000, 20_001]).collect();
        let (params, mut guessers) = (Arc::default(), [(); 8].map(|()| Guesser::default()));
        let mut speculator = Speculator::new(None, Some(1));
        let first_guesses = [(); 3].map(|()| {
            let candidate = |guesser| Candidate { tokens: &tokens, most: 1, choice: 0, params: &params, guesser };
            speculator.guess(&mut Vec::from_iter(guessers.iter_mut().map(candidate)), 8, &StepCost::default()).remove(0)
        });
        // Each gets 8,192 positions a step.
        assert_eq!(first_guesses, [vec![], vec![], vec![20_002]]);
    }

    #[test]
    fn guesses_are_made_only_while_they_pay() {
        let count = |guess, chance| Prices { token: 1.0, guess, fixed: None }.best(std::iter::repeat_n(chance, 16)).0;
        assert_eq!(count(0.1, 1.0), 16);
        assert_eq!(count(0.1, 0.5), 2);
        assert_eq!(count(0.1, 0.1), 0);
        assert_eq!(count(1.0, 1.0), 0, "in a full batch a guess costs as much as a token");
    }
}
