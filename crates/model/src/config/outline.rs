//! The few settings that every model has, whether or not Baton implements its family.

use std::path::Path;

use super::ConfigFields;
use crate::Result;

/// The sections in which multimodal checkpoints keep their decoder's settings.
const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];

#[derive(Debug)]
pub struct ModelOutline {
    pub model_type: String,
    pub architectures: Vec<String>,
    pub vocab: usize,
    /// This is 0 if `config.json` does not give it.
    pub hidden: usize,
    /// These are only the ids that `config.json` names.
    pub eos_ids: Vec<u32>,
}

impl ModelOutline {
    /// `tokenizer_vocab` stands in for a size that `config.json` leaves to its family's default.
    pub fn read(folder: &Path, tokenizer_vocab: usize) -> Result<Self> {
        let top = ConfigFields::read(folder, "config.json")?;
        let text = TEXT_SECTIONS.into_iter().find_map(|key| top.section(key).transpose()).transpose()?;
        let text = text.unwrap_or_else(|| top.clone());
        Ok(Self {
            model_type: top.optional("model_type")?.unwrap_or_default(),
            architectures: top.optional("architectures")?.unwrap_or_default(),
            vocab: text.optional_size("vocab_size")?.unwrap_or(tokenizer_vocab),
            hidden: text.optional_size("hidden_size")?.unwrap_or(0),
            eos_ids: [top.token_ids("eos_token_id")?, text.token_ids("eos_token_id")?].concat(),
        })
    }
}
