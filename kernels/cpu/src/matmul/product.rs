//! Describes the operands of one matrix product, and what is done with its sums.

use baton_kernels::Activation;

use crate::buffers::CpuRows;

pub struct CpuProduct<'a> {
    pub input: CpuRows,
    pub output: CpuRows,
    /// If only some rows are multiplied, this lists the input and output row of each. Output rows are distinct.
    pub chosen: Option<&'a [(u32, u32)]>,
    pub finish: ProductEnd,
}

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub enum ProductEnd {
    Linear {
        bias: Option<CpuRows>,
        scale: f32,
        accumulate: bool,
    },
    /// The first half of the matrix gates the second. It must [split in halves](super::PackedMatrix::splits_in_halves).
    Gated(Activation),
}

impl ProductEnd {
    pub const STORE: Self = Self::Linear { bias: None, scale: 1.0, accumulate: false };
}

impl CpuProduct<'_> {
    pub fn rows(&self) -> usize {
        self.chosen.map_or(self.input.count, <[_]>::len)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> (usize, usize) {
        self.chosen.map_or((index, index), |chosen| (chosen[index].0 as usize, chosen[index].1 as usize))
    }
}
