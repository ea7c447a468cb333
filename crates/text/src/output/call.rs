//! Reads one tool call as it streams. The arguments pass through as the model wrote them.

use super::{Delta, emit};

/// The longest head of a Mistral call, which is `name[CALL_ID]id[ARGS]`.
const MAX_HEAD_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CallProgress {
    More,
    Done,
    /// The character cannot be part of a call, and was not taken.
    Broken,
}

pub(super) struct CallParser {
    index: usize,
    /// Whether a mark came before the call. Without one, an object with a name but no arguments is an ordinary JSON
    /// answer.
    marked: bool,
    state: CallState,
    name: Option<String>,
    /// The arguments that have not been sent yet. This is `None` until they begin.
    arguments: Option<String>,
    announced: bool,
}

enum CallState {
    /// Mistral's name, written before the arguments and outside JSON.
    Head(String),
    BeforeKey,
    Key(JsonScanner),
    Colon(CallField),
    Value(CallField, JsonScanner),
    AfterValue,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum CallField {
    Name,
    Arguments,
    /// Arguments that follow a head, and so end the call.
    BareArguments,
    Other,
}

impl CallParser {
    /// Starts after the opening brace of `{"name": …, "arguments": …}`, where a mark has said that a call follows.
    pub fn marked(index: usize) -> Self {
        Self { index, marked: true, state: CallState::BeforeKey, name: None, arguments: None, announced: false }
    }

    /// Starts after an opening brace that had no mark before it.
    pub fn unmarked(index: usize) -> Self {
        Self { marked: false, ..Self::marked(index) }
    }

    /// Starts before the name in `name[ARGS]{…}`.
    pub fn headed(index: usize) -> Self {
        Self { state: CallState::Head(String::new()), ..Self::marked(index) }
    }

    pub fn name(&self) -> Option<&String> {
        self.name.as_ref()
    }

    /// Whether the call's first delta has been given. Until then, the text may still turn out to be content.
    pub fn is_announced(&self) -> bool {
        self.announced
    }

    pub fn push(&mut self, c: char, deltas: &mut Vec<Delta>) -> CallProgress {
        let progress = self.read(c);
        if progress == CallProgress::Done && self.marked {
            self.arguments.get_or_insert_with(|| "{}".into());
        }
        if let (Some(name), Some(arguments)) = (&self.name, &mut self.arguments) {
            if !std::mem::replace(&mut self.announced, true) {
                deltas.push(Delta::ToolCall { index: self.index, name: name.clone() });
            }
            emit(deltas, Delta::ToolArguments { index: self.index, text: std::mem::take(arguments) });
        }
        progress
    }

    fn read(&mut self, c: char) -> CallProgress {
        match (&mut self.state, c) {
            (CallState::Head(head), '{') => {
                let name = head.split('[').next().unwrap_or_default().trim_end();
                if name.is_empty() || name.contains(char::is_whitespace) {
                    return CallProgress::Broken;
                }
                self.name = Some(name.into());
                self.state = CallState::Value(CallField::BareArguments, JsonScanner::default());
                return self.read(c);
            }
            (CallState::Head(head), _) if head.len() < MAX_HEAD_BYTES => head.push(c),
            (CallState::Key(key), _) => {
                if key.push(c) == CallProgress::Done {
                    self.state = CallState::Colon(match key.string().as_deref() {
                        Some("name") if self.name.is_none() => CallField::Name,
                        Some("arguments" | "parameters") if self.arguments.is_none() => CallField::Arguments,
                        _ => CallField::Other,
                    });
                }
            }
            (CallState::Value(..), _) => return self.read_value(c),
            (CallState::Head(_), _) => return CallProgress::Broken,
            (_, _) if c.is_whitespace() => {}
            (CallState::BeforeKey, '"') => {
                self.state = CallState::Key(JsonScanner::default());
                return self.read(c);
            }
            (CallState::Colon(field), ':') => self.state = CallState::Value(*field, JsonScanner::default()),
            (CallState::AfterValue, ',') => self.state = CallState::BeforeKey,
            (CallState::BeforeKey | CallState::AfterValue, '}') => return CallProgress::Done,
            _ => return CallProgress::Broken,
        }
        CallProgress::More
    }

    fn read_value(&mut self, c: char) -> CallProgress {
        let CallState::Value(field, value) = &mut self.state else { return CallProgress::Broken };
        let (field, progress) = (*field, value.push(c));
        let is_arguments = matches!(field, CallField::Arguments | CallField::BareArguments);
        if is_arguments && value.is_container() {
            let arguments = self.arguments.get_or_insert_default();
            if progress != CallProgress::Broken {
                arguments.push(c);
            }
        } else if progress != CallProgress::More && is_arguments {
            // Some models quote their arguments, or write null for none.
            let quoted = value.string().filter(|text| !text.is_empty());
            self.arguments = quoted.or_else(|| (self.marked || value.text == "null").then(|| "{}".into()));
        } else if progress != CallProgress::More && field == CallField::Name {
            self.name = value.string().filter(|name| !name.is_empty());
        }
        match progress {
            CallProgress::More => CallProgress::More,
            _ if field == CallField::BareArguments => progress,
            CallProgress::Broken if value.is_container() || value.text.is_empty() => CallProgress::Broken,
            _ => {
                self.state = CallState::AfterValue;
                // Only the character after a number or a literal shows that it has ended.
                if progress == CallProgress::Broken { self.read(c) } else { CallProgress::More }
            }
        }
    }
}

/// Finds the end of one JSON value, without judging what is inside.
#[derive(Default)]
struct JsonScanner {
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonScanner {
    fn push(&mut self, c: char) -> CallProgress {
        let mut closes = false;
        match c {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' if self.in_string => (self.in_string, closes) = (false, true),
            _ if self.in_string => {}
            _ if self.text.is_empty() && c.is_whitespace() => return CallProgress::More,
            '"' if self.depth > 0 || self.text.is_empty() => self.in_string = true,
            '{' | '[' if self.depth > 0 || self.text.is_empty() => self.depth += 1,
            '}' | ']' if self.depth > 0 => (self.depth, closes) = (self.depth - 1, true),
            // A closing tag ends arguments that lack a brace.
            '<' => return CallProgress::Broken,
            _ if self.depth > 0 || c.is_ascii_alphanumeric() || "+-.".contains(c) => {}
            _ => return CallProgress::Broken,
        }
        self.text.push(c);
        if closes && self.depth == 0 { CallProgress::Done } else { CallProgress::More }
    }

    fn is_container(&self) -> bool {
        self.text.starts_with(['{', '['])
    }

    fn string(&self) -> Option<String> {
        serde_json::from_str(&self.text).ok()
    }
}
