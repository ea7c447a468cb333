//! Cuts the slots of a transfer into the pieces in which they travel. Both ends of a link must cut them alike.

use std::ops::Range;

use crate::ucx::Medium;

const TCP_PIECE_BYTES: usize = 512 << 10;
/// Pieces that cannot move straight between a page and the network are copied in batches of about this size.
pub const BATCH_BYTES: usize = 2 << 20;

/// How the pieces of one link travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceDelivery {
    /// They follow their frames on the control connection.
    Stream,
    Messages(Medium),
    /// The sender writes them into the receiver's pages, over verbs.
    Puts,
}

#[derive(Clone, Copy)]
pub struct PieceLayout {
    slot_bytes: usize,
    piece_bytes: usize,
}

impl PieceLayout {
    /// Makes pieces of nearly equal size, as large as the delivery allows.
    pub fn new(slot_bytes: usize, delivery: PieceDelivery) -> Self {
        let limit = match delivery {
            PieceDelivery::Stream => TCP_PIECE_BYTES,
            PieceDelivery::Messages(medium) => medium.message_limit(),
            PieceDelivery::Puts => slot_bytes,
        };
        Self { slot_bytes, piece_bytes: slot_bytes.div_ceil(slot_bytes.div_ceil(limit)) }
    }

    pub fn pieces_per_slot(self) -> usize {
        self.slot_bytes.div_ceil(self.piece_bytes)
    }

    pub fn slot_of(self, piece: usize) -> usize {
        piece / self.pieces_per_slot()
    }

    /// Where a piece lies among the bytes of all slots, laid end to end.
    pub fn bytes_of(self, piece: usize) -> Range<usize> {
        let start = |piece| self.slot_of(piece) * self.slot_bytes + piece % self.pieces_per_slot() * self.piece_bytes;
        start(piece)..start(piece + 1)
    }
}
