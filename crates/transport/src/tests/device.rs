//! A device whose memory is really the host's, so that a test can look at it. The cluster's tests use a stand-in GPU.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use baton_kv::{DeviceMemory, KvMemory, PageLayout};

use super::node::POOL;
use crate::pieces::BATCH_BYTES;

struct PlainDevice(KvMemory);

pub fn device_memory(layout: PageLayout) -> KvMemory {
    KvMemory::on_device(layout, Arc::new(PlainDevice(KvMemory::host(layout, POOL as usize).unwrap())))
}

impl PlainDevice {
    fn at(&self, range: &Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.bytes());
        std::ptr::slice_from_raw_parts_mut((self.base() as *mut u8).wrapping_add(range.start), range.len())
    }
}

// SAFETY: the memory lives as long as the device, and no NIC is told that it is CUDA's.
unsafe impl DeviceMemory for PlainDevice {
    fn base(&self) -> u64 {
        // SAFETY: the guards are those of the memory that wraps this device.
        unsafe { self.0.base() as u64 }
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn pci_address(&self) -> io::Result<[usize; 3]> {
        Ok([0; 3])
    }

    /// This fails, so that pages pass through host buffers even where UCX knows CUDA.
    fn select(&self) -> io::Result<()> {
        Err(io::Error::other("this device is no GPU"))
    }

    unsafe fn download(&self, ranges: &[Range<usize>], mut to: &mut [u8]) -> io::Result<()> {
        assert!(to.len() <= BATCH_BYTES, "a buffer of {} bytes", to.len());
        // SAFETY: the caller holds the guards.
        ranges.iter().try_for_each(|range| io::Write::write_all(&mut to, unsafe { &*self.at(range) }))
    }

    unsafe fn upload(&self, mut from: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        assert!(from.len() < 2 * BATCH_BYTES, "a buffer of {} bytes", from.len());
        // SAFETY: the caller holds the guards.
        ranges.iter().try_for_each(|range| io::Read::read_exact(&mut from, unsafe { &mut *self.at(range) }))
    }

    unsafe fn checksums(&self, ranges: &[Range<usize>]) -> io::Result<Vec<u64>> {
        // SAFETY: the caller holds the guards.
        Ok(ranges.iter().map(|range| crc_fast::crc64_nvme(unsafe { &*self.at(range) })).collect())
    }

    fn flush_remote_writes(&self) -> io::Result<()> {
        Ok(())
    }
}
