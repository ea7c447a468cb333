//! Describes the decoders of Qwen's vision models, which are its text models with other defaults.

use super::DecoderFamily;
use super::qwen::{qwen2, qwen3, qwen3_moe};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig};

const QWEN2_DEFAULTS: &str = r#"{"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568,
    "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-5, "rope_theta": 1000000, "sliding_window": 4096, "max_window_layers": 80}"#;

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "qwen2_vl_text", class: "Qwen2VLText", defaults: QWEN2_DEFAULTS, describe: qwen2 },
    DecoderFamily { model_type: "qwen2_5_vl_text", class: "Qwen2_5_VLText", defaults: QWEN2_DEFAULTS, describe: qwen2 },
    DecoderFamily {
        model_type: "qwen3_vl_text",
        class: "Qwen3VLText",
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
            "max_position_embeddings": 128000, "rope_theta": 500000}"#,
        describe: qwen3_vl,
    },
    DecoderFamily {
        model_type: "qwen3_vl_moe_text",
        class: "Qwen3VLMoeText",
        defaults: r#"{"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
            "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128000,
            "rope_theta": 500000, "moe_intermediate_size": 1408, "num_experts_per_tok": 4, "norm_topk_prob": true}"#,
        describe: qwen3_vl_moe,
    },
];

fn qwen3_vl(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["use_sliding_window"])?;
    qwen3(fields, model)
}

fn qwen3_vl_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["use_sliding_window"])?;
    fields.only("norm_topk_prob", true)?;
    // transformers saves this as true beside the decoder's settings, but heeds only the wrapper's.
    model.tied = false;
    qwen3_moe(fields, model)
}
