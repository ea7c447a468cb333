//! A choice as a list of blocks of reasoning, text and calls, for the APIs that keep the order in which they came.

use std::io;

use baton_request::AnswerChoice;
use baton_text::Delta;

#[derive(Clone, Copy)]
pub enum BlockKind<'a> {
    Reasoning,
    Text,
    Call { id: &'a str, name: &'a str },
}

#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub index: usize,
    pub kind: BlockKind<'a>,
    /// The text so far, which for a call is the JSON of its arguments.
    pub text: &'a str,
    /// Only the last block can still grow, or have been cut short.
    pub is_last: bool,
}

pub fn blocks(choice: &AnswerChoice) -> impl Iterator<Item = Block<'_>> {
    blocks_from(choice, 0, 0).map(|(_, block)| block)
}

/// Lists the blocks from the one that has this `index` and begins at the delta `start`, each with its own start.
fn blocks_from(choice: &AnswerChoice, start: usize, index: usize) -> impl Iterator<Item = (usize, Block<'_>)> {
    let deltas = &choice.produced.deltas;
    let begun = (start..deltas.len()).filter_map(move |at| match (&deltas[at], deltas.get(at + 1)) {
        (Delta::Reasoning(text), _) => Some((at, at + 1, BlockKind::Reasoning, text.as_str())),
        (Delta::Content(text), _) => Some((at, at + 1, BlockKind::Text, text.as_str())),
        (Delta::ToolCall { index, name }, next) => {
            let kind = BlockKind::Call { id: &choice.call_ids[*index], name };
            match next {
                Some(Delta::ToolArguments { text, .. }) => Some((at, at + 2, kind, text.as_str())),
                _ => Some((at, at + 1, kind, "")),
            }
        }
        (Delta::ToolArguments { .. }, _) => None,
    });
    let block = move |((at, end, kind, text), index)| (at, Block { index, kind, text, is_last: end == deltas.len() });
    begun.zip(index..).map(block)
}

/// What a stream has to tell next. Each block opens, grows any number of times and closes before the next one opens.
pub enum BlockStep<'a> {
    Open(Block<'a>),
    /// The block, and the text that is new in it.
    Grow(Block<'a>, &'a str),
    Close(Block<'a>),
}

/// How much of a choice a stream has told. The request's delivery must be `Cumulative`, which keeps the blocks whole.
#[derive(Clone, Copy, Default)]
pub struct BlockCursor {
    /// The index of the first block that is not closed, and the delta at which it begins.
    index: usize,
    start: usize,
    /// How many bytes of that block's text have been told, once it is open.
    told: Option<usize>,
}

impl BlockCursor {
    /// Writes the steps since this cursor, and returns the cursor after them. The last block closes with the choice.
    pub fn advance<'a>(
        mut self,
        choice: &'a AnswerChoice,
        mut write: impl FnMut(BlockStep<'a>) -> io::Result<()>,
    ) -> io::Result<Self> {
        for (start, block) in blocks_from(choice, self.start, self.index) {
            if self.told.is_none() {
                write(BlockStep::Open(block))?;
            }
            let new = &block.text[self.told.unwrap_or(0)..];
            if !new.is_empty() {
                write(BlockStep::Grow(block, new))?;
            }
            self = if block.is_last && choice.finish.is_none() {
                Self { index: block.index, start, told: Some(block.text.len()) }
            } else {
                write(BlockStep::Close(block))?;
                Self { index: block.index + 1, start: start + 1, told: None }
            };
        }
        Ok(self)
    }
}
