#![allow(unused)]
use crate::{Result, TextFiles};
use std::borrow::Cow;

/// Cheap to clone.
#[derive(Clone)]
pub struct Tokenizer;

impl Tokenizer {
    /// Fails if `files` has no tokenizer.
    pub fn new(files: &TextFiles) -> Result<Self> {
        todo!()
    }
    /// `add_special` adds what the model expects around a bare prompt (BOS, never doubled); pass false for a rendered
    /// chat. More than `limit` ids is `Error::TooLong`, found without tokenizing all of a huge text.
    pub fn encode(&self, text: &str, add_special: bool, limit: usize) -> Result<Vec<u32>> {
        todo!()
    }
    /// Ids beyond the tokenizer's vocabulary give no text.
    pub fn decode(&self, ids: &[u32], skip_special: bool) -> String {
        todo!()
    }
    /// The bytes that a token adds to a text (OpenAI's `bytes`).
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        todo!()
    }
    /// The same as a string (OpenAI's `token`).
    pub fn token_text(&self, id: u32) -> Cow<'_, str> {
        todo!()
    }
    /// The vocabulary's spelling, such as `Ġthe` (vLLM's `token_strs`).
    pub fn token_name(&self, id: u32) -> Option<String> {
        todo!()
    }
    pub fn token_id(&self, name: &str) -> Option<u32> {
        todo!()
    }
    pub fn vocab_size(&self) -> usize {
        todo!()
    }
}
