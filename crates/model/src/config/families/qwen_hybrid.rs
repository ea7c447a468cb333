//! Describes Qwen3-Next and Qwen3.5, in which most layers have gated DeltaNet in place of attention.

use super::DecoderFamily;
use super::qwen::{experts, gated_shared_expert};
use super::settings::{attention_bias, head_norm, linear_layers, only_silu, place_recurrence};
use crate::Result;
use crate::config::{
    ConfigFields, DecoderConfig, HeadNorm, LinearAttentionConfig, LinearKeys, LinearKind, OutputGate, Recurrence,
};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "qwen3_next",
        class: "Qwen3Next",
        defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
                      "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "num_experts": 512,
                      "num_experts_per_tok": 10, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}"#,
        describe: qwen3_next,
    },
    DecoderFamily {
        model_type: "qwen3_5_text",
        class: "Qwen3_5",
        defaults: r#"{"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "head_dim": 256,
                      "num_key_value_heads": 4, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}"#,
        describe: qwen3_5,
    },
    DecoderFamily {
        model_type: "qwen3_5_moe_text",
        class: "Qwen3_5Moe",
        defaults: r#"{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
                      "num_key_value_heads": 2, "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8,
                      "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}"#,
        describe: qwen3_5_moe,
    },
];

const DELTA_NET_DEFAULTS: &str = r#"{
    "linear_num_value_heads": 32, "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4, "full_attention_interval": 4, "output_gate_type": "silu"
}"#;
const EXPERT_DEFAULTS: &str =
    r#"{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": true}"#;

const DELTA_NET_KEYS: LinearKeys = LinearKeys {
    heads: "linear_num_value_heads",
    groups: "linear_num_key_heads",
    key_dim: "linear_key_head_dim",
    value_dim: "linear_value_head_dim",
    taps: "linear_conv_kernel_dim",
};

fn qwen3_next(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    mixers(fields, model, LinearKind::GroupedDeltaNet)?;
    shared_and_routed_experts(fields, model)
}

fn qwen3_5(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    mixers(fields, model, LinearKind::DeltaNet)
}

fn qwen3_5_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // transformers ignores these in this family, and vLLM does not.
    fields.unset(&["mlp_only_layers"])?;
    fields.only("decoder_sparse_step", 1)?;
    fields.only("norm_topk_prob", true)?;
    qwen3_5(fields, model)?;
    shared_and_routed_experts(fields, model)
}

pub fn mixers(fields: &ConfigFields, model: &mut DecoderConfig, kind: LinearKind) -> Result<()> {
    let fields = &fields.clone().with_defaults(DELTA_NET_DEFAULTS);
    fields.unset(&["use_sliding_window", "layer_scale"])?;
    fields.only("attn_output_gate", true)?;
    only_silu(fields, "hidden_act")?;
    // Despite its name, this is the gate of DeltaNet's norm.
    only_silu(fields, "output_gate_type")?;
    model.norm.offset = 1.0;
    head_norm(model, Some(HeadNorm::Shared));
    attention_bias(fields, model)?;
    model.each_attention(|_, attention| attention.gate = Some(OutputGate::WithQueries));

    let kv_heads = model.first_attention().kv_heads;
    let delta_net = LinearAttentionConfig::read(fields, "linear_attn", kind, &DELTA_NET_KEYS, kv_heads)?;
    let (listed, interval) = (linear_layers(fields, model)?, fields.size("full_attention_interval")?);
    let is_linear = |layer: usize| listed.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |list| list[layer]);
    place_recurrence(model, Recurrence::Linear(delta_net), is_linear);
    Ok(())
}

pub fn shared_and_routed_experts(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let fields = &fields.clone().with_defaults(EXPERT_DEFAULTS);
    experts(fields, model, Some(gated_shared_expert(fields)?))
}
