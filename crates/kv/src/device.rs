//! A GPU's copy of some of the arena's pages, as the threads that move pages see it.

use std::io;

use crate::PageId;

/// A place for one page in a [`DevicePool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceSlot(pub u32);

/// CUDA memory that a NIC may read and write in place of the arena.
///
/// A pinned slot is neither written by the device nor given to another page. Callers hold the pages' leases.
///
/// # Safety
/// `base` and `bytes` must describe device memory that stays allocated while the pool lives, since NICs are given it.
#[allow(unsafe_code)]
pub unsafe trait DevicePool: Send + Sync {
    /// The device address of slot 0. Slots are as large as pages, and lie end to end.
    fn base(&self) -> u64;

    fn bytes(&self) -> usize;

    /// The device's PCI domain, bus and slot.
    fn pci_address(&self) -> io::Result<[usize; 3]>;

    /// Selects the device for the calling thread.
    fn select(&self) -> io::Result<()>;

    /// Drops the device's copies. Call it before anything but the device writes to these pages.
    fn forget(&self, pages: &[PageId]);

    /// Pins the page's slot for reading, if it has one and the device has finished writing to it.
    fn pin(&self, page: PageId) -> Option<DeviceSlot>;

    /// Pins an empty slot for writing, if there is one.
    fn pin_empty(&self) -> Option<DeviceSlot>;

    /// Copies slots that were pinned for writing to the arena, and waits for that. This also orders the NIC's writes
    /// before the device's later reads.
    ///
    /// # Safety
    /// The caller must hold a write guard on each of the pages.
    unsafe fn copy_to_arena(&self, copies: &[(DeviceSlot, PageId)]) -> io::Result<()>;

    /// Ends a pin. If the slot was pinned for writing and now holds a page as the arena does, `filled` names that page.
    fn unpin(&self, slot: DeviceSlot, filled: Option<PageId>);
}
