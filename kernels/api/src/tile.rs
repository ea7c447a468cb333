//! Defines the order and the elements of a KV tile, which every back end shares.
//!
//! Each product sums over adjacent elements, which is what `vdpbf16ps` and tensor cores both want: scores sum over
//! dimensions, so keys pair dimensions; outputs sum over tokens, so values pair tokens.
//!
//! An element is a bfloat16, or an FP8 code: a sign, four bits of exponent and three of mantissa. A token's scale is
//! added to the exponents of its codes, so each code stands for a bfloat16 exactly, and is expanded by integer
//! operations alone. A cell's two tiles are followed by its 16 key scales, and then its 16 value scales.

/// A page holds this many tokens. The kernels support no other size.
pub const PAGE_TOKENS: usize = 16;

/// A key tile is `[key_dim / 2][token][2]`, so `key_dim` is even. MLA has only this tile.
#[inline(always)]
pub const fn key_index(token: usize, dim: usize) -> usize {
    (dim / 2 * PAGE_TOKENS + token) * 2 + dim % 2
}

/// A value tile is `[token / 2][value_dim][2]`.
#[inline(always)]
pub const fn value_index(token: usize, dim: usize, value_dim: usize) -> usize {
    (token / 2 * value_dim + dim) * 2 + token % 2
}

/// Rounds a value's magnitude to three bits of mantissa, with ties to even. Returns its eight bits of exponent and
/// those three.
#[inline(always)]
fn short_magnitude(value: f32) -> u32 {
    let bits = value.to_bits() & 0x7fff_ffff;
    ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20).min(0x7ff)
}

/// Returns the FP8 scale of one token's key or value, which gives its widest element the highest exponent of a code.
#[inline(always)]
pub fn fp8_scale(elements: &[f32]) -> u8 {
    let mut widest = 0;
    for element in elements {
        widest = widest.max(element.to_bits() & 0x7fff_ffff);
    }
    (short_magnitude(f32::from_bits(widest)) >> 3).saturating_sub(15) as u8
}

/// Returns the nearest code. No code is subnormal, so magnitudes below the least one's, 0 included, take that one.
#[inline(always)]
pub fn to_fp8(element: f32, scale: u8) -> u8 {
    (element.to_bits() >> 24 & 0x80 | short_magnitude(element).saturating_sub(u32::from(scale) << 3)) as u8
}

/// Returns the bits of the bfloat16 that a code stands for.
#[inline(always)]
pub const fn from_fp8(code: u8, scale: u8) -> u16 {
    ((code as i8 as u16) << 4 & 0x87f0).wrapping_add((scale as u16) << 7)
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    fn stored<const N: usize>(elements: [f32; N]) -> [f32; N] {
        let scale = fp8_scale(&elements);
        elements.map(|element| bf16::from_bits(from_fp8(to_fp8(element, scale), scale)).to_f32())
    }

    #[test]
    fn fp8_rounds_to_four_significant_bits_with_ties_to_even() {
        for unit in [1.0, 2f32.powi(-100), 2f32.powi(100)] {
            let found = stored([8.4, 8.5, 8.51, -9.5, 15.6, 0.15, -0.011].map(|element| element * unit));
            assert_eq!(found.map(|element| element / unit), [8.0, 8.0, 9.0, -10.0, 16.0, 0.15625, -0.010_742_187_5]);
        }
    }

    #[test]
    fn fp8_spans_sixteen_powers_of_two_below_the_widest_element() {
        assert_eq!(stored([-61440.0, 1.125, 0.9, 0.0, -1e-9]), [-61440.0, 1.125, 1.0, 1.0, -1.0]);
        assert_eq!(stored([0.0; 2]), [0.0; 2]);
    }

    #[test]
    fn fp8_does_not_hide_an_element_that_is_not_finite() {
        assert_eq!(stored([1.0, f32::NEG_INFINITY])[1], f32::NEG_INFINITY);
        assert!([f32::NAN, f32::from_bits(u32::MAX)].into_iter().all(|nan| stored([nan, 1.0])[0].is_nan()));
    }
}
