//! Everything between text and token ids: the tokenizer, chat templates, the pipeline that turns generated ids into
//! content, reasoning and tool calls, and grammars. Nothing here is async.
//!
//! Rendering a template, compiling a grammar and encoding a huge text can exhaust the stack or the memory, or go on for
//! minutes. The router therefore does them in child processes.

mod convert;
mod files;
mod grammar;
mod output;
mod template;
mod text_files;
mod tokenizer;
mod vision_tower;

pub use files::RawFiles;
pub use grammar::{
    Constraint, GrammarEngine, GrammarSpec, INPUT_PARAMETER, InputGrammar, Interrupt, Lookahead, MAX_GRAMMAR_BYTES,
    Matcher, NoCall, SLOW_TOKEN, Tool, TriedGrammar,
};
pub use output::{
    Delta, Output, OutputOptions, Reasoning, ReasoningFormat, ReasoningRow, ReasoningTable, ResponseStart,
    ResponseTemplate, StopRegexes, StopTable, ToolFormat, ToolTypes,
};
pub use template::{Chat, ChatMedia, ChatTemplate, Formats, Rendered, VIDEO_STAND_IN};
pub use text_files::TextFiles;
pub use tokenizer::{EncodedInput, Tokenizer, Truncation};

/// Every variant but `Files` is the fault of the request.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize, thiserror::Error)]
pub enum Error {
    #[error("{file}: {reason}")]
    Files { file: String, reason: String },
    #[error("the prompt is longer than {limit} tokens")]
    TooLong { limit: usize },
    #[error("cannot tokenize the text: {0}")]
    Encode(String),
    /// `field` is a path in the request, such as `messages[2].content`.
    #[error("{field}: {reason}")]
    Message { field: String, reason: String },
    #[error("chat template: {0}")]
    Template(String),
    #[error("grammar: {0}")]
    Grammar(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn file(file: impl ToString, reason: impl ToString) -> Self {
        Self::Files { file: file.to_string(), reason: reason.to_string() }
    }
}
