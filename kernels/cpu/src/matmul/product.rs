//! Describes the operands of one matrix product, and what is done with its sums.

use std::sync::atomic::AtomicU64;

use baton_kernels::Activation;

use crate::buffers::CpuRows;
use crate::thread_pool::ThreadPool;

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

/// Which threads compute a product.
#[derive(Clone, Copy)]
pub enum ProductThreads<'a> {
    All(&'a ThreadPool),
    /// The calling thread computes one of `pieces` shares of the outputs, for which it packs all the inputs.
    One {
        piece: usize,
        pieces: usize,
        progress: &'a AtomicU64,
    },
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
