//! Describes the index of sparse attention: a small scorer that chooses the keys to attend to.

use baton_kernels::Sparsity;

#[derive(Clone, Copy, Debug)]
pub struct IndexConfig {
    pub sparsity: Sparsity,
    pub scorer: IndexScorer,
}

#[derive(Clone, Copy, Debug)]
pub enum IndexScorer {
    /// DeepSeek's has several heads, which read MLA's compressed query, and sums their scores with learned weights.
    Weighted { heads: usize, dim: usize, interleaved: bool },
    /// MiniMax's has a head for each KV head, which chooses for that alone.
    ByKvHead { dim: usize, local_blocks: usize },
    /// The layer attends to the keys that this earlier one chose.
    Reused { layer: usize },
}

impl IndexConfig {
    /// Returns the width of the index keys that the layer stores. Each cell has a copy, so that any rank can choose.
    pub fn key_dim(&self) -> Option<usize> {
        match self.scorer {
            IndexScorer::Weighted { dim, .. } | IndexScorer::ByKvHead { dim, .. } => Some(dim),
            IndexScorer::Reused { .. } => None,
        }
    }
}
