//! Tracks where the current step's keys and values lie in the arena.

use std::sync::Arc;

use baton_kernels::tile::{PAGE_TOKENS, key_index, value_index};
use baton_kernels::{Error, PageWork, Result, require};
use baton_kv::{Arena, PageId, PageLayout};

/// A sequence's share of the step.
#[derive(Clone, Copy)]
pub struct SequenceRun {
    pub first_row: usize,
    pub start: usize,
    pub tokens: usize,
    /// Its block table begins at this index of [`StepPages::tables`].
    table: usize,
}

impl SequenceRun {
    pub fn end(&self) -> usize {
        self.start + self.tokens
    }
}

pub struct StepPages {
    arena: Arc<Arena>,
    pub runs: Vec<SequenceRun>,
    /// These are the runs' block tables, whose pages have been checked against the arena.
    tables: Vec<PageId>,
    /// Each row's page, and its token within it.
    slots: Vec<(PageId, usize)>,
}

impl StepPages {
    pub fn new(arena: Arc<Arena>) -> Result<Self> {
        let layout = arena.layout();
        if layout.page_tokens != PAGE_TOKENS || layout.key_dim % 2 == 1 {
            let needs = format!("{PAGE_TOKENS} tokens of bf16 with an even key width");
            return Err(Error::Unsupported(format!("pages must hold {needs}, unlike {layout:?}")));
        }
        require!(layout.key_dim > 0, "keys have no dimensions");
        Ok(Self { arena, runs: Vec::new(), tables: Vec::new(), slots: Vec::new() })
    }

    pub fn layout(&self) -> &PageLayout {
        self.arena.layout()
    }

    pub fn rows(&self) -> usize {
        self.slots.len()
    }

    pub fn begin(&mut self, work: PageWork) -> Result<()> {
        self.runs.clear();
        self.tables.clear();
        self.slots.clear();
        let address = |page: PageId| {
            self.arena.page(page).ok_or_else(|| Error::Invalid(format!("page {} is outside the arena", page.0)))
        };
        for sequence in work.sequences {
            let table = sequence.used_pages()?;
            table.iter().try_for_each(|&page| address(page).map(drop))?;
            let (start, tokens) = (sequence.start, sequence.tokens);
            self.runs.push(SequenceRun { first_row: self.slots.len(), start, tokens, table: self.tables.len() });
            self.tables.extend(table);
            self.slots.extend(
                (start..start + tokens).map(|position| (table[position / PAGE_TOKENS], position % PAGE_TOKENS)),
            );
        }
        for &(from, to) in work.copies {
            // SAFETY: both are whole pages of the arena, and the step holds their leases.
            unsafe { std::ptr::copy(address(from)?, address(to)?, self.arena.layout().page_bytes()) };
        }
        Ok(())
    }

    fn tiles(&self, page: PageId, layer: usize, head: usize) -> *mut u8 {
        let layout = self.layout();
        assert!(layer < layout.layers && head < layout.kv_heads);
        self.arena.base().wrapping_add(page.index() * layout.page_bytes() + layout.head_range(layer, head).start)
    }

    /// Returns the key tile, then the value tile, of one head in each of a run's pages from `first_page` on.
    pub fn tiles_from(
        &self,
        run: &SequenceRun,
        first_page: usize,
        layer: usize,
        head: usize,
    ) -> impl Iterator<Item = *const u8> {
        let table = &self.tables[run.table..][..run.end().div_ceil(PAGE_TOKENS)];
        table.iter().skip(first_page).map(move |&page| self.tiles(page, layer, head).cast_const())
    }

    /// Stores all heads of one row. `values` is empty for MLA.
    #[inline(always)]
    pub fn store(&self, row: usize, layer: usize, keys: &[f32], values: &[f32]) {
        let &PageLayout { kv_heads, key_dim, value_dim, .. } = self.layout();
        let (page, token) = self.slots[row];
        for head in 0..kv_heads {
            let key_tile = self.tiles(page, layer, head).cast::<u16>();
            let value_tile = key_tile.wrapping_add(PAGE_TOKENS * key_dim);
            for (pair, &[even, odd]) in keys[head * key_dim..][..key_dim].as_chunks().0.iter().enumerate() {
                // SAFETY: the index lies within the tile, and only this row writes this token's elements.
                unsafe { key_tile.add(key_index(token, 2 * pair)).cast::<[u16; 2]>().write([round(even), round(odd)]) };
            }
            for (dim, &value) in values[head * value_dim..][..value_dim].iter().enumerate() {
                // SAFETY: the same holds for the value tile.
                unsafe { value_tile.add(value_index(token, dim, value_dim)).write(round(value)) };
            }
        }
    }
}

/// Rounds to the nearest bfloat16, with ties to even. It avoids the branches of a general conversion.
#[inline(always)]
fn round(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}
