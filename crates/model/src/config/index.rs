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
    /// If its keys are pooled, learned gates weigh them.
    Weighted { heads: usize, dim: usize, interleaved: bool },
    /// Qwen4's has several heads, whose scores count alike. A block's key is the normalized mean of its tokens'.
    Summed { heads: usize, dim: usize },
    /// MiniMax's has a head for each KV head, which chooses for that alone.
    ByKvHead { dim: usize, local_blocks: usize },
    /// The layer attends to the keys that this earlier one chose.
    Reused { layer: usize },
}

impl IndexConfig {
    /// Returns how many vectors the layer stores for a token, and their width: its index key, and any gates for pooling
    /// that. Each cell has a copy, so that any rank can choose.
    pub fn stored_heads(&self) -> (usize, usize) {
        match self.scorer {
            IndexScorer::Weighted { dim, .. } => (1 + usize::from(self.sparsity.pooled), dim),
            IndexScorer::Summed { dim, .. } | IndexScorer::ByKvHead { dim, .. } => (1, dim),
            IndexScorer::Reused { .. } => (0, 0),
        }
    }
}
