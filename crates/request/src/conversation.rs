//! A chat prompt before its template is applied. Messages and tools have OpenAI's JSON shape, which templates expect.

use std::collections::HashMap;

use baton_text::InputGrammar;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// The grammars of custom tools, by name. Such a tool is listed as a strict function of one string.
    pub input_grammars: HashMap<String, InputGrammar>,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// The source of a template to use in place of the model's.
    pub template: Option<String>,
    pub template_variables: Map<String, Value>,
    pub reasoning: ReasoningText,
}

/// Where the model's reasoning goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReasoningText {
    #[default]
    Separate,
    InContent,
    Dropped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Named(String),
    /// Acts as `Auto` or `Required`, but among only the named tools.
    Allowed {
        names: Vec<String>,
        required: bool,
    },
}
