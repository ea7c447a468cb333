//! Checks that a new checkpoint's token ids mean what this worker's do. An update never changes the tokenizer.

use std::path::Path;

use baton_text::TextFiles;
use serde_json::Value;

const FILE: &str = "tokenizer.json";

/// Gives warnings. Trainers save the same tokenizer with other bytes, or none at all, so only the tokens are compared.
pub fn check_tokenizer(ours: &TextFiles, folder: &Path) -> Result<Vec<String>, String> {
    let theirs = TextFiles::read(folder).map_err(|error| error.to_string())?;
    if !ours.has_tokenizer() || !theirs.has_tokenizer() || theirs.fingerprint() == ours.fingerprint() {
        return Ok(Vec::new());
    }
    let read = |files: &TextFiles| files.json(FILE).map_err(|error| error.to_string());
    let (ours, theirs) = (read(ours)?, read(&theirs)?);
    if ours["model"]["vocab"] != theirs["model"]["vocab"] {
        return Err(format!("the checkpoint's {FILE} has another vocabulary; serve it as a new release"));
    }
    let differs = added_tokens(&ours) != added_tokens(&theirs);
    Ok(Vec::from_iter(differs.then(|| format!("the checkpoint's {FILE} has other added tokens, which are not used"))))
}

fn added_tokens(tokenizer: &Value) -> Vec<(&Value, &Value)> {
    tokenizer["added_tokens"].as_array().into_iter().flatten().map(|token| (&token["id"], &token["content"])).collect()
}
