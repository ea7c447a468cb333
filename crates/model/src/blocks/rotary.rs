//! Caches the rotary encoding's rows. Computing them for each step would hold up a GPU for milliseconds on a long
//! prompt.

use std::sync::OnceLock;

use crate::config::Rope;

/// Rows are computed this many at a time, when one of them is first needed.
const BLOCK_POSITIONS: usize = 64;
/// The rows of this many positions are kept, in at most 64 MiB for heads of 128. Later ones are computed at each use.
const KEPT_POSITIONS: usize = 1 << 17;

pub struct RotaryTable {
    pub rope: Rope,
    blocks: Vec<OnceLock<Vec<f32>>>,
}

impl RotaryTable {
    pub fn new(rope: Rope) -> Self {
        Self { rope, blocks: vec![OnceLock::new(); KEPT_POSITIONS / BLOCK_POSITIONS] }
    }

    /// Returns a row for each position, with the same bits as [`Rope::table`] gives.
    pub fn rows(&self, positions: impl Iterator<Item = usize>) -> Vec<f32> {
        let (dims, mut rows) = (self.rope.dims(), Vec::new());
        for position in positions {
            let place = position % BLOCK_POSITIONS;
            let compute = || self.rope.table(position - place..position - place + BLOCK_POSITIONS);
            match self.blocks.get(position / BLOCK_POSITIONS) {
                Some(block) => rows.extend_from_slice(&block.get_or_init(compute)[place * dims..][..dims]),
                None => rows.extend(self.rope.table(position..position + 1)),
            }
        }
        rows
    }
}
