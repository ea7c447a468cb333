//! Completes the files of Yi-VL, whose maker's scripts supply what other vision models keep in their folders.

use std::path::Path;

use serde_json::{Value, json};

use crate::files::{RawFiles, TOKENIZER};
use crate::{Error, Result};

const PLACEHOLDER: &str = "<image_placeholder>";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// The tokenizer's own template, if it has one, is that of the text model which Yi-VL was made from.
const TEMPLATE: &str = include_str!("template/yi_vl.jinja");

type NamedFile = (String, Vec<u8>);

/// Returns all files with the encoder's settings, a token for images and a chat template, unless the model is no Yi-VL.
pub(crate) fn completed(folder: &Path, files: &RawFiles) -> Result<Option<Vec<NamedFile>>> {
    // A damaged file is reported by whatever needs it.
    let mut config = files.json("config.json").unwrap_or_default();
    let Some(names) = config.as_object().and_then(baton_json::vision_tower_files) else { return Ok(None) };
    let mut changed = Vec::new();
    for name in names {
        let path = folder.join(&name);
        changed.push((name, std::fs::read(&path).map_err(|error| Error::file(path.display(), error))?));
    }
    if files.get(TEMPLATE_FILE).is_none() {
        changed.push((TEMPLATE_FILE.into(), TEMPLATE.into()));
    }
    let mut tokenizer = files.json(TOKENIZER)?;
    if let Some(id) = placeholder(&mut tokenizer) {
        config["image_token_index"] = id.into();
        changed.push((TOKENIZER.into(), tokenizer.to_string().into()));
        changed.push(("config.json".into(), config.to_string().into()));
    }
    let kept = files.files().filter(|(name, _)| changed.iter().all(|(other, _)| other != name));
    let kept: Vec<_> = kept.map(|(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
    Ok(Some([kept, changed].concat()))
}

/// Returns the placeholder's id. A tokenizer that lacks it, as the published one does, gets it as its last token.
fn placeholder(tokenizer: &mut Value) -> Option<u64> {
    let size = tokenizer["model"]["vocab"].as_object()?.len() as u64;
    let added = tokenizer["added_tokens"].as_array_mut()?;
    if let Some(token) = added.iter().find(|token| token["content"] == PLACEHOLDER) {
        return token["id"].as_u64();
    }
    let id = added.iter().filter_map(|token| token["id"].as_u64()?.checked_add(1)).fold(size, u64::max);
    added.push(json!({
        "id": id, "content": PLACEHOLDER, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    }));
    Some(id)
}
