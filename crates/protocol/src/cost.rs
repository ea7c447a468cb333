//! What a step costs on a worker. It learns that from the steps it runs, and routers predict with it.

/// How far one step moves the estimate towards its own time.
const LEARNING_RATE: f64 = 0.15;

/// In seconds, a step takes `step`, plus `token` for each token, plus `attention` for each position a token attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCost {
    pub step: f64,
    pub token: f64,
    pub attention: f64,
}

/// The default stands in until a worker has measured itself. It errs on the fast side, so that nothing is refused on a guess.
impl Default for StepCost {
    fn default() -> Self {
        Self { step: 5e-3, token: 1e-4, attention: 0.0 }
    }
}

impl StepCost {
    /// The tokens of some chunks, each given as (start, length), and the positions that they attend to.
    pub fn work(chunks: impl IntoIterator<Item = (usize, usize)>) -> (f64, f64) {
        chunks.into_iter().fold((0.0, 0.0), |(tokens, pairs), (start, length)| {
            (tokens + length as f64, pairs + (length * (2 * start + length + 1) / 2) as f64)
        })
    }

    pub fn predict(&self, (tokens, pairs): (f64, f64)) -> f64 {
        self.step + self.token * tokens + self.attention * pairs
    }

    /// What computing positions `from..to` adds to the steps that carry them.
    pub fn prefill(&self, from: u32, to: u32) -> f64 {
        let (from, to) = (f64::from(from.min(to)), f64::from(to));
        (to - from) * (self.token + self.attention * (to + from) / 2.0)
    }

    /// Predicts one step for `sequences` that hold `tokens` between them.
    pub fn decode_step(&self, sequences: u32, tokens: u64) -> f64 {
        self.predict((sequences.into(), tokens as f64))
    }

    /// Scales each term by the error, in proportion to its share of the prediction. Terms stay positive, and
    /// one stalled step moves them little. A step that is far quicker than predicted cannot be an accident, so that
    /// corrects them all at once: a worker that was starved while it started must not look slow to routers for long.
    pub fn observe(&mut self, (tokens, pairs): (f64, f64), seconds: f64) {
        let predicted = self.predict((tokens, pairs));
        let ratio = (seconds / predicted).max(1e-3);
        let error = ratio.clamp(1.0 / 3.0, 3.0);
        for (term, amount) in [(&mut self.step, 1.0), (&mut self.token, tokens), (&mut self.attention, pairs)] {
            *term *= error.powf(LEARNING_RATE * *term * amount / predicted) * (ratio / error).min(1.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUE: StepCost = StepCost { step: 8e-3, token: 6e-4, attention: 2e-7 };

    #[test]
    fn an_inflated_estimate_falls_in_one_step_and_a_stall_barely_raises_a_good_one() {
        let (decode, prompt) = (StepCost::work([(100, 1)]), StepCost::work([(0, 512)]));
        let mut cost = StepCost { step: 1.6, token: 0.12, attention: 4e-5 };
        cost.observe(decode, TRUE.predict(decode));
        assert!(cost.predict(prompt) < 3.1 * TRUE.predict(prompt), "{cost:?}");

        let mut cost = TRUE;
        cost.observe(decode, 5.0);
        assert!(cost.predict(decode) < 1.2 * TRUE.predict(decode), "{cost:?}");
    }
}
