//! Keeps system and developer messages where they stand in a chat, even if the template has no place for them there.
//!
//! Agents add such messages as they go. Moving one to the top would change the prompt's start, and so lose its cache.

use serde_json::{Value, json};

const SEPARATOR: &str = "\n\n";

/// Which roles a template shows in their place, after the first message.
#[derive(Clone, Copy)]
pub(super) struct LateRoles {
    system: bool,
    developer: bool,
}

impl LateRoles {
    /// `render` gives nothing for messages that the template refuses.
    pub fn probe(render: impl Fn(&[Value]) -> Option<String>) -> Self {
        let shows_in_order = |roles: &[&str]| {
            let marks: Vec<_> = (0..roles.len()).map(|index| format!("zq{index}probe")).collect();
            let messages = roles.iter().zip(&marks).map(|(role, mark)| json!({"role": role, "content": mark}));
            let Some(text) = render(&Vec::from_iter(messages)) else { return false };
            marks.iter().try_fold(text.as_str(), |rest, mark| Some(rest.split_once(mark.as_str())?.1)).is_some()
        };
        // If even a plain chat fails, the probe tells nothing, and the template gets what was sent.
        let is_unknown = !shows_in_order(&["user", "assistant", "user"]);
        let shows = |role| is_unknown || shows_in_order(&["user", "assistant", role, "user"]);
        Self { system: shows("system"), developer: shows("developer") }
    }
}

fn is_instruction(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

pub(super) fn has_late(messages: &[Value]) -> bool {
    messages.iter().skip(1).any(is_instruction)
}

/// Joins each instruction that the template cannot show to the message before it. After the assistant's, it starts the
/// user's next message instead. No user message is added after a tool's, since that would break the order of roles that
/// some templates demand, and make others drop the reasoning of earlier turns.
pub(super) fn keep_in_place(messages: Vec<Value>, roles: LateRoles) -> Vec<Value> {
    let mut kept: Vec<Value> = Vec::with_capacity(messages.len());
    let mut awaits_user = false;
    for mut message in messages {
        let is_late = !kept.is_empty() && is_instruction(&message);
        if is_late && !(roles.developer && message["role"] == "developer") {
            message["role"] = json!("system");
        }
        let lacks_place = is_late && message["role"] == "system" && !roles.system;
        let is_joined = lacks_place || awaits_user && message["role"] == "user";
        match kept.last_mut() {
            Some(last) if is_joined && last["role"] != "assistant" => {
                append(&mut last["content"], message["content"].take());
                awaits_user &= lacks_place;
            }
            _ => {
                if lacks_place {
                    message["role"] = json!("user");
                }
                awaits_user = lacks_place;
                kept.push(message);
            }
        }
    }
    kept
}

/// Each content is a string or a list of parts. Texts that meet become one, since some templates read only one part.
fn append(content: &mut Value, more: Value) {
    let into_parts = |content: Value| match content {
        Value::Array(parts) => parts,
        text => vec![json!({"type": "text", "text": text})],
    };
    if let (Value::String(text), Some(more)) = (&mut *content, more.as_str()) {
        return text.extend([SEPARATOR, more]);
    }
    let (mut parts, mut more) = (into_parts(content.take()), into_parts(more).into_iter().peekable());
    if let Some(Value::String(text)) = parts.last_mut().and_then(|part| part.get_mut("text"))
        && let Some(first) = more.next_if(|part| part["text"].is_string())
    {
        text.extend([SEPARATOR, first["text"].as_str().unwrap_or_default()]);
    }
    parts.extend(more);
    *content = parts.into();
}
