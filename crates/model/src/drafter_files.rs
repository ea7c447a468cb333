//! Finds and checks a drafter's tensors, without loading them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::{ConfigFields, DecoderConfig, DrafterConfig, LayerConfig, ModelConfig, MtpNames};
use crate::tensors::Tensors;
use crate::{Error, Result, ensure};

/// Where a model's drafter comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrafterSource {
    /// The checkpoint's own multi-token-prediction layer.
    Mtp,
    /// The folder of an EAGLE-3 head.
    Eagle3(PathBuf),
}

impl DrafterSource {
    /// Returns `None` for a folder that holds something other than a head, such as a model.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        let top = ConfigFields::read(folder, "config.json").ok()?;
        DrafterConfig::is_head(&top).then(|| Self::Eagle3(folder.into()))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DrafterInfo {
    /// This names all that the drafter's KV depends on, besides the model.
    pub identity: String,
    /// Drafting a token costs about this share of what a token of the model costs.
    pub cost_share: f64,
}

#[derive(Debug)]
pub struct DrafterFiles {
    pub config: DrafterConfig,
    /// This is `None` if the drafter is in the model's own files.
    pub tensors: Option<Tensors>,
    /// The model's id for each token that the drafter scores, or `None` if they are the same.
    pub token_ids: Option<Vec<u32>>,
    /// This text has every setting that the model's own configuration does not.
    pub canonical: String,
}

impl DrafterFiles {
    pub fn open(source: &DrafterSource, model: &ModelConfig, tensors: &Tensors) -> Result<Self> {
        let (name, opened) = match source {
            DrafterSource::Mtp => ("mtp".to_owned(), Self::mtp(model, tensors)),
            DrafterSource::Eagle3(folder) => (folder.display().to_string(), Self::eagle3(folder, model)),
        };
        ensure!(model.decoder.has_head, Unsupported, "cannot speculate with {name}: the model has no output head");
        let has_one_stream = model.decoder.streams.is_none();
        ensure!(has_one_stream, Unsupported, "cannot speculate with {name}: the model has several residual streams");
        opened.map_err(|error| Error::Unsupported(format!("cannot speculate with {name}: {error}")))
    }

    fn mtp(model: &ModelConfig, tensors: &Tensors) -> Result<Self> {
        let decoder = &model.decoder;
        let has = |name: &str| tensors.find(&format!("{name}.weight")).is_some();
        let mut names = MtpNames::beside_decoder();
        if has(&names.token_norm) {
            ensure!(!has("mtp.embed_tokens"), Unsupported, "its MTP layer has an embedding table of its own");
        } else {
            let is_other =
                tensors.iter().any(|tensor| tensor.name.starts_with("mtp.") || tensor.name.starts_with("model.mtp_"));
            ensure!(!is_other, Unsupported, "the MTP layers of {} are not supported", model.model_type);
            let advice = "config.json has no num_nextn_predict_layers above 0, and there are no mtp tensors";
            ensure!(decoder.draft_layers > 0, Unsupported, "{advice}");
            names = MtpNames::after_last_layer("model.", decoder.layers.len());
            let layer = &names.layer;
            ensure!(has(&names.token_norm), Unsupported, "the checkpoint was saved without its MTP layer, {layer}");
        }
        let experts = decoder.layers.iter().find_map(LayerConfig::experts);
        let router = experts.map(|experts| format!("{}.{}.{}", names.layer, experts.name, experts.router));
        let config = DrafterConfig::mtp(decoder, model.quantization, names, router.as_deref().is_some_and(has));
        Ok(Self { config, tensors: None, token_ids: None, canonical: "mtp".into() })
    }

    fn eagle3(folder: &Path, model: &ModelConfig) -> Result<Self> {
        let top = ConfigFields::read(folder, "config.json")?;
        let config = DrafterConfig::eagle3(&top)?.fit_to(&model.decoder)?;
        let (hidden, expected) = (model.decoder.hidden, top.optional_size("target_hidden_size")?);
        let expected = expected.unwrap_or(config.layer.hidden);
        ensure!(hidden == expected, Unsupported, "it is for a hidden_size of {expected}, and the model's is {hidden}");
        let tensors = Tensors::open(folder, "model")?;
        let token_ids = token_ids(&tensors, config.draft_vocab, config.layer.vocab)?;
        Ok(Self { config, tensors: Some(tensors), token_ids, canonical: top.canonical() })
    }

    pub fn info(&self, model: &DecoderConfig) -> DrafterInfo {
        let identity = match &self.tensors {
            Some(tensors) => format!("eagle3-{}", &tensors.digest(&self.canonical).to_hex()[..16]),
            None => "mtp".into(),
        };
        DrafterInfo { identity, cost_share: self.config.cost_share(model) }
    }
}

/// Reads `d2t`, which has what to add to each of the drafter's ids to get the model's.
fn token_ids(tensors: &Tensors, draft_vocab: usize, vocab: usize) -> Result<Option<Vec<u32>>> {
    if draft_vocab == vocab && tensors.find("d2t").is_none() {
        return Ok(None);
    }
    let offsets = tensors.get("d2t")?.shaped(&[draft_vocab])?.integers()?;
    let ids = (0..).zip(offsets).map(|(draft_id, offset): (i64, i64)| {
        let id = draft_id.saturating_add(offset);
        ensure!((0..vocab as i64).contains(&id), Malformed, "tensor d2t names token {id}, outside the vocabulary");
        Ok(id as u32)
    });
    let ids: Vec<u32> = ids.collect::<Result<_>>()?;
    Ok((!ids.iter().copied().eq(0..vocab as u32)).then_some(ids))
}
