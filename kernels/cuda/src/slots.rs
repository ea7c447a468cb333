//! Owns the memory of the device's page pool, which steps share with transfers.

use std::io;
use std::sync::Arc;

use baton_kernels::{Result, require};
use baton_kv::{Arena, DevicePool, DeviceSlot, PageId};
use parking_lot::Mutex;

use crate::driver::{CudaContext, CudaStream, DeviceAddress, DeviceMemory, Hardware, PinnedArena};
use crate::residency::Residency;

pub(crate) struct PoolMemory {
    pub arena: PinnedArena,
    pub residency: Mutex<Residency>,
    context: Arc<CudaContext>,
    memory: DeviceMemory,
    page_bytes: usize,
    /// This stream copies the pages that a NIC has written. No step waits for it, and it waits for no step.
    arrivals: CudaStream,
}

impl PoolMemory {
    pub fn new(context: &Arc<CudaContext>, arena: Arc<Arena>, slots: usize) -> Result<Self> {
        let (slots, page_bytes) = (slots.min(arena.pages()), arena.layout().page_bytes());
        Ok(Self {
            memory: DeviceMemory::new(context, slots * page_bytes, "the KV pool")?,
            residency: Mutex::new(Residency::new(arena.pages(), slots)),
            arena: PinnedArena::new(context, arena)?,
            arrivals: CudaStream::new(context)?,
            context: context.clone(),
            page_bytes,
        })
    }

    pub fn address(&self, slot: u32) -> DeviceAddress {
        self.memory.address() + slot as usize * self.page_bytes
    }
}

#[allow(unsafe_code)]
// SAFETY: `base` and `bytes` are those of `memory`, which lives as long as the pool.
unsafe impl DevicePool for PoolMemory {
    fn base(&self) -> u64 {
        self.memory.address().0
    }

    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn pci_address(&self) -> io::Result<[usize; 3]> {
        Ok(Hardware::of(&self.context).map_err(io::Error::other)?.pci_address)
    }

    fn select(&self) -> io::Result<()> {
        self.context.bind().map_err(io::Error::other)
    }

    fn forget(&self, pages: &[PageId]) {
        let mut residency = self.residency.lock();
        pages.iter().for_each(|&page| residency.forget(page));
    }

    fn pin(&self, page: PageId) -> Option<DeviceSlot> {
        self.residency.lock().pin(page).map(DeviceSlot)
    }

    fn pin_empty(&self) -> Option<DeviceSlot> {
        self.residency.lock().pin_empty().map(DeviceSlot)
    }

    unsafe fn copy_to_arena(&self, copies: &[(DeviceSlot, PageId)]) -> io::Result<()> {
        let copy = |&(DeviceSlot(slot), page): &(DeviceSlot, PageId)| {
            require!(slot as usize * self.page_bytes < self.memory.bytes(), "the GPU's pool has no slot {slot}");
            self.arena.download(self.address(slot), page, &self.arrivals)
        };
        let queued = copies.iter().try_for_each(copy);
        // It waits even after an error, since the pages may then be reused.
        queued.and(self.arrivals.synchronize()).map_err(io::Error::other)
    }

    fn unpin(&self, slot: DeviceSlot, filled: Option<PageId>) {
        self.residency.lock().unpin(slot.0, filled);
    }
}
