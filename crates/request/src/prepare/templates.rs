//! Decides which chat template a model gets: `--model-chat-template`, or else `--chat-template`, or else its own.

use std::path::Path;
use std::sync::{Arc, Once, OnceLock};

use anyhow::Context;
use baton_text::{ChatTemplate, Formats, TextFiles};

use crate::args::{ForModel, RequestArgs};

pub struct TemplateOverrides {
    for_all: Option<Arc<str>>,
    for_one: Vec<ForModel<Arc<str>>>,
    /// The first model that used `for_all`. A second one is likely a mistake, and gets a warning.
    first_user: OnceLock<String>,
    warned: Once,
}

fn read(flag: &str, path: &Path, has_parser: bool) -> anyhow::Result<Arc<str>> {
    let setting = || format!("{flag} {}", path.display());
    let source = std::fs::read_to_string(path).with_context(setting)?;
    ChatTemplate::check(Some(&source), &TextFiles::default()).with_context(setting)?;
    if let Some(warning) = Formats::warning_of_source(&source).filter(|_| !has_parser) {
        tracing::warn!("{}: {warning}", setting());
    }
    Ok(source.into())
}

impl TemplateOverrides {
    pub fn new(args: &RequestArgs) -> anyhow::Result<Self> {
        let has_parser = args.tool_call_parser.is_some();
        let for_one = args.model_chat_template.iter().map(|ForModel { model, value }| {
            let has_parser = has_parser || ForModel::find(&args.model_tool_call_parser, model).is_some();
            Ok(ForModel { model: model.clone(), value: read("--model-chat-template", value, has_parser)? })
        });
        Ok(Self {
            for_all: args.chat_template.as_ref().map(|path| read("--chat-template", path, has_parser)).transpose()?,
            for_one: for_one.collect::<anyhow::Result<_>>()?,
            first_user: OnceLock::new(),
            warned: Once::new(),
        })
    }

    /// Gives the source of the template that replaces the model's own, if any does.
    pub fn replacement_for(&self, model: &str) -> Option<Arc<str>> {
        if let Some(own) = ForModel::find(&self.for_one, model) {
            return Some(own.clone());
        }
        let source = self.for_all.clone()?;
        let other = self.first_user.get_or_init(|| model.to_owned());
        if other != model {
            self.warned.call_once(|| {
                tracing::warn!("--chat-template applies to both {other} and {model}; --model-chat-template names one");
            });
        }
        Some(source)
    }
}
