//! Splits off the reasoning with which an answer starts. Whitespace after either mark is dropped.

use super::marker::Marker;
use super::{Delta, Reasoning, emit};

pub(super) struct ReasoningParser {
    reasoning: Reasoning,
    state: State,
    after_mark: bool,
}

enum State {
    /// Holds whitespace and what could be the opener. A model may repeat one that the prompt already has.
    Start {
        blank: String,
        seen: String,
    },
    Inside(Marker),
    Content,
}

impl ReasoningParser {
    pub fn new(reasoning: Reasoning) -> Self {
        Self {
            reasoning,
            state: State::Start { blank: String::new(), seen: String::new() },
            after_mark: reasoning.open,
        }
    }

    pub fn is_inside(&self) -> bool {
        match self.state {
            State::Start { .. } => self.reasoning.open,
            State::Inside(_) => true,
            State::Content => false,
        }
    }

    /// Emits the reasoning in `text`, and returns the content.
    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) -> String {
        let mut content = String::new();
        for c in text.chars() {
            self.after_mark &= c.is_whitespace();
            match &mut self.state {
                _ if self.after_mark => {}
                State::Start { blank, seen } if seen.is_empty() && c.is_whitespace() => blank.push(c),
                State::Start { seen, .. } => {
                    seen.push(c);
                    let (seen, opener) = (seen.as_str(), self.reasoning.format.opener());
                    if seen == opener {
                        (self.state, self.after_mark) = (self.inside(), true);
                    } else if !opener.starts_with(seen) {
                        content += &self.leave_start(deltas);
                    }
                }
                State::Inside(closer) => {
                    let mut passed = String::new();
                    if closer.push(c, &mut passed) {
                        (self.state, self.after_mark) = (State::Content, true);
                    }
                    emit(deltas, Delta::Reasoning(passed));
                }
                State::Content => content.push(c),
            }
        }
        content
    }

    /// Returns the content that was held back.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) -> String {
        let content = self.leave_start(deltas);
        if let State::Inside(closer) = &mut self.state {
            emit(deltas, Delta::Reasoning(closer.finish()));
        }
        content
    }

    fn inside(&self) -> State {
        State::Inside(Marker::new(self.reasoning.format.closer()))
    }

    /// No opener came: what was held is read again as what the prompt left open.
    fn leave_start(&mut self, deltas: &mut Vec<Delta>) -> String {
        let State::Start { blank, seen } = &mut self.state else { return String::new() };
        let held = std::mem::take(blank) + seen;
        self.state = if self.reasoning.open { self.inside() } else { State::Content };
        self.push(&held, deltas)
    }
}
