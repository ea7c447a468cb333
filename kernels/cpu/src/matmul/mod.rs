//! Matrix products: packs the activations, then shares tiles among the threads. No sum is ever split between them.

mod expanded;
pub mod format;
mod job;
mod matrix;
mod pack;
mod tile;

use baton_kernels::Activation;
use format::Kind;
use job::Job;
pub use matrix::Matrix;

use crate::buffers::Rows;
use crate::isa::Detected;
use crate::memory::Scratch;
use crate::pool::Pool;
use crate::simd::{Simd, dispatch};

/// From this many rows on, FP8 weights are expanded once instead of being unpacked for each band. int8 gains less by
/// it, and waits for twice as many.
const ROWS_TO_EXPAND: usize = 24;

pub struct Product<'a> {
    pub input: Rows,
    pub output: Rows,
    /// The input and output row of each product, where it is not all rows in order. Output rows are distinct.
    pub chosen: Option<&'a [(u32, u32)]>,
    pub finish: Finish,
}

/// What becomes of the sums.
#[derive(Clone, Copy)]
pub enum Finish {
    Linear {
        bias: Option<Rows>,
        scale: f32,
        accumulate: bool,
    },
    /// The first half of the matrix gates the second. It must [split in halves](Matrix::splits_in_halves).
    Gated(Activation),
}

impl Finish {
    pub const STORE: Self = Self::Linear { bias: None, scale: 1.0, accumulate: false };
}

impl Product<'_> {
    /// The operands' widths must match the matrix.
    pub fn run(&self, matrix: &Matrix, isa: Detected, pool: &Pool, scratch: &mut Scratch) {
        for segment in matrix.segments.iter().filter(|segment| segment.outputs > 0 && self.rows() > 0) {
            dispatch!(isa, V => {
                type Floats = <V as Simd>::Floats;
                match segment.shape.kind {
                    Kind::Bf16 => Job::<Floats, format::Bf16>::new(self, segment).run(pool, scratch),
                    Kind::Int4 => Job::<Floats, format::Int4>::new(self, segment).run(pool, scratch),
                    Kind::Fp8 if self.rows() >= ROWS_TO_EXPAND => {
                        Job::<Floats, expanded::WideFp8>::new(self, segment).run(pool, scratch)
                    }
                    Kind::Fp8 => Job::<Floats, format::Fp8>::new(self, segment).run(pool, scratch),
                    Kind::Int8 if const { !V::BYTES } && self.rows() >= 2 * ROWS_TO_EXPAND => {
                        Job::<V, expanded::PairedInt8>::new(self, segment).run(pool, scratch)
                    }
                    Kind::Int8 => Job::<V, format::Int8>::new(self, segment).run(pool, scratch),
                }
            });
        }
    }

    fn rows(&self) -> usize {
        self.chosen.map_or(self.input.count, <[_]>::len)
    }

    #[inline(always)]
    fn row(&self, index: usize) -> (usize, usize) {
        self.chosen.map_or((index, index), |chosen| (chosen[index].0 as usize, chosen[index].1 as usize))
    }
}
