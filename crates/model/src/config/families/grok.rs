//! Describes Grok 1 and Grok 2, in the layout that SGLang reads.

use std::f32::consts::FRAC_1_SQRT_2;

use super::DecoderFamily;
use super::settings::place_experts;
use crate::config::{ConfigFields, DecoderConfig, MlpConfig, MoeConfig, Projections, Residual, SharedExpert};
use crate::{Error, Result};

pub const FAMILIES: &[DecoderFamily] = &[DecoderFamily {
    model_type: "grok-1",
    class: "Grok1",
    defaults: r#"{"head_dim": 128, "attn_logit_softcapping": 30, "router_logit_softcapping": 30}"#,
    describe: grok,
}];

pub fn respell(fields: &ConfigFields) -> Result<ConfigFields> {
    if fields.has("max_attn_value") {
        let cause = "so it is of hpcai-tech's conversion of Grok 1, and only the layout that SGLang reads is supported";
        return Err(Error::Unsupported(format!("config.json has max_attn_value, {cause}")));
    }
    // Conversions that began as a Mixtral's configuration name its activation.
    Ok(fields.clone().with("hidden_act", "gelu"))
}

fn grok(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    // Under this type, the settings of YaRN that Grok 2 has beside it do nothing.
    fields.only("rope_type", "original")?;
    fields.only("attn_logit_softcapping_method", "tanh")?;
    fields.only("sliding_window_size", -1)?;
    fields.unset(&["rope_rotate_half_dims"])?;
    // A number that is not positive turns its feature off.
    let if_positive = |key| fields.optional::<f32>(key).map(|value| value.filter(|value| *value > 0.0));
    model.names.input_norm = "pre_attn_norm";
    model.residual = Residual::Sandwich {
        after_attention: "post_attn_norm",
        before_mlp: "pre_moe_norm",
        after_mlp: "post_moe_norm",
    };
    model.embedding_scale = fields.positive("embedding_multiplier_scale")?;
    model.logit_scale = fields.positive("output_multiplier_scale")?;
    model.logit_cap = if_positive("final_logit_softcapping")?;

    let soft_cap = if_positive("attn_logit_softcapping")?;
    let growth_start = if_positive("attn_temperature_len")?.map(|length| length as usize);
    if growth_start.is_some_and(|start| start < 2 || soft_cap.is_none()) {
        return Err(fields.invalid("attn_temperature_len", "must be at least 2, and needs attn_logit_softcapping"));
    }
    model.each_attention(|_, attention| (attention.soft_cap, attention.growth_start) = (soft_cap, growth_start));

    let size_key = fields.spelling(["moe_intermediate_size", "intermediate_size"]);
    let mut experts = MoeConfig::read(fields, ["num_local_experts", "num_experts"], size_key)?;
    (experts.name, experts.expert.projections) = ("block_sparse_moe", Projections::NUMBERED);
    experts.router_cap = if_positive("router_logit_softcapping")?;
    if fields.flag("residual_moe")? {
        let beside = SharedExpert { beside: true, ..SharedExpert::new(MlpConfig::read(fields, "intermediate_size")?) };
        (experts.shared, experts.output_scale) = (Some(beside), FRAC_1_SQRT_2);
    }
    place_experts(model, &experts, |_| true);
    Ok(())
}
