//! Defines the operations on several residual streams, which lie side by side in a row.

use crate::{Result, View, require};

/// A GPU balances a row's matrix with one thread for each entry, which bounds its sides.
pub const MOST_STREAMS: usize = 8;

/// Turns projections of the streams into their weights, as manifold-constrained hyper-connections do.
#[derive(Clone, Copy, Debug)]
pub struct StreamBalance {
    pub count: usize,
    /// The matrix's columns are normalized this many times, and its rows in between.
    pub rounds: usize,
    /// This is added to the weights, and to each sum that they are divided by.
    pub epsilon: f32,
    /// This has a column for each weight. Its rows are a factor and a bias, which are applied first.
    pub parameters: View,
}

#[derive(Clone, Copy, Debug)]
pub enum StreamWork {
    /// Changes `weights` in place. A row has a weight for each stream, which becomes its sigmoid. It may go on with the
    /// logit of each stream's gate, and with a matrix whose softmax by rows is made nearly doubly stochastic.
    Balance { balance: StreamBalance, weights: View },
    /// Sums the streams, each times its weight. Without weights it takes their mean.
    Collapse { streams: View, weights: Option<View>, output: View },
    /// Adds `2 * sigmoid(logits[j]) * delta` to each stream `j`. With a matrix, that stream is first replaced by the sum
    /// of each stream `i` times `matrix[i][j]`.
    Update { delta: View, logits: View, matrix: Option<View>, streams: View },
    /// Gives each stream `value * sigmoid(sign(s) * sqrt(|s|))`, where `s` is the product of its query and its key over
    /// the root of their width.
    Gate { queries: View, keys: View, value: View, output: View },
}

impl StreamWork {
    /// Returns how many streams there are, if the width of one fits that of all.
    pub fn count(&self) -> Result<usize> {
        let (all, one) = match *self {
            Self::Balance { balance: StreamBalance { count, .. }, weights } => {
                let fits = (1..=MOST_STREAMS).contains(&count) && [1, count + 2].contains(&(weights.columns / count));
                require!(fits && weights.columns.is_multiple_of(count), "{weights:?} does not weigh {count} streams");
                return Ok(count);
            }
            Self::Collapse { streams, output, .. } => (streams, output),
            Self::Update { delta, streams, .. } => (streams, delta),
            Self::Gate { value, output, .. } => (output, value),
        };
        let count = all.columns.checked_div(one.columns).unwrap_or(0);
        let fits = (1..=MOST_STREAMS).contains(&count) && [all.rows, all.columns] == [one.rows, count * one.columns];
        require!(fits, "{all:?} is not up to {MOST_STREAMS} streams like {one:?}");
        Ok(count)
    }
}
