//! KV pages: their layout, their memory, their names, and who holds them.

mod checksum;
mod device;
mod groups;
mod layout;
mod lease;
mod memory;
mod name;
mod part;
mod plan;
mod pool;
mod state;
mod table;
mod tree;

pub use device::DeviceMemory;
pub use groups::{CacheGroups, CacheKind, PagePlace};
pub use layout::{KvType, PageId, PageLayout};
pub use lease::Lease;
pub use memory::{KvMemory, PageAccessError, PagePinner, PageReadGuard, PageWriteGuard, WholePages};
pub use name::{MediaKind, MediaSpan, Namespace, PageName};
pub use part::{PartReader, PartWriter};
pub use plan::{PagePart, PageSlice, PlannedCopy, copy_plan};
pub use pool::PagePool;
pub use state::PageCounts;
pub use table::BlockTable;
pub use tree::NameChanges;
