//! Reads calls written as `{"name": …, "arguments": …}`. The arguments stream as the model wrote them.

use super::format::ToolFormat;
use super::json::JsonScanner;
use super::reader::{CallProgress, CallReader, FoundCalls};
use crate::output::Delta;

/// The longest head of a Mistral call, which is `name[CALL_ID]id[ARGS]`.
const MAX_HEAD_BYTES: usize = 256;

/// Reads a run of calls, from after its opener.
pub(super) struct EnvelopeCalls {
    format: ToolFormat,
    state: EnvelopeState,
}

enum EnvelopeState {
    Opened {
        marked: bool,
    },
    Call(CallParser),
    /// A call has ended. A separator, another call or the closer may follow, of which this holds the start.
    Between(String),
}

impl EnvelopeCalls {
    pub fn new(format: ToolFormat, marked: bool) -> Self {
        Self { format, state: EnvelopeState::Opened { marked } }
    }

    fn push_call(&mut self, c: char, found: &mut FoundCalls, deltas: &mut Vec<Delta>) -> CallProgress {
        let EnvelopeState::Call(call) = &mut self.state else { return CallProgress::Broken };
        let (had_name, mut json) = (call.name.is_some(), String::new());
        let progress = call.push(c, &mut json);
        if let Some(name) = &call.name {
            if !had_name && !found.allows(name) {
                return CallProgress::Broken;
            }
            if call.arguments.is_some() && !std::mem::replace(&mut call.announced, true) {
                found.begin(name.clone(), deltas);
            }
        }
        if !call.announced {
            return progress;
        }
        found.add_arguments(json, deltas);
        if progress != CallProgress::More {
            self.state = EnvelopeState::Between(String::new());
        }
        if progress == CallProgress::Broken {
            found.held.push(c);
            return self.push(c, found, deltas);
        }
        CallProgress::More
    }
}

impl CallReader for EnvelopeCalls {
    fn push(&mut self, c: char, found: &mut FoundCalls, deltas: &mut Vec<Delta>) -> CallProgress {
        let syntax = self.format.syntax();
        match &mut self.state {
            EnvelopeState::Call(_) => return self.push_call(c, found, deltas),
            EnvelopeState::Opened { .. } if c.is_whitespace() || c == '[' && syntax.first == "[" => {}
            EnvelopeState::Opened { marked } if c == '{' => self.state = EnvelopeState::Call(CallParser::new(*marked)),
            EnvelopeState::Opened { .. } if self.format == ToolFormat::Mistral => {
                self.state = EnvelopeState::Call(CallParser::headed());
                return self.push_call(c, found, deltas);
            }
            EnvelopeState::Opened { .. } => return CallProgress::Broken,
            EnvelopeState::Between(seen) if seen.is_empty() && (c.is_whitespace() || ",;]".contains(c)) => {
                found.held.clear();
            }
            EnvelopeState::Between(seen) if seen.is_empty() && c == '{' => {
                self.state = EnvelopeState::Call(CallParser::new(false));
            }
            EnvelopeState::Between(seen) => {
                seen.push(c);
                if seen == syntax.closer.trim() {
                    seen.clear();
                    found.held.clear();
                } else if !syntax.closer.trim().starts_with(seen.as_str()) {
                    return CallProgress::Broken;
                }
            }
        }
        CallProgress::More
    }

    fn finish(&mut self, found: &mut FoundCalls, _: &mut Vec<Delta>) {
        if let EnvelopeState::Between(_) = self.state {
            found.held.clear();
        }
    }
}

struct CallParser {
    /// Whether a mark came before the call. Without one, an object with a name but no arguments is an ordinary JSON
    /// answer.
    marked: bool,
    state: CallState,
    name: Option<String>,
    /// The arguments that have not been sent yet. This is `None` until they begin.
    arguments: Option<String>,
    /// Until the call's first delta has been given, the text may still turn out to be content.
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
    /// Starts after the call's opening brace.
    fn new(marked: bool) -> Self {
        Self { marked, state: CallState::BeforeKey, name: None, arguments: None, announced: false }
    }

    /// Starts before the name in `name[ARGS]{…}`.
    fn headed() -> Self {
        Self { state: CallState::Head(String::new()), ..Self::new(true) }
    }

    /// Moves the arguments to `json`, once the name is known.
    fn push(&mut self, c: char, json: &mut String) -> CallProgress {
        let progress = self.read(c);
        if progress == CallProgress::Done && self.marked {
            self.arguments.get_or_insert_with(|| "{}".into());
        }
        if let (Some(_), Some(arguments)) = (&self.name, &mut self.arguments) {
            *json = std::mem::take(arguments);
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
