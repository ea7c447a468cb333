//! Sampling options, and the parts of sampling that every back end shares.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// These apply in this order: masks, bias, penalties, temperature, top-k, top-p, min-p. A token that ties with the last
/// one that top-k or top-p keeps is kept too. Sampling walks the kept tokens by rising id, and takes the first at which
/// their running mass exceeds [`Sample::uniform`] times their total.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// 0 is greedy, with ties going to the lowest id.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub repetition_penalty: f32,
    pub seed: u64,
    pub logit_bias: Vec<(u32, f32)>,
    pub logprobs_mode: LogprobsMode,
}

/// How far through the steps of sampling the logits have come when logprobs are taken from them.
///
/// A greedy sample has no temperature and no filters. A token that the steps rule out has a logprob of minus infinity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LogprobsMode {
    /// Before all of them.
    #[default]
    Raw,
    /// After masks, bias, penalties and temperature.
    Scaled,
    /// After top-k, top-p and min-p too, so these are the chances with which the token was drawn.
    Processed,
}

/// The default is greedy, with nothing else set.
impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: 0,
            logit_bias: Vec::new(),
            logprobs_mode: LogprobsMode::Raw,
        }
    }
}

impl SamplingParams {
    /// Whether the kernels can work with these values. The router's own bounds are narrower.
    pub fn is_in_range(&self) -> bool {
        let numbers = [self.temperature, self.frequency_penalty, self.presence_penalty, self.repetition_penalty];
        numbers.iter().chain(self.logit_bias.iter().map(|(_, bias)| bias)).all(|number| number.is_finite())
            && [self.top_p, self.min_p].iter().all(|share| (0.0..=1.0).contains(share))
            && self.temperature >= 0.0
            && self.repetition_penalty > 0.0
    }

    /// Whether top-k, top-p or min-p may rule a token out.
    pub fn has_filters(&self) -> bool {
        self.temperature > 0.0 && (self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0)
    }

    /// Whether [`Sample::generated`] has to be filled.
    pub fn needs_generated_tokens(&self) -> bool {
        self.frequency_penalty != 0.0 || self.presence_penalty != 0.0 || self.repetition_penalty != 1.0
    }
}

/// All that the sampling of one token depends on, beside the logits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub params: Arc<SamplingParams>,
    pub choice: u32,
    pub position: usize,
    /// Only the repetition penalty counts these tokens.
    pub prompt: Arc<[u32]>,
    /// This may be left empty unless [`SamplingParams::needs_generated_tokens`].
    pub generated: Vec<u32>,
    /// A grammar's mask: bit `id % 32` of word `id / 32`. Ids past its end are not allowed.
    pub allowed: Option<Vec<u32>>,
    pub banned: Vec<u32>,
}

/// The change that bias, penalties and bans make to one logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub id: u32,
    pub bias: f32,
    pub repetition: f32,
    /// This is infinite for a banned token.
    pub penalty: f32,
}

impl Adjustment {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        let damped = if biased > 0.0 { biased / self.repetition } else { biased * self.repetition };
        damped - self.penalty
    }
}

impl Sample {
    /// The sample's one random number, in `[0, 1)`. It is a function of seed, choice and position alone.
    pub fn uniform(&self) -> f64 {
        let bits = [u64::from(self.choice), self.position as u64]
            .into_iter()
            .fold(split_mix(self.params.seed), |state, word| split_mix(state ^ word));
        (bits >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Gives one entry for each affected id below `vocabulary`, by rising id.
    pub fn adjustments(&self, vocabulary: usize) -> Vec<Adjustment> {
        let params = &*self.params;
        // Most samples have nothing to adjust, and should not pay for sets as large as the vocabulary.
        let is_unlisted = params.logit_bias.is_empty() && self.generated.is_empty() && self.banned.is_empty();
        if is_unlisted && params.repetition_penalty == 1.0 {
            return Vec::new();
        }
        let known = |id: &u32| (*id as usize) < vocabulary;
        // These are sets of bits, because a long prompt is gone through for every token.
        let mark = |set: &mut [u64], id: u32| set[id as usize / 64] |= 1 << (id % 64);
        let mut repeated = vec![0; vocabulary.div_ceil(64)];
        if params.repetition_penalty != 1.0 {
            self.prompt.iter().chain(&self.generated).copied().filter(known).for_each(|id| mark(&mut repeated, id));
        }
        let mut affected = repeated.clone();
        let others = params.logit_bias.iter().map(|(id, _)| id).chain(&self.generated).chain(&self.banned);
        others.copied().filter(known).for_each(|id| mark(&mut affected, id));

        let mut entries = Vec::new();
        for (word, (mut left, repeated)) in (0..).zip(affected.into_iter().zip(repeated)) {
            while left != 0 {
                let bit = left.trailing_zeros();
                let repetition = if repeated >> bit & 1 == 1 { params.repetition_penalty } else { 1.0 };
                entries.push(Adjustment { id: 64 * word + bit, bias: 0.0, repetition, penalty: 0.0 });
                left &= left - 1;
            }
        }
        let mut change =
            |id: u32, apply: &dyn Fn(&mut Adjustment)| match entries.binary_search_by_key(&id, |entry| entry.id) {
                Ok(index) => apply(&mut entries[index]),
                // Ids outside the vocabulary are skipped. Every other id that is changed must be in `affected`.
                Err(_) => debug_assert!(!known(&id), "add {id} to `others`"),
            };
        for &(id, bias) in &params.logit_bias {
            change(id, &|entry| entry.bias += bias);
        }
        let mut generated = self.generated.clone();
        generated.sort_unstable();
        for run in generated.chunk_by(|a, b| a == b) {
            let penalty = params.frequency_penalty * run.len() as f32 + params.presence_penalty;
            change(run[0], &|entry| entry.penalty = penalty);
        }
        for &id in &self.banned {
            change(id, &|entry| entry.penalty = f32::INFINITY);
        }
        entries
    }
}

/// One step of SplitMix64.
fn split_mix(state: u64) -> u64 {
    let mut z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
