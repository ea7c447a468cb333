//! The arena as a link sees it: pages cut into pieces.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use baton_kv::{Arena, PageId};

use crate::TransferError;
use crate::protocol::MAX_SLOTS;

/// Refuses a list that is too long, or that names a page outside the arena.
pub fn check_list(arena: &Arena, pages: &[PageId]) -> Result<(), TransferError> {
    if pages.len() > MAX_SLOTS {
        return Err(TransferError::Invalid(format!("{} pages exceed the limit of {MAX_SLOTS}", pages.len())));
    }
    match pages.iter().find(|page| page.index() >= arena.pages()) {
        Some(page) => Err(TransferError::Invalid(format!("page {} is outside the pool", page.0))),
        None => Ok(()),
    }
}

/// Use it only on pages of a transfer whose event is still to come: until then the caller has lent them to us.
pub struct Pages {
    arena: Arc<Arena>,
    page_bytes: usize,
    piece_bytes: usize,
}

impl Pages {
    /// Cuts pages into near-equal pieces of at most `piece_limit` bytes.
    pub fn new(arena: Arc<Arena>, piece_limit: usize) -> Self {
        let page_bytes = arena.layout().page_bytes();
        let piece_bytes = page_bytes.div_ceil(page_bytes.div_ceil(piece_limit));
        Self { arena, page_bytes, piece_bytes }
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub fn pieces_per_page(&self) -> usize {
        self.page_bytes.div_ceil(self.piece_bytes)
    }

    /// The slot that a transfer's `index`th piece belongs to, and its place in that page.
    pub fn locate(&self, index: usize) -> (usize, Range<usize>) {
        let start = index % self.pieces_per_page() * self.piece_bytes;
        (index / self.pieces_per_page(), start..self.page_bytes.min(start + self.piece_bytes))
    }

    pub fn read(&self, page: PageId) -> &[u8] {
        // SAFETY: the page lies in the arena, and nobody writes a page that is lent for sending or fully received.
        unsafe { std::slice::from_raw_parts(self.start(page), self.page_bytes) }
    }

    pub fn write(&mut self, page: PageId) -> &mut [u8] {
        // SAFETY: the page lies in the arena, and nobody else touches a page that is lent for receiving.
        unsafe { std::slice::from_raw_parts_mut(self.start(page), self.page_bytes) }
    }

    fn start(&self, page: PageId) -> *mut u8 {
        self.arena.page(page).expect("pages are checked as they are lent")
    }
}
