//! Multiplies matrices. It packs the activations and then shares tiles among the threads, so no sum is split between
//! them.

mod decoded;
mod expanded;
pub mod format;
pub mod image;
mod matrix;
mod pack;
mod product;
mod segment;
mod shape;
mod tile;

use std::cell::RefCell;
use std::cmp::Reverse;

use format::PanelKind;
pub use matrix::{PackedMatrix, PanelSegment};
use product::ProductThreads;
pub use product::{CpuProduct, ProductEnd};
use segment::SegmentProduct;
pub use shape::PanelShape;

use crate::isa::DetectedIsa;
use crate::memory::CpuScratch;
use crate::simd::{Simd, dispatch};
use crate::thread_pool::ThreadPool;

/// From this many rows on, the decoded formats are expanded once instead of being unpacked for each band. int8 gains
/// less by it, so it is expanded only from twice as many rows.
const ROWS_TO_EXPAND: usize = 24;

/// One thread takes on a product of at most this many rows, which bounds its packed inputs.
const ROWS_OF_ONE_THREAD: usize = 128;

/// Computes a product. The operands' widths must match the matrix.
pub fn matmul(
    product: &CpuProduct,
    matrix: &PackedMatrix,
    isa: DetectedIsa,
    pool: &ThreadPool,
    scratch: &mut CpuScratch,
) {
    run(product, matrix, isa, ProductThreads::All(pool), scratch);
}

/// Computes products that write different rows, such as those of a layer's experts.
///
/// Those of few rows share one operation of the pool, in which a thread takes a whole product if there are enough. It
/// then reads one long run of weights, finds the inputs that it packed in its own cache, and waits for nobody.
pub fn matmul_each(
    mut products: Vec<(CpuProduct, &PackedMatrix)>,
    isa: DetectedIsa,
    pool: &ThreadPool,
    scratch: &mut CpuScratch,
) {
    thread_local!(static PACKED: RefCell<CpuScratch> = RefCell::default());
    // With the longest tasks first, the threads finish at nearly the same time.
    products.sort_by_key(|(product, _)| Reverse(product.rows()));
    let (large, small) =
        products.split_at(products.partition_point(|(product, _)| product.rows() > ROWS_OF_ONE_THREAD));
    for (product, matrix) in large {
        matmul(product, matrix, isa, pool, scratch);
    }
    // The products that would leave some threads idle in the last round are cut, so that every thread gets equally many pieces.
    let (threads, progress) = (pool.threads(), &**pool.progress());
    let whole = small.len() / threads * threads;
    let pieces = threads / greatest_common_divisor(threads, small.len() - whole);
    pool.run(whole + (small.len() - whole) * pieces, &|task| {
        let (index, piece, pieces) = match task.checked_sub(whole) {
            None => (task, 0, 1),
            Some(later) => (whole + later / pieces, later % pieces, pieces),
        };
        let ((product, matrix), thread) = (&small[index], ProductThreads::One { piece, pieces, progress });
        PACKED.with_borrow_mut(|scratch| run(product, matrix, isa, thread, scratch));
    });
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

fn run(
    product: &CpuProduct,
    matrix: &PackedMatrix,
    isa: DetectedIsa,
    threads: ProductThreads,
    scratch: &mut CpuScratch,
) {
    for segment in matrix.segments.iter().filter(|segment| segment.outputs > 0 && product.rows() > 0) {
        dispatch!(isa, V => {
            type Floats = <V as Simd>::Floats;
            match segment.shape.kind {
                PanelKind::Bf16 => SegmentProduct::<Floats, format::Bf16Panel>::new(product, segment).run(threads, scratch),
                PanelKind::Int4 => SegmentProduct::<Floats, format::Int4Panel>::new(product, segment).run(threads, scratch),
                PanelKind::Fp8 | PanelKind::StoredInt8 | PanelKind::Fp4 if product.rows() >= ROWS_TO_EXPAND => {
                    SegmentProduct::<Floats, expanded::Widened>::new(product, segment).run(threads, scratch)
                }
                PanelKind::Fp8 => SegmentProduct::<Floats, decoded::Fp8Panel>::new(product, segment).run(threads, scratch),
                PanelKind::StoredInt8 => {
                    SegmentProduct::<Floats, decoded::StoredInt8Panel>::new(product, segment).run(threads, scratch)
                }
                PanelKind::Fp4 => SegmentProduct::<Floats, decoded::Fp4Panel>::new(product, segment).run(threads, scratch),
                PanelKind::Int8 if const { !V::BYTES } && product.rows() >= 2 * ROWS_TO_EXPAND => {
                    SegmentProduct::<V, expanded::PairedInt8>::new(product, segment).run(threads, scratch)
                }
                PanelKind::Int8 => SegmentProduct::<V, format::Int8Panel>::new(product, segment).run(threads, scratch),
            }
        });
    }
}
