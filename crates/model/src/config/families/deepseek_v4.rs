//! Describes DeepSeek-V4, under the names that DeepSeek gives its tensors.

use baton_kernels::{Activation, ExpertScoring};
use serde_json::{Map, Value};

use super::DecoderFamily;
use super::deepseek::shared_experts;
use super::settings::{by_layer, only_silu};
use crate::Result;
use crate::config::{
    AttentionNames, CompressedShape, ConfigFields, DecoderConfig, EntryIndex, FeedForwardConfig, MoeConfig, NormNames,
    Projections, Rope, StreamsConfig, TokenExperts,
};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "deepseek_v4",
    class: "DeepseekV4",
    defaults: r#"{"vocab_size": 129280, "num_hidden_layers": 43, "num_attention_heads": 64, "num_key_value_heads": 1,
                  "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
                  "partial_rotary_factor": 0.125, "rope_parameters": null, "compress_rope_theta": 160000,
                  "max_position_embeddings": 1048576, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
                  "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 6,
                  "n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.5, "num_hash_layers": 3,
                  "swiglu_limit": 10, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}"#,
    describe: deepseek_v4,
}];

#[derive(Clone, Copy, PartialEq)]
enum CompressedLayer {
    Sliding,
    /// Its index chooses among entries of a few tokens.
    Sparse,
    /// It attends to all its entries, each of many tokens.
    Heavy,
}

fn deepseek_v4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    (model.embedding_name, model.head_name) = ("embed", "head");
    // transformers does not restore these names when it saves a model.
    model.renames = &[("model.embed_tokens.", "model.embed."), ("model.hc_head.hc_", "model.hc_head_")];
    model.names = NormNames { input_norm: "attn_norm", mlp_norm: "ffn_norm", ..model.names };
    model.streams = Some(StreamsConfig::balanced(fields, true)?);
    attention(fields, model)?;
    experts(fields, model)
}

fn layer_kinds(fields: &ConfigFields, model: &DecoderConfig) -> Result<Vec<CompressedLayer>> {
    if let Some(names) = by_layer::<String>(fields, "layer_types", model)? {
        let kind = |name: &String| match name.as_str() {
            "sliding_attention" => Ok(CompressedLayer::Sliding),
            "compressed_sparse_attention" => Ok(CompressedLayer::Sparse),
            "heavily_compressed_attention" => Ok(CompressedLayer::Heavy),
            _ => Err(fields.unsupported("layer_types")),
        };
        return names.iter().map(kind).collect();
    }
    let ratios = fields.optional::<Vec<usize>>("compress_ratios")?;
    // The list goes on with the layers for multi-token prediction.
    let kind = |layer: usize| match ratios.as_ref().map(|ratios| ratios.get(layer)) {
        None => Ok(if layer > 1 && layer % 2 == 1 { CompressedLayer::Sparse } else { CompressedLayer::Heavy }),
        Some(Some(0)) => Ok(CompressedLayer::Sliding),
        Some(Some(4)) => Ok(CompressedLayer::Sparse),
        Some(Some(128)) => Ok(CompressedLayer::Heavy),
        Some(Some(_)) => Err(fields.unsupported("compress_ratios")),
        Some(None) => Err(fields.invalid("compress_ratios", "must have an entry for each layer")),
    };
    (0..model.layers.len()).map(kind).collect()
}

fn ratio(fields: &ConfigFields, key: &str, layer_type: &str, usual: usize) -> Result<usize> {
    match (fields.optional_size(key)?, fields.section("compress_rates")?) {
        (Some(ratio), _) => Ok(ratio),
        (None, Some(rates)) => rates.size(layer_type),
        (None, None) => Ok(usual),
    }
}

/// Returns the encodings of the layers without entries and of those with. Only the second is stretched.
fn ropes(fields: &ConfigFields, head_dim: usize) -> Result<[Rope; 2]> {
    let key = fields.spelling(["rope_scaling", "rope_parameters"]);
    let mut given: Map<String, Value> = fields.optional(key)?.unwrap_or_default();
    let sections = match (given.remove("main"), given.remove("compress")) {
        (Some(main), Some(compress)) => [main, compress],
        _ => {
            given.insert("rope_theta".into(), fields.positive("compress_rope_theta")?.into());
            given.entry("attention_factor").or_insert(1.into());
            [Value::Null, given.into()]
        }
    };
    let [main, compress] = sections.map(|section| {
        let fields = fields.clone().without("rope_scaling").without("rope_parameters").with(key, section);
        let mut rope = Rope::read(&fields, head_dim)?;
        rope.interleaved = true;
        if rope.long.is_some() || rope.query_growth.is_some() { Err(fields.unsupported(key)) } else { Ok(rope) }
    });
    Ok([main?, compress?])
}

fn attention(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("num_key_value_heads", 1)?;
    fields.unset(&["attention_bias"])?;
    let (head_dim, window) = (fields.size("head_dim")?, fields.size("sliding_window")?);
    let (kinds, [main, compress]) = (layer_kinds(fields, model)?, ropes(fields, head_dim)?);
    let sliding = CompressedShape {
        query_rank: fields.size("q_lora_rank")?,
        output_groups: fields.size("o_groups")?,
        output_rank: fields.size("o_lora_rank")?,
        ratio: None,
        index: None,
    };
    if !model.first_attention().heads.is_multiple_of(sliding.output_groups) {
        return Err(fields.invalid("o_groups", "must divide num_attention_heads"));
    }
    let (dim, rotated) = (fields.size("index_head_dim")?, compress.dims());
    if dim < rotated || !dim.is_multiple_of(2) {
        let problem = format!("must be even, and hold the {rotated} dimensions that rotate");
        return Err(fields.invalid("index_head_dim", &problem));
    }
    let (heads, top) = (fields.size("index_n_heads")?, fields.size("index_topk")?.min(model.max_length));
    let few = ratio(fields, "compress_rate_csa", "compressed_sparse_attention", 4)?;
    let many = ratio(fields, "compress_rate_hca", "heavily_compressed_attention", 128)?;
    model.each_attention(|layer, attention| {
        attention.names = AttentionNames { block: "attn", output: "wo_b", ..attention.names };
        (attention.kv_heads, attention.head_dim, attention.scale) = (1, head_dim, (head_dim as f32).powf(-0.5));
        (attention.window, attention.sinks) = (Some(window), true);
        attention.rope = Some(if kinds[layer] == CompressedLayer::Sliding { &main } else { &compress }.clone());
        attention.compressed = Some(match kinds[layer] {
            CompressedLayer::Sliding => sliding,
            CompressedLayer::Sparse => {
                CompressedShape { ratio: Some(few), index: Some(EntryIndex { heads, dim, top }), ..sliding }
            }
            CompressedLayer::Heavy => CompressedShape { ratio: Some(many), ..sliding },
        });
    });
    Ok(())
}

fn experts(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers assumes these, whatever a configuration says.
    fields.only("norm_topk_prob", true)?;
    fields.only("topk_method", "noaux_tc")?;
    ["n_shared_experts", "n_group", "topk_group"].into_iter().try_for_each(|key| fields.only(key, 1))?;
    only_silu(fields, "hidden_act")?;
    let mut scored = MoeConfig { name: "ffn", ..shared_experts(fields)? };
    scored.routing.scoring = match fields.optional::<String>("scoring_func")?.as_deref() {
        None | Some("sqrtsoftplus") => ExpertScoring::SqrtSoftplus,
        Some("sigmoid") => ExpertScoring::Sigmoid,
        Some(_) => return Err(fields.unsupported("scoring_func")),
    };
    let activation = Activation::ClampedSilu(fields.positive("swiglu_limit")?);
    for mlp in scored.shared.iter_mut().map(|shared| &mut shared.mlp).chain([&mut scored.expert]) {
        (mlp.projections, mlp.activation) = (Projections::NUMBERED, activation);
    }
    let table = TokenExperts { name: "gate.tid2eid", vocab: model.vocab };
    let hashed = MoeConfig { token_experts: Some(table), ..scored.clone() };
    scored.selection_bias = Some("gate.bias");

    let (listed, first) = (by_layer::<String>(fields, "mlp_layer_types", model)?, fields.required("num_hash_layers")?);
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let is_hashed = match listed.as_ref().map(|kinds| kinds[index].as_str()) {
            None => (0..first).contains(&index),
            Some("hash_moe") => true,
            Some("moe") => false,
            Some(_) => return Err(fields.unsupported("mlp_layer_types")),
        };
        layer.feed_forward = Some(FeedForwardConfig::Moe(if is_hashed { &hashed } else { &scored }.clone().into()));
    }
    Ok(())
}
