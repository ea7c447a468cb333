#![allow(unused)]
mod format;
use crate::Tokenizer;
pub use format::{Reasoning, ReasoningFormat, ToolFormat};

#[derive(Debug, Clone, Default)]
pub struct OutputOptions {
    /// Show special tokens (`skip_special_tokens: false`).
    pub keep_special: bool,
    pub stops: Vec<String>,
    /// Leave the stop string in the text.
    pub keep_stop: bool,
    /// Stop strings do not end the text before it has this many tokens.
    pub min_tokens: usize,
    pub reasoning: Option<Reasoning>,
    /// Set when the request has tools and `tool_choice` is not `none`.
    pub tools: Option<ToolFormat>,
}

/// A piece of an answer. Its text is never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Delta {
    Content(String),
    Reasoning(String),
    /// A call begins. Indexes count from 0; the caller makes up its id.
    ToolCall {
        index: usize,
        name: String,
    },
    /// More of that call's arguments, as JSON text.
    ToolArguments {
        index: usize,
        text: String,
    },
}

/// Turns one choice's ids into deltas. An unstreamed answer is these deltas joined.
pub struct Output;

impl Output {
    /// `prompt` decides whether the first token keeps its leading space: pass the prompt's ids when the text continues
    /// it, and none for a new chat message.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32], options: &OutputOptions) -> Self {
        todo!()
    }
    /// Appends what `id` releases. Returns the index in `stops` of the stop string that ended the text; later ids are
    /// then ignored. Do not push a stop id unless its text is to be shown.
    pub fn push(&mut self, id: u32, deltas: &mut Vec<Delta>) -> Option<usize> {
        todo!()
    }
    /// Releases what was held back. Call it however the choice ended.
    pub fn finish(&mut self, deltas: &mut Vec<Delta>) {
        todo!()
    }
    pub fn tool_calls(&self) -> usize {
        todo!()
    }
    pub fn reasoning_tokens(&self) -> usize {
        todo!()
    }
}
