//! Turns FP8 tiles into the bfloat16 lines that attention multiplies. That is exact, so a row has the same bits whether
//! its lines are made in registers or in scratch memory.

use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kv::PageLayout;

use super::span::{SPAN_KEYS, SPAN_PAGES, TileReader};
use crate::simd::{LANES, LINE, Simd, prefetch};

/// A line of bfloat16 comes from this many codes.
const CODES: usize = LINE / 2;

/// The scales of a span's tokens, each moved to the exponent of the bfloat16 that it applies to.
pub struct Fp8Reader {
    /// Each lane has one token's scale twice.
    keys: [[u32; PAGE_TOKENS]; SPAN_PAGES],
    values: [[u16; PAGE_TOKENS]; SPAN_PAGES],
}

impl Fp8Reader {
    /// Reads the scales of `pages`. Tokens from `tokens` on are stale. Their values get a scale with which no code is
    /// NaN or subnormal, so a weight of 0 cancels them at full speed.
    ///
    /// # Safety
    /// The cells of `pages` must be readable, and have this layout.
    #[inline(always)]
    pub unsafe fn new(
        layout: &PageLayout,
        cells: &[*const u8; SPAN_PAGES],
        pages: Range<usize>,
        tokens: usize,
    ) -> Self {
        let mut reader = Self { keys: [[0; PAGE_TOKENS]; SPAN_PAGES], values: [[0; PAGE_TOKENS]; SPAN_PAGES] };
        let last_scales = layout.head_bytes() - PAGE_TOKENS;
        for page in pages {
            // SAFETY: a cell ends with its scales. In MLA both of these are the keys'.
            let (keys, values) = unsafe {
                let scales = cells[page].cast::<[u8; PAGE_TOKENS]>();
                (scales.byte_add(layout.tiles_bytes()).read(), scales.byte_add(last_scales).read())
            };
            for token in 0..PAGE_TOKENS {
                reader.keys[page][token] = u32::from(keys[token]) << 23 | u32::from(keys[token]) << 7;
                reader.values[page][token] = u16::from(values[token]) << 7;
            }
        }
        reader.values.as_flattened_mut()[tokens.min(SPAN_KEYS)..].fill(1 << 7);
        reader
    }

    /// Writes the tiles of `pages` into `expanded` as bfloat16 cells, and points `cells` at those.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub unsafe fn expand<V: Simd>(
        &self,
        layout: &PageLayout,
        cells: &mut [*const u8; SPAN_PAGES],
        pages: Range<usize>,
        expanded: &mut [f32],
    ) {
        let PageLayout { key_dim, value_dim, .. } = *layout;
        for (page, cell) in pages.zip(expanded.chunks_exact_mut(layout.tiles_bytes() / 2)) {
            let (codes, next) = (cells[page], cells[(page + 1) % SPAN_PAGES]);
            let (keys, values) = cell.split_at_mut(key_dim / 2 * LANES);
            for (pair, line) in keys.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                prefetch(next.wrapping_add(pair * CODES));
                // SAFETY: a key tile has a line's codes for each pair of dimensions.
                unsafe { self.keys::<V>(page, codes.add(pair * CODES)) }.store(line);
            }
            for (pair, row) in values.chunks_exact_mut(value_dim.max(1)).enumerate() {
                for (column, line) in row.chunks_mut(LANES).enumerate() {
                    let offset = layout.key_tile_bytes() + pair * 2 * value_dim + column * CODES;
                    prefetch(next.wrapping_add(offset));
                    // SAFETY: these codes start in the value tile, and 32 bytes of scales follow that.
                    unsafe { self.values::<V>(page, pair, codes.add(offset)) }.store(line);
                }
            }
            cells[page] = cell.as_ptr().cast();
        }
    }
}

/// Does [`from_fp8`](baton_kernels::tile::from_fp8) for a line.
///
/// # Safety
/// `codes` must have 32 readable bytes.
#[inline(always)]
unsafe fn decode<V: Simd>(codes: *const u8, scales: V) -> V {
    // SAFETY: the caller promises the bytes.
    let codes = V::from_i8(unsafe { codes.cast::<[i8; CODES]>().read() });
    codes.shift_left(4).and(V::splat_bits(0x87f0_87f0)).add_i16(scales)
}

impl TileReader for Fp8Reader {
    const LINE_BYTES: usize = CODES;

    #[inline(always)]
    unsafe fn keys<V: Simd>(&self, page: usize, line: *const u8) -> V {
        // SAFETY: the caller promises the bytes.
        unsafe { decode(line, bytemuck::cast(self.keys[page % SPAN_PAGES])) }
    }

    #[inline(always)]
    unsafe fn values<V: Simd>(&self, page: usize, pair: usize, line: *const u8) -> V {
        let scales: &[[u16; 2]; PAGE_TOKENS / 2] = bytemuck::cast_ref(&self.values[page % SPAN_PAGES]);
        // SAFETY: the caller promises the bytes.
        unsafe { decode(line, V::splat_bits(bytemuck::cast(scales[pair]))) }
    }
}
