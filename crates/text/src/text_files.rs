//! The files of a model folder that a router needs, held in memory so that a worker can send them.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::files::{RawFiles, TEMPLATE_FOLDER, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Error, Result, Tokenizer, convert};

/// The files, with the tokenizer that they describe. It is cheap to clone. Any file may be missing: a model without a
/// tokenizer still serves token ids.
#[derive(Clone, Default)]
pub struct TextFiles {
    raw: RawFiles,
    tokenizer: Arc<OnceLock<Result<Tokenizer>>>,
}

impl Deref for TextFiles {
    type Target = RawFiles;

    fn deref(&self) -> &RawFiles {
        &self.raw
    }
}

impl fmt::Debug for TextFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

impl TextFiles {
    /// What `read` looks for, beside the templates in `additional_chat_templates/`.
    pub const NAMES: [&str; 9] = [
        TOKENIZER,
        TOKENIZER_CONFIG,
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "config.json",
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
    ];

    pub fn read(folder: &Path) -> Result<Self> {
        let files = Self::read_usual(folder)?;
        Ok(crate::vision_tower::completed(folder, &files)?.map_or(files, Self::from_pieces))
    }

    fn read_usual(folder: &Path) -> Result<Self> {
        let templates = std::fs::read_dir(folder.join(TEMPLATE_FOLDER))
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .filter(|name| name.ends_with(".jinja") && !name.starts_with('.'))
            .map(|name| format!("{TEMPLATE_FOLDER}/{name}"));
        let mut pieces = Vec::new();
        for name in Self::NAMES.map(String::from).into_iter().chain(templates) {
            let path = folder.join(&name);
            match std::fs::read(&path) {
                Ok(bytes) => pieces.push((name, bytes)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(Error::file(path.display(), error)),
            }
        }
        let files = Self::from_pieces(pieces);
        if files.has_tokenizer() {
            return Ok(files);
        }
        // The tokenizer is converted once, here, so that routers and their children know only one form.
        let converted = files.with_converted_tokenizer(folder);
        if !convert::is_optional(&files) {
            return converted;
        }
        let usable = converted.and_then(|converted| {
            if converted.has_tokenizer() {
                Tokenizer::load(&converted)?;
            }
            Ok(converted)
        });
        Ok(usable.inspect_err(|error| tracing::warn!("the model takes only token ids: {error}")).unwrap_or(files))
    }

    fn with_converted_tokenizer(&self, folder: &Path) -> Result<Self> {
        let mut all: BTreeMap<_, _> = self.files().map(|(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
        all.extend(convert::converted_files(folder, self)?);
        Ok(Self::from_pieces(all))
    }

    /// Pieces with one name are joined in order.
    pub fn from_pieces(pieces: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        Self { raw: RawFiles::from_pieces(pieces), tokenizer: Arc::default() }
    }

    /// The model's tokenizer, which is parsed once for all clones of these files. Fails if the model has none.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer.get_or_init(|| Tokenizer::load(&self.raw)).clone()
    }

    /// The same files, for a tokenizer that is to be dropped with them.
    pub fn without_tokenizer_cache(&self) -> Self {
        Self { raw: self.raw.clone(), tokenizer: Arc::default() }
    }

    /// Parses every file but the templates, so that a damaged one is named at the start. The tokenizer that it returns
    /// is not kept with these files.
    pub fn check(&self) -> Result<Option<Tokenizer>> {
        for name in Self::NAMES.into_iter().filter(|name| name.ends_with(".json") && *name != TOKENIZER) {
            self.json(name)?;
        }
        if !self.has_tokenizer() && self.get(TOKENIZER_CONFIG).is_some() {
            tracing::warn!(
                "the model has no {TOKENIZER}, so it takes only token ids; transformers writes one with \
                 AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER), or copy in that of a model with the \
                 same vocabulary"
            );
        }
        if self.has_tokenizer() { Tokenizer::load(&self.raw).map(Some) } else { Ok(None) }
    }
}
