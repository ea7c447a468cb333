//! Describes Muse Glimmer's decoder.

use super::DecoderFamily;
use super::gemma::{sandwich, sliding_layers};
use super::settings::{attention_bias, by_layer, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, HeadNorm, NormStyle, OutputGate};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "muse_glimmer_text",
    class: "MuseGlimmer",
    defaults: r#"{"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
                  "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
                  "hidden_activation": "silu", "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "sliding_window": 2048,
                  "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20}"#,
    describe: muse,
}];

fn muse(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["attn_logit_softcapping", "mlp_bias"])?;
    sandwich(fields, model)?;
    model.final_norm = Some(model.norm);
    model.norm.offset = 1.0;
    model.after_block_norm = Some(NormStyle { epsilon: fields.positive("post_norm_eps")?, ..model.norm });
    model.embedding_norm = true;
    model.logit_scale = fields.positive("output_multiplier")?;

    // Every fourth layer, counted from the last, sees the whole context and has no rotary encoding.
    let last = model.layers.len() - 1;
    let is_local = |layer: usize| !(last - layer).is_multiple_of(4);
    let thetas = by_layer::<f32>(fields, "layer_rope_theta", model)?;
    let theta = fields.section("rope_parameters")?.map(|rope| rope.optional_positive("rope_theta")).transpose()?;
    let theta = theta.flatten().map_or_else(|| fields.positive("rope_theta"), Ok)?;
    if thetas.iter().flatten().any(|&listed| listed != 0.0 && listed != theta) {
        return Err(fields.invalid("layer_rope_theta", "must have 0 or rope_theta for each layer"));
    }
    let rotates = |layer: usize| thetas.as_ref().map_or(is_local(layer), |thetas| thetas[layer] != 0.0);
    let query_scale = fields.positive("qk_scale_factor")?;
    model.each_attention(|layer, attention| {
        attention.head_norm = Some(HeadNorm::Unweighted);
        attention.gate = Some(OutputGate::Named("gate_proj"));
        attention.scale *= query_scale;
        attention.rope = attention.rope.take().filter(|_| rotates(layer));
    });
    let slides = sliding_layers(fields, model, is_local)?;
    slide(fields, model, |layer| slides[layer])?;
    attention_bias(fields, model)
}
