//! Runs the index of sparse attention, which stores a short key for each token and chooses the keys to attend to.
//!
//! Every rank scores for its own cells from start to end, so a choice needs nothing from other ranks.

use baton_kernels::{ChosenKeys, KeyIndex, KvPlace, Norm, Rotary, View};

use super::ForwardPass;
use crate::config::{AttentionConfig, IndexScorer, NormStyle};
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
    key_norm: Norm,
    interleaved: bool,
    local_blocks: usize,
    queries: ScratchBuffer,
    keys: ScratchBuffer,
}

impl Indexer {
    /// `name` is that of the layer's attention, and `place` is where an index key of this width goes. A layer that has
    /// no index of its own gives `None`.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        config: &AttentionConfig,
        style: NormStyle,
        slice: &HeadSlice,
        place: impl Fn(usize) -> KvPlace,
    ) -> Result<Option<Self>> {
        let part = |projection: &str, outputs| ProjectionPart::whole(format!("{name}.{projection}"), outputs);
        let (query, query_norm, key, key_norm, interleaved, local_blocks) = match config.index.map(|it| it.scorer) {
            None | Some(IndexScorer::Reused { .. }) => return Ok(None),
            // transformers also multiplies all scores by one positive number, which changes no choice.
            Some(IndexScorer::Weighted { heads, dim, interleaved }) => {
                let rank = config.mla.and_then(|mla| mla.query_rank);
                let rank = rank.ok_or_else(|| Error::Unsupported("an index needs q_lora_rank".into()))?;
                let query = loader.linear(&[part("indexer.wq_b", heads * dim)], rank, false)?;
                let key = [part("indexer.wk", dim), part("indexer.weights_proj", heads)];
                let key_norm = loader.norm(&format!("{name}.indexer.k_norm"), dim, NormStyle::layer(KEY_EPSILON))?;
                (query, None, loader.linear(&key, config.inputs, false)?, key_norm, interleaved, 0)
            }
            Some(IndexScorer::ByKvHead { dim, local_blocks }) => {
                let query =
                    ProjectionPart::heads(format!("{name}.index_q_proj"), config.kv_heads, &slice.kv_heads, dim);
                let query = loader.linear(&[query], config.inputs, false)?;
                let key =
                    loader.linear(&vec![part("index_k_proj", dim); slice.kv_heads.len()], config.inputs, false)?;
                let query_norm = loader.norm(&format!("{name}.index_q_norm"), dim, style)?;
                let key_norm = loader.norm(&format!("{name}.index_k_norm"), dim, style)?;
                (query, Some(query_norm), key, key_norm, false, local_blocks)
            }
        };
        Ok(Some(Self {
            place: place(key_norm.width),
            query,
            query_norm,
            key,
            key_columns: slice.kv_heads.len() * key_norm.width,
            key_norm,
            interleaved,
            local_blocks,
            queries: loader.buffer(ScratchSlot::Mixed, query.outputs).bf16(),
            keys: loader.buffer(ScratchSlot::Small, key.outputs),
        }))
    }

    /// Stores the rows' index keys, which come from `input`, and chooses with queries that come from `query_input`.
    pub fn choose(
        &self,
        pass: &mut ForwardPass,
        [input, query_input]: [View; 2],
        rotary: Option<Rotary>,
        chosen: ChosenKeys,
    ) -> Result<()> {
        let queries = pass.project_into(query_input, &self.query, self.queries)?;
        if let Some(norm) = &self.query_norm {
            pass.backend.norm(queries, norm, queries)?;
        }
        let projected = pass.project_into(input, &self.key, self.keys)?;
        let [keys, weights] =
            [0..self.key_columns, self.key_columns..projected.columns].map(|it| projected.columns(it));
        pass.backend.norm(keys, &self.key_norm, keys)?;
        let rotary = rotary.map(|rotary| Rotary { interleaved: self.interleaved, ..rotary });
        pass.backend.rotate_and_store(self.place, rotary, queries, keys, None)?;
        let (weights, local_blocks) = ((weights.columns > 0).then_some(weights), self.local_blocks);
        Ok(pass
            .backend
            .choose_keys(queries, &KeyIndex { place: self.place, weights, local_blocks, chosen, ratio: None })?)
    }
}
