//! OpenAI's routes, with the extensions of vLLM and SGLang.

pub mod chat;
pub mod completions;
pub mod conversation;
pub mod embeddings;
pub mod models;
pub mod variables;
