#![allow(unused)]
use crate::{ReasoningFormat, Result, TextFiles, ToolFormat};
use serde_json::{Map, Value};

/// A conversation as an OpenAI client sends it. `render` checks and normalizes the messages.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chat<'a> {
    pub messages: &'a [Value],
    /// Each `{"type": "function", "function": {…}}`.
    pub tools: &'a [Value],
    pub add_generation_prompt: bool,
    /// Leave the last message open. Overrides `add_generation_prompt`.
    pub continue_final_message: bool,
    /// More variables for the template, such as `enable_thinking` and `documents`.
    pub kwargs: Option<&'a Map<String, Value>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rendered {
    /// Holds its own special tokens: encode it without adding any.
    pub text: String,
    /// The URL of each image part, in order. The text has the template's placeholder for each.
    pub images: Vec<String>,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct ChatTemplate;

impl ChatTemplate {
    /// The model's own template, if it has one.
    pub fn from_files(files: &TextFiles) -> Result<Option<Self>> {
        todo!()
    }
    /// Another template, with the model's special tokens.
    pub fn from_source(source: &str, files: &TextFiles) -> Result<Self> {
        todo!()
    }
    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        todo!()
    }
    /// The form of tool call that the template teaches, if it is one we parse.
    pub fn tool_format(&self) -> Option<ToolFormat> {
        todo!()
    }
    pub fn reasoning_format(&self) -> Option<ReasoningFormat> {
        todo!()
    }
}
