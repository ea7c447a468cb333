//! Reads the settings of the vision and audio encoders that feed a decoder.

mod audio;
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
    let (tower_files, mut tower) = (top.vision_tower_files(), Vec::new());
    for name in tower_files.iter().flatten() {
        let file = ConfigFields::read(folder, name)?;
        canonical.push_str(&file.canonical());
        files.insert(name.as_str(), file.canonical());
        tower.push(file);
    }
    let processor = Processor::from_files(|name| files.get(name).map(String::as_bytes))
        .map_err(|error| Error::Unsupported(error.to_string()))?;
    let Some(processor) = processor else { return Ok(None) };
    let vision = match model_type.as_str() {
        "gemma3" => gemma::gemma3(top, decoder, processor),
        "gemma4" => gemma::gemma4(top, text, decoder, processor),
        "idefics3" | "smolvlm" => clip::idefics(top, processor),
        "llava" if !tower.is_empty() => clip::yi(top, tower.swap_remove(0), processor),
        "qwen3_asr" => audio::qwen3_asr(top, processor),
        "llava" | "llava_next" => clip::llava(top, processor),
        "qwen2_vl" => qwen::qwen2(top, text, decoder, processor),
        "qwen2_5_vl" => qwen::qwen2_5(top, text, decoder, processor),
        "qwen3_vl" | "qwen3_vl_moe" => qwen::qwen3(top, text, decoder, processor),
        "qwen3_5" | "qwen3_5_moe" | "qwen4" | "qwen4_exp" | "qwen4_moe" => qwen::qwen3_5(top, text, decoder, processor),
        _ => Err(top.unsupported("model_type")),
    };
    vision.map(Some)
}
