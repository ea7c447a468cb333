//! Runs the index of sparse attention, which stores a short key for each token and chooses the keys to attend to.
//!
//! Every rank scores for its own cells from start to end, so a choice needs nothing from other ranks.

use std::ops::Range;

use baton_kernels::{ChosenKeys, Epilogue, KeyIndex, KeyPooling, KvPlace, MatrixId, Norm, Rotary, View};

use super::ForwardPass;
use super::rotary::RowPositions;
use crate::config::{AttentionConfig, IndexConfig, IndexScorer, NormStyle};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::HeadSlice;
use crate::{Error, Result};

/// The norm of DeepSeek's index keys ignores `rms_norm_eps`.
const KEY_EPSILON: f32 = 1e-6;

pub struct Indexer {
    place: KvPlace,
    query: Linear,
    query_norm: Option<Norm>,
    /// This projection has the key once for each cell, in `key_columns` columns, and then any weights of the heads.
    key: Linear,
    key_columns: usize,
    /// This is for each token's own key.
    key_norm: Option<Norm>,
    /// Where several heads count alike, this has a weight of 1 for each.
    equal_weights: Option<View>,
    pooling: Option<KeyPooling>,
    /// This gives the logits with which gated pooling weighs a key.
    gates: Option<(MatrixId, ScratchBuffer)>,
    interleaved: bool,
    local_blocks: usize,
    queries: ScratchBuffer,
    keys: ScratchBuffer,
}

impl Indexer {
    /// `name` is that of the layer's attention. The places are for a token's index key, and for any gates. A layer that
    /// has no index of its own gives `None`.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        config: &AttentionConfig,
        style: NormStyle,
        slice: &HeadSlice,
        [place, gate_place]: [KvPlace; 2],
    ) -> Result<Option<Self>> {
        let Some(IndexConfig { sparsity, scorer }) = config.index else { return Ok(None) };
        let part = |projection: &str, outputs| ProjectionPart::whole(format!("{name}.{projection}"), outputs);
        let cells = slice.kv_heads.len();
        let new = |loader: &mut WeightLoader, query: Linear, key: Linear, dim: usize| Self {
            place,
            query,
            query_norm: None,
            key,
            key_columns: cells * dim,
            key_norm: None,
            equal_weights: None,
            pooling: None,
            gates: None,
            interleaved: false,
            local_blocks: sparsity.pooled.into(),
            queries: loader.buffer(ScratchSlot::Mixed, query.outputs).bf16(),
            keys: loader.buffer(ScratchSlot::Small, key.outputs),
        };
        let pooling = KeyPooling { place, block: sparsity.block, gates: None, norm: None };
        // transformers also multiplies all scores by one positive number, which changes no choice.
        Ok(Some(match scorer {
            IndexScorer::Reused { .. } => return Ok(None),
            IndexScorer::Weighted { heads, dim, interleaved } => {
                let rank = config.mla.and_then(|mla| mla.query_rank);
                let rank = rank.ok_or_else(|| Error::Unsupported("an index needs q_lora_rank".into()))?;
                let query = loader.linear(&[part("indexer.wq_b", heads * dim)], rank, false)?;
                let key = [part("indexer.wk", dim), part("indexer.weights_proj", heads)];
                let key_norm = loader.norm(&format!("{name}.indexer.k_norm"), dim, NormStyle::layer(KEY_EPSILON))?;
                let key = loader.linear(&key, config.inputs, false)?;
                let mut indexer = Self { key_norm: Some(key_norm), interleaved, ..new(loader, query, key, dim) };
                if sparsity.pooled {
                    let (name, outputs) =
                        (format!("{name}.indexer.index_kpool_compress"), Vec::from_iter(0..dim as u32));
                    let matrix = loader.rows_of(&format!("{name}_gate"), [dim, config.inputs], &outputs)?;
                    let bias = loader.values(&format!("{name}_ape"), &[sparsity.block, dim])?;
                    let bias = loader.constant(&bias)?.reshape(sparsity.block, dim);
                    indexer.gates = Some((matrix, loader.buffer(ScratchSlot::Delta, dim)));
                    indexer.pooling = Some(KeyPooling { gates: Some((gate_place, bias)), ..pooling });
                }
                indexer
            }
            IndexScorer::Summed { heads, dim } => {
                let for_each_cell = |own: Range<usize>| {
                    vec![ProjectionPart::heads(format!("{name}.indexer.index_qk_proj"), heads + 1, &own, dim); cells]
                };
                let query = loader.linear(&for_each_cell(0..heads), config.inputs, false)?;
                let key = loader.linear(&for_each_cell(heads..heads + 1), config.inputs, false)?;
                let norm = Some(loader.norm(&format!("{name}.indexer.k_layernorm"), dim, style)?);
                let (rows, weights) = (loader.rows, cells * heads);
                Self {
                    query_norm: Some(loader.norm(&format!("{name}.indexer.q_layernorm"), dim, style)?),
                    equal_weights: Some(loader.constant(&vec![1.0; rows * weights])?.reshape(rows, weights)),
                    pooling: Some(KeyPooling { norm, ..pooling }),
                    ..new(loader, query, key, dim)
                }
            }
            IndexScorer::ByKvHead { dim, local_blocks } => {
                let query =
                    ProjectionPart::heads(format!("{name}.index_q_proj"), config.kv_heads, &slice.kv_heads, dim);
                let query = loader.linear(&[query], config.inputs, false)?;
                let key = loader.linear(&vec![part("index_k_proj", dim); cells], config.inputs, false)?;
                let query_norm = Some(loader.norm(&format!("{name}.index_q_norm"), dim, style)?);
                let key_norm = Some(loader.norm(&format!("{name}.index_k_norm"), dim, style)?);
                Self { query_norm, key_norm, local_blocks, ..new(loader, query, key, dim) }
            }
        }))
    }

    /// Stores the rows' index keys, which come from `input`, and chooses with queries that come from `query_input`.
    pub fn choose(
        &self,
        pass: &mut ForwardPass,
        [input, query_input]: [View; 2],
        positions: Option<RowPositions>,
        chosen: ChosenKeys,
    ) -> Result<()> {
        let queries = pass.project_into(query_input, &self.query, self.queries)?;
        if let Some(norm) = &self.query_norm {
            pass.backend.norm(queries, norm, queries)?;
        }
        let projected = pass.project_into(input, &self.key, self.keys)?;
        let [keys, weights] =
            [0..self.key_columns, self.key_columns..projected.columns].map(|it| projected.columns(it));
        if let Some(norm) = &self.key_norm {
            pass.backend.norm(keys, norm, keys)?;
        }
        let rotary = positions.map(|positions| Rotary { interleaved: self.interleaved, ..positions.rotary });
        match &self.pooling {
            Some(pooling) => {
                if let Some((rotary, heads)) = rotary.zip(self.place.heads) {
                    pass.backend.rotate(queries, heads.key_dim, rotary)?;
                }
                self.store_pooled(pass, pooling, [input, keys], positions.and_then(|it| it.entry_start))?;
            }
            None => pass.backend.rotate_and_store(self.place, rotary, queries, keys, None)?,
        }
        let weights = (weights.columns > 0).then_some(weights).or(self.equal_weights.map(|it| it.rows(0..input.rows)));
        let index = KeyIndex { place: self.place, weights, local_blocks: self.local_blocks, chosen, ratio: None };
        Ok(pass.backend.choose_keys(queries, &index)?)
    }

    /// Stores each row's own key, and then puts the pool of each block that is now whole in the place of its last.
    fn store_pooled(
        &self,
        pass: &mut ForwardPass,
        pooling: &KeyPooling,
        [input, keys]: [View; 2],
        block_start: Option<Rotary>,
    ) -> Result<()> {
        let no_queries = keys.columns(0..0);
        if let Some(((matrix, buffer), (place, _))) = self.gates.zip(pooling.gates) {
            let logits = pass.view(buffer, input.rows);
            pass.backend.matmul(input, matrix, Epilogue::STORE, logits)?;
            pass.backend.rotate_and_store(place, None, no_queries, logits, None)?;
        }
        // Without a rotation, storing leaves the keys as they are.
        pass.backend.rotate_and_store(self.place, None, no_queries, keys, None)?;
        pass.backend.pool_keys(pooling, keys)?;
        Ok(pass.backend.rotate_and_store(self.place, block_start, no_queries, keys, None)?)
    }
}
