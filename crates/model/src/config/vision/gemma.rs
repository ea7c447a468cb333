//! Reads the encoders of Gemma 3 and 4, and says in which of the decoder's layers an image's tokens see each other.

use baton_media::Processor;

use super::settings::{EncoderKind, VisionConfig};
use crate::Result;
use crate::config::{ConfigFields, DecoderConfig, NormStyle, Rope};

const SIGLIP_DEFAULTS: &str = r#"{"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "hidden_size": 768,
    "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}"#;
const GEMMA4_DEFAULTS: &str = r#"{"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "hidden_size": 768,
    "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12,
    "head_dim": 64, "position_embedding_size": 10240, "rope_theta": 100}"#;

pub fn gemma3(top: &ConfigFields, decoder: &mut DecoderConfig, processor: Processor) -> Result<VisionConfig> {
    let fields = top.required_section("vision_config")?.with_defaults(SIGLIP_DEFAULTS);
    fields.only("model_type", "siglip_vision_model")?;
    decoder.each_attention(|_, attention| attention.bidirectional = true);
    VisionConfig::clip(&fields, processor, EncoderKind::Gemma3)
}

pub fn gemma4(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    processor: Processor,
) -> Result<VisionConfig> {
    let fields = top.required_section("vision_config")?.with_defaults(GEMMA4_DEFAULTS);
    fields.only("model_type", "gemma4_vision")?;
    fields.unset(&["attention_bias", "rope_scaling"])?;
    // The decoder has refused every value but "vision". The full layers are causal even then.
    if text.optional::<String>("use_bidirectional_attention")?.is_some() {
        decoder.each_attention(|_, attention| attention.bidirectional = attention.window.is_some());
    }
    let positions = fields.size("position_embedding_size")?;
    if positions < processor.most_tokens() * processor.patches().merged {
        return Err(fields.invalid("position_embedding_size", "is less than the patches along a thin image"));
    }
    let (clipped, standardized) = (fields.flag("use_clipped_linears")?, fields.flag("standardize")?);
    let vision = VisionConfig::sized(
        &fields,
        ["hidden_size", "num_hidden_layers", "num_attention_heads"],
        processor,
        EncoderKind::Gemma4 { positions, clipped, standardized },
        fields.size("intermediate_size")?,
        NormStyle::rms(fields.positive("rms_norm_eps")?),
        fields.activation("hidden_activation")?,
    )?;
    fields.only("num_key_value_heads", vision.heads)?;
    fields.only("head_dim", vision.head_dim())?;
    if !vision.head_dim().is_multiple_of(4) {
        return Err(fields.invalid("head_dim", "must be a multiple of 4"));
    }
    let mut theta = fields.positive("rope_theta")?;
    if let Some(rope) = fields.section("rope_parameters")? {
        // Published checkpoints have the older name.
        rope.only("rope_type", "axial").or_else(|_| rope.only("rope_type", "default"))?;
        theta = rope.optional_positive("rope_theta")?.unwrap_or(theta);
    }
    Ok(VisionConfig { attention_scale: 1.0, rope: Some(Rope::axial(theta, vision.head_dim())), ..vision })
}
