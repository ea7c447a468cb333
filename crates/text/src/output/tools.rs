//! Finds tool calls in an answer. Text that only looked like a call is given back as content, unchanged.

use std::sync::Arc;

use super::call::{CallParser, CallProgress};
use super::marker::MarkerMatcher;
use super::tool_syntax::Opening;
use super::{Delta, HERMES_CLOSER, ToolFormat, emit};

pub(super) struct ToolParser {
    format: ToolFormat,
    state: ToolState,
    /// Text that is dropped if a call comes of it, and is content otherwise.
    held: String,
    calls: usize,
    /// The tools' names, if the text is either calls of them or a JSON answer.
    calls_or_json: Option<Arc<[String]>>,
}

enum ToolState {
    /// Nothing visible has come, in a format whose first call needs no mark.
    Start,
    Text(MarkerMatcher),
    /// The opener has come, and the call has not begun.
    Opened,
    Call(CallParser),
    /// A call has ended. Its closer, a separator or another call may follow.
    Between,
    /// The text is the JSON answer that was allowed in place of calls.
    Answer,
}

impl ToolParser {
    pub fn new(format: ToolFormat, calls_or_json: Option<Arc<[String]>>) -> Self {
        let state = if format.syntax().starts_unmarked() {
            ToolState::Start
        } else {
            ToolState::Text(MarkerMatcher::new(format.opener()))
        };
        Self { format, state, held: String::new(), calls: 0, calls_or_json }
    }

    pub fn calls(&self) -> usize {
        self.calls
    }

    pub fn push(&mut self, c: char, deltas: &mut Vec<Delta>) {
        match &mut self.state {
            ToolState::Text(opener) => {
                let mut passed = String::new();
                if opener.push(c, &mut passed) {
                    self.held += self.format.opener();
                    self.state = ToolState::Opened;
                } else if self.calls_or_json.is_some() && !passed.trim_start().is_empty() {
                    self.held += &(passed + &opener.finish());
                    self.resume_text(None, deltas);
                } else {
                    // Trailing whitespace is held back, since before a call it is only layout.
                    let visible = passed.trim_end().len();
                    if visible > 0 {
                        self.held += &passed[..visible];
                        self.release(deltas);
                    }
                    self.held += &passed[visible..];
                }
            }
            ToolState::Answer => emit(deltas, Delta::Content(c.into())),
            ToolState::Call(_) => self.push_call(c, deltas),
            ToolState::Between => self.push_between(c, deltas),
            _ if c.is_whitespace() => self.held.push(c),
            ToolState::Start if c == '{' => {
                self.state = ToolState::Call(CallParser::unmarked(self.calls));
                self.held.push(c);
            }
            ToolState::Start => self.resume_text(Some(c), deltas),
            ToolState::Opened => match self.format.syntax().after_opener(c) {
                Opening::Punctuation => self.held.push(c),
                Opening::Object => {
                    self.state = ToolState::Call(CallParser::marked(self.calls));
                    self.held.push(c);
                }
                Opening::Headed => {
                    self.state = ToolState::Call(CallParser::headed(self.calls));
                    self.push(c, deltas);
                }
                Opening::NotACall => self.resume_text(Some(c), deltas),
            },
        }
    }

    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        match &mut self.state {
            ToolState::Text(opener) => self.held += &opener.finish(),
            ToolState::Between => self.held.clear(),
            _ => {}
        }
        self.release(deltas);
    }

    fn push_call(&mut self, c: char, deltas: &mut Vec<Delta>) {
        let ToolState::Call(call) = &mut self.state else { return };
        let (was_announced, had_name) = (call.is_announced(), call.name().is_some());
        let mut made = Vec::new();
        let progress = call.push(c, &mut made);
        if !had_name
            && let (Some(name), Some(tools)) = (call.name(), &self.calls_or_json)
            && !tools.contains(name)
        {
            return self.resume_text(Some(c), deltas);
        }
        for delta in made {
            emit(deltas, delta);
        }
        if call.is_announced() {
            self.calls += usize::from(!was_announced);
            self.held.clear();
            if progress != CallProgress::More {
                self.state = ToolState::Between;
            }
            if progress == CallProgress::Broken {
                self.push(c, deltas);
            }
        } else if progress == CallProgress::Broken {
            self.resume_text(Some(c), deltas);
        } else {
            self.held.push(c);
            if progress == CallProgress::Done {
                self.resume_text(None, deltas);
            }
        }
    }

    fn push_between(&mut self, c: char, deltas: &mut Vec<Delta>) {
        if self.held.is_empty() && (c.is_whitespace() || ",;]".contains(c)) {
            return;
        }
        self.held.push(c);
        if self.held == "{" {
            self.state = ToolState::Call(CallParser::unmarked(self.calls));
        } else if self.held == HERMES_CLOSER {
            self.held.clear();
        } else if !HERMES_CLOSER.starts_with(&self.held) {
            let held = std::mem::take(&mut self.held);
            self.resume_text(held.chars(), deltas);
        }
    }

    fn resume_text(&mut self, unread: impl IntoIterator<Item = char>, deltas: &mut Vec<Delta>) {
        if !self.held.trim_start().is_empty() {
            self.release(deltas);
        }
        self.state = match self.calls_or_json {
            Some(_) => ToolState::Answer,
            None => ToolState::Text(MarkerMatcher::new(self.format.opener())),
        };
        for c in unread {
            self.push(c, deltas);
        }
    }

    fn release(&mut self, deltas: &mut Vec<Delta>) {
        emit(deltas, Delta::Content(std::mem::take(&mut self.held)));
    }
}
