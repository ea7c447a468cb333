//! vLLM's own routes. They share their sampling fields and the shape of their choices with OpenAI's.

pub mod abort;
pub mod generate;
pub mod tokenizer;
