//! Describes ChatGLM2, ChatGLM3 and the first checkpoints of GLM-4, which all have the `chatglm` layout.

use super::DecoderFamily;
use super::settings::interleave_rope;
use crate::config::{AttentionNames, ConfigFields, DecoderConfig, Projections};
use crate::{Error, Result};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "chatglm",
    class: "ChatGLM",
    defaults: r#"{"partial_rotary_factor": 0.5}"#,
    describe: chatglm,
}];

/// ChatGLM2-6B-32K divides positions by its `rope_ratio`, and later models multiply the base by theirs. Only this value
/// tells it from them.
const CHATGLM2_RATIO: f32 = 16.0;

pub fn respell(fields: &ConfigFields) -> Result<ConfigFields> {
    let others = [("position_encoding_2d", "the first ChatGLM-6B"), ("vision_config", "GLM-4V")];
    if let Some((key, name)) = others.into_iter().find(|other| fields.has(other.0)) {
        return Err(Error::Unsupported(format!(
            "config.json has {key}, so it describes {name}, which is not supported"
        )));
    }
    let ratio = fields.optional_positive("rope_ratio")?.unwrap_or(1.0);
    if ratio == CHATGLM2_RATIO {
        let remedy = r#"for ChatGLM2-6B-32K, put "rope_scaling": {"type": "linear", "factor": 16} in its place"#;
        return Err(Error::Unsupported(format!(
            "{}, since it has two meanings; {remedy}",
            fields.unsupported("rope_ratio")
        )));
    }
    // Without it, the maker's code stores each head's query, key and value together, and vLLM's does not.
    if !fields.flag("multi_query_attention")? {
        return Err(fields.unsupported("multi_query_attention"));
    }
    let respelled = fields.with_sizes(
        fields,
        &[
            ("num_hidden_layers", "num_layers"),
            ("vocab_size", "padded_vocab_size"),
            ("intermediate_size", "ffn_hidden_size"),
            ("head_dim", "kv_channels"),
            ("num_key_value_heads", "multi_query_group_num"),
            ("max_position_embeddings", "seq_length"),
        ],
    )?;
    Ok(respelled.with("rms_norm_eps", fields.positive("layernorm_epsilon")?).with("rope_theta", 10000.0 * ratio))
}

fn chatglm(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["apply_residual_connection_post_layernorm", "add_bias_linear", "pre_seq_len", "interleaved_qkv"])?;
    fields.only("quantization_bit", 0)?;
    ["post_layer_norm", "rmsnorm", "original_rope"].into_iter().try_for_each(|key| fields.only(key, true))?;
    (model.embedding_name, model.layers_name) = ("embedding.word_embeddings", "encoder.layers");
    (model.names.final_norm, model.head_name) = ("encoder.final_layernorm", "transformer.output_layer");
    let bias = fields.flag("add_qkv_bias")?;
    model.each_attention(|_, attention| {
        attention.names = AttentionNames { block: "self_attention", output: "dense", ..attention.names };
        (attention.fused_qkv, attention.qkv_bias) = (Some("query_key_value"), bias);
    });
    interleave_rope(model, true);
    let projections = Projections::Fused { gate_up: "dense_h_to_4h", down: "dense_4h_to_h" };
    model.each_mlp(|_, mlp| mlp.projections = projections);
    Ok(())
}
