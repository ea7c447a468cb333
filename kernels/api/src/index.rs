//! Defines sparse attention, in which an index chooses the keys that each row attends to.
//!
//! Keys are cut into blocks at absolute positions. A row's chosen keys, in rising order, are attended to as if they were
//! a whole sequence, so a row that chooses all its keys has the bits of dense attention.

use baton_kv::PageLayout;

use crate::{KvHeads, KvPlace, Norm, NormKind, Result, View, require};

/// A block's number is kept as a float, which is exact below this.
const MOST_BLOCKS: usize = 1 << 24;

/// A row attends to at most `top` blocks of `block` keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sparsity {
    pub block: usize,
    pub top: usize,
    /// A whole block is scored by the one [pooled](KeyPooling) key at its last position. One of the `top` blocks is
    /// kept for the row's own while that is unfinished, and goes unused otherwise.
    pub pooled: bool,
}

impl Sparsity {
    /// A row before this position attends to all its keys.
    #[inline(always)]
    pub fn most_keys(self) -> usize {
        self.top.saturating_mul(self.block).saturating_sub(usize::from(self.pooled))
    }

    /// Tells whether a row ends a pooled block, which then competes with the others.
    #[inline(always)]
    pub fn ends_pool(self, position: usize) -> bool {
        self.pooled && (position + 1).is_multiple_of(self.block)
    }

    /// Returns how many blocks a row attends to.
    #[inline(always)]
    pub fn blocks(self, position: usize) -> usize {
        (position / self.block + 1).min(self.top - usize::from(self.ends_pool(position)))
    }

    /// Returns how many keys a row attends to. Its last block ends at its own position, or is whole.
    #[inline(always)]
    pub fn keys(self, position: usize) -> usize {
        (self.blocks(position) - 1) * self.block + position % self.block + 1
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ChosenKeys {
    pub sparsity: Sparsity,
    /// This has the step's rows, with `top` columns for each cell. They hold the numbers of the chosen blocks, rising.
    /// A row that has fewer blocks leaves its last columns stale.
    pub blocks: View,
}

/// Scores a row's earlier tokens, for each cell of a slot on its own. A block's score is the highest of its keys', and
/// ties go to the earlier block.
#[derive(Clone, Copy, Debug)]
pub struct KeyIndex {
    /// The index's keys lie here. Each cell has one head, without values.
    pub place: KvPlace,
    /// This has a weight for each query head, and a key's score is the weighted sum of its positive products with them.
    /// Without weights a cell has one query head, and the score is the product.
    pub weights: Option<View>,
    /// This many blocks up to a row's own are always chosen. Blocks of several keys need at least one, and
    /// pooled ones have exactly one, which counts only while it is unfinished.
    pub local_blocks: usize,
    pub chosen: ChosenKeys,
    /// With this, the keys are [entries](crate::Entries), and a row scores those that are complete. A block is one entry.
    pub ratio: Option<usize>,
}

/// Makes one index key of each whole block of them, for each cell of a slot on its own.
#[derive(Clone, Copy, Debug)]
pub struct KeyPooling {
    /// The tokens' own keys lie here. Each cell has one head, without values.
    pub place: KvPlace,
    pub block: usize,
    /// The place has a logit for each element of a key, and the view a row of biases for each token of a block. Each
    /// dimension is weighted by the softmax of their sums over the block. Without gates the pool is the mean.
    pub gates: Option<(KvPlace, View)>,
    /// This RMS norm, which has no bias, is applied to the pool.
    pub norm: Option<Norm>,
}

impl KeyPooling {
    /// A GPU has a thread for each dimension, which bounds them.
    pub const MOST_DIM: usize = 512;

    /// Checks the pooling against a step of `rows` rows.
    pub fn check(&self, kv: &KvHeads, gates: Option<&KvHeads>, rows: usize, keys: View) -> Result<()> {
        let PageLayout { kv_heads, key_dim, value_dim, .. } = kv.layout;
        let is_sane = self.block > 0 && value_dim == 0 && kv.per_cell == 1 && key_dim <= Self::MOST_DIM;
        let has_like_gates = gates.is_none_or(|gates| gates.layout == kv.layout && gates.group == kv.group);
        let has_plain_norm =
            self.norm.is_none_or(|it| it.kind == NormKind::Rms && it.width == key_dim && it.bias.is_none());
        let fits = [keys.rows, keys.columns] == [rows, kv_heads * key_dim];
        require!(is_sane && has_like_gates && has_plain_norm && fits, "{keys:?} does not fit {self:?} and {rows} rows");
        Ok(())
    }
}

impl ChosenKeys {
    pub(crate) fn check(&self, kv: &KvHeads, rows: usize) -> Result<()> {
        let (Sparsity { block, top, pooled }, View { columns, is_bf16, .. }) = (self.sparsity, self.blocks);
        let is_sane = block > 0 && top > usize::from(pooled) && self.sparsity.most_keys() < MOST_BLOCKS;
        let fits = is_sane && [self.blocks.rows, columns] == [rows, kv.layout.kv_heads * top] && !is_bf16;
        require!(fits && kv.per_cell == 1, "{self:?} does not fit {rows} rows of {} KV heads", kv.layout.kv_heads);
        Ok(())
    }
}

impl KeyIndex {
    /// Returns the number of the last key that a row scores, if it has any.
    pub fn last_key(&self, position: usize) -> Option<usize> {
        ((position + 1) / self.ratio.unwrap_or(1)).checked_sub(1)
    }

    /// Checks the index against a step whose longest sequence has `tokens` tokens, and returns a cell's query heads.
    pub fn check(&self, kv: &KvHeads, queries: View, tokens: usize) -> Result<usize> {
        self.chosen.check(kv, queries.rows)?;
        let (PageLayout { kv_heads, key_dim, value_dim, .. }, Sparsity { block, top, pooled }) =
            (kv.layout, self.chosen.sparsity);
        let heads = if self.weights.is_some() { queries.columns / (kv_heads * key_dim) } else { 1 };
        let fits = value_dim == 0 && heads > 0 && queries.columns == heads * kv_heads * key_dim;
        require!(fits, "{queries:?} does not fit {self:?}");
        let local_blocks = if pooled { 1..=1 } else { usize::from(block > 1)..=top };
        require!(local_blocks.contains(&self.local_blocks), "{self:?} has the wrong local blocks");
        require!(self.ratio.is_none() || block == 1, "entries are chosen one by one, not in blocks of {block}");
        require!(tokens.div_ceil(block) <= MOST_BLOCKS, "an index takes {MOST_BLOCKS} blocks of keys at most");
        Ok(heads)
    }
}
