//! How workers that step together size their steps.

use std::time::Duration;

use baton_protocol::StepCost;

use super::rig::LIMITS;
use crate::limits::WorkerLimits;
use crate::pacing::{OtherRanks, StepBudget};

#[test]
fn a_rank_that_has_timed_its_waits_for_a_busier_one_comes_to_take_as_many_tokens() {
    let mixed_prefill = Duration::from_millis(50);
    let limits = WorkerLimits { prefill_tokens: 512, min_prefill_tokens: 32, mixed_prefill, ..LIMITS };
    let truth = StepCost { step: 1e-3, token: 2.5e-4, attention: 1e-9 };
    let (mut costs, mut tokens) = ([truth, StepCost { token: 4.0 * truth.token, ..truth }], [0; 2]);
    for _ in 0..20 {
        tokens = [0, 1].map(|rank| {
            let others = OtherRanks { have_streams: true, token_seconds: Some(costs[1 - rank].token) };
            StepBudget::new(&limits, &costs[rank], others, 0, 0).prefill_tokens
        });
        let seconds = truth.predict(StepCost::work([(0, tokens[0].max(tokens[1]))]));
        (0..2).for_each(|rank| costs[rank].observe(StepCost::work([(0, tokens[rank])]), seconds));
    }
    assert!(tokens.iter().all(|count| (195..=205).contains(count)), "{tokens:?}");
}
