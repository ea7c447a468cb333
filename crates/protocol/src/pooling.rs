//! Pools the final hidden states of a prompt's tokens into one embedding.

use std::ops::Range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Pooling {
    #[default]
    Last,
    /// The last token that is not this id of padding, which is where a decoder classifies.
    LastUnpadded(u32),
    First,
    Max,
    Mean,
    /// The sum is divided by the square root of the number of tokens.
    SumOverRoot,
    /// Each token weighs as much as its position, counted from 1.
    WeightedMean,
}

/// Takes a prompt's states as its chunks give them, so that only one vector is held.
#[derive(Clone, Debug)]
pub struct Pooler {
    pooling: Pooling,
    tokens: usize,
    pooled: Vec<f64>,
}

impl Pooler {
    pub fn new(pooling: Pooling, prompt: &[u32]) -> Self {
        let tokens = match pooling {
            Pooling::LastUnpadded(pad) => prompt.iter().rposition(|&id| id != pad).unwrap_or(0) + 1,
            _ => prompt.len(),
        };
        Self { pooling, tokens, pooled: Vec::new() }
    }

    /// Returns the positions whose states are needed.
    pub fn positions(&self) -> Range<usize> {
        match self.pooling {
            Pooling::Last | Pooling::LastUnpadded(_) => self.tokens.saturating_sub(1)..self.tokens,
            Pooling::First => 0..self.tokens.min(1),
            _ => 0..self.tokens,
        }
    }

    /// Takes the states in order. With the last one that it needs, it returns the embedding, which is not yet
    /// normalized.
    pub fn add(&mut self, position: usize, state: &[f32]) -> Option<Vec<f32>> {
        let (positions, count) = (self.positions(), self.tokens as f64);
        if !positions.contains(&position) {
            return None;
        }
        let weight = match self.pooling {
            Pooling::Last | Pooling::LastUnpadded(_) | Pooling::First | Pooling::Max => 1.0,
            Pooling::Mean => count.recip(),
            Pooling::SumOverRoot => count.sqrt().recip(),
            Pooling::WeightedMean => (position + 1) as f64 / (count * (count + 1.0) / 2.0),
        };
        let weighted = state.iter().map(|&value| f64::from(value) * weight);
        if position == positions.start {
            self.pooled = weighted.collect();
        } else {
            for (pooled, value) in self.pooled.iter_mut().zip(weighted) {
                *pooled = if self.pooling == Pooling::Max { pooled.max(value) } else { *pooled + value };
            }
        }
        (position + 1 == positions.end).then(|| self.pooled.iter().map(|&value| value as f32).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pooling_gives_its_vector_once() {
        let states = [[4.0, -8.0], [0.0, -2.0], [-2.0, -4.0], [6.0, -6.0]];
        for (pooling, expected) in [
            (Pooling::Last, [6.0, -6.0]),
            (Pooling::LastUnpadded(9), [-2.0, -4.0]),
            (Pooling::First, [4.0, -8.0]),
            (Pooling::Max, [6.0, -2.0]),
            (Pooling::Mean, [2.0, -5.0]),
            (Pooling::SumOverRoot, [4.0, -10.0]),
            (Pooling::WeightedMean, [2.2, -4.8]),
        ] {
            let mut pooler = Pooler::new(pooling, &[1, 9, 2, 9]);
            let given: Vec<_> = states.iter().enumerate().filter_map(|(at, state)| pooler.add(at, state)).collect();
            assert_eq!(given, [expected], "{pooling:?}");
        }
    }
}
