//! Works out from a checkpoint's JSON files alone whether it can be served, and in how much memory.

use std::path::Path;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::{CacheKind, KvType, MediaKind};

use crate::config::{ConfigFields, ModelConfig, WeightCount};
use crate::{Result, Shard, Slice, Spread};

/// A weight and its share of its block's scale take this many bits under `--quantize int8`.
const INT8_BITS: f64 = 8.5;
const DENSE_BITS: f64 = 16.0;

/// The flags that decide whether a model loads, and what it needs.
#[derive(Clone, Copy, Debug)]
pub struct ServingPlan {
    pub ranks: usize,
    pub stages: usize,
    pub spread: Spread,
    pub kv_type: KvType,
    pub quantizes: bool,
    pub max_length: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct ModelNeeds {
    pub model_type: String,
    /// This is `text`, `text and images` or `text and audio`.
    pub inputs: &'static str,
    pub max_length: usize,
    /// This leaves out norms and biases, and whatever is stored and not run.
    pub parameters: u64,
    pub weight_bytes: u64,
    /// If set, `weight_bytes` is a lower bound, because the checkpoint may leave some projections unquantized.
    pub may_be_more: bool,
    /// A sequence's KV grows by this much for each token, once its windows are full.
    pub token_bytes: u64,
    /// This is the KV and the state of one sequence of `max_length` tokens.
    pub sequence_bytes: u64,
    /// The fullest rank holds about this much of the weights and of that sequence.
    pub rank_bytes: u64,
}

impl ModelNeeds {
    pub fn read(folder: &Path, plan: ServingPlan) -> Result<Self> {
        let ServingPlan { ranks, stages, spread, kv_type, .. } = plan;
        let first = Shard::member(0, ranks, stages, spread);
        let mut config = ModelConfig::read(folder)?;
        config.serve_context(plan.max_length);
        let max_length = config.max_length(plan.max_length)?;
        config.check_quantize(plan.quantizes)?;
        config.vision.as_ref().map_or(Ok(()), |vision| vision.check_ranks(first.ranks))?;

        let whole = Slice::new(&config.decoder, Shard::WHOLE, kv_type)?;
        let mut rank_page_bytes = 0;
        for member in 0..ranks * stages {
            let shard = Shard::member(member, ranks, stages, spread);
            rank_page_bytes = rank_page_bytes.max(Slice::new(&config.decoder, shard, kv_type)?.layout.page_bytes());
        }
        let groups = whole.cache.groups;
        let pages = if config.text_encoder.is_some() { 0 } else { groups.least_pages(max_length) as u64 };
        let growing = groups.kinds().into_iter().filter(|kind| *kind == CacheKind::Full).count();

        let count = WeightCount::of(&config);
        let [projection_bits, head_bits] = match config.quantization {
            Some(quantization) => [quantization.bits_per_weight(), DENSE_BITS],
            None => [if plan.quantizes { INT8_BITS } else { DENSE_BITS }; 2],
        };
        let bits = count.projections * projection_bits + count.head * head_bits + count.others * DENSE_BITS;
        // A quantized checkpoint may leave any projection dense, which only the size of its tensors shows.
        let stored_bytes = if config.quantization.is_some() { stored_bytes(folder)? } else { None };
        let weight_bytes = stored_bytes.unwrap_or((bits / 8.0) as u64);
        let (all_experts, own_experts) = first.experts.map_or((0, 0), |share| {
            let bytes = |weights: f64| (weights * projection_bits / 8.0) as u64;
            let own = WeightCount::routed(&config, |count| count.div_ceil(ranks) + share.spares);
            (bytes(WeightCount::routed(&config, |count| count)), bytes(own))
        });
        let own_weights = (weight_bytes.saturating_sub(all_experts) / first.ranks as u64).saturating_add(own_experts);
        Ok(Self {
            inputs: match &config.vision {
                None => "text",
                Some(vision) if vision.processor.takes(MediaKind::Audio) => "text and audio",
                Some(_) => "text and images",
            },
            model_type: config.model_type,
            max_length,
            parameters: count.total() as u64,
            weight_bytes,
            may_be_more: config.quantization.is_some() && stored_bytes.is_none(),
            token_bytes: (growing * whole.layout.page_bytes() / PAGE_TOKENS) as u64,
            sequence_bytes: pages.saturating_mul(whole.layout.page_bytes() as u64),
            rank_bytes: pages.saturating_mul(rank_page_bytes as u64).saturating_add(own_weights / stages as u64),
        })
    }
}

/// Returns the size of all tensors, if the index of their shards states it.
fn stored_bytes(folder: &Path) -> Result<Option<u64>> {
    let Some(index) = ConfigFields::read_optional(folder, "model.safetensors.index.json")? else { return Ok(None) };
    let Some(metadata) = index.section("metadata")? else { return Ok(None) };
    Ok(metadata.optional::<f64>("total_size")?.map(|bytes| bytes as u64))
}
