//! Rewrites weights into faster forms before many rows use them. Each form gives the same bits as its stored format.

use super::decoded::{Fp4Panel, Fp8Panel, StoredInt8Panel};
use super::format::{Bf16Panel, GroupStats, Int8Panel, Operand, PanelFormat, PanelKind, STEPS, quantize};
use crate::simd::{LINE, Simd, unrolled};

/// A [decoded](super::decoded) format rewritten as bfloat16. Otherwise each band would decode the same codes again.
pub struct Widened;

impl Widened {
    #[inline(always)]
    fn decode<V: Simd, F: PanelFormat>(stored: &[V], group: &mut [V]) {
        group[0] = stored[0];
        let quarters = stored[F::HEADER_LINES..].chunks_exact(F::BLOCK_LINES / 4);
        for (index, (quarter, lines)) in quarters.zip(group[1..].chunks_exact_mut(4)).enumerate() {
            unrolled!(step in 4, {
                // SAFETY: this is one of the stored group's quarters.
                let [even, odd] =
                    unsafe { F::scaled::<V>(F::weights(quarter.as_ptr().cast(), step), stored.as_ptr().cast(), index) };
                lines[step] = if V::BF16 { even } else { even.shift_right(16).or(odd) };
            });
        }
    }
}

impl PanelFormat for Widened {
    /// All the decoded formats have blocks of as many inputs as this one.
    const KIND: PanelKind = PanelKind::Fp8;
    const EXPANDS: bool = true;
    const BLOCK_LINES: usize = STEPS;

    #[inline(always)]
    fn expand<V: Simd>(kind: PanelKind, stored: &[V], group: &mut [V]) {
        match kind {
            PanelKind::Fp4 => Self::decode::<V, Fp4Panel>(stored, group),
            PanelKind::StoredInt8 => Self::decode::<V, StoredInt8Panel>(stored, group),
            _ => Self::decode::<V, Fp8Panel>(stored, group),
        }
    }

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: an expanded block is laid out as one of bfloat16.
        unsafe { Bf16Panel::weights(quarter, step) }
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, stats: &GroupStats, sum: V) -> V {
        Fp8Panel::finish(products, header, stats, sum)
    }
}

/// Multiplies int8 on a set with no instruction for bytes, by Winograd's inner product, which takes half the
/// multiplications:
///
/// `w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1`
///
/// The last two terms are summed once for each group: the weights' into a second header line, and the row's into its
/// stats.
pub struct PairedInt8;

impl PanelFormat for PairedInt8 {
    const KIND: PanelKind = PanelKind::Int8;
    const EXPANDS: bool = true;
    const HEADER_LINES: usize = 2;
    const BLOCK_LINES: usize = 2 * STEPS;

    #[inline(always)]
    fn is_native<V: Simd>() -> bool {
        false
    }

    #[inline(always)]
    fn expand<V: Simd>(_kind: PanelKind, stored: &[V], group: &mut [V]) {
        let mut own_products = V::zero();
        for (lines, &bytes) in group[2..].as_chunks_mut().0.iter_mut().zip(&stored[1..]) {
            *lines = Int8Panel::widen(bytes);
            own_products = own_products.dot_i16(lines[0], lines[1]);
        }
        (group[0], group[1]) = (stored[0], own_products);
    }

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is eight lines.
        unsafe { [V::read(quarter.add(2 * step * LINE)), V::read(quarter.add((2 * step + 1) * LINE))] }
    }

    #[inline(always)]
    fn pack<V: Simd>(values: &[f32], packed: &mut [f32], stats: &mut GroupStats) {
        let quantized = quantize::<V>(values);
        Int8Panel::store_wide(&quantized.multiples, packed);
        let mut own_products = V::zero();
        for pairs in bytemuck::cast::<_, [V; 2]>(quantized.multiples) {
            own_products = own_products.dot_i16(pairs, pairs.shift_right(16));
        }
        // The sum is below 2^24, so it is exact as a float.
        *stats = quantized.stats(own_products.int_to_float().sum() as i32);
    }

    #[inline(always)]
    unsafe fn start<V: Simd>(&[_, correction]: &GroupStats, header: *const u8) -> V {
        // SAFETY: the caller promises a group, and an expanded group has two header lines.
        V::splat(correction).sub_i32(unsafe { V::read(header.add(LINE)) })
    }

    #[inline(always)]
    fn dot<V: Simd>(sum: V, weights: Operand<V>, inputs: Operand<V>) -> V {
        sum.dot_i16(weights[0].add_i16(inputs[1]), weights[1].add_i16(inputs[0]))
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, stats: &GroupStats, sum: V) -> V {
        Int8Panel::finish(products, header, stats, sum)
    }
}
