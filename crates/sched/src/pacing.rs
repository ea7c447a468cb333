//! How much a step may take, so that other jobs do not wait long for its end.

use std::time::Duration;

use baton_protocol::StepCost;

use crate::limits::WorkerLimits;

/// With long sequences, a step may take as long as this many full ones at position 0, or `SHORT_STEP` if that is longer.
const DEEP_STEPS: f64 = 2.0;
const SHORT_STEP: Duration = Duration::from_millis(50);

/// What a worker knows of the others that step together with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct OtherRanks {
    /// Prompts spare their streams like the worker's own.
    pub have_streams: bool,
    /// The least cost of a token among those that have work.
    pub token_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct StepBudget {
    /// The most prompt tokens. This falls far into a long prompt, where attention makes each token slower.
    pub prefill_tokens: usize,
    /// The most prompt tokens while a stream waits for the step.
    pub mixed_prefill_tokens: usize,
    /// How many positions the decoding sequences may attend to in all. Past this, the longest take turns.
    pub decode_positions: usize,
    /// How many tokens the engine's drafter may draft after each sequence that samples.
    pub chain_tokens: usize,
}

impl StepBudget {
    /// `position` is the furthest from which a prompt would go on in the step.
    pub fn new(
        limits: &WorkerLimits,
        cost: &StepCost,
        others: OtherRanks,
        position: usize,
        chain_tokens: usize,
    ) -> Self {
        // Every rank times the whole group's step, so one with fewer tokens finds each slower, and would go on taking
        // fewer. The least cost has the least waiting in it.
        let scale = others.token_seconds.map_or(1.0, |least| (least / cost.token).min(1.0));
        let cost = StepCost { token: scale * cost.token, attention: scale * cost.attention, ..*cost };
        let longest_step = SHORT_STEP.as_secs_f64().max(DEEP_STEPS * limits.prefill_tokens as f64 * cost.token);
        let token_seconds = cost.token + cost.attention * position as f64;
        let tokens_within = |seconds: f64| ((seconds / token_seconds) as usize).max(limits.min_prefill_tokens);
        let mixed_step = limits.mixed_prefill.as_secs_f64();
        Self {
            prefill_tokens: tokens_within(if others.have_streams {
                mixed_step.min(longest_step)
            } else {
                longest_step
            }),
            mixed_prefill_tokens: tokens_within(mixed_step),
            decode_positions: (longest_step / cost.attention) as usize,
            chain_tokens,
        }
    }
}
