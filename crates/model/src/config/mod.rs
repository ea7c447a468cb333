//! What a checkpoint's JSON files say, checked and in one spelling.

mod decoder;
mod families;
mod fields;
mod quantization;
mod rotary;
mod vision;

use std::path::Path;

use baton_kernels::Activation;

pub use decoder::{Decoder, Experts, HeadNorm, Latent, NormStyle, Residual, SharedExpert};
pub use fields::Fields;
pub use quantization::Quantization;
pub use rotary::Rope;
pub use vision::{Tower, Vision};

use crate::Result;

/// The sampling settings that the model's authors recommend.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

#[derive(Debug)]
pub struct Config {
    pub model_type: String,
    pub architectures: Vec<String>,
    pub decoder: Decoder,
    pub vision: Option<Vision>,
    pub quantization: Option<Quantization>,
    pub eos_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// Every setting that shapes the model's outputs, as text for the fingerprint.
    pub canonical: String,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let top = Fields::read(folder, "config.json")?;
        let architectures: Vec<String> = top.optional("architectures")?.unwrap_or_default();
        let mut canonical = top.canonical();
        let vision = Vision::read(&top, &architectures, folder, &mut canonical)?;
        let (text, decoder) = if vision.is_some() {
            let text = top.required_section("text_config")?.with_defaults(r#"{"model_type": "llama"}"#);
            let mut decoder = families::describe(&text, &[])?;
            decoder.tied |= top.flag("tie_word_embeddings")?;
            (text, decoder)
        } else {
            (top.clone(), families::describe(&top, &architectures)?)
        };

        let generation = Fields::read_optional(folder, "generation_config.json")?;
        let mut eos_ids = Vec::new();
        for source in generation.iter().chain([&top, &text]) {
            if eos_ids.is_empty() {
                eos_ids = one_or_many(source, "eos_token_id")?;
            }
        }
        eos_ids.retain(|id| (*id as usize) < decoder.vocab);
        Ok(Self {
            model_type: top.required("model_type")?,
            architectures,
            decoder,
            vision,
            quantization: top.section("quantization_config")?.as_ref().map(Quantization::read).transpose()?,
            eos_ids,
            defaults: generation.as_ref().map(sampling_defaults).transpose()?.unwrap_or_default(),
            canonical,
        })
    }
}

fn one_or_many(fields: &Fields, key: &str) -> Result<Vec<u32>> {
    match fields.optional::<u32>(key) {
        Ok(one) => Ok(one.into_iter().collect()),
        Err(_) => fields.required(key),
    }
}

fn sampling_defaults(generation: &Fields) -> Result<SamplingDefaults> {
    Ok(SamplingDefaults {
        temperature: generation.optional("temperature")?,
        // Both 0 and -1 mean no limit.
        top_k: generation.optional::<i32>("top_k")?.map(|top_k| top_k.max(0).unsigned_abs()),
        top_p: generation.optional("top_p")?,
        min_p: generation.optional("min_p")?,
        repetition_penalty: generation.optional("repetition_penalty")?,
    })
}

fn activation(fields: &Fields, key: &str) -> Result<Activation> {
    match fields.required::<String>(key)?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        "quick_gelu" => Ok(Activation::QuickGelu),
        _ => Err(fields.unsupported(key)),
    }
}
