//! Gathers the settings of a whole model from all of a checkpoint's JSON files.

use std::path::Path;

use baton_protocol::{Classifier, ModelTask, Pooling};

use super::classifier::read_classifier;
use super::vision::read_vision;
use super::wrapper::read_decoder;
use super::{
    ConfigFields, DecoderConfig, DrafterConfig, EmbeddingConfig, Quantization, Rope, TextEncoderConfig, VisionConfig,
};
use crate::{Result, ensure};

#[derive(Debug)]
pub struct ModelConfig {
    pub model_type: String,
    pub architectures: Vec<String>,
    /// Of a text encoder, this has only the sizes and the norm.
    pub decoder: DecoderConfig,
    pub text_encoder: Option<TextEncoderConfig>,
    pub classifier: Option<Classifier>,
    pub vision: Option<VisionConfig>,
    pub quantization: Option<Quantization>,
    pub embedding: EmbeddingConfig,
    /// These are only the ids that `config.json` names.
    pub eos_ids: Vec<u32>,
    /// This text has every setting that shapes the model's outputs, for the fingerprint.
    pub canonical: String,
    /// This is `config.json` as it was read.
    pub(crate) settings: ConfigFields,
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let top = ConfigFields::read(folder, "config.json")?;
        let advice = "serve the model that it was made for, and give this to --speculate";
        ensure!(!DrafterConfig::is_head(&top), Unsupported, "config.json describes a drafter and no model: {advice}");
        let architectures: Vec<String> = top.optional("architectures")?.unwrap_or_default();
        let mut canonical = top.canonical();
        let (text_encoder, (text, mut decoder)) = match TextEncoderConfig::read(&top, &architectures)? {
            Some((encoder, sizes)) => (Some(encoder), (top.clone(), sizes)),
            None => (None, read_decoder(&top, &architectures)?),
        };
        let mut embedding = EmbeddingConfig::read(folder, text_encoder.is_some())?;
        // sentence-transformers leaves a head out if its modules pool.
        let classifier = if embedding.has_module { None } else { read_classifier(&top, &architectures, folder)? };
        decoder.has_head &= !architectures.iter().any(|name| name.ends_with("ForSequenceClassification"));
        if classifier.is_some() {
            let last = top.token_ids("pad_token_id")?.first().map_or(Pooling::Last, |&id| Pooling::LastUnpadded(id));
            embedding.pooling = if text_encoder.is_some() { Pooling::First } else { last };
        }
        let vision = read_vision(&top, &text, &mut decoder, folder, &mut canonical)?;
        // A wrapper may keep this with the decoder's settings.
        let quantization = match top.section("quantization_config")?.or(text.section("quantization_config")?) {
            Some(fields) => Some(Quantization::read(&with_expert_type(fields, &top)?)?),
            None => Quantization::read_beside(folder, &mut canonical)?,
        };

        Ok(Self {
            model_type: top.required("model_type")?,
            architectures,
            decoder,
            text_encoder,
            classifier,
            vision,
            quantization,
            embedding,
            eos_ids: [top.token_ids("eos_token_id")?, text.token_ids("eos_token_id")?].concat(),
            canonical,
            settings: top,
        })
    }

    /// Returns a text that is equal for models that compute alike from their tensors. Unlike `canonical`, it stays the
    /// same when transformers saves a model again, in its own spelling and with its own defaults.
    pub(crate) fn computation(&self) -> String {
        let Self { decoder, text_encoder, classifier, vision, quantization, embedding, .. } = self;
        format!("{:?}", (decoder, text_encoder, classifier, vision, quantization, embedding))
    }

    pub fn task(&self) -> ModelTask {
        match &self.classifier {
            Some(classifier) => ModelTask::Classify(classifier.clone()),
            None if self.decoder.has_head => ModelTask::Generate,
            None => ModelTask::Embed,
        }
    }

    /// Refuses `--quantize`, if it `is_asked` for, on weights that are quantized already.
    pub fn check_quantize(&self, is_asked: bool) -> Result<()> {
        let twice = is_asked && self.quantization.is_some();
        ensure!(!twice, Unsupported, "--quantize cannot be used with a checkpoint that is already quantized");
        Ok(())
    }

    /// Returns the length of the longest sequence, given what `--max-model-len` asks for.
    pub fn max_length(&self, asked: Option<usize>) -> Result<usize> {
        let longest = self.decoder.max_length;
        let length = asked.unwrap_or(self.embedding.max_length.unwrap_or(longest).clamp(1, longest));
        ensure!(
            (1..=longest).contains(&length),
            Unsupported,
            "--max-model-len {length} is outside the model's range of 1 to {longest}"
        );
        Ok(length)
    }

    /// Switches to LongRoPE's long factors if `max_length` is more than the original context.
    ///
    /// transformers encodes a sequence anew when it outgrows LongRoPE's original context, but a page must not depend on
    /// what follows it. So the context that is served picks the frequencies, for sequences of any length.
    pub fn serve_context(&mut self, max_length: Option<usize>) {
        let long = self.decoder.long_rope().filter(|long| max_length > Some(long.original_length));
        if let Some(length) = long.map(|long| long.length) {
            self.decoder.max_length = length;
            self.decoder.each_attention(|_, attention| attention.rope.iter_mut().for_each(Rope::lengthen));
            self.canonical.push_str("long_factor");
        }
    }
}

/// DeepSeek-V4 states its experts' format beside the section on FP8, and transformers moves it in there.
fn with_expert_type(quantization: ConfigFields, top: &ConfigFields) -> Result<ConfigFields> {
    let is_fp8 = quantization.only("quant_method", "fp8").is_ok() && !quantization.has("expert_dtype");
    Ok(match top.optional::<String>("expert_dtype")? {
        Some(name) if is_fp8 => quantization.with("expert_dtype", name),
        _ => quantization,
    })
}
