//! Multiplies matrices. It packs the activations and then shares tiles among the threads, so no sum is split between
//! them.

mod expanded;
pub mod format;
mod matrix;
mod pack;
mod product;
mod segment;
mod shape;
mod tile;

use format::PanelKind;
pub use matrix::PackedMatrix;
pub use product::{CpuProduct, ProductEnd};
use segment::SegmentProduct;

use crate::isa::DetectedIsa;
use crate::memory::CpuScratch;
use crate::simd::{Simd, dispatch};
use crate::thread_pool::ThreadPool;

/// From this many rows on, FP8 weights are expanded once instead of being unpacked for each band. int8 gains less by
/// it, so it is expanded only from twice as many rows.
const ROWS_TO_EXPAND: usize = 24;

/// Computes a product. The operands' widths must match the matrix.
pub fn matmul(
    product: &CpuProduct,
    matrix: &PackedMatrix,
    isa: DetectedIsa,
    pool: &ThreadPool,
    scratch: &mut CpuScratch,
) {
    for segment in matrix.segments.iter().filter(|segment| segment.outputs > 0 && product.rows() > 0) {
        dispatch!(isa, V => {
            type Floats = <V as Simd>::Floats;
            match segment.shape.kind {
                PanelKind::Bf16 => SegmentProduct::<Floats, format::Bf16Panel>::new(product, segment).run(pool, scratch),
                PanelKind::Int4 => SegmentProduct::<Floats, format::Int4Panel>::new(product, segment).run(pool, scratch),
                PanelKind::Fp8 if product.rows() >= ROWS_TO_EXPAND => {
                    SegmentProduct::<Floats, expanded::WideFp8>::new(product, segment).run(pool, scratch)
                }
                PanelKind::Fp8 => SegmentProduct::<Floats, format::Fp8Panel>::new(product, segment).run(pool, scratch),
                PanelKind::Int8 if const { !V::BYTES } && product.rows() >= 2 * ROWS_TO_EXPAND => {
                    SegmentProduct::<V, expanded::PairedInt8>::new(product, segment).run(pool, scratch)
                }
                PanelKind::Int8 => SegmentProduct::<V, format::Int8Panel>::new(product, segment).run(pool, scratch),
            }
        });
    }
}
