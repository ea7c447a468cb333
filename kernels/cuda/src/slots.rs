//! Owns the memory of the device's page pool, which steps share with transfers.

use std::sync::Arc;

use baton_kernels::Result;
use baton_kv::KvMemory;
use parking_lot::Mutex;

use crate::driver::{CudaContext, DeviceAddress, DeviceAllocation, PinnedArena};
use crate::residency::Residency;

pub(crate) struct PoolMemory {
    pub arena: PinnedArena,
    pub residency: Mutex<Residency>,
    memory: DeviceAllocation,
    page_bytes: usize,
}

impl PoolMemory {
    pub fn new(context: &Arc<CudaContext>, arena: Arc<KvMemory>, slots: usize) -> Result<Self> {
        let (slots, page_bytes) = (slots.min(arena.pages()), arena.layout().page_bytes());
        Ok(Self {
            memory: DeviceAllocation::new(context, slots * page_bytes, "the KV pool")?,
            residency: Mutex::new(Residency::new(arena.pages(), slots)),
            arena: PinnedArena::new(context, arena)?,
            page_bytes,
        })
    }

    pub fn address(&self, slot: u32) -> DeviceAddress {
        self.memory.address() + slot as usize * self.page_bytes
    }
}
