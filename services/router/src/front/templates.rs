//! Which chat template a model gets: `--model-chat-template`, else `--chat-template`, else its own.

use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::Context;
use baton_text::{ChatTemplate, TextFiles};
use parking_lot::Mutex;

use super::args::{ForModel, FrontArgs};
use crate::cluster::ModelText;

pub struct Templates {
    for_all: Option<String>,
    for_one: Vec<ForModel<String>>,
    compiled: Mutex<Vec<Compiled>>,
}

/// A replacement with one model's special tokens.
struct Compiled {
    text: Weak<ModelText>,
    /// The model's name, if it got the template that is for all.
    shared_by: Option<String>,
    template: ChatTemplate,
}

fn read(flag: &str, path: &Path) -> anyhow::Result<String> {
    let setting = || format!("{flag} {}", path.display());
    let source = std::fs::read_to_string(path).with_context(setting)?;
    let source = source.trim_start_matches('\u{feff}');
    ChatTemplate::from_source(source, &TextFiles::default()).with_context(setting)?;
    Ok(source.to_owned())
}

impl Templates {
    pub fn new(args: &FrontArgs) -> anyhow::Result<Self> {
        let for_one = args.model_chat_template.iter().map(|ForModel { model, value }| {
            Ok(ForModel { model: model.clone(), value: read("--model-chat-template", value)? })
        });
        Ok(Self {
            for_all: args.chat_template.as_ref().map(|path| read("--chat-template", path)).transpose()?,
            for_one: for_one.collect::<anyhow::Result<_>>()?,
            compiled: Mutex::default(),
        })
    }

    pub fn of(&self, model: &str, text: &Arc<ModelText>) -> baton_text::Result<Option<ChatTemplate>> {
        let own = ForModel::find(&self.for_one, model);
        let Some(source) = own.or(self.for_all.as_ref()) else { return text.template.clone() };
        let mut compiled = self.compiled.lock();
        if let Some(known) = compiled.iter().find(|known| known.text.as_ptr() == Arc::as_ptr(text)) {
            return Ok(Some(known.template.clone()));
        }
        let template = ChatTemplate::from_source(source, &text.files)?;
        compiled.retain(|known| known.text.strong_count() > 0);
        let other = compiled.iter().filter_map(|known| known.shared_by.as_ref()).find(|other| *other != model);
        if let (None, Some(other)) = (own, other) {
            tracing::warn!("--chat-template applies to both {other} and {model}; --model-chat-template names one");
        }
        let shared_by = own.is_none().then(|| model.to_owned());
        compiled.push(Compiled { text: Arc::downgrade(text), shared_by, template: template.clone() });
        Ok(Some(template))
    }
}
