//! Describes Granite, which is a Llama with four multipliers.

use super::DecoderFamily;
use super::llama::llama;
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, MlpConfig, Projections};

pub const FAMILIES: &[DecoderFamily] = &[
    DecoderFamily { model_type: "granite", class: "Granite", defaults: "{}", describe: granite },
    DecoderFamily {
        model_type: "granitemoehybrid",
        class: "GraniteMoeHybrid",
        defaults: r#"{"num_local_experts": 8, "shared_intermediate_size": 1024}"#,
        describe: granite_4,
    },
];

const PROJECTIONS: Projections = Projections::Fused { gate_up: "input_linear", down: "output_linear" };

fn granite(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let multiplier = |key: &str| fields.optional_positive(key).map(|value| value.unwrap_or(1.0));
    model.embedding_scale = multiplier("embedding_multiplier")?;
    model.residual_scale = multiplier("residual_multiplier")?;
    model.logit_scale = multiplier("logits_scaling")?.recip();
    let scale = multiplier("attention_multiplier")?;
    model.each_attention(|_, attention| attention.scale = scale);
    llama(fields, model)
}

fn granite_4(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    fields.only("normalization_function", "rmsnorm")?;
    fields.only("num_local_experts", 0)?;
    fields.required::<Vec<String>>("layer_types")?;
    granite(fields, model)?;
    match fields.optional::<String>("position_embedding_type")?.as_deref() {
        Some("rope") => {}
        None | Some("nope") => model.each_attention(|_, attention| attention.rope = None),
        Some(_) => return Err(fields.unsupported("position_embedding_type")),
    }
    let shared = MlpConfig::read(fields, "shared_intermediate_size")?;
    model.each_mlp(|_, mlp| *mlp = MlpConfig { name: "shared_mlp", projections: PROJECTIONS, ..shared });
    Ok(())
}
