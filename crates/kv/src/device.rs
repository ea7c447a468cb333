//! A GPU's pages, as the threads that move pages see them.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

/// The memory of a device that owns its pages.
///
/// Ranges are offsets from [`base`](Self::base), and lie within [`bytes`](Self::bytes). Calls come from many threads at
/// once. Each selects the device itself, blocks until it is done, and never waits behind a step. They need no order with
/// steps: a page is read only after the step that wrote it has completed, and written only while no step uses it.
///
/// # Safety
/// `base` and `bytes` must describe device memory that stays allocated while this lives, or until it is
/// [released](Self::release), since NICs are given it.
pub unsafe trait DeviceMemory: Send + Sync {
    /// The device address of page 0. Pages lie end to end.
    fn base(&self) -> u64;

    fn bytes(&self) -> usize;

    /// The device's PCI domain, bus and slot.
    fn pci_address(&self) -> io::Result<[usize; 3]>;

    /// Selects the device for the calling thread.
    fn select(&self) -> io::Result<()>;

    /// Copies `ranges` end to end into `to`, which is as long as all of them.
    ///
    /// # Safety
    /// The caller must hold guards on the ranges' pages.
    unsafe fn download(&self, ranges: &[Range<usize>], to: &mut [u8]) -> io::Result<()>;

    /// Fills `ranges` from `from`, which is as long as all of them. Every kernel that is launched later sees the bytes.
    ///
    /// # Safety
    /// The caller must hold write guards on the ranges' pages.
    unsafe fn upload(&self, from: &[u8], ranges: &[Range<usize>]) -> io::Result<()>;

    /// Computes the CRC-64/NVME of each range, on the device. A range is some whole heads of one page.
    ///
    /// # Safety
    /// The caller must hold guards on the ranges' pages.
    unsafe fn checksums(&self, ranges: &[Range<usize>]) -> io::Result<Vec<u64>>;

    /// Orders what NICs have written so far before every later kernel.
    fn flush_remote_writes(&self) -> io::Result<()>;

    /// Frees the pages, if the device can.
    ///
    /// # Safety
    /// Nothing may use or have registered them until [`resume`](Self::resume) has succeeded.
    unsafe fn release(&self) {}

    /// Allocates released pages again. They may then have another [`base`](Self::base).
    fn resume(&self) -> io::Result<()> {
        Ok(())
    }
}
