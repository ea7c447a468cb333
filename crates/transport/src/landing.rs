//! The host buffer in which a link collects pieces that cannot arrive straight in their pages: those for a GPU, and on
//! tcp those that lie in several runs.

use std::ops::Range;

use crate::pieces::BATCH_BYTES;
use crate::protocol::PieceId;

/// Holds consecutive pieces of one transfer: at most a batch, and one piece more.
#[derive(Default)]
pub struct LandingBuffer {
    memory: Vec<u8>,
    /// How much of the memory the pieces fill.
    filled: usize,
    transfer: u64,
    pieces: Range<usize>,
}

impl LandingBuffer {
    /// Whether `piece` may be added without emptying the buffer first.
    pub fn takes(&self, piece: PieceId) -> bool {
        let follows = piece.transfer == self.transfer && piece.index as usize == self.pieces.end;
        self.pieces.is_empty() || (follows && self.filled < BATCH_BYTES)
    }

    /// The space for the next piece.
    pub fn space(&mut self, length: usize) -> &mut [u8] {
        let end = self.filled + length;
        if self.memory.len() < end {
            self.memory.resize(end, 0);
        }
        &mut self.memory[self.filled..end]
    }

    /// Notes that the [`space`](Self::space) of this length now holds `piece`.
    pub fn add(&mut self, piece: PieceId, length: usize) {
        let index = piece.index as usize;
        let first = if self.pieces.is_empty() { index } else { self.pieces.start };
        (self.transfer, self.pieces, self.filled) = (piece.transfer, first..index + 1, self.filled + length);
    }

    /// Empties the buffer, and returns the transfer, the pieces and the bytes that it held.
    pub fn empty(&mut self) -> Option<(u64, Range<usize>, &[u8])> {
        let (pieces, filled) = (std::mem::take(&mut self.pieces), std::mem::take(&mut self.filled));
        (!pieces.is_empty()).then(|| (self.transfer, pieces, &self.memory[..filled]))
    }
}
