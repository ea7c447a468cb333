//! The pieces into which an answer is parsed.

/// A piece of an answer. Its text is never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delta {
    Content(String),
    Reasoning(String),
    /// A call begins. Indexes count from 0; the caller makes up its id.
    ToolCall {
        index: usize,
        name: String,
    },
    /// More of that call's arguments, as JSON text.
    ToolArguments {
        index: usize,
        text: String,
    },
}

/// Appends a delta, joining it to the last one if both are of the same kind.
pub(super) fn emit(deltas: &mut Vec<Delta>, delta: Delta) {
    use Delta::{Content, Reasoning, ToolArguments};
    match (deltas.last_mut(), delta) {
        (_, Content(text) | Reasoning(text) | ToolArguments { text, .. }) if text.is_empty() => {}
        (Some(Content(last)), Content(text))
        | (Some(Reasoning(last)), Reasoning(text))
        | (Some(ToolArguments { text: last, .. }), ToolArguments { text, .. }) => last.push_str(&text),
        (_, delta) => deltas.push(delta),
    }
}
