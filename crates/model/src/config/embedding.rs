//! Reads what the files of sentence-transformers say about a checkpoint's embeddings.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::ConfigFields;
use super::fields::read_json;
use crate::ensure;
use crate::{Error, Result};
use baton_protocol::Pooling;

const MODULES: &str = "modules.json";

/// This lists each mode's name, and the switch that stood for it in older files.
const MODES: [(&str, &str, Pooling); 6] = [
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("max", "pooling_mode_max_tokens", Pooling::Max),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::SumOverRoot),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
];

#[derive(Clone, Copy, Debug, Default)]
pub struct EmbeddingConfig {
    pub pooling: Pooling,
    /// A module names the pooling.
    pub has_module: bool,
    /// An encoder's modules do not scale its embeddings to unit length. A decoder's are scaled whatever they say.
    pub unnormalized: bool,
    /// sentence-transformers cuts a text off after this many tokens.
    pub max_length: Option<usize>,
}

#[derive(Deserialize)]
struct SentenceModule {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl EmbeddingConfig {
    pub(super) fn read(folder: &Path, is_encoder: bool) -> Result<Self> {
        let mut embedding = Self::default();
        if is_encoder {
            // These are what sentence-transformers assumes of an encoder.
            (embedding.pooling, embedding.max_length) = (Pooling::Mean, tokenizer_length(folder)?);
        }
        if !folder.join(MODULES).exists() {
            return Ok(embedding);
        }
        embedding.unnormalized = is_encoder;
        for SentenceModule { path, class } in
            read_json::<Vec<SentenceModule>>(&folder.join(MODULES), "a list of modules")?
        {
            // The classes have moved between packages of the library.
            match class.strip_prefix("sentence_transformers.").and_then(|class| class.rsplit('.').next()) {
                Some("Transformer") => {}
                Some("Normalize") => embedding.unnormalized = false,
                Some("Pooling") => {
                    ensure!(!path.contains('/') && path != "..", Malformed, "{MODULES} names the path {path:?}");
                    let name = Path::new(&path).join("config.json");
                    embedding.pooling = pooling(&ConfigFields::read(folder, &name.to_string_lossy())?)?;
                    embedding.has_module = true;
                }
                _ => return Err(Error::Unsupported(format!("{MODULES}: module {class:?} is not supported"))),
            }
        }
        if let Some(input) = ConfigFields::read_optional(folder, "sentence_bert_config.json")? {
            input.unset(&["processing_kwargs", "query_expansion"])?;
            if input.flag("do_lower_case")? && !tokenizer_lowercases(folder)? {
                return Err(input.unsupported("do_lower_case"));
            }
            // With this modality, the library passes every text through the chat template.
            if let Some(modalities) = input.section("modality_config")? {
                modalities.unset(&["message"])?;
            }
            embedding.max_length = input.optional("max_seq_length").unwrap_or_default().or(embedding.max_length);
        }
        if let Some(model) = ConfigFields::read_optional(folder, "config_sentence_transformers.json")? {
            model.unset(&["truncate_dim"])?;
            if let Some(name) = model.optional::<String>("default_prompt_name")? {
                let is_empty = model.required_section("prompts")?.only(&name, "").is_ok();
                ensure!(is_empty, Unsupported, "{}", model.unsupported("default_prompt_name"));
            }
        }
        Ok(embedding)
    }
}

/// A tokenizer without a limit has a number here that is too large to be read as one.
fn tokenizer_length(folder: &Path) -> Result<Option<usize>> {
    let tokenizer = ConfigFields::read_optional(folder, "tokenizer_config.json")?;
    Ok(tokenizer.and_then(|fields| fields.optional("model_max_length").unwrap_or_default()))
}

/// If it does, `do_lower_case` asks for nothing more.
fn tokenizer_lowercases(folder: &Path) -> Result<bool> {
    #[derive(Deserialize)]
    struct TokenizerStages {
        #[serde(default)]
        normalizer: Value,
    }

    let path = folder.join("tokenizer.json");
    if !path.exists() {
        return Ok(false);
    }
    let TokenizerStages { normalizer } = read_json(&path, "a tokenizer")?;
    let mut steps = normalizer["normalizers"].as_array().into_iter().flatten().chain([&normalizer]);
    Ok(steps.any(|step| step["type"] == "Lowercase" || step["lowercase"] == true))
}

fn pooling(fields: &ConfigFields) -> Result<Pooling> {
    let mut names: Vec<String> = fields.one_or_many("pooling_mode")?;
    if names.is_empty() {
        for (name, switch, _) in MODES {
            if fields.flag(switch)? {
                names.push(name.to_owned());
            }
        }
    }
    let mode = match &names[..] {
        [] => Some(Pooling::Mean),
        [name] => MODES.iter().find(|mode| mode.0 == name).map(|mode| mode.2),
        _ => None,
    };
    mode.ok_or_else(|| fields.invalid("pooling_mode", &format!("= {} is not supported", names.join(" with "))))
}
