//! Structured output. Every constraint becomes an llguidance grammar, which the router checks and the worker follows.

mod calls;
mod gbnf;
mod lark;
mod matcher;
mod schema;
mod tags;
mod tokens;
mod trial;

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use trial::{SLOW_TOKEN, TriedGrammar};

pub use matcher::{Interrupt, Lookahead, Matcher};

use crate::{Error, Reasoning, Result, TextFiles, Tokenizer, ToolFormat};

/// llguidance recurses once for each rule in a chain, and the size limit allows tens of thousands. Only the pages
/// that are touched cost memory.
const COMPILER_STACK_BYTES: usize = 512 << 20;
const MAX_ERROR_CHARS: usize = 400;

/// The largest grammar, measured as it is sent to workers.
pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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
    /// A JSON schema; null for a function that takes nothing.
    pub parameters: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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

fn invalid(reason: impl ToString) -> Error {
    let reason = reason.to_string();
    Error::Grammar(reason.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_ERROR_CHARS).collect())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_GRAMMAR_BYTES {
        Err(invalid(format!("it is larger than {MAX_GRAMMAR_BYTES} bytes")))
    } else {
        Ok(())
    }
}

fn on_compiler_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
        thread.spawn_scoped(scope, work).map_err(invalid)?.join().map_err(|_| invalid("the compiler failed on it"))?
    })
}

/// Cheap to make and to clone: its tables are built on first use, which takes a few hundred milliseconds.
#[derive(Clone)]
pub struct GrammarEngine {
    files: TextFiles,
    vocab_size: usize,
    eos_ids: Vec<u32>,
    factory: Arc<OnceLock<Result<ParserFactory>>>,
}

impl GrammarEngine {
    /// `vocab_size` is the model's, which may exceed the tokenizer's. Without a tokenizer every grammar is refused.
    pub fn new(files: &TextFiles, vocab_size: usize, eos_ids: &[u32]) -> Result<Self> {
        if let Some(id) = eos_ids.iter().find(|&&id| id as usize >= vocab_size) {
            return Err(Error::file("config.json", format!("eos_token_id {id} is not below vocab_size {vocab_size}")));
        }
        Ok(Self { files: files.clone(), vocab_size, eos_ids: eos_ids.to_vec(), factory: Arc::default() })
    }

    /// Checks a grammar and serializes it for `matcher`. Blocks.
    pub fn compile(&self, spec: &GrammarSpec) -> Result<String> {
        let compiled = self.translate(spec)?;
        // Some grammars show only now that they match nothing or are too costly.
        self.matcher(&compiled)?.mask()?;
        Ok(compiled)
    }

    fn translate(&self, spec: &GrammarSpec) -> Result<String> {
        let tokenizer = self.tokenizer()?;
        let compiled =
            on_compiler_stack(|| serde_json::to_string(&lark::translate(spec, &tokenizer)?).map_err(invalid))?;
        check_size(compiled.len())?;
        Ok(compiled)
    }

    /// Blocks.
    pub fn matcher(&self, compiled: &str) -> Result<Matcher> {
        let grammar: TopLevelGrammar = serde_json::from_str(compiled).map_err(invalid)?;
        let factory = self.factory.get_or_init(|| tokens::factory(self.tokenizer()?, self.vocab_size, &self.eos_ids));
        let factory = factory.as_ref().map_err(Clone::clone)?;
        let parser = on_compiler_stack(|| factory.create_parser(grammar).map_err(invalid))?;
        Ok(Matcher::new(parser, self.vocab_size))
    }

    fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::new(&self.files).map_err(|error| invalid(format!("it needs the model's tokenizer ({error})")))
    }
}
