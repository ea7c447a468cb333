//! vLLM's own routes. They share their sampling fields and the shape of their choices with OpenAI's.

pub mod abort;
pub mod classify;
pub mod generate;
pub mod pairs;
pub mod rerank;
pub mod score;
pub mod tokenizer;
