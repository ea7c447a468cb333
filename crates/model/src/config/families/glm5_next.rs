//! Describes GLM-5.3-Flash: balanced residual streams, KDA in most layers, and MLA without positions under a pooled index.

use baton_kernels::Activation;

use super::DecoderFamily;
use super::deepseek::balanced_experts;
use super::indexed::{layers_with_experts, layers_with_index, pooled_index_dim, pooled_sparsity};
use super::settings::{linear_layers, only_silu, place_experts, place_recurrence};
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, IndexConfig, IndexScorer, LinearAttentionConfig, LinearKeys, LinearKind, MlaShape,
    Recurrence, StreamsConfig,
};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "glm5_next_text",
    class: "Glm5Next",
    defaults: r#"{"vocab_size": 154880, "intermediate_size": 12288, "moe_intermediate_size": 2048, "rms_norm_eps": 1e-5,
                  "num_hidden_layers": 45, "num_nextn_predict_layers": 1, "max_position_embeddings": 1048576,
                  "num_attention_heads": 64, "head_dim": null, "qk_rope_head_dim": null, "rope_parameters": null,
                  "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 256, "v_head_dim": 256,
                  "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "index_kpool": 16,
                  "n_routed_experts": 288, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1,
                  "topk_group": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "swiglu_limit": 10,
                  "linear_head_dim": 128, "linear_num_heads": 64, "linear_conv_kernel_dim": 4, "linear_lower_bound": -5,
                  "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20}"#,
    describe: glm5_next,
}];

const KDA_KEYS: LinearKeys = LinearKeys {
    heads: "linear_num_heads",
    groups: "linear_num_heads",
    key_dim: "linear_head_dim",
    value_dim: "linear_head_dim",
    taps: "linear_conv_kernel_dim",
};
/// The published configuration has these settings in `linear_attn_config`, where they win over those at the top.
const SECTION_KEYS: [(&str, &str); 4] = [
    ("head_dim", "linear_head_dim"),
    ("num_heads", "linear_num_heads"),
    ("short_conv_kernel_size", "linear_conv_kernel_dim"),
    ("gate_lower_bound", "linear_lower_bound"),
];
/// A decay below `exp` of this would make subnormal products, which some processors multiply slowly.
const LOWEST_FLOOR: f32 = -40.0;
const DENSE_LAYERS: usize = 3;

fn glm5_next(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // The published configuration states these, and transformers assumes them.
    for key in ["mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"] {
        fields.only(key, true)?;
    }
    fields.only("qk_rope_head_dim", 0)?;
    fields.unset(&["attention_bias", "index_init_tokens", "index_local_tokens", "index_k_norm_type"])?;
    only_silu(fields, "hidden_act")?;
    model.streams = Some(StreamsConfig::balanced(fields, false)?);

    let listed = linear_layers(fields, model)?;
    let is_linear = |layer: usize| listed.as_ref().map_or(layer % 4 != 3, |listed| listed[layer]);
    indexed_attention(fields, model, is_linear)?;
    place_recurrence(model, Recurrence::Linear(kda(fields)?), is_linear);

    let (mut experts, activation) =
        (balanced_experts(fields)?, Activation::ClampedSilu(fields.positive("swiglu_limit")?));
    experts.expert.activation = activation;
    experts.shared.iter_mut().for_each(|shared| shared.mlp.activation = activation);
    model.each_mlp(|_, mlp| mlp.activation = activation);
    let listed = layers_with_experts(fields, model)?;
    if listed.is_none() {
        // transformers ignores this, and other engines do not.
        fields.only("first_k_dense_replace", DENSE_LAYERS)?;
    }
    place_experts(model, &experts, |layer| listed.as_ref().map_or(layer >= DENSE_LAYERS, |listed| listed[layer]));
    Ok(())
}

fn indexed_attention(
    fields: &ConfigFields,
    model: &mut DecoderConfig,
    is_linear: impl Fn(usize) -> bool,
) -> Result<()> {
    let mla = MlaShape {
        query_rank: Some(fields.size("q_lora_rank")?),
        kv_rank: fields.size("kv_lora_rank")?,
        plain_dim: fields.size("qk_nope_head_dim")?,
        value_dim: fields.size("v_head_dim")?,
        epsilon: model.norm.epsilon,
    };
    model.each_attention(|_, attention| {
        (attention.mla, attention.kv_heads, attention.head_dim, attention.rope) = (Some(mla), 1, mla.plain_dim, None);
        attention.scale = (mla.plain_dim as f32).powf(-0.5);
    });
    let (heads, dim) = (fields.size("index_n_heads")?, pooled_index_dim(fields, "index_head_dim", model)?);
    let sparsity = pooled_sparsity(fields, ["index_topk", "index_kpool"], model)?;
    let has_index = layers_with_index(fields, model)?;
    // transformers hands a choice to the next layer and no further.
    let has_source = |layer: usize| layer > 0 && has_index[layer - 1] && !is_linear(layer - 1);
    if (0..has_index.len()).any(|layer| !has_index[layer] && !is_linear(layer) && !has_source(layer)) {
        return Err(fields.invalid("indexer_types", "may share only the index of the layer just before"));
    }
    model.each_attention(|layer, attention| {
        let own = IndexScorer::Weighted { heads, dim, interleaved: false };
        let scorer = if has_index[layer] { own } else { IndexScorer::Reused { layer: layer - 1 } };
        attention.index = Some(IndexConfig { sparsity, scorer });
    });
    Ok(())
}

fn kda(top: &ConfigFields) -> Result<LinearAttentionConfig> {
    let mut fields = top.clone();
    if let Some(section) = top.section("linear_attn_config")? {
        section.only("safe_gate", true)?;
        for (published, key) in SECTION_KEYS {
            if let Some(value) = section.optional::<serde_json::Value>(published)? {
                fields = fields.with(key, value);
            }
        }
    }
    // Without a floor the decay is another function, which no published model has.
    let floor = fields.optional::<f32>("linear_lower_bound")?.filter(|floor| (LOWEST_FLOOR..=0.0).contains(floor));
    let kind = LinearKind::Kda { floor: floor.ok_or_else(|| fields.unsupported("linear_lower_bound"))? };
    let block = LinearAttentionConfig::read(&fields, "self_attn", kind, &KDA_KEYS, 1)?;
    Ok(LinearAttentionConfig { gate: Activation::Sigmoid, ..block })
}
