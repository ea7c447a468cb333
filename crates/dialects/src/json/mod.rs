//! Reading JSON bodies within their limits, and writing lists that take no memory.

mod document;
mod lazy;
mod prompts;
mod unsupported;

pub use document::JsonDocument;
pub use lazy::LazyList;
pub use prompts::Prompts;
pub use unsupported::Unsupported;
pub(crate) use unsupported::refuse_fields;
