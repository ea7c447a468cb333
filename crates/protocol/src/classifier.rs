//! Describes a classification head, and turns its logits into scores.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Classifier {
    /// There is a name for each logit, and at least one.
    pub labels: Vec<String>,
    pub activation: LabelActivation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LabelActivation {
    Identity,
    Sigmoid,
    Softmax,
}

impl LabelActivation {
    pub fn apply(self, logits: &[f32]) -> Vec<f32> {
        let logits = logits.iter().copied().map(f64::from);
        match self {
            Self::Identity => logits.map(|logit| logit as f32).collect(),
            Self::Sigmoid => logits.map(|logit| (1.0 + (-logit).exp()).recip() as f32).collect(),
            Self::Softmax => {
                let largest = logits.clone().fold(f64::NEG_INFINITY, f64::max);
                let weights = logits.map(|logit| (logit - largest).exp());
                let total: f64 = weights.clone().sum();
                weights.map(|weight| (weight / total) as f32).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_logits_do_not_overflow() {
        assert_eq!(LabelActivation::Sigmoid.apply(&[-1e4, 0.0, 1e4]), [0.0, 0.5, 1.0]);
        assert_eq!(LabelActivation::Softmax.apply(&[1e4, -1e4, 1e4]), [0.5, 0.0, 0.5]);
    }
}
