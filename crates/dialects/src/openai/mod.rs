//! OpenAI's routes, with the extensions of vLLM and SGLang.

pub mod chat;
pub mod choices;
pub mod completions;
pub mod constraints;
pub mod conversation;
pub mod embeddings;
pub mod logprobs;
pub mod models;
pub mod options;
pub mod pooled;
pub mod responses;
pub mod thinking;
pub mod variables;
