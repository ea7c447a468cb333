//! Parses an answer that may begin with reasoning between two marks, and may have calls in the rest.

use super::calls::ToolParser;
use super::parser::AnswerParser;
use super::reasoning::ReasoningParser;
use super::{Delta, Reasoning, emit};

pub(super) struct MarkedParser {
    reasoning: Option<ReasoningParser>,
    tools: Option<ToolParser>,
}

impl MarkedParser {
    pub fn new(reasoning: Option<Reasoning>, tools: Option<ToolParser>) -> Self {
        Self { reasoning: reasoning.map(ReasoningParser::new), tools }
    }
}

impl AnswerParser for MarkedParser {
    fn push(&mut self, text: &str, deltas: &mut Vec<Delta>) {
        let content = self.reasoning.as_mut().map_or_else(|| text.into(), |reasoning| reasoning.push(text, deltas));
        match &mut self.tools {
            Some(tools) => tools.push(&content, deltas),
            None => emit(deltas, Delta::Content(content)),
        }
    }

    fn finish(&mut self, deltas: &mut Vec<Delta>) {
        if let Some(mut reasoning) = self.reasoning.take() {
            let content = reasoning.finish(deltas);
            self.push(&content, deltas);
        }
        if let Some(tools) = &mut self.tools {
            tools.finish(deltas);
        }
    }

    fn is_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(ReasoningParser::is_inside)
    }

    fn calls(&self) -> usize {
        self.tools.as_ref().map_or(0, ToolParser::calls)
    }
}
