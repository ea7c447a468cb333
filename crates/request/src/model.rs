//! A model as requests see it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use baton_text::{Formats, TextFiles, Tokenizer};

/// The model's text files, as a worker sent them, and what is built from them.
pub struct ModelText {
    /// No other in this process ever has it.
    pub id: u64,
    pub files: TextFiles,
    /// `None` for a model that takes only token ids.
    pub tokenizer: Option<Tokenizer>,
    /// Those of its own template.
    pub formats: Formats,
    /// Whether a chat has shown if the template leaves out tools.
    pub tools_checked: AtomicBool,
}

impl ModelText {
    pub fn new(files: TextFiles) -> baton_text::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            tokenizer: files.has_tokenizer().then(|| files.tokenizer()).transpose()?,
            formats: Formats::of_model(&files),
            files,
            tools_checked: AtomicBool::new(false),
        })
    }
}
