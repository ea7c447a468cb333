//! Describes the first three generations of Gemma.

use baton_kernels::Activation;
use serde_json::{Map, Value};

use super::DecoderFamily;
use super::settings::{attention_bias, by_layer, head_norm, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, Residual, Rope};

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "gemma",
        class: "Gemma",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_act": "gelu_pytorch_tanh"}"#,
        describe: gemma,
    },
    DecoderFamily {
        model_type: "gemma2",
        class: "Gemma2",
        defaults: r#"{"head_dim": 256, "tie_word_embeddings": true, "hidden_activation": "gelu_pytorch_tanh",
                      "query_pre_attn_scalar": 256, "sliding_window": 4096, "attn_logit_softcapping": 50,
                      "final_logit_softcapping": 30}"#,
        describe: gemma2,
    },
    DecoderFamily {
        model_type: "gemma3_text",
        class: "Gemma3",
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                      "max_position_embeddings": 131072, "tie_word_embeddings": true,
                      "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096,
                      "sliding_window_pattern": 6, "rope_theta": 1000000, "rope_local_base_freq": 10000,
                      "rope_parameters": null}"#,
        describe: gemma3,
    },
];

fn gemma(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm.offset = 1.0;
    model.embedding_scale = (model.hidden as f32).sqrt();
    // The first releases say "gelu" and were trained with the tanh form.
    if fields.activation("hidden_act")? == Activation::Gelu {
        model.each_mlp(|_, mlp| mlp.activation = Activation::GeluTanh);
    }
    attention_bias(fields, model)
}

fn gemma2(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    gemma(fields, model)?;
    sandwich(fields, model)?;
    let scale = fields.positive("query_pre_attn_scalar")?.powf(-0.5);
    let soft_cap = fields.optional_positive("attn_logit_softcapping")?;
    model.each_attention(|_, attention| (attention.scale, attention.soft_cap) = (scale, soft_cap));
    slide(fields, model, |layer| layer % 2 == 0)
}

fn gemma3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // No published checkpoint sets this, and transformers reads it and does not apply it.
    fields.unset(&["attn_logit_softcapping"])?;
    gemma2(fields, model)?;
    head_norm(model, Some(HeadNorm::Shared));
    let period = fields.size("sliding_window_pattern")?;
    let slides = sliding_layers(fields, model, |layer| !(layer + 1).is_multiple_of(period))?;

    // The old spelling has `rope_theta` and `rope_scaling` for the full layers, and only a base for the others.
    let mut full = rope_parameters(fields, FULL)?;
    full.extend(fields.optional::<Map<String, Value>>("rope_scaling")?.unwrap_or_default());
    let local = fields.clone().with("rope_theta", fields.positive("rope_local_base_freq")?);
    let head_dim = model.first_attention().head_dim;
    let full = Rope::read(&with_rope(fields, full), head_dim)?;
    let sliding = Rope::read(&with_rope(&local, rope_parameters(fields, SLIDING)?), head_dim)?;
    model
        .each_attention(|layer, attention| attention.rope = Some(if slides[layer] { &sliding } else { &full }.clone()));
    slide(fields, model, |layer| slides[layer])
}

/// Applies what Gemma 2 began: a norm after each block too, a cap on the logits, and its name for the activation.
pub fn sandwich(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let activation = fields.activation("hidden_activation")?;
    model.each_mlp(|_, mlp| mlp.activation = activation);
    model.residual = Residual::Sandwich {
        after_attention: "post_attention_layernorm",
        before_mlp: "pre_feedforward_layernorm",
        after_mlp: "post_feedforward_layernorm",
    };
    model.logit_cap = fields.optional_positive("final_logit_softcapping")?;
    Ok(())
}

/// Tells whether each layer has a window, by `layer_types` or else by the family's pattern.
pub fn sliding_layers(
    fields: &ConfigFields,
    model: &DecoderConfig,
    pattern: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    Ok(match by_layer::<String>(fields, "layer_types", model)? {
        Some(kinds) => kinds.iter().map(|kind| kind == SLIDING).collect(),
        None => (0..model.layers.len()).map(pattern).collect(),
    })
}

/// Returns the part of `rope_parameters` that is for one type of layer.
pub fn rope_parameters(fields: &ConfigFields, layer_type: &str) -> Result<Map<String, Value>> {
    let Some(by_type) = fields.section("rope_parameters")? else { return Ok(Map::new()) };
    by_type.unset_except(|key| [FULL, SLIDING].contains(&key))?;
    Ok(by_type.optional(layer_type)?.unwrap_or_default())
}

/// Returns the settings of a model whose only rotary encoding is this one.
pub fn with_rope(fields: &ConfigFields, parameters: Map<String, Value>) -> ConfigFields {
    fields.clone().with("rope_scaling", Value::Null).with("rope_parameters", parameters)
}
