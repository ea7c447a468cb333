//! Reads the `response_template` of a tokenizer's configuration.

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::anchor::Anchor;
use super::content::{ContentKind, ContentParser};
use crate::files::TOKENIZER_CONFIG;
use crate::{Error, RawFiles, Result};

const KEYS: [&str; 5] = ["version", "defaults", "fields", "start_anchor", "start_anchor_pattern"];
const FIELD_KEYS: [&str; 11] = [
    "open",
    "open_pattern",
    "close",
    "close_pattern",
    "content",
    "content_args",
    "repeats",
    "join",
    "optional",
    "transform",
    "transform_each",
];
const MAX_FIELDS: usize = 16;
/// The start of the answer is looked for in this much of the prompt's end.
const MAX_PREFIX_BYTES: usize = 16 << 10;

pub struct ResponseTemplate {
    start: Anchor,
    /// These are in the order of their names, which decides between equal matches.
    pub(super) fields: Vec<ResponseField>,
    /// The settings that have no effect here, in words.
    pub(crate) ignored: Vec<String>,
}

pub(super) struct ResponseField {
    pub role: FieldRole,
    /// The one field without this takes all the text that is outside other regions.
    pub open: Option<Anchor>,
    pub close: Option<Anchor>,
    pub parser: ContentParser,
    /// What comes between the texts of two of its regions.
    pub join: String,
    pub transform: Option<Value>,
    pub transforms_each: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldRole {
    Content,
    Reasoning,
    Calls,
    /// A chat's reply has no place for it.
    Other,
}

/// A template, with the part of the answer that the prompt has already written. It is cheap to clone.
#[derive(Clone)]
pub struct ResponseStart {
    pub(super) template: Arc<ResponseTemplate>,
    pub(super) prefix: Arc<str>,
}

impl ResponseStart {
    /// The most that an `Output` holds because of it, before the answer's first token.
    pub fn bytes_for_each_choice(&self) -> usize {
        2 * self.prefix.len()
    }
}

impl fmt::Debug for ResponseStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseStart").finish_non_exhaustive()
    }
}

fn check_keys(settings: &Value, known: &[&str]) -> std::result::Result<(), String> {
    let mut keys = settings.as_object().ok_or("it must be an object")?.keys();
    keys.find(|key| !known.contains(&key.as_str())).map_or(Ok(()), |key| Err(format!("`{key}` is unknown")))
}

impl ResponseTemplate {
    /// The model's template, if it has one.
    pub fn of_model(files: &RawFiles) -> Result<Option<Self>> {
        let config = files.json(TOKENIZER_CONFIG)?;
        let template = Some(&config["response_template"]).filter(|settings| !settings.is_null()).map(Self::read);
        template.transpose().map_err(|reason| Error::file(TOKENIZER_CONFIG, format!("`response_template`: {reason}")))
    }

    fn read(settings: &Value) -> std::result::Result<Self, String> {
        check_keys(settings, &KEYS)?;
        if let Some(version) = settings.get("version").filter(|version| **version != 1) {
            return Err(format!("its `version` is {version}, and only 1 is read"));
        }
        let mut given: Vec<_> = settings["fields"].as_object().into_iter().flatten().collect();
        if given.is_empty() || given.len() > MAX_FIELDS {
            return Err(format!("`fields` must have from 1 to {MAX_FIELDS} entries"));
        }
        given.sort_by_key(|(name, _)| *name);
        let (mut fields, mut ignored) = (Vec::new(), Vec::new());
        for (name, field) in given {
            let read = ResponseField::read(name, field).map_err(|reason| format!("field `{name}`: {reason}"))?;
            if read.role == FieldRole::Other {
                ignored.push(format!("the field `{name}` is left out of replies"));
            } else if field["optional"] == false {
                ignored.push(format!("the field `{name}` is not required, despite `optional`"));
            }
            fields.push(read);
        }
        for (name, default) in settings["defaults"].as_object().into_iter().flatten() {
            if name != "role"
                && !default.is_null()
                && default != ""
                && default.as_array().is_none_or(|it| !it.is_empty())
            {
                ignored.push(format!("the default of `{name}` is left out of replies"));
            }
        }
        if fields.iter().filter(|field| field.open.is_none()).count() > 1 {
            return Err("only one field may lack `open` and `open_pattern`".into());
        }
        let start = Anchor::read(settings, "start_anchor")?.ok_or("it has no `start_anchor`")?;
        Ok(Self { start, fields, ignored })
    }

    pub fn has_calls(&self) -> bool {
        self.fields.iter().any(|field| field.role == FieldRole::Calls)
    }

    pub fn has_reasoning(&self) -> bool {
        self.fields.iter().any(|field| field.role == FieldRole::Reasoning)
    }

    /// Where the answer to a rendered `prompt` starts.
    pub fn after(self: &Arc<Self>, prompt: &str) -> ResponseStart {
        let end = &prompt[prompt.floor_char_boundary(prompt.len().saturating_sub(MAX_PREFIX_BYTES))..];
        let prefix = self.start.regex.find_iter(end).last().and_then(|found| end.get(found.end()..));
        ResponseStart { template: self.clone(), prefix: prefix.unwrap_or_default().into() }
    }
}

impl ResponseField {
    fn read(name: &str, settings: &Value) -> std::result::Result<Self, String> {
        check_keys(settings, &FIELD_KEYS)?;
        let role = match name {
            "content" => FieldRole::Content,
            "reasoning_content" | "reasoning" | "thinking" => FieldRole::Reasoning,
            "tool_calls" => FieldRole::Calls,
            _ => FieldRole::Other,
        };
        let parser = ContentParser::read(&settings["content"], &settings["content_args"])?;
        let transform = Some(settings["transform"].clone()).filter(|shape| !shape.is_null() && shape != "{content}");
        let is_text = matches!(parser.kind, ContentKind::Text) && transform.is_none();
        if matches!(role, FieldRole::Content | FieldRole::Reasoning) && !is_text {
            return Err("it is streamed, so its `content` must be `text`, with no `transform`".into());
        }
        Ok(Self {
            role,
            open: Anchor::read(settings, "open")?,
            close: Anchor::read(settings, "close")?,
            parser,
            join: settings["join"].as_str().unwrap_or("\n").into(),
            transform,
            transforms_each: settings["transform_each"] == true,
        })
    }
}
