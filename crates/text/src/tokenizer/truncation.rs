//! Cuts texts down to the tokens that a request wants to keep, as transformers' `longest_first` does.

use serde::{Deserialize, Serialize};

use crate::Result;

/// Of a longer text, this many bytes are tokenized first, and then four times as many until there are enough tokens.
const FIRST_BYTES: usize = 16 << 10;
/// A cut through a word may change this many tokens next to it. WordPiece splits words of up to 100 characters.
const UNSURE_TOKENS: usize = 128;

/// The default cuts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Truncation {
    /// The most tokens of the whole input. If this is more than the model takes, that is the limit.
    pub tokens: Option<usize>,
    /// The most tokens of the first text and of the second, which apply before `tokens`.
    pub each_text: [Option<usize>; 2],
    /// The start of a text is cut off, instead of its end.
    pub keeps_end: bool,
}

impl Truncation {
    pub fn shorten(&self, mut ids: Vec<u32>, most: usize) -> Vec<u32> {
        if self.keeps_end {
            ids.drain(..ids.len().saturating_sub(most));
        }
        ids.truncate(most);
        ids
    }

    /// Shortens the texts to `room` tokens in all. The shorter of two keeps up to half of that.
    pub(super) fn share_out(&self, texts: Vec<Vec<u32>>, room: usize) -> Vec<Vec<u32>> {
        let lengths = match &texts[..] {
            [first, second] => {
                let shorter = first.len().min(second.len()).min(room / 2);
                if first.len() <= second.len() { [shorter, room - shorter] } else { [room - shorter, shorter] }
            }
            _ => [room; 2],
        };
        texts.into_iter().zip(lengths).map(|(ids, most)| self.shorten(ids, most)).collect()
    }
}

/// Tokenizes the whole text, or only so much of one end that more than `tokens` of the ids are the whole text's.
pub(super) fn enough_of(
    text: &str,
    tokens: usize,
    keeps_end: bool,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let mut bytes = FIRST_BYTES;
    while bytes < text.len() {
        let part = match keeps_end {
            true => &text[text.floor_char_boundary(text.len() - bytes)..],
            false => &text[..text.floor_char_boundary(bytes)],
        };
        let ids = encode(part)?;
        if ids.len() > tokens.saturating_add(UNSURE_TOKENS) {
            return Ok(ids);
        }
        bytes *= 4;
    }
    encode(text)
}
