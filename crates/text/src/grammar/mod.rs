#![allow(unused)]
use crate::{Reasoning, Result, TextFiles, ToolFormat};
use serde_json::Value;

pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, PartialEq)]
pub enum Constraint {
    JsonSchema(Value),
    JsonObject,
    Regex(String),
    Choice(Vec<String>),
    /// GBNF, EBNF or Lark.
    Grammar(String),
    /// `{"structures": [{"begin", "schema", "end"}], "triggers": […]}`, or `{"format": {…}}`.
    StructuralTag(Value),
    /// One call, or one or more if `parallel`. For a named call, pass that tool alone.
    ToolCalls {
        format: ToolFormat,
        tools: Vec<Tool>,
        parallel: bool,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tool {
    pub name: String,
    /// A JSON schema; null for a function that takes nothing.
    pub parameters: Value,
}

#[derive(Debug, Clone, PartialEq)]
pub struct GrammarSpec {
    pub constraint: Constraint,
    /// A regex for the whitespace between JSON tokens, in place of the bounded default. Empty for none.
    pub whitespace: Option<String>,
    /// Reasoning that may come first, unconstrained.
    pub reasoning: Option<Reasoning>,
}

impl From<Constraint> for GrammarSpec {
    fn from(constraint: Constraint) -> Self {
        Self { constraint, whitespace: None, reasoning: None }
    }
}

/// Cheap to make and to clone: its tables are built on first use, which takes a few hundred milliseconds.
#[derive(Clone)]
pub struct GrammarEngine;

impl GrammarEngine {
    /// `vocab_size` is the model's, which may exceed the tokenizer's. Without a tokenizer every grammar is refused.
    pub fn new(files: &TextFiles, vocab_size: usize, eos_ids: &[u32]) -> Result<Self> {
        todo!()
    }
    /// Checks a grammar and serializes it for `matcher`. Blocks.
    pub fn compile(&self, spec: &GrammarSpec) -> Result<String> {
        todo!()
    }
    /// Blocks.
    pub fn matcher(&self, compiled: &str) -> Result<Matcher> {
        todo!()
    }
}

/// Follows one choice through a grammar.
#[derive(Clone)]
pub struct Matcher;

impl Matcher {
    /// Bit `id % 32` of word `id / 32` is set if `id` may come next.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        todo!()
    }
    pub fn accept(&mut self, token: u32) -> Result<()> {
        todo!()
    }
    /// The tokens that must come next. They are not accepted yet.
    pub fn forced(&mut self) -> Vec<u32> {
        todo!()
    }
    /// Nothing but an end-of-sequence token could follow.
    pub fn is_finished(&self) -> bool {
        todo!()
    }
}
