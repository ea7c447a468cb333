//! The slots of a GPU's pool that one transfer reads or writes.

use std::ops::Range;
use std::sync::Arc;

use baton_kv::{DevicePool, DeviceSlot, PageId};

use crate::TransferError;

/// Drop this after the transfer's fence and before its event.
pub struct PinnedSlots {
    pool: Arc<dyn DevicePool>,
    slots: Vec<(DeviceSlot, PageId)>,
    /// How many leading slots have been written, and verified.
    filled: usize,
}

impl PinnedSlots {
    pub fn new(pool: &Arc<dyn DevicePool>) -> Self {
        Self { pool: pool.clone(), slots: Vec::new(), filled: 0 }
    }

    /// Pins an empty slot for each of `pages`, or none at all.
    pub fn for_writing(pool: &Arc<dyn DevicePool>, pages: &[PageId]) -> Option<Self> {
        let mut pinned = Self::new(pool);
        for &page in pages {
            pinned.slots.push((pool.pin_empty()?, page));
        }
        Some(pinned)
    }

    /// Returns `None` if only the arena has the page.
    pub fn pin_for_reading(&mut self, page: PageId) -> Option<DeviceSlot> {
        self.pool.pin(page).inspect(|&slot| self.slots.push((slot, page)))
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn slot_numbers(&self) -> Vec<u32> {
        self.slots.iter().map(|(slot, _)| slot.0).collect()
    }

    /// # Safety
    /// The caller must hold write guards on the pages that these slots were pinned for.
    #[allow(unsafe_code)]
    pub unsafe fn copy_to_arena(&self, slots: Range<usize>) -> Result<(), TransferError> {
        // SAFETY: the caller holds the guards.
        let copied = unsafe { self.pool.copy_to_arena(&self.slots[slots]) };
        copied.map_err(|error| TransferError::Damaged(error.to_string()))
    }

    /// Leaves the first `filled` slots to the device, as its copies of their pages.
    pub fn keep(&mut self, filled: usize) {
        self.filled = filled;
    }
}

impl Drop for PinnedSlots {
    fn drop(&mut self) {
        for (index, &(slot, page)) in self.slots.iter().enumerate() {
            self.pool.unpin(slot, (index < self.filled).then_some(page));
        }
    }
}
