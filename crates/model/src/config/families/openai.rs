//! Describes OpenAI's gpt-oss.

use baton_kernels::Activation;

use super::DecoderFamily;
use super::settings::{attention_bias, place_experts, slide};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, MoeConfig};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "gpt_oss",
    class: "GptOss",
    defaults: r#"{"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
                  "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_experts_per_tok": 4,
                  "max_position_embeddings": 131072, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
                  "attention_bias": true, "swiglu_alpha": 1.702, "swiglu_limit": 7}"#,
    describe: gpt_oss,
}];

fn gpt_oss(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Without the section transformers would assume the published models' YaRN settings, and other engines none.
    fields.required_section(fields.spelling(["rope_parameters", "rope_scaling"]))?;
    attention_bias(fields, model)?;
    model.each_attention(|_, attention| attention.sinks = true);
    slide(fields, model, |layer| layer % 2 == 0)?;

    fields.only("hidden_act", "silu")?;
    let mut experts = MoeConfig::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?;
    let (slope, limit) = (fields.positive("swiglu_alpha")?, fields.positive("swiglu_limit")?);
    (experts.expert.activation, experts.expert.bias) = (Activation::ClampedSwiglu { slope, limit }, true);
    // A softmax over the chosen experts is the same as one over all, normalized.
    experts.routing.normalize = true;
    place_experts(model, &MoeConfig { interleaved: true, router: "router", router_bias: true, ..experts }, |_| true);
    Ok(())
}
