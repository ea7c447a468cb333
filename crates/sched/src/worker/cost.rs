//! What a step costs on this worker, learned from the steps it runs.

/// How far one step moves the estimate towards its own time.
const LEARNING_RATE: f64 = 0.15;

/// Seconds. A step takes `step`, plus `token` for each token, plus `attention` for each position a token attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCost {
    pub step: f64,
    pub token: f64,
    pub attention: f64,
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

    /// Scales each term by the error, in proportion to its share of the prediction. Terms stay positive, and
    /// one stalled step moves them little.
    pub fn observe(&mut self, (tokens, pairs): (f64, f64), seconds: f64) {
        let predicted = self.predict((tokens, pairs));
        let error = (seconds / predicted).clamp(1.0 / 3.0, 3.0);
        for (term, amount) in [(&mut self.step, 1.0), (&mut self.token, tokens), (&mut self.attention, pairs)] {
            *term *= error.powf(LEARNING_RATE * *term * amount / predicted);
        }
    }
}
