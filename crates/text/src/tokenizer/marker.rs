//! Keeps the tokens that stand for a model's media, such as `<image>`, plain text where a user wrote them.

use serde_json::Value;

use crate::files::{TOKENIZER, TOKENIZER_CONFIG};
use crate::{RawFiles, Result};

/// The fields of a part that hold media, which are large and never rendered.
const MEDIA_FIELDS: [&str; 5] = ["image_url", "video_url", "video", "audio_url", "input_audio"];

pub(super) struct MediaMarkers {
    /// Each marker's text, and its stand-in. That stands for the user's marker while the template is rendered, and for
    /// the template's while the text is encoded.
    markers: Vec<(String, String)>,
    files: RawFiles,
}

impl MediaMarkers {
    /// Returns `None` for a model that takes no media.
    pub fn of(files: &RawFiles, encoder: &tokenizers::Tokenizer) -> Result<Option<Self>> {
        let config = files.json("config.json")?;
        let mut markers: Vec<(String, String)> = Vec::new();
        for kind in ["image", "video", "audio"] {
            let [id, index] = ["id", "index"].map(|ending| format!("{kind}_token_{ending}"));
            let id = config[&id].as_u64().or(config[&index].as_u64()).or(config["thinker_config"][&id].as_u64());
            let text = id.and_then(|id| encoder.id_to_token(id.try_into().ok()?));
            if let Some(text) = text.filter(|text| !text.is_empty() && markers.iter().all(|(other, _)| other != text)) {
                markers.push((text, format!("BATON_{}_MARKER_STANDS_HERE", kind.to_uppercase())));
            }
        }
        Ok((!markers.is_empty()).then(|| Self { markers, files: files.clone() }))
    }

    pub fn hide(&self, value: &mut Value) {
        match value {
            Value::String(text) => {
                for (marker, stand_in) in &self.markers {
                    if text.contains(marker) {
                        *text = text.replace(marker, stand_in);
                    }
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide(item)),
            Value::Object(fields) => {
                let shown = fields.iter_mut().filter(|(key, _)| !MEDIA_FIELDS.contains(&key.as_str()));
                shown.for_each(|(_, field)| self.hide(field));
            }
            _ => {}
        }
    }

    pub fn show(&self, rendered: &str) -> String {
        self.markers.iter().fold(rendered.into(), |text: String, (marker, stand_in)| text.replace(stand_in, marker))
    }

    /// If anything in `rendered` was hidden, the text that the tokenizer of [`renamed_files`](Self::renamed_files) is
    /// to encode in its place.
    pub fn for_encoding(&self, rendered: &str) -> Option<String> {
        let exchange = |text: String, (marker, stand_in): &(String, String)| {
            Vec::from_iter(text.split(stand_in).map(|piece| piece.replace(marker, stand_in))).join(marker)
        };
        let has_hidden = self.markers.iter().any(|(_, stand_in)| rendered.contains(stand_in));
        has_hidden.then(|| self.markers.iter().fold(rendered.into(), exchange))
    }

    /// The tokenizer's files with the markers renamed to their stand-ins, so that their text is ordinary to it. Cutting
    /// the text around a marker would not do: SentencePiece adds a space to each piece.
    pub fn renamed_files(&self) -> Result<RawFiles> {
        let rename = |json: String, (marker, stand_in): &(String, String)| {
            let [old, new] = [marker, stand_in].map(|name| Value::from(name.as_str()).to_string());
            json.replace(&old, &new)
        };
        let mut pieces = Vec::new();
        for name in [TOKENIZER, TOKENIZER_CONFIG] {
            // The JSON is written anew, so that the names are spelled with the same escapes as in `old`.
            let renamed = self.markers.iter().fold(self.files.json(name)?.to_string(), rename);
            pieces.push((name.to_owned(), renamed.into_bytes()));
        }
        Ok(RawFiles::from_pieces(pieces))
    }
}
