//! vLLM's own routes.

pub mod generate;
pub mod tokens;
