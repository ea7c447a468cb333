//! The memory that puts read and write, once it is registered with the RDMA NICs.

use std::sync::Arc;

use baton_kv::{Arena, DevicePool};
use serde::{Deserialize, Serialize};

/// The regions are listed in the order in which they are registered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryRegion {
    #[default]
    Arena,
    Device,
}

/// What a peer needs to put into a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteWindow {
    pub base: u64,
    pub key: Vec<u8>,
}

/// Where a transport's pages are.
#[derive(Clone)]
pub struct PageMemory {
    pub arena: Arc<Arena>,
    pub device: Option<Arc<dyn DevicePool>>,
}

impl From<Arc<Arena>> for PageMemory {
    fn from(arena: Arc<Arena>) -> Self {
        Self { arena, device: None }
    }
}
