//! Presents the entries of compressed attention, and the window that follows them, as the pages of a shorter sequence.

use std::ops::Range;

use baton_kernels::tile::{PAGE_TOKENS, key_index};
use baton_kernels::{EntryHeads, EntryReach, KvHeads};
use baton_kv::KvType;

use super::span::{SPAN_KEYS, SPAN_PAGES};
use crate::cell;
use crate::pages::{SequenceRun, StepPages};
use crate::simd::LINE;

pub struct EntryRow<'a> {
    pub pages: &'a StepPages,
    pub run: &'a SequenceRun,
    pub heads: &'a EntryHeads,
    pub position: usize,
    pub reach: EntryReach,
    pub chosen: Option<&'a [f32]>,
    /// The window's tokens lie here. An index has none.
    pub window: Option<&'a KvHeads>,
}

impl EntryRow<'_> {
    /// Returns the floats that [`find`](Self::find) needs.
    pub fn scratch_floats(&self) -> usize {
        SPAN_PAGES * self.heads.kv.layout.head_bytes().next_multiple_of(LINE) / size_of::<f32>()
    }

    /// Copies one span of the row's keys to `scratch`, points `cells` at those pages, and returns which they are.
    pub fn find(&self, span: usize, cells: &mut [*const u8; SPAN_PAGES], scratch: &mut [f32]) -> Range<usize> {
        let keys = self.reach.keys(self.position);
        let firsts = (span * SPAN_KEYS..keys.min((span + 1) * SPAN_KEYS)).step_by(PAGE_TOKENS);
        let (pages, tiles) = (0..firsts.len(), scratch.chunks_exact_mut(self.scratch_floats() / SPAN_PAGES));
        for ((cell, first), tile) in cells.iter_mut().zip(firsts).zip(tiles) {
            let tile = tile.as_mut_ptr().cast::<u8>();
            for key in first..keys.min(first + PAGE_TOKENS) {
                match self.window.filter(|_| key >= self.reach.entries(self.position)) {
                    Some(kv) => {
                        let position = self.position + 1 + key - keys;
                        let head = self.pages.page_at(self.run, kv.group, position).wrapping_add(kv.start(0));
                        let source = (head.cast_const(), position % PAGE_TOKENS);
                        // SAFETY: the step holds the source's page, and the target is a whole head of the scratch.
                        unsafe { cell::copy(&kv.layout, source, (tile, key - first)) };
                    }
                    // SAFETY: the target is a whole head of the scratch.
                    None => unsafe { self.copy_entry(key, tile, key - first) },
                }
            }
            *cell = tile;
        }
        pages
    }

    /// # Safety
    /// `tile` must be a head of the entries' layout, which no other thread uses.
    unsafe fn copy_entry(&self, key: usize, tile: *mut u8, token: usize) {
        // A number that no index wrote must not lead outside the sequence.
        let last = (self.position + 1) / self.heads.ratio - 1;
        let position = self.heads.position(self.chosen.map_or(key, |chosen| chosen[key] as usize).min(last));
        let (layout, page) = (&self.heads.kv.layout, self.pages.page_at(self.run, self.heads.kv.group, position));
        let [elements, scale] = self.heads.starts(position).map(|byte| page.wrapping_add(byte).cast_const());
        // SAFETY: the step holds the entry's page, and the caller promises the tile, which its scales follow.
        unsafe {
            match layout.kv_type {
                KvType::Bf16 => spread::<u16>(elements.cast(), layout.key_dim, tile.cast(), token),
                KvType::Fp8 => {
                    spread(elements, layout.key_dim, tile, token);
                    tile.add(layout.tiles_bytes() + token).write(scale.read());
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn spread<T>(elements: *const T, dims: usize, tile: *mut T, token: usize) {
    for dim in (0..dims).step_by(2) {
        // SAFETY: the pair lies within the entry, and its place within the key tile.
        unsafe { elements.add(dim).copy_to_nonoverlapping(tile.add(key_index(token, dim)), 2) };
    }
}
