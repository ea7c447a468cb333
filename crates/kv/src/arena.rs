//! The host memory that holds pages.

use std::io;

use memmap2::{MmapMut, MmapRaw};

use crate::{PageId, PageLayout};

/// One zeroed mapping of equal pages, which costs no memory until it is written.
///
/// Kernels, transports and network cards write to it at once, so it hands out addresses rather than
/// references. Leases decide who may touch which page.
#[derive(Debug)]
pub struct Arena {
    memory: MmapRaw,
    layout: PageLayout,
    pages: usize,
}

impl Arena {
    pub fn new(layout: PageLayout, pages: usize) -> io::Result<Self> {
        let bytes = pages.checked_mul(layout.page_bytes()).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = MmapMut::map_anon(bytes)?;
        // Only a hint: without huge pages attention is slower, not wrong.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { memory: memory.into(), layout, pages })
    }

    pub fn layout(&self) -> &PageLayout {
        &self.layout
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn base(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }

    /// Has the kernel back `pages` with memory now, and not at their first write. Their contents stay as they are.
    pub fn populate(&self, pages: &[PageId]) {
        let bytes = self.layout.page_bytes();
        for page in pages.iter().filter(|page| page.index() < self.pages) {
            // Only a hint, which old kernels refuse.
            let _ = self.memory.advise_range(memmap2::Advice::PopulateWrite, page.index() * bytes, bytes);
        }
    }

    /// The page's first byte, or `None` if the arena has no such page.
    pub fn page(&self, page: PageId) -> Option<*mut u8> {
        (page.index() < self.pages).then(|| self.base().wrapping_add(page.index() * self.layout.page_bytes()))
    }
}
