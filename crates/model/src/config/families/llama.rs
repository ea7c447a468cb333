//! Describes Llama, and the families that are too close to it to need a file.

use super::DecoderFamily;
use super::settings::{attention_bias, by_layer, head_norm, interleave_rope, qkv_bias, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, NormStyle, Residual};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "llama", class: "Llama", defaults: "{}", describe: llama },
    DecoderFamily {
        model_type: "smollm3",
        class: "SmolLM3",
        defaults: r#"{"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2000000,
                      "no_rope_layer_interval": 4, "tie_word_embeddings": true}"#,
        describe: smollm3,
    },
    DecoderFamily {
        model_type: "stablelm",
        class: "StableLm",
        defaults: r#"{"partial_rotary_factor": 0.25, "layer_norm_eps": 1e-5}"#,
        describe: stablelm,
    },
    DecoderFamily {
        model_type: "cohere",
        class: "Cohere",
        defaults: r#"{"rope_theta": 500000, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
                      "tie_word_embeddings": true}"#,
        describe: cohere,
    },
];

pub fn llama(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let bias = fields.flag("mlp_bias")?;
    model.each_mlp(|_, mlp| mlp.bias = bias);
    attention_bias(fields, model)
}

fn smollm3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Despite its name, the list has a 1 for each layer that does rotate.
    let listed = by_layer::<u8>(fields, "no_rope_layers", model)?;
    let interval = fields.size("no_rope_layer_interval")?;
    let rotates = |layer: usize| listed.as_ref().map_or(!(layer + 1).is_multiple_of(interval), |list| list[layer] != 0);
    model.each_attention(|layer, attention| attention.rope = attention.rope.take().filter(|_| rotates(layer)));
    let slides = fields.flag("use_sliding_window")?;
    slide(fields, model, |layer| slides && !rotates(layer))?;
    llama(fields, model)
}

fn stablelm(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm = NormStyle::layer(fields.positive("layer_norm_eps")?);
    qkv_bias(model, fields.flag("use_qkv_bias")?);
    head_norm(model, fields.flag("qk_layernorm")?.then_some(HeadNorm::Listed));
    if fields.flag("use_parallel_residual")? {
        model.residual = Residual::Parallel;
    }
    Ok(())
}

fn cohere(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    model.norm = NormStyle { bias: false, ..NormStyle::layer(fields.positive("layer_norm_eps")?) };
    model.residual = Residual::Parallel;
    model.logit_scale = fields.positive("logit_scale")?;
    head_norm(model, fields.flag("use_qk_norm")?.then_some(HeadNorm::Stacked));
    interleave_rope(model, true);
    attention_bias(fields, model)
}
