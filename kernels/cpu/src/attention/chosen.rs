//! Presents the keys that an index chose for one row as the pages of a shorter sequence.

use std::ops::Range;

use baton_kernels::KvHeads;
use baton_kernels::tile::PAGE_TOKENS;

use super::span::{SPAN_KEYS, SPAN_PAGES};
use crate::cell;
use crate::pages::{SequenceRun, StepPages};
use crate::simd::LINE;

pub struct ChosenRow<'a> {
    pub pages: &'a StepPages,
    pub run: &'a SequenceRun,
    pub kv: &'a KvHeads,
    pub kv_head: usize,
    pub position: usize,
    pub block: usize,
    pub blocks: &'a [f32],
}

impl ChosenRow<'_> {
    /// Returns the floats that [`find`](Self::find) needs. Blocks of whole pages are read where they lie.
    pub fn scratch_floats(&self) -> usize {
        if self.block.is_multiple_of(PAGE_TOKENS) { 0 } else { SPAN_PAGES * self.head_floats() }
    }

    fn head_floats(&self) -> usize {
        self.kv.layout.head_bytes().next_multiple_of(LINE) / size_of::<f32>()
    }

    /// Returns the head that holds the row's `key`th chosen key, and its token there.
    fn locate(&self, key: usize) -> (*const u8, usize) {
        // A number that no index wrote must not lead outside the sequence.
        let block = (self.blocks[key / self.block] as usize).min(self.position / self.block);
        let position = (block * self.block + key % self.block).min(self.position);
        let tiles = self.pages.tiles_from(self.run, position / PAGE_TOKENS, self.kv, self.kv_head).next();
        (tiles.expect("a row's position lies within its run"), position % PAGE_TOKENS)
    }

    /// Points `cells` at pages with one span of the row's `keys` chosen keys, and returns which pages those are.
    pub fn find(
        &self,
        span: usize,
        keys: usize,
        cells: &mut [*const u8; SPAN_PAGES],
        scratch: &mut [f32],
    ) -> Range<usize> {
        let firsts = (span * SPAN_KEYS..keys.min((span + 1) * SPAN_KEYS)).step_by(PAGE_TOKENS);
        let (pages, mut heads) = (0..firsts.len(), scratch.chunks_exact_mut(self.head_floats()));
        for (cell, first) in cells.iter_mut().zip(firsts) {
            let Some(head) = heads.next() else {
                *cell = self.locate(first).0;
                continue;
            };
            let head = head.as_mut_ptr().cast::<u8>();
            for key in first..keys.min(first + PAGE_TOKENS) {
                // SAFETY: the step holds the source's page, and the target is a whole head of this thread's scratch.
                unsafe { cell::copy(&self.kv.layout, self.locate(key), (head, key - first)) };
            }
            *cell = head;
        }
        pages
    }
}
