//! How many tokens the engine's own drafter should draft. The drafts go from the engine straight to the core.

use baton_sched::WorkerCore;

use super::prices::DraftPrices;

/// Drafters are trained on short chains, and get worse along them, which one chance for all links does not show.
const LONGEST_CHOSEN: usize = 5;
/// While drafts do not pay, one step in this many still has them, to notice when they would.
const TRIAL_STEPS: u64 = 64;
/// Each verified draft token moves the estimate this much.
const LEARNING_RATE: f64 = 0.02;

pub struct ChainLength {
    fixed: Option<usize>,
    /// What drafting a token costs, as a share of what a token of the model costs.
    cost_share: f64,
    /// How often a draft token is right if those before it are.
    chance: f64,
    /// The length of the latest chains.
    latest: usize,
    /// The core's counts of verified and accepted draft tokens, when they were last read.
    counted: (u64, u64),
    steps: u64,
}

impl ChainLength {
    pub fn new(cost_share: f64, fixed: Option<usize>) -> Self {
        Self { fixed, cost_share, chance: 0.7, latest: 1, counted: (0, 0), steps: 0 }
    }

    /// Tells the core what to ask of its next step.
    pub fn choose(&mut self, core: &mut WorkerCore) {
        let (counters, cost) = (core.counters(), core.cost());
        self.learn(counters.drafted, counters.accepted);
        let (batch, positions) = core.decoding().fold((0, 0), |sums, one| (sums.0 + 1, sums.1 + one.tokens.len()));
        let batch = f64::from(batch).max(1.0);
        let verifying = cost.token + cost.attention * positions as f64 / batch;
        core.draft_in_engine(self.length(cost.step / batch + verifying, verifying));
    }

    /// `token` is a sequence's share of a step with no draft, and `verifying` is what one more row adds to that.
    fn length(&mut self, token: f64, verifying: f64) -> usize {
        let prices = DraftPrices { token, draft_token: verifying + self.cost_share * token, fixed: self.fixed };
        let (best, _) = prices.best(std::iter::repeat_n(self.chance, self.fixed.unwrap_or(LONGEST_CHOSEN)));
        self.steps += 1;
        let length = best.max(usize::from(self.steps.is_multiple_of(TRIAL_STEPS)));
        self.latest = length.max(1);
        length
    }

    /// Moves the chance towards the one under which chains of the latest length would have done as they did.
    fn learn(&mut self, verified: u64, accepted: u64) {
        let before = std::mem::replace(&mut self.counted, (verified, accepted));
        let (verified, accepted) = ((verified - before.0) as f64, (accepted - before.1) as f64);
        if verified > 0.0 {
            let expected =
                (1..=self.latest as i32).map(|link| self.chance.powi(link)).sum::<f64>() / self.latest as f64;
            let weight = (LEARNING_RATE * verified).min(0.25);
            self.chance = (self.chance + weight * (accepted / verified - expected)).clamp(0.0, 1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the lengths of 256 steps of 20 streams whose draft tokens are right with this chance.
    fn lengths(chains: &mut ChainLength, chance: f64, verifying: f64) -> Vec<usize> {
        let step = |_| {
            let length = chains.length(1.0, verifying);
            let accepted = (1..=length as i32).map(|link| 20.0 * chance.powi(link)).sum::<f64>().round();
            chains.learn(chains.counted.0 + 20 * length as u64, chains.counted.1 + accepted as u64);
            length
        };
        (0..256).map(step).collect()
    }

    #[test]
    fn chains_follow_the_drafters_luck_and_the_batch() {
        let chains = &mut ChainLength::new(0.05, None);
        assert_eq!(lengths(chains, 0.5, 0.05).last(), Some(&2));
        assert_eq!(lengths(chains, 0.0, 0.05)[128..].iter().sum::<usize>(), 2, "only trials are left");
        assert_eq!(lengths(chains, 0.9, 0.05).last(), Some(&LONGEST_CHOSEN));
        assert_eq!(lengths(chains, 0.9, 1.0).iter().sum::<usize>(), 4, "in a full batch only trials are left");
        assert_eq!(lengths(&mut ChainLength::new(0.05, Some(7)), 0.0, 1.0), [7; 256]);
    }
}
