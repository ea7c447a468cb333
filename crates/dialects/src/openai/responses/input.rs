//! Turns a request's instructions and input items into chat messages.

use baton_request::{ApiError, Charge, limits, require};
use serde_json::{Value, json};

use super::custom_input;
use super::tools::{ToolList, flat_name};

/// The message or call that an item becomes takes up to this much more than the item.
const CONVERTED_ITEM_BYTES: usize = 2 << 10;

#[derive(Default)]
pub struct Transcript {
    pub messages: Vec<Value>,
    /// For each message, the input item that began it.
    pub origins: Vec<Option<u32>>,
    /// The item that is being read.
    item: Option<u32>,
    /// Whether the item before it was the assistant's text.
    follows_text: bool,
}

/// Tools that an item declares are added to `tools`.
pub fn read_input(
    instructions: Option<String>,
    input: Value,
    tools: &mut ToolList,
    memory: &Charge,
) -> Result<Transcript, ApiError> {
    let mut transcript = Transcript::default();
    if let Some(instructions) = instructions.filter(|text| !text.is_empty()) {
        transcript.push("system", instructions.into())?;
    }
    match input {
        Value::String(_) => {
            transcript.push("user", input)?;
        }
        Value::Array(items) => {
            memory.add(items.len() * CONVERTED_ITEM_BYTES)?;
            for (index, item) in (0..).zip(items) {
                transcript.item = Some(index);
                transcript.read_item(&format!("input[{index}]"), item, tools)?;
            }
        }
        Value::Null => require!(!transcript.messages.is_empty(), "input", "is required"),
        _ => return Err(ApiError::invalid("input", "must be a string or a list of items")),
    }
    Ok(transcript)
}

impl Transcript {
    fn read_item(&mut self, field: &str, mut item: Value, tools: &mut ToolList) -> Result<(), ApiError> {
        require!(item.is_object(), field, "must be an object");
        let follows_text = std::mem::take(&mut self.follows_text);
        let kind = item["type"].take();
        let implied = if item["role"].is_null() && item["id"].is_string() { "item_reference" } else { "message" };
        match kind.as_str().unwrap_or(implied) {
            "message" if item["role"] == "assistant" => {
                let text = joined_text(&format!("{field}.content"), item["content"].take())?;
                // Two messages in a row stay two, as they would in a chat.
                let turn = if follows_text { self.push("assistant", Value::Null)? } else { self.turn()? };
                append(&mut turn["content"], text);
                self.follows_text = true;
            }
            "message" => {
                let role = ["user", "system", "developer"].into_iter().find(|role| item["role"] == *role);
                let reason = "must be `user`, `assistant`, `system` or `developer`";
                let role = role.ok_or_else(|| ApiError::invalid(format!("{field}.role"), reason))?;
                self.push(role, content(&format!("{field}.content"), item["content"].take())?)?;
            }
            "reasoning" => {
                // Another server's encrypted reasoning cannot be read, which leaves its summary.
                let has_content = item["content"].as_array().is_some_and(|parts| !parts.is_empty());
                let key = if has_content { "content" } else { "summary" };
                let text = joined_text(&format!("{field}.{key}"), item[key].take())?;
                if !text.is_empty() {
                    append(&mut self.turn()?["reasoning_content"], text);
                }
            }
            "function_call" => {
                let arguments = string(field, &mut item, "arguments")?;
                self.add_call(field, item, arguments)?;
            }
            "custom_tool_call" => {
                let arguments = custom_input::arguments(&string(field, &mut item, "input")?);
                self.add_call(field, item, arguments)?;
            }
            "function_call_output" | "custom_tool_call_output" => {
                let id = string(field, &mut item, "call_id")?;
                let output = content(&format!("{field}.output"), item["output"].take())?;
                self.push("tool", output)?["tool_call_id"] = id.into();
            }
            "additional_tools" => match item["tools"].take() {
                Value::Array(more) => tools.add(&format!("{field}.tools"), more)?,
                _ => return Err(ApiError::invalid(format!("{field}.tools"), "must be a list")),
            },
            "item_reference" => {
                return Err(ApiError::invalid(field, "Baton stores no items, so send the item in place of its id"));
            }
            other => {
                let reason = "only messages, reasoning, and the calls and outputs of function and custom tools are";
                return Err(ApiError::invalid(format!("{field}.type"), format!("`{other}` is not served; {reason}")));
            }
        }
        Ok(())
    }

    fn push(&mut self, role: &str, content: Value) -> Result<&mut Value, ApiError> {
        let count = self.messages.len();
        require!(count < limits::MESSAGES, "input", "has more than {} messages", limits::MESSAGES);
        self.messages.push(json!({"role": role}));
        self.origins.push(self.item);
        self.messages[count]["content"] = content;
        Ok(&mut self.messages[count])
    }

    /// Gives the message of the assistant's current turn, which gathers its reasoning, its text and its calls.
    fn turn(&mut self) -> Result<&mut Value, ApiError> {
        match self.messages.len().checked_sub(1) {
            Some(last) if self.messages[last]["role"] == "assistant" => Ok(&mut self.messages[last]),
            _ => self.push("assistant", Value::Null),
        }
    }

    fn add_call(&mut self, field: &str, mut item: Value, arguments: String) -> Result<(), ApiError> {
        let (id, name) = (string(field, &mut item, "call_id")?, string(field, &mut item, "name")?);
        let name = flat_name(item["namespace"].as_str(), &name);
        let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
        call["function"]["arguments"] = arguments.into();
        match &mut self.turn()?["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = vec![call].into(),
        }
        Ok(())
    }
}

fn append(place: &mut Value, text: String) {
    match place {
        Value::String(earlier) => *earlier += &text,
        _ => *place = text.into(),
    }
}

fn string(field: &str, object: &mut Value, key: &str) -> Result<String, ApiError> {
    match object.get_mut(key).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        _ => Err(ApiError::invalid(format!("{field}.{key}"), "must be a string")),
    }
}

/// Checks a text or a list of parts. Templates take this API's parts as they are.
fn content(field: &str, content: Value) -> Result<Value, ApiError> {
    require!(content.is_string() || content.is_array(), field, "must be a string or a list of parts");
    for (index, part) in content.as_array().into_iter().flatten().enumerate() {
        let at = |key: &str| format!("{field}[{index}].{key}");
        match part["type"].as_str() {
            Some("input_text" | "output_text" | "text") => {
                require!(part["text"].is_string(), at("text"), "must be a string");
            }
            Some("input_image") => {
                require!(!part["image_url"].is_null(), at("image_url"), "is required, since Baton stores no files");
            }
            Some("input_audio" | "input_video") => {}
            _ => {
                return Err(ApiError::invalid(
                    at("type"),
                    "must be `input_text`, `input_image`, `input_video` or `input_audio`; send a file as text",
                ));
            }
        }
    }
    Ok(content)
}

/// Reads content that can only be text. Parts are joined as they are for a template that takes none.
fn joined_text(field: &str, content: Value) -> Result<String, ApiError> {
    let text = |(index, mut part): (usize, Value)| {
        let key = if part["type"] == "refusal" { "refusal" } else { "text" };
        string(&format!("{field}[{index}]"), &mut part, key)
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(parts.into_iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err(ApiError::invalid(field, "must be a string or a list of parts")),
    }
}
