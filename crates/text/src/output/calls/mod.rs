//! Finds tool calls in an answer. Text that only looked like a call is given back as content, unchanged.
//!
//! `syntax` describes each format. This module watches for its opener, and then hands the text to a reader: `envelope`
//! where a call is one JSON object, and otherwise `framed`, which has a small reader for each way to write arguments.

mod envelope;
mod format;
mod framed;
mod json;
pub(crate) mod literal;
mod nested;
mod reader;
pub(crate) mod spell;
pub(crate) mod syntax;
mod tagged;
pub(crate) mod types;
mod unquoted;

use std::sync::Arc;

use self::envelope::EnvelopeCalls;
pub use self::format::ToolFormat;
use self::framed::FramedCalls;
use self::reader::{CallProgress, CallReader, FoundCalls};
use self::syntax::ArgumentSyntax;
pub use self::types::ToolTypes;
use super::marker::MarkerMatcher;
use super::{Delta, emit};

/// What follows a call and fits no mark is searched again for an opener. The bound keeps that linear in time.
const MAX_REREAD_BYTES: usize = 256;

pub(super) struct ToolParser {
    format: ToolFormat,
    state: ToolState,
    found: FoundCalls,
}

enum ToolState {
    /// Nothing visible has come, in a format whose first call needs no mark.
    Start,
    Text(MarkerMatcher),
    /// A run of calls is being read, before which there had been `earlier` calls.
    Calls {
        reader: Box<dyn CallReader>,
        earlier: usize,
    },
    /// The text is the JSON answer that was allowed in place of calls.
    Answer,
}

impl ToolParser {
    /// `calls_or_json` has the tools' names, if the text is either calls of them or a JSON answer.
    pub fn new(format: ToolFormat, types: &ToolTypes, calls_or_json: Option<Arc<[String]>>) -> Self {
        let state = if format.syntax().unmarked.is_some() {
            ToolState::Start
        } else {
            ToolState::Text(MarkerMatcher::default())
        };
        Self { format, state, found: FoundCalls { count: 0, held: String::new(), types: types.clone(), calls_or_json } }
    }

    pub fn format(&self) -> ToolFormat {
        self.format
    }

    pub fn calls(&self) -> usize {
        self.found.count
    }

    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        text.chars().for_each(|c| self.push_char(c, deltas));
    }

    /// Releases what was held back. More text may follow, as in the next message of a format with channels.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        match std::mem::replace(&mut self.state, ToolState::Text(MarkerMatcher::default())) {
            ToolState::Text(mut opener) => self.found.held += &opener.finish(),
            ToolState::Calls { mut reader, earlier } => {
                reader.finish(&mut self.found, deltas);
                if self.found.count > earlier && self.found.held.trim().is_empty() {
                    self.found.held.clear();
                }
            }
            ToolState::Start | ToolState::Answer => {}
        }
        self.release(deltas);
    }

    fn push_char(&mut self, c: char, deltas: &mut Vec<Delta>) {
        let syntax = self.format.syntax();
        match &mut self.state {
            ToolState::Text(matcher) => {
                let mut passed = String::new();
                let opener = matcher.push(c, syntax.openers, &mut passed);
                // Trailing whitespace is held back, since before a call it is only layout.
                let visible = passed.trim_end().len();
                if visible > 0 && self.found.calls_or_json.is_some() {
                    self.found.held += &(passed + &matcher.finish());
                    return self.resume_text("", deltas);
                } else if visible > 0 {
                    self.found.held += &passed[..visible];
                    self.release(deltas);
                }
                self.found.held += &passed[visible..];
                if let Some(opener) = opener {
                    self.found.held += opener;
                    self.open(Some(opener));
                }
            }
            ToolState::Answer => emit(deltas, Delta::Content(c.into())),
            ToolState::Start if c.is_whitespace() => self.found.held.push(c),
            ToolState::Start if Some(c) == syntax.unmarked => {
                self.open(None);
                self.push_char(c, deltas);
            }
            ToolState::Start => self.resume_text(c.encode_utf8(&mut [0; 4]), deltas),
            ToolState::Calls { reader, earlier } => {
                self.found.held.push(c);
                let progress = reader.push(c, &mut self.found, deltas);
                let held = &mut self.found.held;
                let unread = match progress {
                    CallProgress::More => return,
                    _ if self.found.count > *earlier && held.len() <= MAX_REREAD_BYTES => std::mem::take(held),
                    CallProgress::Broken => held.pop().into_iter().collect(),
                    CallProgress::Done => String::new(),
                };
                self.resume_text(&unread, deltas);
            }
        }
    }

    fn open(&mut self, opener: Option<&str>) {
        let reader: Box<dyn CallReader> = match self.format.syntax().arguments {
            ArgumentSyntax::Envelope(_) => Box::new(EnvelopeCalls::new(self.format, opener.is_some())),
            _ => Box::new(FramedCalls::new(self.format, opener.unwrap_or_default())),
        };
        self.state = ToolState::Calls { reader, earlier: self.found.count };
    }

    fn resume_text(&mut self, unread: &str, deltas: &mut Vec<Delta>) {
        if !self.found.held.trim_start().is_empty() {
            self.release(deltas);
        }
        self.state = match self.found.calls_or_json {
            Some(_) if self.found.count == 0 => ToolState::Answer,
            _ => ToolState::Text(MarkerMatcher::default()),
        };
        self.push(unread, deltas);
    }

    fn release(&mut self, deltas: &mut Vec<Delta>) {
        emit(deltas, Delta::Content(std::mem::take(&mut self.found.held)));
    }
}
