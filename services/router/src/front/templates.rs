//! Which chat template a model gets: `--chat-template`, else its own.

use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::Context;
use baton_text::{ChatTemplate, TextFiles};
use parking_lot::Mutex;

use crate::cluster::ModelText;

#[derive(Default)]
pub struct Templates {
    replacement: Option<String>,
    /// The replacement with each model's special tokens.
    compiled: Mutex<Vec<(Weak<ModelText>, ChatTemplate)>>,
}

impl Templates {
    pub fn new(replacement: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = replacement else { return Ok(Self::default()) };
        let setting = || format!("--chat-template {}", path.display());
        let source = std::fs::read_to_string(path).with_context(setting)?;
        let source = source.trim_start_matches('\u{feff}');
        ChatTemplate::from_source(source, &TextFiles::default()).with_context(setting)?;
        Ok(Self { replacement: Some(source.to_owned()), ..Self::default() })
    }

    pub fn of(&self, text: &Arc<ModelText>) -> baton_text::Result<Option<ChatTemplate>> {
        let Some(source) = &self.replacement else { return text.template.clone() };
        let mut compiled = self.compiled.lock();
        if let Some((_, template)) = compiled.iter().find(|(model, _)| model.as_ptr() == Arc::as_ptr(text)) {
            return Ok(Some(template.clone()));
        }
        let template = ChatTemplate::from_source(source, &text.files)?;
        compiled.retain(|(model, _)| model.strong_count() > 0);
        compiled.push((Arc::downgrade(text), template.clone()));
        Ok(Some(template))
    }
}
