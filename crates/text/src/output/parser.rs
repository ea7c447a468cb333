//! The last stage of the pipeline, which takes an answer's text apart.

use super::Delta;

pub(super) trait AnswerParser: Send + Sync {
    fn push(&mut self, text: &str, deltas: &mut Vec<Delta>);

    /// Gives the text of the stop id, which comes after all other text and is never shown.
    fn expect_end(&mut self, _text: &str) {}

    /// Releases what was held back.
    fn finish(&mut self, deltas: &mut Vec<Delta>);

    fn is_reasoning(&self) -> bool;

    fn calls(&self) -> usize;
}
