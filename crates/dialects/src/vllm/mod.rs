//! vLLM's own routes.

pub mod generate;
