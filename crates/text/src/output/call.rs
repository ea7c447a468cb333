//! Reads one tool call as it streams. The arguments pass through as the model wrote them.

use super::{Delta, emit};

/// A bound on Mistral's `name[CALL_ID]id[ARGS]`.
const MAX_HEAD_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    More,
    Done,
    /// The character cannot be part of a call, and was not taken.
    Broken,
}

pub(super) struct Call {
    index: usize,
    /// With no mark before it, an object with a name but no arguments is an ordinary JSON answer.
    marked: bool,
    state: State,
    name: Option<String>,
    /// Arguments not yet sent; `None` until they begin.
    arguments: Option<String>,
    announced: bool,
}

enum State {
    /// Mistral's name, written before the arguments and outside JSON.
    Head(String),
    BeforeKey,
    Key(Json),
    Colon(Field),
    Value(Field, Json),
    AfterValue,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Field {
    Name,
    Arguments,
    /// Arguments that follow a head, and so end the call.
    BareArguments,
    Other,
}

impl Call {
    /// After the opening brace of `{"name": …, "arguments": …}`.
    pub fn object(index: usize, marked: bool) -> Self {
        Self { index, marked, state: State::BeforeKey, name: None, arguments: None, announced: false }
    }

    /// Before the name in `name[ARGS]{…}`.
    pub fn headed(index: usize) -> Self {
        Self { state: State::Head(String::new()), ..Self::object(index, true) }
    }

    pub fn name(&self) -> Option<&String> {
        self.name.as_ref()
    }

    /// Until then, the text may still turn out to be content.
    pub fn is_announced(&self) -> bool {
        self.announced
    }

    pub fn push(&mut self, c: char, deltas: &mut Vec<Delta>) -> Progress {
        let progress = self.read(c);
        if progress == Progress::Done && self.marked {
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

    fn read(&mut self, c: char) -> Progress {
        match (&mut self.state, c) {
            (State::Head(head), '{') => {
                let name = head.split('[').next().unwrap_or_default().trim_end();
                if name.is_empty() || name.contains(char::is_whitespace) {
                    return Progress::Broken;
                }
                self.name = Some(name.into());
                self.state = State::Value(Field::BareArguments, Json::default());
                return self.read(c);
            }
            (State::Head(head), _) if head.len() < MAX_HEAD_BYTES => head.push(c),
            (State::Key(key), _) => {
                if key.push(c) == Progress::Done {
                    self.state = State::Colon(match key.string().as_deref() {
                        Some("name") if self.name.is_none() => Field::Name,
                        Some("arguments" | "parameters") if self.arguments.is_none() => Field::Arguments,
                        _ => Field::Other,
                    });
                }
            }
            (State::Value(..), _) => return self.read_value(c),
            (State::Head(_), _) => return Progress::Broken,
            (_, _) if c.is_whitespace() => {}
            (State::BeforeKey, '"') => {
                self.state = State::Key(Json::default());
                return self.read(c);
            }
            (State::Colon(field), ':') => self.state = State::Value(*field, Json::default()),
            (State::AfterValue, ',') => self.state = State::BeforeKey,
            (State::BeforeKey | State::AfterValue, '}') => return Progress::Done,
            _ => return Progress::Broken,
        }
        Progress::More
    }

    fn read_value(&mut self, c: char) -> Progress {
        let State::Value(field, value) = &mut self.state else { return Progress::Broken };
        let (field, progress) = (*field, value.push(c));
        let is_arguments = matches!(field, Field::Arguments | Field::BareArguments);
        if is_arguments && value.is_container() {
            self.arguments.get_or_insert_default().extend((progress != Progress::Broken).then_some(c));
        } else if progress != Progress::More && is_arguments {
            // Some models quote their arguments, or write null for none.
            let quoted = value.string().filter(|text| !text.is_empty());
            self.arguments = quoted.or_else(|| (self.marked || value.text == "null").then(|| "{}".into()));
        } else if progress != Progress::More && field == Field::Name {
            self.name = value.string().filter(|name| !name.is_empty());
        }
        match progress {
            Progress::More => Progress::More,
            _ if field == Field::BareArguments => progress,
            Progress::Broken if value.is_container() || value.text.is_empty() => Progress::Broken,
            _ => {
                self.state = State::AfterValue;
                // Only the character after a number or a literal shows that it has ended.
                if progress == Progress::Broken { self.read(c) } else { Progress::More }
            }
        }
    }
}

/// Finds the end of one JSON value, without judging what is inside.
#[derive(Default)]
struct Json {
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Json {
    fn push(&mut self, c: char) -> Progress {
        let mut closes = false;
        match c {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' if self.in_string => (self.in_string, closes) = (false, true),
            _ if self.in_string => {}
            _ if self.text.is_empty() && c.is_whitespace() => return Progress::More,
            '"' if self.depth > 0 || self.text.is_empty() => self.in_string = true,
            '{' | '[' if self.depth > 0 || self.text.is_empty() => self.depth += 1,
            '}' | ']' if self.depth > 0 => (self.depth, closes) = (self.depth - 1, true),
            // A closing tag ends arguments that lack a brace.
            '<' => return Progress::Broken,
            _ if self.depth > 0 || c.is_ascii_alphanumeric() || "+-.".contains(c) => {}
            _ => return Progress::Broken,
        }
        self.text.push(c);
        if closes && self.depth == 0 { Progress::Done } else { Progress::More }
    }

    fn is_container(&self) -> bool {
        self.text.starts_with(['{', '['])
    }

    fn string(&self) -> Option<String> {
        serde_json::from_str(&self.text).ok()
    }
}
