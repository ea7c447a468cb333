//! Holds each family's way to cut an image into tiles.

mod gemma3;
mod gemma4;
pub mod idefics;
mod layout;
mod llava;
mod llava_next;
pub mod qwen;
mod qwen_asr;
pub mod yi;

pub use layout::Preprocessing;

use crate::Result;
use crate::settings::ConfigFile;

/// Reads the model's configuration and its image processor's. It gives `None` for a checkpoint that takes no images.
type ReadPreprocessing = fn(&ConfigFile, &ConfigFile) -> Result<Option<Preprocessing>>;

pub fn find(model_type: &str) -> Option<ReadPreprocessing> {
    match model_type {
        "gemma3" => Some(gemma3::read),
        "gemma4" => Some(gemma4::read),
        "idefics3" | "smolvlm" => Some(idefics::read),
        "llava" => Some(llava::read),
        "llava_next" => Some(llava_next::read),
        "qwen3_asr" => Some(qwen_asr::read),
        "qwen2_vl" | "qwen2_5_vl" | "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" => Some(qwen::read),
        "qwen4" | "qwen4_exp" | "qwen4_moe" => Some(qwen::read),
        _ => None,
    }
}
