//! Puts the reasoning and the calls of earlier turns, and the tools, where a template will find them.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::formats::Formats;
use crate::output::calls::spell;
use crate::output::calls::syntax::{ArgumentSyntax, CallSyntax};
use crate::{ReasoningFormat, ToolFormat};

/// `messages` have been normalized for the template with this `source`.
pub(super) fn adapt(messages: &mut Vec<Value>, tools: &[Value], source: &str, formats: Formats) {
    if !source.contains("reasoning_content") {
        let takes_parts = formats.reasoning == Some(ReasoningFormat::Mistral) && source.contains("'thinking'");
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            rename_reasoning(message, takes_parts, formats);
        }
    }
    match formats.tools {
        Some(ToolFormat::Kimi) => number_calls(messages),
        Some(format) if !source.contains("tool_calls") => {
            messages.iter_mut().for_each(|message| write_calls(message, format.syntax()));
        }
        _ => {}
    }
    if formats.tools == Some(ToolFormat::Phi) && source.contains("message['tools']") && !tools.is_empty() {
        put_tools_in_system_message(messages, tools);
    }
}

fn rename_reasoning(message: &mut Value, takes_parts: bool, formats: Formats) {
    let Some(reasoning) = message.get("reasoning_content").filter(|it| it.as_str().is_some_and(|it| !it.is_empty()))
    else {
        return;
    };
    let reasoning = reasoning.clone();
    let has_content = !message["content"].is_null() && message["content"] != "";
    if takes_parts {
        let mut parts = vec![json!({"type": "thinking", "thinking": reasoning})];
        match message["content"].take() {
            Value::Array(given) => parts.extend(given),
            text if has_content => parts.push(json!({"type": "text", "text": text})),
            _ => {}
        }
        message["content"] = parts.into();
        return;
    }
    // gpt-oss's template shows the content beside a call as reasoning, and refuses to be given both.
    if formats.reasoning == Some(ReasoningFormat::Harmony) && has_content && message["tool_calls"].is_array() {
        return;
    }
    for name in ["reasoning", "thinking"] {
        if message[name].is_null() {
            message[name] = reasoning.clone();
        }
    }
}

/// Kimi's templates show a call by its id alone, which the model expects to be `functions.NAME:NUMBER`.
fn number_calls(messages: &mut [Value]) {
    let (mut ids, mut count) = (HashMap::new(), 0);
    for message in messages {
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let id =
                Value::from(format!("functions.{}:{count}", call["function"]["name"].as_str().unwrap_or_default()));
            ids.insert(std::mem::replace(&mut call["id"], id.clone()), id);
            count += 1;
        }
        if let Some(id) = message.get("tool_call_id").and_then(|given| ids.get(given)) {
            message["tool_call_id"] = id.clone();
        }
    }
}

/// Some templates teach a format and then show only a message's content, where they expect the calls to be.
fn write_calls(message: &mut Value, syntax: &CallSyntax) {
    let Some(calls) = message["tool_calls"].as_array() else { return };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls = functions.map(|function| (function["name"].as_str().unwrap_or_default(), &function["arguments"]));
    let Some(text) = spell::calls(syntax, calls) else { return };
    match &mut message["content"] {
        Value::Array(parts) => parts.push(json!({"type": "text", "text": text})),
        Value::String(content) if !content.is_empty() => *content += &format!("\n{text}"),
        content => *content = text.into(),
    }
}

/// Phi-4-mini's template takes the tools as JSON text, in a field of the system message.
fn put_tools_in_system_message(messages: &mut Vec<Value>, tools: &[Value]) {
    if messages[0]["role"] != "system" {
        messages.insert(0, json!({"role": "system", "content": "You are a helpful assistant with some tools."}));
    }
    if messages[0]["tools"].is_null() {
        let functions = tools.iter().map(|tool| tool["function"].clone()).collect();
        messages[0]["tools"] = spell::value(ArgumentSyntax::Json, &functions).into();
    }
}
