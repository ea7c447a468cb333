//! Describes one layer's attention.

use std::iter::once;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{KvType, PageLayout};

use super::{CompressedShape, ConfigFields, EntryShape, IndexConfig, IndexScorer, Rope};
use crate::Result;

#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub names: AttentionNames,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The width of what the query, key and value projections read. Only in an EAGLE-3 head is it not `hidden`.
    pub inputs: usize,
    /// The query, key and value projections are stored as one, under this name.
    pub fused_qkv: Option<&'static str>,
    /// Their outputs are limited to this magnitude.
    pub clip: Option<f32>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub head_norm: Option<HeadNorm>,
    pub values: ValueSource,
    pub gate: Option<OutputGate>,
    pub mla: Option<MlaShape>,
    pub compressed: Option<CompressedShape>,
    pub rope: Option<Rope>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// Capped scores grow with the logarithm of a query's position, once that is past this.
    pub growth_start: Option<usize>,
    /// A query sees at most this many keys.
    pub window: Option<usize>,
    /// It ignores this many keys at the start of a sequence. Only a drafter has any.
    pub skipped_keys: usize,
    /// Each head has a learned logit, which takes a share of its softmax.
    pub sinks: bool,
    /// The tokens of an image see each other.
    pub bidirectional: bool,
    /// The layer stores no KV, and attends to that of this earlier layer.
    pub kv_from: Option<usize>,
    pub index: Option<IndexConfig>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionNames {
    pub block: &'static str,
    /// This follows `q_` and `k_`.
    pub head_norm: &'static str,
    pub output: &'static str,
}

/// How queries and keys are normalized, and how the norms' weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNorm {
    /// `q_norm` serves all heads.
    Shared,
    /// `q_norm` has a row for each head.
    Stacked,
    /// `q_layernorm.norms.N` is head N's.
    Listed,
    /// `q_norm` normalizes all heads together.
    Across,
    /// Each head is normalized, and there are no weights.
    Unweighted,
}

/// What a layer stores as its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueSource {
    Projected,
    /// Each head of the value projection is normalized, without weights.
    Normalized,
    /// There is no value projection, and the key projection's heads are normalized in its place.
    NormalizedKeys,
}

/// Where the projection is stored whose sigmoid multiplies attention's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    /// In `q_proj`, each head's gate follows its query.
    WithQueries,
    Named(&'static str),
}

/// The sizes of MLA, whose keys and values are projections of one short cached vector.
#[derive(Clone, Copy, Debug)]
pub struct MlaShape {
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// This many dimensions of a key head are not rotated.
    pub plain_dim: usize,
    pub value_dim: usize,
    /// This is for the norms of the compressed query and key.
    pub epsilon: f32,
}

impl AttentionConfig {
    /// Reads attention as a Llama without biases has it.
    pub(crate) fn read(fields: &ConfigFields) -> Result<Self> {
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let kv_heads = fields.optional_size("num_key_value_heads")?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            return Err(fields.invalid("num_key_value_heads", "must divide num_attention_heads"));
        }
        let head_dim = fields.optional_size(fields.spelling(["qk_rope_head_dim", "head_dim"]))?;
        let head_dim = head_dim.unwrap_or(hidden / heads);
        Ok(Self {
            names: AttentionNames { block: "self_attn", head_norm: "norm", output: "o_proj" },
            heads,
            kv_heads,
            head_dim,
            inputs: hidden,
            fused_qkv: None,
            clip: None,
            qkv_bias: false,
            output_bias: false,
            head_norm: None,
            values: ValueSource::Projected,
            gate: None,
            mla: None,
            compressed: None,
            rope: Some(Rope::read(fields, head_dim)?),
            scale: (head_dim as f32).powf(-0.5),
            soft_cap: None,
            growth_start: None,
            window: None,
            skipped_keys: 0,
            sinks: false,
            bidirectional: false,
            kv_from: None,
            index: None,
        })
    }

    /// Lists attention's own entries, and then its index's.
    pub fn entry_shapes(&self) -> Vec<EntryShape> {
        let Some(CompressedShape { ratio: Some(ratio), index, .. }) = self.compressed else { return Vec::new() };
        let (dims, halves) = (once(self.head_dim).chain(index.map(|it| it.dim)), 1 + usize::from(index.is_some()));
        dims.map(|dim| EntryShape { ratio, dim, halves }).collect()
    }

    /// Returns the widths of a cached key and value.
    pub fn cached_dims(&self) -> (usize, usize) {
        if self.compressed.is_some() {
            return (self.head_dim, 0);
        }
        self.mla.map_or((self.head_dim, self.head_dim), |mla| (mla.kv_rank + self.head_dim - mla.plain_dim, 0))
    }

    /// Returns the KV heads that lie in one of a slot's `cells` cells, as a page of their own.
    pub fn heads_of_cell(&self, cells: usize, kv_type: KvType) -> PageLayout {
        let (key_dim, value_dim) = self.cached_dims();
        PageLayout { page_tokens: PAGE_TOKENS, layers: 1, kv_heads: self.kv_heads / cells, key_dim, value_dim, kv_type }
    }

    /// Returns the earlier layer whose KV or choice of keys this one uses.
    pub fn source_layer(&self) -> Option<usize> {
        match self.index {
            Some(IndexConfig { scorer: IndexScorer::Reused { layer }, .. }) => Some(layer),
            _ => self.kv_from,
        }
    }

    /// Returns the width of all heads' outputs together.
    pub fn outputs(&self) -> usize {
        if let Some(shape) = self.compressed {
            return shape.output_groups * shape.output_rank;
        }
        self.heads * self.mla.map_or(self.head_dim, |mla| mla.value_dim)
    }
}
