//! Defines the formats whose codes are decoded to floats in registers, and then multiplied as bfloat16 weights are.
//! Every decoded value is exact in bfloat16, and a group's first line holds the factor that completes it.

use baton_kernels::Fp4;

use super::format::{GroupStats, Operand, PanelFormat, PanelKind};
use crate::simd::{LANES, LINE, Simd};

/// Makes an operand of the weights of a step's two inputs.
#[inline(always)]
fn joined<V: Simd>(even: V, odd: V) -> Operand<V> {
    if V::BF16 { [even.shift_right(16).or(odd); 2] } else { [even, odd] }
}

/// A step is half a line: the 16 outputs' codes for one input, and then for the next. The header holds 256 times the
/// scales.
pub struct Fp8Panel;

impl PanelFormat for Fp8Panel {
    const KIND: PanelKind = PanelKind::Fp8;

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is two lines.
        let [even, odd] = unsafe { quarter.add(step * 2 * LANES).cast::<[[u8; LANES]; 2]>().read() };
        joined(V::from_e4m3(even), V::from_e4m3(odd))
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, _stats: &GroupStats, sum: V) -> V {
        products.mul_add(header, sum)
    }
}

/// A step is half a line, with two signed bytes for each output. The header holds the scales over 65,536.
pub struct StoredInt8Panel;

impl PanelFormat for StoredInt8Panel {
    const KIND: PanelKind = PanelKind::StoredInt8;

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is two lines.
        let halves = V::from_i8(unsafe { quarter.add(step * 2 * LANES).cast::<[i8; 2 * LANES]>().read() });
        joined(halves.shift_left(16).int_to_float(), halves.and(V::splat_bits(0xffff_0000)).int_to_float())
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, stats: &GroupStats, sum: V) -> V {
        Fp8Panel::finish(products, header, stats, sum)
    }
}

/// One line holds four steps, with a byte of each lane for each. The header's first line holds 4 times the outputs'
/// factors, and the bytes of its other lines are their [short scales](Fp4::short_scales).
pub struct Fp4Panel;

impl PanelFormat for Fp4Panel {
    const KIND: PanelKind = PanelKind::Fp4;

    #[inline(always)]
    unsafe fn weights<V: Simd>(quarter: *const u8, step: usize) -> Operand<V> {
        // SAFETY: a quarter is one line.
        let codes = unsafe { V::read(quarter) };
        [codes.shift_right(8 * step as u32).e2m1_to_float(), codes.shift_right(8 * step as u32 + 4).e2m1_to_float()]
    }

    #[inline(always)]
    unsafe fn scaled<V: Simd>([even, odd]: Operand<V>, header: *const u8, quarter: usize) -> Operand<V> {
        // SAFETY: a line of scales covers eight quarters.
        let bytes = unsafe { V::read(header.add((1 + quarter / 8) * LINE)) }.shift_right(quarter as u32 / 2 % 4 * 8);
        let scales = bytes.shift_left(20).and(V::splat_bits(0xff << 20)).or(V::splat_bits(Fp4::SCALE_BASE));
        joined(even * scales, odd * scales)
    }

    #[inline(always)]
    fn finish<V: Simd>(products: V, header: V, stats: &GroupStats, sum: V) -> V {
        Fp8Panel::finish(products, header, stats, sum)
    }
}
