//! Turns the system prompt and the messages of a request into chat messages, which templates read.

use baton_request::{ApiError, limits, require};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::content::{InputBlock, InputPart, read_blocks};
use super::signature::omitted_reasoning;

/// Claude Code starts its system prompt with this line. It differs between requests, so nothing after it could be
/// cached.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `role` and a `content`")]
pub struct InputMessage {
    role: InputRole,
    /// A text, or a list of content blocks.
    content: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum InputRole {
    User,
    Assistant,
    System,
}

/// Returns the chat messages, and whether the last of them is the start of the answer.
pub fn chat_messages(system: Option<Value>, given: Vec<InputMessage>) -> Result<(Vec<Value>, bool), ApiError> {
    require!(!given.is_empty(), "messages", "must not be empty");
    require!(given.len() <= limits::MESSAGES, "messages", "has more than {} entries", limits::MESSAGES);
    let mut messages = Vec::new();
    if let Some(system) = system {
        messages.extend(system_message(read_blocks(system, "system")?)?);
    }
    let (mut given, mut blocks) = (given.into_iter().enumerate().peekable(), Vec::new());
    while let Some((index, InputMessage { role, content })) = given.next() {
        blocks.extend(read_blocks(content, &format!("messages[{index}].content"))?);
        // In this API, neighbouring messages of one role are one turn.
        if given.peek().is_some_and(|(_, next)| next.role == role) {
            continue;
        }
        match role {
            InputRole::System => messages.extend(system_message(blocks.drain(..))?),
            InputRole::User => add_user_turn(blocks.drain(..), &mut messages)?,
            InputRole::Assistant if given.peek().is_some() => {
                messages.push(AssistantTurn::read(blocks.drain(..))?.into_message());
            }
            InputRole::Assistant => {
                let turn = AssistantTurn::read(blocks.drain(..))?;
                require!(
                    turn.calls.is_empty(),
                    format!("messages[{index}]"),
                    "has a `tool_use` and no result after it"
                );
                if !turn.text.is_empty() {
                    messages.push(turn.into_message());
                    return Ok((messages, true));
                }
            }
        }
    }
    Ok((messages, false))
}

/// The texts are joined here, since some templates read only the first part of a system message.
fn system_message(blocks: impl Iterator<Item = InputBlock>) -> Result<Option<Value>, ApiError> {
    let mut texts = Vec::new();
    for mut block in blocks {
        if block.kind() != "text" {
            return Err(block.misplaced("`text`"));
        }
        let mut text = block.text("text")?;
        if text.starts_with(BILLING_LINE) {
            text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
        }
        texts.extend(Some(text).filter(|text| !text.is_empty()));
    }
    Ok((!texts.is_empty()).then(|| json!({ "role": "system", "content": texts.join("\n") })))
}

/// Adds a message for each tool result, and then one with the rest. That also gets the results' images, which few
/// templates show in a tool's message.
fn add_user_turn(blocks: impl Iterator<Item = InputBlock>, messages: &mut Vec<Value>) -> Result<(), ApiError> {
    let (mut parts, earlier) = (Vec::new(), messages.len());
    for mut block in blocks {
        if block.kind() != "tool_result" {
            block.add_parts(&mut parts)?;
            continue;
        }
        let (id, mut result, mut texts) = (block.text("tool_use_id")?, Vec::new(), Vec::new());
        block.add_inner_parts(&mut result)?;
        for part in result {
            match part {
                InputPart::Text(text) => texts.push(text),
                image => parts.push(image),
            }
        }
        // Templates have no field for a failure, so the text has to tell of it.
        let mark = if block.take("is_error") == true { "Error: " } else { "" };
        messages.push(json!({ "role": "tool", "tool_call_id": id, "content": mark.to_owned() + &texts.join("\n") }));
    }
    if !parts.is_empty() || messages.len() == earlier {
        let content = parts.into_iter().map(InputPart::into_json).collect();
        messages.push(Value::from_iter([("role", json!("user")), ("content", content)]));
    }
    Ok(())
}

/// An earlier answer, gathered as a chat reply would have held it.
#[derive(Default)]
struct AssistantTurn {
    text: String,
    reasoning: String,
    calls: Vec<Value>,
}

impl AssistantTurn {
    fn read(blocks: impl Iterator<Item = InputBlock>) -> Result<Self, ApiError> {
        let mut turn = Self::default();
        for mut block in blocks {
            match block.kind() {
                "text" => turn.text += &block.text("text")?,
                "thinking" => {
                    turn.reasoning += &block.text("thinking")?;
                    turn.reasoning.extend(block.take("signature").as_str().and_then(omitted_reasoning));
                }
                // Only the server that wrote such a block can read it.
                "redacted_thinking" => {}
                "tool_use" => {
                    let (id, name) = (block.text("id")?, block.text("name")?);
                    let mut call = json!({ "id": id, "type": "function", "function": { "name": name } });
                    let input = block.take("input");
                    require!(input.is_object(), format!("{}.input", block.path), "must be an object");
                    call["function"]["arguments"] = input;
                    turn.calls.push(call);
                }
                _ => return Err(block.misplaced("`text`, `thinking` or `tool_use` in an assistant's message")),
            }
        }
        Ok(turn)
    }

    fn into_message(self) -> Value {
        let content = if self.text.is_empty() { Value::Null } else { self.text.into() };
        let mut message = Map::from_iter([("role".to_owned(), json!("assistant")), ("content".to_owned(), content)]);
        if !self.reasoning.is_empty() {
            message.insert("reasoning_content".into(), self.reasoning.into());
        }
        message.insert("tool_calls".into(), self.calls.into());
        message.into()
    }
}
