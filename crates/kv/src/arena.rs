//! The host memory that holds pages, and the guards that are the only safe way to a page's bytes.
//!
//! Leases decide who should touch a page. Guards turn a mistake in that into an error, where it would be a data race.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::{MmapMut, MmapRaw};

use crate::{PageId, PageLayout};

/// The state of a page that has a write guard. Any lower value is its number of read guards.
const WRITER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PageAccessError {
    #[error("page {} is outside the pool", .0.0)]
    Missing(PageId),
    #[error("page {} is in use by another transfer", .0.0)]
    Busy(PageId),
}

/// One zeroed mapping of equal pages, which costs no memory until it is written.
#[derive(Debug)]
pub struct Arena {
    memory: MmapRaw,
    layout: PageLayout,
    /// The guards that each page has now.
    states: Box<[AtomicU32]>,
}

impl Arena {
    pub fn new(layout: PageLayout, pages: usize) -> io::Result<Self> {
        let bytes = pages.checked_mul(layout.page_bytes()).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = MmapMut::map_anon(bytes)?;
        // This is only a hint: without huge pages, attention is slower but still right.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { memory: memory.into(), layout, states: (0..pages).map(|_| AtomicU32::new(0)).collect() })
    }

    pub fn layout(&self) -> &PageLayout {
        &self.layout
    }

    pub fn pages(&self) -> usize {
        self.states.len()
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// Gives a page's bytes for reading, unless it has a write guard. It never waits.
    pub fn read(self: &Arc<Self>, page: PageId) -> Result<PageReadGuard, PageAccessError> {
        self.acquire(page, |state| (state < WRITER - 1).then(|| state + 1))?;
        Ok(PageReadGuard { arena: self.clone(), page })
    }

    /// Gives a page's bytes for writing, unless it has any other guard. It never waits.
    pub fn write(self: &Arc<Self>, page: PageId) -> Result<PageWriteGuard, PageAccessError> {
        self.acquire(page, |state| (state == 0).then_some(WRITER))?;
        Ok(PageWriteGuard { arena: self.clone(), page })
    }

    fn acquire(&self, page: PageId, next: impl Fn(u32) -> Option<u32>) -> Result<(), PageAccessError> {
        let state = self.states.get(page.index()).ok_or(PageAccessError::Missing(page))?;
        // This pairs with the release in each guard's `drop`, so the last holder's accesses come before ours.
        match state.fetch_update(Ordering::Acquire, Ordering::Relaxed, next) {
            Ok(_) => Ok(()),
            Err(_) => Err(PageAccessError::Busy(page)),
        }
    }

    fn bytes_of(&self, page: PageId) -> *mut [u8] {
        let length = self.layout.page_bytes();
        std::ptr::slice_from_raw_parts_mut(self.memory.as_mut_ptr().wrapping_add(page.index() * length), length)
    }

    /// The address of page 0, for kernels and devices, which cannot go through a guard's slice.
    ///
    /// # Safety
    /// Whoever reads or writes a page through this address must hold the matching guard, or must know from its leases
    /// that nobody holds a conflicting one.
    pub unsafe fn base(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }

    /// Has the operating system back `pages` with memory now, and not at their first write. Their contents stay as they
    /// are.
    pub fn populate(&self, pages: &[PageId]) {
        let bytes = self.layout.page_bytes();
        for page in pages.iter().filter(|page| page.index() < self.pages()) {
            // This is only a hint, which old versions of Linux refuse.
            let _ = self.memory.advise_range(memmap2::Advice::PopulateWrite, page.index() * bytes, bytes);
        }
    }
}

/// Shared access to one page's bytes. No write guard for that page exists while this does.
pub struct PageReadGuard {
    arena: Arc<Arena>,
    page: PageId,
}

impl PageReadGuard {
    pub fn page(&self) -> PageId {
        self.page
    }
}

impl Deref for PageReadGuard {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the page lies in the mapping, which the guard keeps, and its state shuts out writers.
        unsafe { &*self.arena.bytes_of(self.page) }
    }
}

impl Drop for PageReadGuard {
    fn drop(&mut self) {
        self.arena.states[self.page.index()].fetch_sub(1, Ordering::Release);
    }
}

/// Exclusive access to one page's bytes. No other guard for that page exists while this does.
pub struct PageWriteGuard {
    arena: Arc<Arena>,
    page: PageId,
}

impl Deref for PageWriteGuard {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the page lies in the mapping, which the guard keeps, and its state shuts out all other guards.
        unsafe { &*self.arena.bytes_of(self.page) }
    }
}

impl DerefMut for PageWriteGuard {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the same holds as in `deref`, and the guard itself is borrowed exclusively.
        unsafe { &mut *self.arena.bytes_of(self.page) }
    }
}

impl Drop for PageWriteGuard {
    fn drop(&mut self) {
        self.arena.states[self.page.index()].store(0, Ordering::Release);
    }
}
