//! Cuts pages into the pieces in which they travel. Both ends of a link must cut them alike.

use std::ops::Range;

use crate::ucx::Medium;

const TCP_PIECE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
pub struct PieceLayout {
    page_bytes: usize,
    piece_bytes: usize,
}

impl PieceLayout {
    /// Makes pieces of nearly equal size, as large as the medium allows. With no medium, the link is plain tcp.
    pub fn new(page_bytes: usize, medium: Option<Medium>) -> Self {
        let limit = match medium {
            None => TCP_PIECE_BYTES,
            // A put carries a whole page.
            Some(Medium::Verbs) => page_bytes,
            Some(medium) => medium.message_limit(),
        };
        Self { page_bytes, piece_bytes: page_bytes.div_ceil(page_bytes.div_ceil(limit)) }
    }

    pub fn page_bytes(self) -> usize {
        self.page_bytes
    }

    pub fn pieces_per_page(self) -> usize {
        self.page_bytes.div_ceil(self.piece_bytes)
    }

    /// The slot that a transfer's `index`th piece belongs to, and the piece's place in that page.
    pub fn locate(self, index: usize) -> (usize, Range<usize>) {
        let start = index % self.pieces_per_page() * self.piece_bytes;
        (index / self.pieces_per_page(), start..self.page_bytes.min(start + self.piece_bytes))
    }
}
