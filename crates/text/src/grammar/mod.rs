//! Structured output. Every constraint becomes an llguidance grammar, which the router checks and the worker follows.

mod calls;
mod engine;
mod gbnf;
mod input;
mod lark;
mod matcher;
mod quote;
mod reasoning;
mod refusal;
mod schema;
mod spec;
mod tags;
mod tokens;
mod translate;
mod trial;
mod unquoted;
mod values;

pub use engine::GrammarEngine;
pub use matcher::{Interrupt, Lookahead, Matcher};
pub use refusal::MAX_GRAMMAR_BYTES;
pub use spec::{Constraint, GrammarSpec, INPUT_PARAMETER, InputGrammar, NoCall, Tool};
pub use trial::{SLOW_TOKEN, TriedGrammar};
