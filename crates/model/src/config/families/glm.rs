//! Describes the GLM families.

use super::DecoderFamily;
use super::deepseek::{balanced_experts, place_later_experts};
use super::settings::{head_norm, interleave_rope, qkv_bias};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, Projections, Residual};

const DEFAULTS: &str =
    r#"{"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": true, "rms_norm_eps": 1.5625e-7}"#;

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "glm", class: "Glm", defaults: DEFAULTS, describe: glm },
    DecoderFamily { model_type: "glm4", class: "Glm4", defaults: DEFAULTS, describe: glm4 },
    DecoderFamily {
        model_type: "glm4_moe",
        class: "Glm4Moe",
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                      "partial_rotary_factor": 0.5, "n_shared_experts": 1, "routed_scaling_factor": 1, "n_group": 1,
                      "topk_group": 1, "first_k_dense_replace": 1, "norm_topk_prob": true,
                      "num_nextn_predict_layers": 1}"#,
        describe: glm4_moe,
    },
];

fn glm(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qkv_bias(model, fields.flag("attention_bias")?);
    interleave_rope(model, true);
    model.each_mlp(|_, mlp| mlp.projections = Projections::FUSED);
    Ok(())
}

fn glm4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.residual = Residual::Sandwich {
        after_attention: "post_self_attn_layernorm",
        before_mlp: "post_attention_layernorm",
        after_mlp: "post_mlp_layernorm",
    };
    glm(fields, model)
}

/// GLM-4.5 to 4.7 have DeepSeek-V3's experts, with plain attention.
fn glm4_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    qkv_bias(model, fields.flag("attention_bias")?);
    head_norm(model, fields.flag("use_qk_norm")?.then_some(HeadNorm::Shared));
    place_later_experts(fields, model, &balanced_experts(fields)?)
}
