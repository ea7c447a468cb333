//! Describes the families with sparse attention: DeepSeek-V3.2, GLM-5 and MiniMax-M3.

use baton_kernels::{ExpertScoring, KeyPooling, Sparsity};

use super::DecoderFamily;
use super::deepseek::{balanced_experts, latent_attention};
use super::settings::{INDEXED_LAYER_TYPES, by_layer, head_norm, place_experts};
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, HeadNorm, IndexConfig, IndexScorer, MlpConfig, MoeConfig, Projections, SharedExpert,
};

/// Published models have 4 or 16. The bound keeps the pooling of a block short.
const MOST_POOLED_TOKENS: usize = 256;

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "deepseek_v32",
        class: "DeepseekV32",
        defaults: r#"{"routed_scaling_factor": 2.5, "q_lora_rank": 1536, "norm_topk_prob": true, "n_shared_experts": 1,
                      "first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "n_group": 8, "topk_group": 4,
                      "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64,
                      "max_position_embeddings": 163840}"#,
        describe: deepseek_v32,
    },
    DecoderFamily {
        model_type: "glm_moe_dsa",
        class: "GlmMoeDsa",
        defaults: r#"{"routed_scaling_factor": 2.5, "q_lora_rank": 2048, "norm_topk_prob": true, "n_shared_experts": 1,
                      "first_k_dense_replace": 3, "num_nextn_predict_layers": 1, "n_group": 1, "topk_group": 1,
                      "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "indexer_rope_interleave": true,
                      "rms_norm_eps": 1e-5, "max_position_embeddings": 202752}"#,
        describe: glm_moe_dsa,
    },
    DecoderFamily {
        model_type: "minimax_m3_vl_text",
        class: "MiniMaxM3VL",
        defaults: r#"{"head_dim": 128, "num_key_value_heads": 4, "rope_theta": 5000000, "num_experts_per_tok": 4,
                      "max_position_embeddings": 524288, "dense_intermediate_size": 12288, "routed_scaling_factor": 2,
                      "shared_intermediate_size": 3072, "swiglu_alpha": 1.702, "swiglu_limit": 7, "index_n_heads": 4,
                      "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16,
                      "index_local_blocks": 1}"#,
        describe: minimax_m3,
    },
];

fn deepseek_v32(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Other engines take these for any such model, but transformers only for GLM's.
    fields.unset(&["indexer_types", "index_topk_pattern"])?;
    fields.only("index_topk_freq", 1)?;
    indexed_latent_attention(fields, model, &vec![true; model.layers.len()])
}

fn glm_moe_dsa(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let has_index = layers_with_index(fields, model)?;
    indexed_latent_attention(fields, model, &has_index)
}

/// Says for each of GLM's layers whether it has an index of its own.
pub fn layers_with_index(fields: &ConfigFields, model: &DecoderConfig) -> Result<Vec<bool>> {
    let key = fields.spelling(["indexer_types", "index_topk_pattern"]);
    let listed = match fields.optional::<String>(key) {
        Ok(Some(letters)) => Some(letters.chars().map(String::from).collect()),
        _ => fields.optional::<Vec<String>>(key)?,
    };
    let has_index = match listed {
        Some(kinds) => {
            let has_index = |kind: &String| match kind.as_str() {
                "full" | "F" => Ok(true),
                "shared" | "S" => Ok(false),
                _ => Err(fields.unsupported(key)),
            };
            kinds.iter().map(has_index).collect::<Result<Vec<_>>>()?
        }
        None => {
            let every = fields.optional::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
            let offset = fields.optional("index_skip_topk_offset")?.unwrap_or(2);
            (1..=model.layers.len()).map(|number| number.saturating_sub(offset).is_multiple_of(every)).collect()
        }
    };
    if has_index.len() != model.layers.len() || !has_index[0] {
        return Err(fields.invalid(key, "must have an entry for each layer, and give the first an index of its own"));
    }
    Ok(has_index)
}

/// Describes DeepSeek-V3 with an index. A layer that has none of its own takes the choice of the last one that has.
fn indexed_latent_attention(fields: &ConfigFields, model: &mut DecoderConfig, has_index: &[bool]) -> Result<()> {
    // Later models pool the index's keys, or always choose some.
    fields.unset(&["index_kpool", "index_init_tokens", "index_local_tokens", "index_k_norm_type"])?;
    fields.size("q_lora_rank")?;
    latent_attention(fields, model)?;
    let (heads, dim) = (fields.size("index_n_heads")?, index_dim(fields, "index_head_dim", model)?);
    let own = IndexScorer::Weighted { heads, dim, interleaved: fields.flag("indexer_rope_interleave")? };
    let sparsity = Sparsity { block: 1, top: fields.size("index_topk")?.min(model.max_length), pooled: false };
    model.each_attention(|index, attention| {
        let earlier = has_index[..=index].iter().rposition(|&has| has).filter(|&layer| layer < index);
        let scorer = earlier.map_or(own, |layer| IndexScorer::Reused { layer });
        attention.index = Some(IndexConfig { sparsity, scorer });
    });
    let dense_layers = fields.optional("first_k_dense_replace")?.unwrap_or(0);
    let listed = layers_with_experts(fields, model)?;
    place_experts(model, &balanced_experts(fields)?, |layer| {
        listed.as_ref().map_or(layer >= dense_layers, |it| it[layer])
    });
    Ok(())
}

/// Reads the width of an index's heads, which rotate as many dimensions as attention's do.
fn index_dim(fields: &ConfigFields, key: &str, model: &DecoderConfig) -> Result<usize> {
    let (dim, rotated) = (fields.size(key)?, model.first_attention().rope.as_ref().map_or(0, |rope| rope.dims()));
    if dim < rotated || !dim.is_multiple_of(2) {
        return Err(fields.invalid(key, &format!("must be even, and hold the {rotated} dimensions that rotate")));
    }
    Ok(dim)
}

pub fn pooled_index_dim(fields: &ConfigFields, key: &str, model: &DecoderConfig) -> Result<usize> {
    Some(index_dim(fields, key, model)?)
        .filter(|&dim| dim <= KeyPooling::MOST_DIM)
        .ok_or_else(|| fields.unsupported(key))
}

/// Reads how many tokens of whole blocks a pooled index chooses, and how many tokens a block has.
pub fn pooled_sparsity(fields: &ConfigFields, [tokens, block]: [&str; 2], model: &DecoderConfig) -> Result<Sparsity> {
    let (chosen, size) = (fields.size(tokens)?, fields.size(block)?);
    if size > MOST_POOLED_TOKENS {
        return Err(fields.unsupported(block));
    }
    if !chosen.is_multiple_of(size) {
        return Err(fields.invalid(tokens, &format!("must be a multiple of {block}")));
    }
    Ok(Sparsity { block: size, top: chosen.min(model.max_length).div_ceil(size) + 1, pooled: true })
}

pub fn layers_with_experts(fields: &ConfigFields, model: &DecoderConfig) -> Result<Option<Vec<bool>>> {
    let Some(kinds) = by_layer::<String>(fields, "mlp_layer_types", model)? else { return Ok(None) };
    if kinds.iter().any(|kind| kind != "dense" && kind != "sparse") {
        return Err(fields.unsupported("mlp_layer_types"));
    }
    Ok(Some(kinds.iter().map(|kind| kind == "sparse").collect()))
}

/// Reads MiniMax's lists, which have a 0 or a 1 for each layer.
fn marked_layers(fields: &ConfigFields, key: &str, model: &DecoderConfig) -> Result<Option<Vec<bool>>> {
    Ok(by_layer::<u8>(fields, key, model)?.map(|marks| marks.iter().map(|&mark| mark != 0).collect()))
}

fn minimax_m3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // The published configurations state these, and transformers assumes them.
    for key in ["use_qk_norm", "use_gemma_norm", "use_routing_bias"] {
        fields.only(key, true)?;
    }
    fields.only("qk_norm_type", "per_head")?;
    fields.only("scoring_func", "sigmoid")?;
    fields.only("n_shared_experts", 1)?;
    fields.only("swiglu_beta", 1)?;
    fields.unset(&["attention_output_gate", "attention_bias", "sliding_window"])?;
    // transformers writes the first name for the same activation.
    fields.only("hidden_act", "silu").or_else(|_| fields.only("hidden_act", "swigluoai"))?;
    model.norm.offset = 1.0;
    head_norm(model, Some(HeadNorm::Shared));
    index_by_block(fields, model)?;

    let activation = fields.clamped_swiglu()?;
    let dense = MlpConfig { activation, ..MlpConfig::read(fields, "dense_intermediate_size")? };
    model.each_mlp(|_, mlp| *mlp = dense);
    let mut experts = MoeConfig::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?;
    experts.name = "block_sparse_moe";
    experts.expert = MlpConfig { projections: Projections::NUMBERED, activation, ..experts.expert };
    (experts.routing.scoring, experts.routing.normalize) = (ExpertScoring::Sigmoid, true);
    experts.routing.scale = fields.positive("routed_scaling_factor")?;
    experts.selection_bias = Some("e_score_correction_bias");
    let intermediate = fields.size("shared_intermediate_size")?;
    experts.shared = Some(SharedExpert::new(MlpConfig { name: "shared_experts", intermediate, ..dense }));
    let listed = layers_with_experts(fields, model)?.or(marked_layers(fields, "moe_layer_freq", model)?);
    place_experts(model, &experts, |layer| listed.as_ref().is_none_or(|listed| listed[layer]));
    Ok(())
}

/// Reads MiniMax's index, whose settings are published in a section of their own, under other names.
fn index_by_block(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let section = fields.section("sparse_attention_config")?;
    let mut is_indexed = by_layer::<String>(fields, "layer_types", model)?
        .map(|kinds| Vec::from_iter(kinds.iter().map(|kind| INDEXED_LAYER_TYPES.contains(&kind.as_str()))));
    if let Some(section) = &section {
        section.only("use_sparse_attention", true)?;
        section.only("sparse_init_block", 0)?;
        section.only("sparse_score_type", "max")?;
        is_indexed = is_indexed.or(marked_layers(section, "sparse_attention_freq", model)?);
        // Otherwise the index has values of its own, which join the layer's output.
        let only_chooses = marked_layers(section, "sparse_disable_index_value", model)?;
        if is_indexed.iter().flatten().zip(only_chooses.iter().flatten()).any(|(&indexed, &only)| indexed && !only) {
            return Err(section.unsupported("sparse_disable_index_value"));
        }
    }
    let Some(is_indexed) = is_indexed else { return Ok(()) };
    let setting = |key: &'static str, published: &'static str| {
        section.as_ref().filter(|section| section.has(published)).map_or((fields, key), |section| (section, published))
    };
    let size = |(source, key): (&ConfigFields, &str)| source.size(key);

    let heads @ (source, key) = setting("index_n_heads", "sparse_num_index_heads");
    if size(heads)? != model.first_attention().kv_heads {
        return Err(source.invalid(key, "must equal num_key_value_heads"));
    }
    let block = size(setting("index_block_size", "sparse_block_size"))?;
    let top = size(setting("index_topk_blocks", "sparse_topk_blocks"))?;
    let local @ (source, key) = setting("index_local_blocks", "sparse_local_block");
    let local_blocks = size(local)?;
    if local_blocks > top {
        return Err(source.invalid(key, "is more than the blocks that are chosen"));
    }
    let (source, key) = setting("index_head_dim", "sparse_index_dim");
    let scorer = IndexScorer::ByKvHead { dim: index_dim(source, key, model)?, local_blocks };
    let index = IndexConfig { sparsity: Sparsity { block, top, pooled: false }, scorer };
    model.each_attention(|layer, attention| attention.index = is_indexed[layer].then_some(index));
    Ok(())
}
