//! Anthropic's Messages API.

mod content;
pub mod conversation;
pub mod count_tokens;
pub mod error;
pub mod messages;
pub mod reply;
mod signature;
mod tools;
mod turns;
