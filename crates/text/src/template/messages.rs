//! Checks OpenAI messages and puts them in the shape that a template expects.

use serde_json::{Map, Value, json};

use super::media::{ChatMedia, MediaSupport};
use crate::output::calls::spell;
use crate::output::calls::syntax::ArgumentSyntax;
use crate::{Error, Result};

/// How the arguments of earlier tool calls reach the template.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ArgumentForm {
    Parsed,
    Text,
    /// This is like `Parsed`, but arguments that were cut short and are no object become an empty one.
    Objects,
}

/// The forms of message that a template can read.
pub(super) struct TemplateSupport {
    strings: bool,
    parts: bool,
    /// Whether the template tests for null content itself. Any other would print `None`, or fail.
    null_content: bool,
    developer_role: bool,
    media: MediaSupport,
}

fn invalid(field: impl ToString, reason: &str) -> Error {
    Error::Message { field: field.to_string(), reason: reason.into() }
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

impl TemplateSupport {
    /// Renders one message each way, and sees which comes out as plain text.
    pub fn probe(source: &str, video_token: bool, render: impl Fn(Value) -> Option<String>) -> Self {
        const PROBE: &str = "zq7probe";
        let shows = |content: Value| {
            render(json!([{"role": "user", "content": content}]))
                .is_some_and(|text| text.split(PROBE).nth(1).is_some_and(|after| !after.starts_with(['\'', '"'])))
        };
        let parts = shows(json!([text_part(PROBE)]));
        Self {
            strings: !parts || shows(json!(PROBE)),
            parts,
            null_content: source.contains("content'] is none") || source.contains("content is none"),
            developer_role: source.contains("developer"),
            // A template for transcribing shows a user's audio and none of their text.
            media: MediaSupport { images: parts, video_token: parts && video_token, audio: source.contains("audio") },
        }
    }

    /// Returns the messages and their media.
    pub fn normalize(&self, messages: &[Value], arguments: ArgumentForm) -> Result<(Vec<Value>, ChatMedia)> {
        if messages.is_empty() {
            return Err(invalid("messages", "must not be empty"));
        }
        let (mut normalized, mut media) = (Vec::with_capacity(messages.len()), ChatMedia::default());
        for (index, message) in messages.iter().enumerate() {
            let field = format!("messages[{index}]");
            let given = message.as_object().ok_or_else(|| invalid(&field, "must be an object"))?;
            let kept = given.iter().filter(|(key, value)| !value.is_null() && *key != "content");
            let mut fields: Map<_, _> = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
            match message["role"].as_str() {
                Some("developer") if !self.developer_role => fields["role"] = json!("system"),
                Some(role) if !role.is_empty() => {}
                _ => return Err(invalid(format!("{field}.role"), "must be a string, such as `user`")),
            }
            if let Some(reasoning) = fields.get("reasoning").cloned() {
                fields.entry("reasoning_content").or_insert(reasoning);
            }
            normalize_calls(&mut fields, arguments, &field)?;
            let content = match &message["content"] {
                Value::Null if message["role"] != "assistant" => Err(invalid(field + ".content", "is required")),
                Value::Null if self.null_content && fields.contains_key("tool_calls") => Ok(Value::Null),
                Value::Null => Ok(self.text("")),
                Value::String(text) => Ok(self.text(text)),
                Value::Array(parts) => self.parts(parts, &field, &mut media),
                _ => Err(invalid(field + ".content", "must be a string or a list of parts")),
            };
            fields.shift_insert(1, "content".into(), content?);
            normalized.push(Value::Object(fields));
        }
        Ok((normalized, media))
    }

    fn text(&self, text: &str) -> Value {
        if self.strings { json!(text) } else { json!([text_part(text)]) }
    }

    fn parts(&self, given: &[Value], message: &str, media: &mut ChatMedia) -> Result<Value> {
        let mut parts = Vec::new();
        for (index, part) in given.iter().enumerate() {
            let invalid = |reason| invalid(format!("{message}.content[{index}]"), reason);
            parts.push(match part["type"].as_str() {
                Some("text" | "input_text" | "output_text" | "refusal") => {
                    let text = part["text"].as_str().or(part["refusal"].as_str());
                    text_part(text.ok_or_else(|| invalid("`text` must be a string"))?)
                }
                _ => match (media.take(part, self.media).map_err(invalid)?, part.as_str()) {
                    (Some(taken), _) => taken,
                    (None, Some(text)) => text_part(text),
                    (None, None) => {
                        return Err(invalid(
                            "`type` must be `text`, `image_url`, `video_url`, `input_audio` or `audio_url`",
                        ));
                    }
                },
            });
        }
        let texts: Option<Vec<&str>> = parts.iter().map(|part| part["text"].as_str()).collect();
        Ok(match texts {
            Some(texts) if !self.parts || texts.len() < 2 => self.text(&texts.join("\n")),
            _ => Value::Array(parts),
        })
    }
}

fn normalize_calls(message: &mut Map<String, Value>, arguments: ArgumentForm, field: &str) -> Result<()> {
    let Some(calls) = message.get_mut("tool_calls") else { return Ok(()) };
    let calls = calls.as_array_mut().ok_or_else(|| invalid(format!("{field}.tool_calls"), "must be a list"))?;
    for (index, call) in calls.iter_mut().enumerate() {
        let function = call.get_mut("function").filter(|function| function["name"].is_string());
        let function =
            function.ok_or_else(|| invalid(format!("{field}.tool_calls[{index}].function.name"), "is required"))?;
        let given = &mut function["arguments"];
        if given.is_null() || given == "" {
            *given = json!("{}");
        }
        match (arguments, given.as_str()) {
            // A call that was cut short is not JSON; it stays text, so that the conversation can go on.
            (ArgumentForm::Parsed, Some(text)) => *given = serde_json::from_str(text).unwrap_or_else(|_| json!(text)),
            (ArgumentForm::Objects, Some(text)) => {
                *given = Value::Object(serde_json::from_str(text).unwrap_or_default())
            }
            // Models space their JSON as Python does, and the same text finds their answer in the cache.
            (ArgumentForm::Text, None) => *given = spell::value(ArgumentSyntax::Json, given).into(),
            _ => {}
        }
    }
    if calls.is_empty() {
        message.shift_remove("tool_calls");
    }
    Ok(())
}

/// The text that `continue_final_message` continues.
pub(super) fn final_text(messages: &mut [Value]) -> Result<&mut String> {
    let text = match messages.last_mut().map(|message| &mut message["content"]) {
        Some(Value::Array(parts)) => parts.iter_mut().rev().find_map(|part| part.get_mut("text")),
        content => content,
    };
    match text {
        Some(Value::String(text)) => Ok(text),
        _ => Err(invalid("continue_final_message", "the last message has no text to continue")),
    }
}
