//! How much a step may take, so that other jobs do not wait long for its end.

use std::time::Duration;

use baton_protocol::StepCost;

/// However slow the machine, a step takes this many prompt tokens.
const LEAST_TOKENS: usize = 32;
/// With long sequences, a step may take as long as this many full ones at position 0, or `SHORT_STEP` if that is longer.
const DEEP_STEPS: f64 = 2.0;
const SHORT_STEP: Duration = Duration::from_millis(50);

pub struct Pacing {
    pub mixed_prefill: Duration,
    pub drain: Duration,
}

impl Pacing {
    /// For a step that has streams, and a prompt at `position`.
    pub(super) fn mixed_tokens(&self, cost: &StepCost, position: usize) -> usize {
        tokens_within(self.mixed_prefill.as_secs_f64(), cost, position)
    }

    /// For any step with a prompt at `position`, where `full` tokens would be allowed at position 0.
    pub(super) fn deep_tokens(cost: &StepCost, position: usize, full: usize) -> usize {
        tokens_within(longest_step(cost, full), cost, position)
    }

    /// How many positions a step's streams may attend to in all.
    pub(super) fn decode_positions(cost: &StepCost, full: usize) -> usize {
        (longest_step(cost, full) / cost.attention) as usize
    }
}

fn longest_step(cost: &StepCost, full: usize) -> f64 {
    SHORT_STEP.as_secs_f64().max(DEEP_STEPS * full as f64 * cost.token)
}

fn tokens_within(seconds: f64, cost: &StepCost, position: usize) -> usize {
    ((seconds / (cost.token + cost.attention * position as f64)) as usize).max(LEAST_TOKENS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_shrink_as_attention_makes_their_tokens_slower() {
        let cost = StepCost { step: 0.0, token: 1.0 / 1024.0, attention: 1.0 / (1024.0 * 1024.0) };
        let positions = [0, 1024, 3072, 1 << 20];
        assert_eq!(positions.map(|position| Pacing::deep_tokens(&cost, position, 512)), [1024, 512, 256, 32]);
        let pacing = Pacing { mixed_prefill: Duration::from_millis(250), drain: Duration::ZERO };
        assert_eq!(positions.map(|position| pacing.mixed_tokens(&cost, position)), [256, 128, 64, 32]);
    }
}
