//! Allocates huge pages for weights and activations, and scratch space for each thread.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use baton_kernels::{Error, Result};
use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapRaw, UncheckedAdvice};

use crate::simd::{LANES, LINE};

pub const HUGE_PAGE: usize = 2 << 20;
const SLAB: usize = 64 << 20;
/// Memory is returned to the system in units of this size, which is a multiple of every system's page size.
const RELEASE_UNIT: usize = 64 << 10;

/// Cuts blocks from large mappings, so that matrices smaller than a huge page still lie on one, back to back.
#[derive(Default)]
pub struct Slabs {
    current: Option<Arc<MmapRaw>>,
    /// This part of the current slab belongs to no block yet.
    free: Range<usize>,
}

impl Slabs {
    /// Allocates zeroed bytes that start at a cache line.
    pub fn allocate(&mut self, bytes: usize) -> Result<SlabBlock> {
        let slab = match &self.current {
            Some(slab) if bytes <= self.free.len() => slab,
            _ => {
                let size = bytes.max(SLAB).checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
                let memory = MmapMut::map_anon(size.saturating_add(HUGE_PAGE))
                    .map_err(|error| Error::OutOfMemory(format!("cannot map {bytes} bytes: {error}")))?;
                // This is only a hint: without huge pages, decoding is slower but still right.
                #[cfg(target_os = "linux")]
                let _ = memory.advise(memmap2::Advice::HugePage);
                let start = memory.as_ptr().align_offset(HUGE_PAGE);
                // The spare huge page serves only to align, so that where a block goes does not depend on addresses.
                self.free = start..start + size;
                self.current.insert(Arc::new(memory.into()))
            }
        };
        let block = SlabBlock { slab: slab.clone(), offset: self.free.start, bytes };
        self.free.start += bytes.next_multiple_of(LINE);
        Ok(block)
    }
}

pub struct SlabBlock {
    slab: Arc<MmapRaw>,
    offset: usize,
    bytes: usize,
}

impl SlabBlock {
    pub fn start(&self) -> *mut u8 {
        self.slab.as_mut_ptr().wrapping_add(self.offset)
    }

    pub fn slab(&self) -> &Arc<MmapRaw> {
        &self.slab
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    pub fn words(&self) -> &[u32] {
        // SAFETY: the block is aligned and owns these bytes.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.bytes / 4) }
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        // SAFETY: the block is aligned and owns these bytes, and it is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start().cast(), self.bytes / 4) }
    }
}

impl Drop for SlabBlock {
    /// The slab lives as long as any of its blocks, so an unloaded adapter returns its memory itself.
    fn drop(&mut self) {
        let start = self.offset.next_multiple_of(RELEASE_UNIT);
        let end = (self.offset + self.bytes) / RELEASE_UNIT * RELEASE_UNIT;
        if start < end {
            // SAFETY: these pages lie within the block, and nothing uses it any more.
            let _ = unsafe { self.slab.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LANES]);

/// Reusable space that starts a cache line. It grows to the largest request, and keeps stale values.
#[derive(Default)]
pub struct CpuScratch(Vec<CacheLine>);

impl CpuScratch {
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        let lines = count.div_ceil(LANES);
        if self.0.len() < lines {
            self.0.resize(lines, CacheLine::zeroed());
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..count]
    }
}

/// Gives `body` this thread's scratch space, cut into slices of the given lengths that each start at a cache line.
pub fn with_scratch<const N: usize, R>(lengths: [usize; N], body: impl FnOnce([&mut [f32]; N]) -> R) -> R {
    thread_local!(static SCRATCH: RefCell<CpuScratch> = RefCell::default());
    SCRATCH.with_borrow_mut(|scratch| {
        let mut rest = scratch.floats(lengths.iter().map(|length| length.next_multiple_of(LANES)).sum());
        body(lengths.map(|length| {
            let (piece, after) = std::mem::take(&mut rest).split_at_mut(length.next_multiple_of(LANES));
            rest = after;
            &mut piece[..length]
        }))
    })
}
