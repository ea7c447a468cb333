//! A model as requests see it: its limits, its tokenizer and its text files.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use baton_media::{MediaKind, Processor, VideoProcessor};
use baton_protocol::{ModelInfo, ThinkingAutomaton};
use baton_text::{Formats, ReasoningFormat, ResponseTemplate, TextFiles, Tokenizer};
use parking_lot::Mutex;

use crate::error::ApiError;

/// A base model or one of its adapters, as it was served when a request named it.
pub struct ResolvedModel {
    /// What clients call it: the adapter's name, or else the base model's served name.
    pub name: String,
    pub is_adapter: bool,
    /// Describes the base model, even for an adapter.
    pub info: ModelInfo,
    /// Identifies the weights, an adapter's included.
    pub weights_version: String,
    /// The name of the version that was chosen for the request. All the other fields describe that version.
    pub version: Arc<str>,
    /// The base model's other names.
    pub base_aliases: Vec<String>,
    /// The longest prompt plus answer that both the context and a decode worker's pages can hold.
    pub max_length: u32,
    pub text: Arc<ModelText>,
    /// `None` if the model is served with token ids only, whether by its nature or under `--tokens-only`.
    pub tokenizer: Option<Tokenizer>,
    /// Whatever the cluster needs to find this model's workers again when a job is submitted.
    pub handle: Box<dyn Any + Send + Sync>,
}

impl ResolvedModel {
    /// Returns the tokenizer, or an error that blames `field` for needing one.
    pub fn tokenizer_for(&self, field: &str) -> Result<&Tokenizer, ApiError> {
        let missing = || ApiError::invalid(field, "needs a tokenizer, and this model is served with token ids only");
        self.tokenizer.as_ref().ok_or_else(missing)
    }

    /// Gives the token that stands for one image, video or clip of audio in a prompt, if the model takes such.
    pub fn media_token(&self, kind: MediaKind) -> Option<u32> {
        let file = |name: &str| self.text.files.get(name);
        if kind == MediaKind::Video {
            return VideoProcessor::from_files(file).ok()??.marker_token();
        }
        let processor = Processor::from_files(file).ok()??;
        processor.takes(kind).then(|| processor.placeholder())
    }
}

/// The model's text files, as a worker sent them, and what is built from them.
pub struct ModelText {
    /// Is unique within this process. The sandbox's children know the model by it.
    pub id: u64,
    pub files: TextFiles,
    /// `None` for a model that takes only token ids.
    pub tokenizer: Option<Tokenizer>,
    /// How the model's own template marks reasoning and tool calls.
    pub formats: Formats,
    /// `None` also if it cannot be honoured, of which the worker has warned.
    pub response_template: Option<Arc<ResponseTemplate>>,
    /// Set once a chat has shown whether the template ignores `tools`, so that this is checked and warned of once.
    pub tools_checked: AtomicBool,
    /// Each is made when the first thinking budget needs it.
    pub(crate) thinking_automata: Mutex<HashMap<ReasoningFormat, Arc<ThinkingAutomaton>>>,
}

impl ModelText {
    pub fn new(files: TextFiles) -> baton_text::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            tokenizer: if files.has_tokenizer() { Some(files.tokenizer()?) } else { None },
            formats: Formats::of_model(&files),
            response_template: ResponseTemplate::of_model(&files).ok().flatten().map(Arc::new),
            files,
            tools_checked: AtomicBool::new(false),
            thinking_automata: Mutex::default(),
        })
    }
}
