//! Splits off the reasoning with which an answer starts. Whitespace after either mark is dropped.

use super::marker::MarkerMatcher;
use super::{Delta, Reasoning, emit};

pub(super) struct ReasoningParser {
    reasoning: Reasoning,
    state: ReasoningState,
    after_mark: bool,
}

enum ReasoningState {
    /// This state holds whitespace and what could be the opener. A model may repeat an opener that the prompt already
    /// has.
    Start {
        blank: String,
        seen: String,
    },
    Inside(MarkerMatcher),
    Content,
}

impl ReasoningParser {
    pub fn new(reasoning: Reasoning) -> Self {
        Self {
            reasoning,
            state: ReasoningState::Start { blank: String::new(), seen: String::new() },
            after_mark: reasoning.open,
        }
    }

    pub fn is_inside(&self) -> bool {
        match self.state {
            ReasoningState::Start { .. } => self.reasoning.open,
            ReasoningState::Inside(_) => true,
            ReasoningState::Content => false,
        }
    }

    /// Emits the reasoning in `text`, and returns the content.
    pub fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) -> String {
        let mut content = String::new();
        for c in text.chars() {
            self.after_mark &= c.is_whitespace();
            match &mut self.state {
                _ if self.after_mark => {}
                ReasoningState::Start { blank, seen } if seen.is_empty() && c.is_whitespace() => blank.push(c),
                ReasoningState::Start { seen, .. } => {
                    seen.push(c);
                    let format = self.reasoning.format;
                    let (seen, opener, of_none) = (seen.as_str(), format.opener(), format.mark_of_none());
                    if seen == opener {
                        (self.state, self.after_mark) = (ReasoningState::Inside(MarkerMatcher::default()), true);
                    } else if Some(seen) == of_none {
                        (self.state, self.after_mark) = (ReasoningState::Content, true);
                    } else if !opener.starts_with(seen) && !of_none.is_some_and(|mark| mark.starts_with(seen)) {
                        content += &self.leave_start(deltas);
                    }
                }
                ReasoningState::Inside(closer) => {
                    let mut passed = String::new();
                    if closer.push(c, &[self.reasoning.format.closer()], &mut passed).is_some() {
                        (self.state, self.after_mark) = (ReasoningState::Content, true);
                    }
                    emit(deltas, Delta::Reasoning(passed));
                }
                ReasoningState::Content => content.push(c),
            }
        }
        content
    }

    /// Returns the content that was held back.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) -> String {
        let content = self.leave_start(deltas);
        if let ReasoningState::Inside(closer) = &mut self.state {
            emit(deltas, Delta::Reasoning(closer.finish()));
        }
        content
    }

    /// Called when no opener came. What was held is read again, as reasoning if the prompt left that open and otherwise
    /// as content.
    fn leave_start(&mut self, deltas: &mut Vec<Delta>) -> String {
        let ReasoningState::Start { blank, seen } = &mut self.state else { return String::new() };
        let held = std::mem::take(blank) + seen;
        self.state = if self.reasoning.open {
            ReasoningState::Inside(MarkerMatcher::default())
        } else {
            ReasoningState::Content
        };
        self.push(&held, deltas)
    }
}
