//! Matrix products: packs the activations, then shares tiles among the threads. No sum is ever split between them.

mod expanded;
pub mod format;
mod job;
mod matrix;
mod pack;
mod product;
mod shape;
mod tile;

use format::Kind;
use job::Job;
pub use matrix::Matrix;
pub use product::{Finish, Product};

use crate::isa::Detected;
use crate::memory::Scratch;
use crate::pool::Pool;
use crate::simd::{Simd, dispatch};

/// From this many rows on, FP8 weights are expanded once instead of being unpacked for each band. int8 gains less by
/// it, and waits for twice as many.
const ROWS_TO_EXPAND: usize = 24;

/// The operands' widths must match the matrix.
pub fn matmul(product: &Product, matrix: &Matrix, isa: Detected, pool: &Pool, scratch: &mut Scratch) {
    for segment in matrix.segments.iter().filter(|segment| segment.outputs > 0 && product.rows() > 0) {
        dispatch!(isa, V => {
            type Floats = <V as Simd>::Floats;
            match segment.shape.kind {
                Kind::Bf16 => Job::<Floats, format::Bf16>::new(product, segment).run(pool, scratch),
                Kind::Int4 => Job::<Floats, format::Int4>::new(product, segment).run(pool, scratch),
                Kind::Fp8 if product.rows() >= ROWS_TO_EXPAND => {
                    Job::<Floats, expanded::WideFp8>::new(product, segment).run(pool, scratch)
                }
                Kind::Fp8 => Job::<Floats, format::Fp8>::new(product, segment).run(pool, scratch),
                Kind::Int8 if const { !V::BYTES } && product.rows() >= 2 * ROWS_TO_EXPAND => {
                    Job::<V, expanded::PairedInt8>::new(product, segment).run(pool, scratch)
                }
                Kind::Int8 => Job::<V, format::Int8>::new(product, segment).run(pool, scratch),
            }
        });
    }
}
