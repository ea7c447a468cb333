//! KV pages: their layout, their memory, their names, and who holds them.

mod arena;
mod device;
mod layout;
mod lease;
mod name;
mod plan;
mod pool;
mod state;
mod tree;

pub use arena::{Arena, PageAccessError, PageReadGuard, PageWriteGuard};
pub use device::{DevicePool, DeviceSlot};
pub use layout::{KvType, PageId, PageLayout};
pub use lease::Lease;
pub use name::{MediaSpan, Namespace, PageName};
pub use plan::CopyPlan;
pub use pool::PagePool;
pub use state::PageCounts;
pub use tree::NameChanges;
