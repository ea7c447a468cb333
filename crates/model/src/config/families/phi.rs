//! Describes Phi-3, whose layout Phi-4 has too.

use super::DecoderFamily;
use super::settings::slide;
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, Projections};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "phi3",
    class: "Phi3",
    defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
                  "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}"#,
    describe: phi3,
}];

fn phi3(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.unset(&["attention_bias", "mlp_bias", "lm_head_bias"])?;
    model.each_attention(|_, attention| attention.fused_qkv = Some("qkv_proj"));
    model.each_mlp(|_, mlp| mlp.projections = Projections::FUSED);
    slide(fields, model, |_| true)
}
