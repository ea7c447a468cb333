//! Describes models with several residual streams, which are also known as hyper-connections.

use baton_kernels::MOST_STREAMS;

use super::ConfigFields;
use crate::Result;

/// Published models have 20. The bound keeps a step from stalling.
const MOST_ROUNDS: usize = 256;

/// Every stream starts as a copy of the embedding. A block reads a mixture of them, and adds its output to each.
#[derive(Clone, Copy, Debug)]
pub struct StreamsConfig {
    pub count: usize,
    pub mixing: StreamMixing,
}

#[derive(Clone, Copy, Debug)]
pub enum StreamMixing {
    /// A block reads a weighted sum, and then mixes the streams by a nearly doubly stochastic matrix. With `has_head`
    /// the model's output is a weighted sum too, and otherwise the mean.
    Balanced { rounds: usize, epsilon: f32, has_head: bool },
    /// Each stream is normalized on its own. A block reads their mean, with each element under a gate that comes from a
    /// projection of this rank. The norms that [`NormNames`](super::NormNames) names lie beside those projections.
    Gated { rank: usize },
}

impl StreamsConfig {
    pub(super) fn balanced(fields: &ConfigFields, has_head: bool) -> Result<Self> {
        let (rounds, epsilon) = (fields.size("hc_sinkhorn_iters")?, fields.positive("hc_eps")?);
        if rounds > MOST_ROUNDS {
            return Err(fields.unsupported("hc_sinkhorn_iters"));
        }
        Self::read(fields, "hc_mult", StreamMixing::Balanced { rounds, epsilon, has_head })
    }

    pub(super) fn gated(fields: &ConfigFields) -> Result<Self> {
        Self::read(fields, "hc_count", StreamMixing::Gated { rank: fields.size("hc_lowrank")? })
    }

    fn read(fields: &ConfigFields, key: &str, mixing: StreamMixing) -> Result<Self> {
        let count = Some(fields.size(key)?).filter(|&count| count <= MOST_STREAMS);
        Ok(Self { count: count.ok_or_else(|| fields.unsupported(key))?, mixing })
    }

    /// Returns how many projections of the streams one block takes. Gated streams project some of them back.
    pub fn projections(self) -> usize {
        match self.mixing {
            StreamMixing::Balanced { .. } => (2 + self.count) * self.count,
            StreamMixing::Gated { rank } => 2 * rank + self.count,
        }
    }
}
