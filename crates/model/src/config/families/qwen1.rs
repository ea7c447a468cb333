//! Describes the first Qwen, whose checkpoints have their own names for everything.

use super::DecoderFamily;
use crate::Result;
use crate::config::{AttentionNames, ConfigFields, DecoderConfig, NormNames, Projections};

pub const FAMILIES: &[DecoderFamily] =
    &[DecoderFamily { model_type: "qwen", class: "QWen", defaults: "{}", describe: qwen }];

const DEFAULTS: &str = r#"{"rotary_emb_base": 10000, "rotary_pct": 1, "layer_norm_epsilon": 1e-6,
                           "use_dynamic_ntk": true, "use_logn_attn": true, "max_position_embeddings": 8192}"#;

pub fn respell(fields: &ConfigFields) -> Result<ConfigFields> {
    // These are the encoders of Qwen-VL and Qwen-Audio.
    fields.unset(&["visual", "audio"])?;
    let fields = fields.clone().with_defaults(DEFAULTS);
    let mut length = fields.size("max_position_embeddings")?;
    // Both act only past the length of training. There NTK encodes all tokens anew as a sequence grows, and a page must
    // not depend on what follows it.
    if fields.flag("use_dynamic_ntk")? || fields.flag("use_logn_attn")? {
        length = length.min(fields.size("seq_length")?);
    }
    Ok(fields
        .with_sizes(&fields, &[("head_dim", "kv_channels")])?
        .with("max_position_embeddings", length)
        // It counts the outputs of the gate and of the up projection together.
        .with("intermediate_size", fields.size("intermediate_size")? / 2)
        .with("rms_norm_eps", fields.positive("layer_norm_epsilon")?)
        .with("rope_theta", fields.positive("rotary_emb_base")?)
        .with("partial_rotary_factor", fields.positive("rotary_pct")?))
}

fn qwen(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("no_bias", true)?;
    fields.only("scale_attn_weights", true)?;
    (model.embedding_name, model.layers_name) = ("wte", "h");
    model.names = NormNames { input_norm: "ln_1", mlp_norm: "ln_2", final_norm: "ln_f" };
    model.each_attention(|_, attention| {
        attention.names = AttentionNames { block: "attn", output: "c_proj", ..attention.names };
        (attention.fused_qkv, attention.qkv_bias) = (Some("c_attn"), true);
    });
    let projections = Projections::Separate { gate: "w2", up: "w1", down: "c_proj" };
    model.each_mlp(|_, mlp| mlp.projections = projections);
    Ok(())
}
