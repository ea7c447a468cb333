//! A toy model in which every output depends on every earlier position, and the right answers that it gives.

use std::hash::BuildHasher;

use baton_protocol::{Adapter, Job, Logprobs, OutputSpec, Pick, RowOutput, Sample, ServedWeights};
use rustc_hash::FxBuildHasher;

/// One `u64` is a mask over all tokens.
pub const VOCABULARY: u32 = 64;
/// No worker can follow this grammar.
pub const BROKEN_GRAMMAR: &str = "broken";

fn mix(state: u64, word: u64) -> u64 {
    let mixed = (state ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    mixed ^ mixed >> 29
}

fn hash_of(seed: u64, tokens: &[u32]) -> u64 {
    tokens.iter().fold(seed, |hash, &token| mix(hash, token.into()))
}

pub fn adapter(number: u8) -> Adapter {
    Adapter { name: number.to_string(), digest: vec![number; 32] }
}

/// The number must be below 32.
pub(crate) fn weights(number: u8) -> ServedWeights {
    ServedWeights { digest: number.to_string(), ..ServedWeights::default() }
}

pub fn weights_number(weights: &ServedWeights) -> u8 {
    weights.digest.parse().expect("the digest of toy weights is their number")
}

/// The tokens that a grammar allows after `generated`. A quarter of the time it forces one.
pub(crate) fn grammar_mask(grammar: &str, generated: &[u32]) -> u64 {
    let hash = hash_of(FxBuildHasher.hash_one(grammar), generated);
    let some_token = 1 << (hash >> 58);
    if hash.is_multiple_of(4) { some_token } else { some_token | mix(hash, 1) }
}

pub(crate) fn mask_words(mask: u64) -> Vec<u32> {
    vec![mask as u32, (mask >> 32) as u32]
}

/// The hidden state at one position.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ToyState(pub u64);

impl ToyState {
    /// The salt is part of the state, so that a cache hit across salts gives wrong tokens.
    pub fn first(salt: &str, adapter: Option<u8>) -> Self {
        Self(FxBuildHasher.hash_one((salt, adapter)))
    }

    /// Runs `token`, and returns its KV.
    pub fn run(&mut self, token: u32) -> u64 {
        let kv = mix(self.0, token.into());
        self.attend(kv);
        kv
    }

    pub fn attend(&mut self, kv: u64) {
        self.0 = mix(self.0.rotate_left(7), kv);
    }

    /// What the weights with this number make of the state. They leave the KV as it is, so that an answer which goes on
    /// from kept pages can still be predicted. The engine checks which weights a page is of.
    pub fn under(self, weights: u8) -> Self {
        Self(mix(self.0, weights.into()))
    }

    pub fn output(self, spec: &OutputSpec) -> RowOutput {
        let token = match &spec.pick {
            Pick::None => 0,
            Pick::Given(token) | Pick::GivenUnder(token, _) => *token,
            Pick::Sample(sample) => self.sample(sample),
        };
        let logprobs = spec.logprobs.as_ref().map(|_| self.logprobs(token));
        let (hidden, routed_experts) =
            (spec.hidden.then(|| self.hidden()), spec.routed_experts.then(|| vec![self.expert()]));
        RowOutput { token, logprobs, hidden, routed_experts, ..RowOutput::default() }
    }

    /// The token depends on everything in `sample`, so a mistake in any of it shows.
    fn sample(self, sample: &Sample) -> u32 {
        let mask = sample
            .allowed
            .as_ref()
            .map_or(u64::MAX, |words| words.iter().rfold(0, |mask, &word| mask << 32 | u64::from(word)));
        let allowed = sample.banned.iter().fold(mask, |mask, id| mask & !(1 << id));
        let seed = hash_of(mix(self.0, sample.params.seed), &[sample.choice, sample.position as u32]);
        let first = (hash_of(seed, &sample.generated) >> 58) as u32;
        (first + allowed.rotate_right(first).trailing_zeros()) % VOCABULARY
    }

    fn logprobs(self, token: u32) -> Logprobs {
        Logprobs { rank: mix(self.0, token.into()) as u32, ..Logprobs::default() }
    }

    fn expert(self) -> u16 {
        (self.0 >> 48) as u16
    }

    fn hidden(self) -> Vec<f32> {
        vec![(self.0 >> 40) as f32]
    }
}

/// The state after each token of the prompt, with no pages involved.
fn prompt_states(job: &Job) -> impl Iterator<Item = ToyState> {
    let mut state = ToyState::first(&job.cache_salt, job.adapter.as_ref().map(|adapter| adapter.digest[0]));
    job.prompt.iter().map(move |&token| {
        state.run(token);
        state
    })
}

/// The right logprobs of the prompt's tokens, from position 1 on.
pub fn prompt_logprobs(job: &Job, weights: u8) -> Vec<Logprobs> {
    prompt_states(job).zip(&job.prompt[1..]).map(|(state, &next)| state.under(weights).logprobs(next)).collect()
}

/// The right hidden state at each position of the prompt.
pub fn hidden_states(job: &Job, weights: u8) -> Vec<Vec<f32>> {
    prompt_states(job).map(|state| state.under(weights).hidden()).collect()
}

fn mask_of<'a>(ids: impl IntoIterator<Item = &'a u32>) -> u64 {
    ids.into_iter().fold(0, |mask, id| mask | 1 << id)
}

/// The right tokens of a choice. `weights` gives the number of the weights that make each one.
pub fn answer(job: &Job, choice: u32, weights: impl Fn(usize) -> u8) -> Vec<u32> {
    let (Some(mut state), mut tokens) = (prompt_states(job).last(), Vec::new()) else { return Vec::new() };
    while tokens.len() < job.max_tokens as usize && tokens.last().is_none_or(|last| !job.stop_ids.contains(last)) {
        let mut mask = job.grammar.as_ref().map_or(u64::MAX, |grammar| grammar_mask(grammar, &tokens));
        let rules = job.thinking_budget.as_ref().and_then(|budget| budget.rules(budget.progress_after(&tokens)));
        let completing = job.bad_words.iter().filter(|word| tokens.ends_with(&word[..word.len() - 1]));
        let wishes = [
            rules.and_then(|rules| rules.forced).map_or(u64::MAX, |id| 1 << id),
            !mask_of(rules.iter().flat_map(|rules| &rules.banned)),
            !mask_of(completing.filter_map(|word| word.last())),
            if tokens.len() < job.min_tokens as usize { !mask_of(&job.stop_ids) } else { u64::MAX },
        ];
        for wish in wishes {
            if mask & wish != 0 {
                mask &= wish;
            }
        }
        let token = state.under(weights(tokens.len())).sample(&Sample {
            params: job.sampling.clone(),
            choice,
            position: job.prompt.len() + tokens.len(),
            generated: if job.sampling.needs_generated_tokens() { tokens.clone() } else { Vec::new() },
            allowed: Some(mask_words(mask)),
            ..Sample::default()
        });
        state.run(token);
        tokens.push(token);
    }
    tokens
}
