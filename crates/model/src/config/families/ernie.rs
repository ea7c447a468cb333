//! Describes ERNIE 4.5, with and without experts.

use super::DecoderFamily;
use super::settings::{interleave_rope, place_experts};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, MlpConfig, MoeConfig, SharedExpert};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily {
        model_type: "ernie4_5",
        class: "Ernie4_5",
        defaults: r#"{"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072,
                      "rms_norm_eps": 1e-5, "rope_theta": 500000, "tie_word_embeddings": true}"#,
        describe: ernie,
    },
    DecoderFamily {
        model_type: "ernie4_5_moe",
        class: "Ernie4_5_Moe",
        defaults: r#"{"num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
                      "rope_theta": 500000, "tie_word_embeddings": true, "moe_num_shared_experts": 2,
                      "moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}"#,
        describe: ernie_moe,
    },
];

fn ernie(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let bias = fields.flag("use_bias")?;
    model.each_attention(|_, attention| (attention.qkv_bias, attention.output_bias) = (bias, bias));
    model.each_mlp(|_, mlp| mlp.bias = bias);
    interleave_rope(model, true);
    Ok(())
}

fn ernie_moe(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    ernie(fields, model)?;
    fields.only("moe_gate_act", "softmax")?;
    // This is the least sum by which the chosen weights are divided.
    fields.only("moe_norm_min", 1e-12)?;
    let expert = MlpConfig::read(fields, "moe_intermediate_size")?;
    let mut experts = MoeConfig::read_with(fields, fields.size("moe_num_experts")?, "moe_k", expert)?;
    (experts.routing.normalize, experts.selection_bias) = (true, Some("moe_statics.e_score_correction_bias"));
    if fields.optional::<usize>("moe_num_shared_experts")?.is_some_and(|count| count > 0) {
        let (intermediate, bias) =
            (fields.size("moe_num_shared_experts")? * expert.intermediate, fields.flag("use_bias")?);
        experts.shared = Some(SharedExpert::new(MlpConfig { name: "shared_experts", intermediate, bias, ..expert }));
    }
    let (first, interval) = (fields.required("moe_layer_start_index")?, fields.size("moe_layer_interval")?);
    let last = usize::try_from(fields.required::<i64>("moe_layer_end_index")?).unwrap_or(usize::MAX);
    place_experts(model, &experts, |layer| (first..=last).contains(&layer) && (layer + 1).is_multiple_of(interval));
    Ok(())
}
