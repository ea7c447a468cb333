//! Speculative decoding: drafting the next tokens, so that one step can check several.
//!
//! A draft token is kept only if the sampler picks the same one, so nothing here can change an answer. Each is made only
//! while its chance of being right is worth the time that it adds to the step.

mod chain_length;
mod draft_model;
mod ngram;
mod prices;

use std::collections::BTreeMap;

use baton_engine::Engine;
use baton_protocol::StepCost;
use baton_sched::{Decoding, WorkerCore, WorkerJobId};

pub use chain_length::ChainLength;
pub use draft_model::DraftModel;

use draft_model::{DraftCandidate, DraftKv};
use ngram::{MatchOdds, NgramIndex};
use prices::DraftPrices;

/// How many positions all sequences together may add to their n-gram indexes in one step.
const INDEXED_PER_STEP: usize = 1 << 16;

/// A job, and one of its choices.
type ChoiceKey = (WorkerJobId, u32);

pub struct Speculator {
    /// What is kept for each sequence. It affects only speed.
    sequences: BTreeMap<ChoiceKey, (NgramIndex, DraftKv)>,
    odds: MatchOdds,
    draft_model: Option<DraftModel>,
    fixed: Option<usize>,
}

impl Speculator {
    pub fn new(draft_model: Option<DraftModel>, fixed: Option<usize>) -> Self {
        Self { sequences: BTreeMap::new(), odds: MatchOdds::default(), draft_model, fixed }
    }

    /// Gives the core a draft for each sequence of its next step.
    pub fn propose(&mut self, core: &mut WorkerCore) {
        self.sequences.retain(|&(job, choice), _| core.has_choice(job, choice));
        for ((job, choice), draft) in self.draft(core.decoding().collect(), core.cost()) {
            core.propose(job, choice, draft);
        }
    }

    pub fn draft_engine(&mut self) -> Option<&mut dyn Engine> {
        Some(self.draft_model.as_mut()?.engine())
    }

    pub fn remove(&mut self, job: WorkerJobId) {
        self.sequences.retain(|(owner, _), _| *owner != job);
    }

    /// A repeat of earlier text costs nothing to find, so the draft model is asked only where there is none.
    fn draft(&mut self, decoding: Vec<Decoding>, cost: &StepCost) -> Vec<(ChoiceKey, Vec<u32>)> {
        let batch = decoding.len();
        let takers = decoding.into_iter().filter(|sequence| sequence.max_draft > 0);
        let takers: BTreeMap<_, _> = takers.map(|sequence| ((sequence.job, sequence.choice), sequence)).collect();
        for key in takers.keys() {
            self.sequences.entry(*key).or_default();
        }
        let (mut candidates, mut positions_left) = (Vec::new(), INDEXED_PER_STEP);
        for (key, (index, kv)) in &mut self.sequences {
            let Some(&sequence) = takers.get(key) else { continue };
            // Each gets an equal part of what is left, so that long prompts do not starve the streams behind them.
            positions_left -= index.catch_up(sequence.tokens, positions_left / (takers.len() - candidates.len()));
            let draft_token = cost.token + cost.attention * sequence.tokens.len() as f64;
            let prices = DraftPrices { token: cost.step / batch as f64 + draft_token, draft_token, fixed: self.fixed };
            let draft = index.draft(sequence.tokens, sequence.max_draft, &mut self.odds, prices);
            candidates.push(DraftCandidate { sequence, prices, kv, draft });
        }
        if let Some(model) = &mut self.draft_model {
            model.fill_drafts(&mut candidates);
        }
        takers.keys().copied().zip(candidates.into_iter().map(|candidate| candidate.draft)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_long_prompts_are_indexed_over_several_steps() {
        let tokens: Vec<u32> = (0..INDEXED_PER_STEP as u32 / 2).chain([20_000, 20_001]).collect();
        let (sampling, mut speculator) = (Default::default(), Speculator::new(None, Some(1)));
        let first_drafts = [(); 3].map(|()| {
            let sequence =
                |job| Decoding { job: WorkerJobId(job), choice: 0, tokens: &tokens, sampling: &sampling, max_draft: 1 };
            speculator.draft((0..8).map(sequence).collect(), &StepCost::default()).remove(0).1
        });
        // Each gets 8,192 positions a step.
        assert_eq!(first_drafts, [vec![], vec![], vec![20_002]]);
    }
}
