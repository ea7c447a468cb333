//! Reads the steps of a tokenizer's stages, whose fields the library shows only as JSON.

use serde_json::Value;

/// The steps of one stage of a tokenizer, with sequences flattened.
pub(super) fn steps(stage: Value) -> Vec<Value> {
    let nested = ["normalizers", "pretokenizers", "decoders"].iter().find_map(|key| stage[key].as_array());
    match nested {
        Some(nested) => nested.iter().cloned().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}
