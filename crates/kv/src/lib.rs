//! KV pages: their layout, their memory and their names.

mod arena;
mod layout;
mod name;

pub use arena::Arena;
pub use layout::{KvType, PageId, PageLayout};
pub use name::{MediaSpan, Namespace, PageName};
