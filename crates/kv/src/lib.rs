//! KV pages: their layout, their memory, their names, and who holds them.

mod arena;
mod device;
mod groups;
mod layout;
mod lease;
mod name;
mod plan;
mod pool;
mod state;
mod table;
mod tree;

pub use arena::{Arena, PageAccessError, PageReadGuard, PageWriteGuard};
pub use device::{DevicePool, DeviceSlot};
pub use groups::{CacheGroups, CacheKind, PagePlace};
pub use layout::{KvType, PageId, PageLayout};
pub use lease::Lease;
pub use name::{MediaSpan, Namespace, PageName};
pub use plan::CopyPlan;
pub use pool::PagePool;
pub use state::PageCounts;
pub use table::BlockTable;
pub use tree::NameChanges;
