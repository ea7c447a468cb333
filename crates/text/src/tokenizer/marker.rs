//! Keeps a vision model's image token, such as `<image>`, plain text where a user wrote it.

use serde_json::Value;

use crate::files::{TOKENIZER, TOKENIZER_CONFIG};
use crate::{RawFiles, Result};

/// This stands for the user's marker while the template is rendered, and for the template's while the text is encoded.
const STAND_IN: &str = "BATON_IMAGE_MARKER_STANDS_HERE";

pub(super) struct ImageMarker {
    text: String,
    files: RawFiles,
}

impl ImageMarker {
    /// Returns `None` for a model that takes no images.
    pub fn of(files: &RawFiles, encoder: &tokenizers::Tokenizer) -> Result<Option<Self>> {
        let config = files.json("config.json")?;
        let id = config["image_token_id"].as_u64().or(config["image_token_index"].as_u64());
        let text = id.and_then(|id| encoder.id_to_token(id.try_into().ok()?)).filter(|text| !text.is_empty());
        Ok(text.map(|text| Self { text, files: files.clone() }))
    }

    pub fn hide(&self, value: &mut Value) {
        match value {
            Value::String(text) if text.contains(&self.text) => *text = text.replace(&self.text, STAND_IN),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide(item)),
            Value::Object(fields) => {
                fields.iter_mut().filter(|(key, _)| *key != "image_url").for_each(|(_, field)| self.hide(field));
            }
            _ => {}
        }
    }

    pub fn show(&self, rendered: &str) -> String {
        rendered.replace(STAND_IN, &self.text)
    }

    /// If anything in `rendered` was hidden, the text that the tokenizer of [`renamed_files`](Self::renamed_files) is
    /// to encode in its place.
    pub fn for_encoding(&self, rendered: &str) -> Option<String> {
        if !rendered.contains(STAND_IN) {
            return None;
        }
        let pieces: Vec<_> = rendered.split(STAND_IN).map(|piece| piece.replace(&self.text, STAND_IN)).collect();
        Some(pieces.join(&self.text))
    }

    /// The tokenizer's files with its image token renamed to the stand-in, so that the marker's text is ordinary to it.
    /// Cutting the text around the marker would not do: SentencePiece adds a space to each piece.
    pub fn renamed_files(&self) -> Result<RawFiles> {
        let [old, new] = [self.text.as_str(), STAND_IN].map(|name| Value::from(name).to_string());
        let mut pieces = Vec::new();
        for name in [TOKENIZER, TOKENIZER_CONFIG] {
            // The JSON is written anew, so that the name is spelled with the same escapes as in `old`.
            pieces.push((name.to_owned(), self.files.json(name)?.to_string().replace(&old, &new).into_bytes()));
        }
        Ok(RawFiles::from_pieces(pieces))
    }
}
