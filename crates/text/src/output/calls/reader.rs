//! What the readers of calls and of arguments have in common.

use std::sync::Arc;

use super::types::ToolTypes;
use crate::output::{Delta, emit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CallProgress {
    More,
    Done,
    /// The character cannot be part of a call, and was not taken.
    Broken,
}

/// Reads a run of calls. It goes on past the last one, to drop the closing marks and the whitespace after them.
pub(super) trait CallReader: Send + Sync {
    /// `found.held` already ends with `c`.
    fn push(&mut self, c: char, found: &mut FoundCalls, deltas: &mut Vec<Delta>) -> CallProgress;

    fn finish(&mut self, found: &mut FoundCalls, deltas: &mut Vec<Delta>);
}

/// Turns one call's arguments into JSON. Writing to `json` says that the text so far is accounted for.
pub(super) trait ArgumentReader: Send + Sync {
    fn read(&mut self, c: char, json: &mut String) -> CallProgress;

    /// The answer has ended within the arguments.
    fn cut(&mut self, _json: &mut String) {}
}

pub(super) struct FoundCalls {
    pub count: usize,
    /// Text that is dropped if a call comes of it, and is content otherwise.
    pub held: String,
    pub types: ToolTypes,
    /// The tools' names, if the text is either calls of them or a JSON answer.
    pub calls_or_json: Option<Arc<[String]>>,
}

impl FoundCalls {
    pub fn allows(&self, name: &String) -> bool {
        self.calls_or_json.as_ref().is_none_or(|tools| tools.contains(name))
    }

    pub fn begin(&mut self, name: String, deltas: &mut Vec<Delta>) {
        emit(deltas, Delta::ToolCall { index: self.count, name });
        self.count += 1;
    }

    /// Adds to the last call, which accounts for all that is held.
    pub fn add_arguments(&mut self, text: String, deltas: &mut Vec<Delta>) {
        self.held.clear();
        emit(deltas, Delta::ToolArguments { index: self.count - 1, text });
    }
}
