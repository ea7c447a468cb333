//! SGLang's own routes.

pub mod abort;
pub mod encode;
pub mod generate;
pub mod info;
pub mod inputs;
mod media;
mod meta_info;
mod sampling;
pub mod score;
