//! Attends a few query rows to one span of keys.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_kernels::tile::PAGE_TOKENS;

use crate::matmul::format::{Bf16Panel, PanelFormat, multiply, pack_floats, pairs, store_floats};
use crate::simd::math::{exp2, soft_cap};
use crate::simd::{LANES, LINE, Simd, enter, prefetch};

/// Keys are cut at multiples of this position. Changing it changes results.
pub const SPAN_KEYS: usize = 256;
pub const SPAN_PAGES: usize = SPAN_KEYS / PAGE_TOKENS;

/// Returns the size of a row's state. A state is a line that holds `[peak, total]`, and then the weighted sum of values
/// so far. Weights are `2^(score - peak)`, and `total` is their sum.
pub fn state_floats(value_dim: usize) -> usize {
    LANES + value_dim.next_multiple_of(LANES)
}

/// Returns the size of a packed query.
#[inline(always)]
pub fn query_floats<V: Simd>(key_dim: usize) -> usize {
    (key_dim / 2).next_multiple_of(LANES) * Bf16Panel::step_floats::<V>()
}

#[inline(always)]
pub fn pack_query<V: Simd>(query: &[f32], packed: &mut [f32]) {
    for (values, packed) in query.chunks(2 * LANES).zip(packed.chunks_mut(LANES * Bf16Panel::step_floats::<V>())) {
        pack_floats::<V>(values, packed);
    }
}

pub fn clear(state: &mut [f32]) {
    state.fill(0.0);
    state[0] = f32::NEG_INFINITY;
}

/// Appends later keys' state to `state`. Onto a cleared state this is an exact copy, so spans can be computed apart.
#[inline(always)]
pub fn merge<V: Simd>(state: &mut [f32], later: &[f32]) {
    if later[0] == f32::NEG_INFINITY {
        return;
    }
    let peak = state[0].max(later[0]);
    let (old, new) = (exp2(V::splat(state[0] - peak)), exp2(V::splat(later[0] - peak)));
    for (sum, later) in state.as_chunks_mut::<LANES>().0.iter_mut().zip(later.as_chunks::<LANES>().0) {
        V::load(later).mul_add(new, V::load(sum) * old).store(sum);
    }
    state[0] = peak;
}

/// Reads tiles as lines of bfloat16. `page` counts within the span.
pub trait TileReader {
    /// A line takes this many bytes of a tile.
    const LINE_BYTES: usize;

    /// # Safety
    /// `line` must have [`LINE_BYTES`](Self::LINE_BYTES) readable bytes.
    unsafe fn keys<V: Simd>(&self, page: usize, line: *const u8) -> V;

    /// `pair` says which two of the page's tokens the line belongs to.
    ///
    /// # Safety
    /// As for [`keys`](Self::keys).
    unsafe fn values<V: Simd>(&self, page: usize, pair: usize, line: *const u8) -> V;
}

pub struct Bf16Reader;

impl TileReader for Bf16Reader {
    const LINE_BYTES: usize = LINE;

    #[inline(always)]
    unsafe fn keys<V: Simd>(&self, _page: usize, line: *const u8) -> V {
        // SAFETY: the caller promises the bytes.
        unsafe { V::read(line) }
    }

    #[inline(always)]
    unsafe fn values<V: Simd>(&self, _page: usize, _pair: usize, line: *const u8) -> V {
        // SAFETY: the caller promises the bytes.
        unsafe { V::read(line) }
    }
}

/// Addresses of tiles, each valid for as long as the span is used.
pub struct KeySpan<'a, T> {
    pub reader: &'a T,
    pub keys: [*const u8; SPAN_PAGES],
    /// A value tile has rows of `value_vectors` lines, and its stale values are read as finite.
    pub values: [*const u8; SPAN_PAGES],
    /// These are the key tiles of the next span, for prefetching. Each one's value tile lies right after it.
    pub next: [*const u8; SPAN_PAGES],
    pub key_pairs: usize,
    pub value_vectors: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

pub struct SpanScratch<'a> {
    /// `scores` and `weights` each hold `SPAN_KEYS` floats for each row.
    pub scores: &'a mut [f32],
    pub weights: &'a mut [f32],
    /// This receives the result, which is a state for each row.
    pub partial: &'a mut [f32],
    /// This has a factor for each row's capped scores.
    pub growths: &'a mut [f32],
}

impl<T: TileReader> KeySpan<'_, T> {
    /// Attends up to `R` rows, each to its `visible` keys of the span. With `fetch_next`, also starts loading the next span.
    ///
    /// # Safety
    /// The tiles of all visible pages must be readable, and `queries` must hold `R` packed rows.
    #[inline(always)]
    pub unsafe fn attend<V: Simd, const R: usize, const P: usize>(
        &self,
        queries: &[f32],
        visible: &[Range<usize>],
        fetch_next: bool,
        space: &mut SpanScratch,
    ) {
        let seen = || visible.iter().filter(|keys| !keys.is_empty());
        let first = seen().map(|keys| keys.start / PAGE_TOKENS).min().unwrap_or(0);
        let pages = first..seen().map(|keys| keys.end.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        let state = LANES + self.value_vectors * LANES;
        // SAFETY: the caller promises that the tiles are readable.
        enter!(V, unsafe { self.score::<V, R, P>(queries, pages.clone(), fetch_next, space.scores) },);
        enter!(V, {
            for (row, keys) in visible.iter().enumerate() {
                let scores = &mut space.scores[row * SPAN_KEYS..][..SPAN_KEYS];
                let weights = &mut space.weights[row * SPAN_KEYS..][..SPAN_KEYS];
                let header = self.weigh::<V>(scores, pages.clone(), keys.clone(), space.growths[row], weights);
                space.partial[row * state..][..2].copy_from_slice(&header);
            }
        },);
        // SAFETY: the caller promises that the tiles are readable.
        enter!(V, unsafe { self.sum_values::<V, R, P>(space.weights, pages, fetch_next, space.partial) },);
    }

    /// Multiplies `R` packed queries by the keys of `pages`, into a row of `SPAN_KEYS` scores each.
    ///
    /// # Safety
    /// The key tiles of those pages must be readable.
    #[inline(always)]
    pub unsafe fn score<V: Simd, const R: usize, const P: usize>(
        &self,
        queries: &[f32],
        pages: Range<usize>,
        fetch_next: bool,
        scores: &mut [f32],
    ) {
        let step_floats = Bf16Panel::step_floats::<V>();
        let query_floats = query_floats::<V>(2 * self.key_pairs);
        assert!(queries.len() >= R * query_floats);
        let scores = &mut scores.as_chunks_mut::<LANES>().0.as_chunks_mut::<SPAN_PAGES>().0[..R];
        for first in (pages.start / P * P..pages.end).step_by(P) {
            let mut keys = [std::ptr::null(); P];
            let (mut next, mut key_pages) = (keys, [0; P]);
            for tile in 0..P {
                let page = (first + tile).clamp(pages.start, pages.end - 1);
                (keys[tile], next[tile]) = (self.keys[page], self.next[(first + tile) % SPAN_PAGES]);
                key_pages[tile] = page;
            }
            let mut sums = [[V::zero(); P]; R];
            for pair in 0..self.key_pairs {
                let mut tiles = [[V::zero(); 2]; P];
                for tile in 0..P {
                    // SAFETY: a key tile has a line for each pair.
                    tiles[tile] =
                        pairs(unsafe { self.reader.keys(key_pages[tile], keys[tile].add(pair * T::LINE_BYTES)) });
                }
                if fetch_next {
                    next.iter().for_each(|tile| prefetch(tile.wrapping_add(pair * T::LINE_BYTES)));
                }
                // SAFETY: the length of `queries` was asserted above.
                unsafe {
                    multiply::<V, Bf16Panel, R, P>(
                        &mut sums,
                        tiles,
                        queries.as_ptr().add(pair * step_floats),
                        query_floats,
                    )
                };
            }
            for row in 0..R {
                for tile in 0..P {
                    sums[row][tile].store(&mut scores[row][(first + tile) % SPAN_PAGES]);
                }
            }
        }
    }

    /// Turns one row's scores into packed weights, and returns their peak and total. A hidden key weighs exactly 0, so
    /// it does not matter how many pages other rows made this one cover.
    #[inline(always)]
    fn weigh<V: Simd>(
        &self,
        scores: &mut [f32],
        pages: Range<usize>,
        keys: Range<usize>,
        growth: f32,
        weights: &mut [f32],
    ) -> [f32; 2] {
        let covered = pages.start / 2 * 2 * PAGE_TOKENS..pages.end.next_multiple_of(2) * PAGE_TOKENS;
        if keys.is_empty() {
            weights.fill(0.0);
            return [f32::NEG_INFINITY, 0.0];
        }
        let mut scale = self.scale * LOG2_E;
        if let Some(cap) = self.soft_cap {
            for scores in scores[covered.clone()].as_chunks_mut::<LANES>().0 {
                soft_cap(V::load(scores) * V::splat(self.scale), cap).store(scores);
            }
            scale = LOG2_E * growth;
        }
        scores[covered.start..keys.start].fill(f32::NEG_INFINITY);
        scores[keys.end..covered.end].fill(f32::NEG_INFINITY);
        let scores = scores[covered.clone()].as_chunks::<LANES>().0.as_chunks::<2>().0;
        let mut peak = V::splat(f32::NEG_INFINITY);
        for [low, high] in scores {
            peak = peak.max(V::load(low).max(V::load(high)));
        }
        let peak = peak.greatest() * scale;
        let mut total = V::zero();
        let step_floats = Bf16Panel::step_floats::<V>();
        let weights = weights[covered.start / 2 * step_floats..].chunks_exact_mut(LANES * step_floats);
        for ([low, high], weights) in scores.iter().zip(weights) {
            let low = V::load(low).mul_add(V::splat(scale), V::splat(-peak)).coarse_exp2();
            let high = V::load(high).mul_add(V::splat(scale), V::splat(-peak)).coarse_exp2();
            store_floats(low, high, weights);
            total = total + (low + high);
        }
        [peak, total.sum()]
    }

    #[inline(always)]
    unsafe fn sum_values<V: Simd, const R: usize, const P: usize>(
        &self,
        weights: &[f32],
        pages: Range<usize>,
        fetch_next: bool,
        partial: &mut [f32],
    ) {
        let (vectors, step_floats) = (self.value_vectors, Bf16Panel::step_floats::<V>());
        assert!(weights.len() >= R * SPAN_KEYS && pages.end <= SPAN_PAGES);
        let partial = &mut partial.as_chunks_mut::<LANES>().0[..R * (1 + vectors)];
        for first in (0..vectors).step_by(P) {
            let mut columns = [0; P];
            for (tile, column) in columns.iter_mut().enumerate() {
                *column = (first + tile).min(vectors - 1);
            }
            let mut sums = [[V::zero(); P]; R];
            for page in pages.clone() {
                for pair in 0..PAGE_TOKENS / 2 {
                    let mut tiles = [[V::zero(); 2]; P];
                    for tile in 0..P {
                        let offset = (pair * vectors + columns[tile]) * T::LINE_BYTES;
                        // SAFETY: a value tile has `vectors` lines for each pair.
                        tiles[tile] = pairs(unsafe { self.reader.values(page, pair, self.values[page].add(offset)) });
                        if fetch_next {
                            prefetch(self.next[page].wrapping_add(self.key_pairs * T::LINE_BYTES + offset));
                        }
                    }
                    let step = (page * PAGE_TOKENS / 2 + pair) * step_floats;
                    // SAFETY: the length of `weights` was asserted above.
                    unsafe { multiply::<V, Bf16Panel, R, P>(&mut sums, tiles, weights.as_ptr().add(step), SPAN_KEYS) };
                }
            }
            for row in 0..R {
                for tile in 0..P {
                    sums[row][tile].store(&mut partial[row * (1 + vectors) + 1 + columns[tile]]);
                }
            }
        }
    }
}
