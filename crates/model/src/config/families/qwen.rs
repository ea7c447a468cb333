//! Describes the Qwen families that have attention in every layer.

use super::DecoderFamily;
use super::settings::{attention_bias, head_norm, place_experts, qkv_bias, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, MlpConfig, MoeConfig, SharedExpert};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "qwen2", class: "Qwen2", defaults: "{}", describe: qwen2 },
    DecoderFamily { model_type: "qwen3", class: "Qwen3", defaults: r#"{"head_dim": 128}"#, describe: qwen3 },
    DecoderFamily {
        model_type: "qwen2_moe",
        class: "Qwen2Moe",
        defaults: r#"{"qkv_bias": true}"#,
        describe: qwen2_moe,
    },
    DecoderFamily { model_type: "qwen3_moe", class: "Qwen3Moe", defaults: "{}", describe: qwen3_moe },
];

pub fn qwen2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qkv_bias(model, true);
    let full_layers = fields.optional("max_window_layers")?.unwrap_or(28);
    slide_if_used(fields, model, |layer| layer >= full_layers)
}

pub fn qwen3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qwen2(fields, model)?;
    head_norm(model, Some(HeadNorm::Shared));
    attention_bias(fields, model)
}

fn qwen2_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Versions of transformers disagree on which layers would slide.
    fields.unset(&["use_sliding_window"])?;
    qkv_bias(model, fields.flag("qkv_bias")?);
    experts(fields, model, Some(gated_shared_expert(fields)?))
}

pub fn qwen3_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    head_norm(model, Some(HeadNorm::Shared));
    experts(fields, model, None)?;
    attention_bias(fields, model)?;
    slide_if_used(fields, model, |_| true)
}

fn slide_if_used(fields: &ConfigFields, model: &mut DecoderConfig, slides: impl Fn(usize) -> bool) -> Result<()> {
    if fields.flag("use_sliding_window")? { slide(fields, model, slides) } else { Ok(()) }
}

pub fn gated_shared_expert(fields: &ConfigFields) -> Result<SharedExpert> {
    let mlp = MlpConfig::read(fields, "shared_expert_intermediate_size")?;
    Ok(SharedExpert { gated: true, ..SharedExpert::new(MlpConfig { name: "shared_expert", ..mlp }) })
}

pub fn experts(fields: &ConfigFields, model: &mut DecoderConfig, shared: Option<SharedExpert>) -> Result<()> {
    let step = fields.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let dense: Vec<usize> = fields.optional("mlp_only_layers")?.unwrap_or_default();
    let experts = MoeConfig::read(fields, ["num_experts", "num_local_experts"], "moe_intermediate_size")?;
    place_experts(model, &MoeConfig { shared, ..experts }, |layer| (layer + 1) % step == 0 && !dense.contains(&layer));
    Ok(())
}
