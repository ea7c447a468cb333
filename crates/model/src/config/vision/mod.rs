//! Reads the settings of the vision encoders that feed a decoder.

mod clip;
mod gemma;
mod qwen;
mod settings;

use std::collections::HashMap;
use std::path::Path;

use baton_media::Processor;

pub use settings::{EncoderKind, VisionConfig};

use super::{ConfigFields, DecoderConfig};
use crate::{Error, Result};

/// Returns `None` for a model of text alone. Otherwise it also appends the preprocessing settings to `canonical`,
/// and tells the decoder, whose settings are `text`, how images change its positions or its attention.
pub fn read_vision(
    top: &ConfigFields,
    text: &ConfigFields,
    decoder: &mut DecoderConfig,
    folder: &Path,
    canonical: &mut String,
) -> Result<Option<VisionConfig>> {
    let model_type: String = top.required("model_type")?;
    if !Processor::knows(&model_type) {
        return Ok(None);
    }
    let mut files = HashMap::new();
    for name in baton_media::CONFIG_FILES {
        if let Some(file) = ConfigFields::read_optional(folder, name)? {
            let text = file.canonical();
            canonical.push_str(&text);
            files.insert(name, text);
        }
    }
    let processor = Processor::from_files(|name| files.get(name).map(String::as_bytes))
        .map_err(|error| Error::Unsupported(error.to_string()))?;
    let Some(processor) = processor else { return Ok(None) };
    let vision = match model_type.as_str() {
        "gemma3" => gemma::gemma3(top, decoder, processor),
        "gemma4" => gemma::gemma4(top, text, decoder, processor),
        "idefics3" => clip::idefics(top, processor),
        "llava" => clip::llava(top, processor),
        "qwen2_vl" => qwen::qwen2(top, text, decoder, processor),
        "qwen2_5_vl" => qwen::qwen2_5(top, text, decoder, processor),
        "qwen3_vl" | "qwen3_vl_moe" => qwen::qwen3(top, text, decoder, processor),
        "qwen3_5" | "qwen3_5_moe" => qwen::qwen3_5(top, text, decoder, processor),
        _ => Err(top.unsupported("model_type")),
    };
    vision.map(Some)
}
