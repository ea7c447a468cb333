//! Reads Qwen3-ASR's audio encoder, which is run as a vision encoder whose tiles are stretches of a spectrogram.

use baton_media::Processor;

use super::settings::{EncoderKind, VisionConfig};
use crate::Result;
use crate::config::{ConfigFields, NormStyle};

const DEFAULTS: &str = r#"{"num_mel_bins": 128, "encoder_layers": 24, "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096, "d_model": 1024, "activation_function": "gelu", "downsample_hidden_size": 480}"#;

pub fn qwen3_asr(top: &ConfigFields, processor: Processor) -> Result<VisionConfig> {
    let thinker = top.section("thinker_config")?;
    let fields = thinker.as_ref().unwrap_or(top).required_section("audio_config")?.with_defaults(DEFAULTS);
    fields.unset(&["scale_embedding"])?;
    let width = fields.size("d_model")?;
    if width < 4 || !width.is_multiple_of(2) {
        return Err(fields.unsupported("d_model"));
    }
    let encoder =
        EncoderKind::Audio { bands: fields.size("num_mel_bins")?, channels: fields.size("downsample_hidden_size")? };
    let keys = ["d_model", "encoder_layers", "encoder_attention_heads"];
    let (intermediate, activation) = (fields.size("encoder_ffn_dim")?, fields.activation("activation_function")?);
    VisionConfig::sized(&fields, keys, processor, encoder, intermediate, NormStyle::layer(1e-5), activation)
}
