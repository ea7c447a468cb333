//! What a request may ask its answer to follow.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Reasoning, ToolFormat};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Constraint {
    JsonSchema(Value),
    JsonObject,
    Regex(String),
    Choice(Vec<String>),
    /// A grammar in GBNF, EBNF or Lark.
    Grammar(String),
    /// `{"structures": [{"begin", "schema", "end"}], "triggers": […]}`, or `{"format": {…}}`.
    StructuralTag(Value),
    /// One call, or one or more if `parallel`. For a named call, pass that tool alone.
    ToolCalls {
        format: ToolFormat,
        tools: Vec<Tool>,
        parallel: bool,
        instead: NoCall,
    },
}

/// What an answer may be if it calls no tool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum NoCall {
    Forbidden,
    /// Any text, which may also come before the calls.
    Text,
    /// JSON that fits this schema.
    Json(Value),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    /// A JSON schema, or null for a function that takes nothing.
    pub parameters: Value,
    /// A custom tool has one parameter, the string [`INPUT_PARAMETER`], which may have to match a grammar.
    pub input: Option<InputGrammar>,
}

pub const INPUT_PARAMETER: &str = "input";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum InputGrammar {
    Lark(String),
    Regex(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GrammarSpec {
    pub constraint: Constraint,
    /// A regex for the whitespace between JSON tokens, in place of the bounded default. An empty one allows no
    /// whitespace.
    pub whitespace: Option<String>,
    /// Reasoning that may come first, unconstrained.
    pub reasoning: Option<Reasoning>,
}

impl From<Constraint> for GrammarSpec {
    fn from(constraint: Constraint) -> Self {
        Self { constraint, whitespace: None, reasoning: None }
    }
}
