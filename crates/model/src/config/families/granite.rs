//! Describes Granite, which is a Llama with four multipliers.

use super::DecoderFamily;
use super::llama::llama;
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig};

pub const FAMILIES: &[DecoderFamily] =
    &[DecoderFamily { model_type: "granite", class: "Granite", defaults: "{}", describe: granite }];

fn granite(fields: &ConfigFields, model: &mut DecoderConfig) -> Result<()> {
    let multiplier = |key: &str| fields.optional_positive(key).map(|value| value.unwrap_or(1.0));
    model.embedding_scale = multiplier("embedding_multiplier")?;
    model.residual_scale = multiplier("residual_multiplier")?;
    model.logit_scale = multiplier("logits_scaling")?.recip();
    let scale = multiplier("attention_multiplier")?;
    model.each_attention(|_, attention| attention.scale = scale);
    llama(fields, model)
}
