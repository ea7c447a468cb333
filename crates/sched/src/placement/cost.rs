//! A worker's speed, and the times that follow from it.

/// In seconds. A step takes `step`, plus `token` for each token it runs, plus `attention` for each pair of a token
/// and a position that it attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub step: f64,
    pub token: f64,
    pub attention: f64,
    pub transfer_byte: f64,
}

/// Stands in until a worker has measured itself. It errs on the fast side, so that nothing is refused on a guess.
impl Default for Cost {
    fn default() -> Self {
        Self { step: 5e-3, token: 1e-4, attention: 0.0, transfer_byte: 1e-9 }
    }
}

impl Cost {
    /// What computing positions `from..to` adds to the steps that carry them.
    pub fn prefill(&self, from: u32, to: u32) -> f64 {
        let (from, to) = (f64::from(from.min(to)), f64::from(to));
        (to - from) * (self.token + self.attention * (to + from) / 2.0)
    }

    /// One step for `sequences` that hold `tokens` between them.
    pub fn decode_step(&self, sequences: u32, tokens: u64) -> f64 {
        self.step + self.token * f64::from(sequences) + self.attention * tokens as f64
    }
}
