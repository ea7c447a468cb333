//! Reads the contents of a model's text files, once they are in memory.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::{Error, Result};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// This folder holds one `NAME.jinja` for each template but the default.
pub(crate) const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// The contents of each file, by name. It is cheap to clone.
#[derive(Clone, Default)]
pub struct RawFiles {
    files: Arc<BTreeMap<String, Vec<u8>>>,
}

impl fmt::Debug for RawFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.files.keys()).finish()
    }
}

impl RawFiles {
    /// Pieces with one name are joined in order.
    pub(crate) fn from_pieces(pieces: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let mut files = BTreeMap::<String, Vec<u8>>::new();
        for (name, bytes) in pieces {
            files.entry(name).or_default().extend(bytes);
        }
        Self { files: Arc::new(files) }
    }

    /// The name and the contents of each file.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice()))
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.files.get(name).map(Vec::as_slice)
    }

    pub fn has_tokenizer(&self) -> bool {
        self.files.contains_key(TOKENIZER)
    }

    /// A hash that is equal for models whose token ids mean the same. Templates are left out: they do not change what a
    /// page holds.
    pub fn fingerprint(&self) -> String {
        self.get(TOKENIZER).map_or_else(|| "none".into(), |bytes| blake3::hash(bytes).to_hex()[..32].into())
    }

    /// A hash of all the files. Empty ones are left out, as they are when a worker sends its files.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, bytes) in self.files().filter(|(_, bytes)| !bytes.is_empty()) {
            hasher.update(blake3::hash(name.as_bytes()).as_bytes()).update(blake3::hash(bytes).as_bytes());
        }
        hasher.finalize().to_hex().to_string()
    }

    /// A JSON file's contents, or null if the file is missing.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.text(name)?
            .map_or(Ok(Value::Null), |text| baton_json::parse(text.as_bytes()).map_err(|e| Error::file(name, e)))
    }

    /// The named special tokens, such as `bos_token`.
    pub(crate) fn special_tokens(&self) -> Result<Map<String, Value>> {
        let (config, map) = (self.json(TOKENIZER_CONFIG)?, self.json("special_tokens_map.json")?);
        // `special_tokens_map.json` is the older form. It wins only over a configuration that is as old, which has no
        // `added_tokens_decoder`.
        let layers = if config["added_tokens_decoder"].is_null() { [&config, &map] } else { [&map, &config] };
        let entries =
            layers.into_iter().chain([&config["extra_special_tokens"]]).filter_map(Value::as_object).flatten();
        Ok(entries
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
            .collect())
    }

    /// A file's text, without the byte order mark that Windows editors add.
    pub(crate) fn text(&self, name: &str) -> Result<Option<&str>> {
        let Some(bytes) = self.get(name) else { return Ok(None) };
        match std::str::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => Ok(Some(text.trim_start_matches('\u{feff}'))),
            _ => Err(Error::file(name, "not UTF-8 text; save it as UTF-8")),
        }
    }
}
