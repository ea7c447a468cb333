//! Scores each row's earlier tokens by their index keys, and chooses the best blocks of them.

use std::sync::atomic::Ordering;

use baton_kernels::tile::PAGE_TOKENS;
use baton_kernels::{EntryHeads, EntryReach, KeyIndex, KvHeads, Result, Sparsity, View, require};
use baton_kv::KvType;

use super::entries::EntryRow;
use super::fp8::Fp8Reader;
use super::span::{Bf16Reader, KeySpan, SPAN_KEYS, SPAN_PAGES, TileReader, pack_query, query_floats};
use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::memory::{CpuScratch, with_scratch};
use crate::pages::{SequenceRun, StepPages};
use crate::simd::{LANES, Simd, dispatch, enter};
use crate::thread_pool::ThreadPool;

/// Rows are scored until they have this many scores, so memory grows with the context only once one row needs more.
const BATCH_SCORES: usize = 1 << 22;
const TILE_HEADS: usize = 4;

pub struct KeyChooser<'a> {
    pages: &'a StepPages,
    index: &'a KeyIndex,
    kv: KvHeads,
    entries: Option<EntryHeads>,
    /// Each cell has this many query heads.
    heads: usize,
    queries: CpuRows,
    weights: Option<CpuRows>,
    chosen: CpuRows,
}

/// One row's choice for one cell.
struct CellChoice<'a> {
    run: &'a SequenceRun,
    row: usize,
    /// This is the row's own position, or the number of its last entry.
    position: usize,
    cell: usize,
}

impl<'a> KeyChooser<'a> {
    pub fn new(pages: &'a StepPages, index: &'a KeyIndex, buffers: &CpuBuffers, queries: View) -> Result<Self> {
        let entries = index.ratio.map(|ratio| pages.entries(index.place, ratio)).transpose()?;
        let kv = entries.map_or_else(|| pages.heads(index.place), |entries| Ok(entries.kv))?;
        let (rows, output) = (pages.rows(), index.chosen.blocks);
        let heads = index.check(&kv, queries, pages.runs.iter().map(SequenceRun::end).max().unwrap_or(0))?;
        let is_whole = pages.runs.iter().all(|run| pages.first_position(run, kv.group) == 0);
        require!(is_whole, "an index sees keys before its block table");
        let weights = buffers.optional_input(index.weights, [rows, kv.layout.kv_heads * heads], output)?;
        let queries = buffers.input(queries, [rows, queries.columns], output)?;
        Ok(Self { pages, index, kv, entries, heads, queries, weights, chosen: buffers.resolve(output)? })
    }

    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool, scratch: &mut CpuScratch) {
        let choices = self.pages.runs.iter().flat_map(|run| {
            let place = move |token: usize| Some((run.first_row + token, self.index.last_key(run.start + token)?));
            (0..run.tokens).filter_map(place).flat_map(move |(row, position)| {
                (0..self.kv.layout.kv_heads).map(move |cell| CellChoice { run, row, position, cell })
            })
        });
        let sparsity @ Sparsity { block, .. } = self.index.chosen.sparsity;
        let (all, scored): (Vec<_>, Vec<_>) = choices.partition(|choice| choice.position < sparsity.most_keys());
        all.iter().for_each(|choice| self.write(choice, 0..choice.position / block + 1));

        let width = scored.iter().map(|choice| choice.position + 1).max().unwrap_or(1).next_multiple_of(SPAN_KEYS);
        for batch in scored.chunks((BATCH_SCORES / width).max(1)) {
            pool.progress().fetch_add(1, Ordering::Relaxed);
            let scores = scratch.floats(batch.len() * width);
            let spans = batch.iter().zip(scores.chunks_mut(width)).flat_map(|(choice, scores)| {
                let spans = scores.chunks_mut(SPAN_KEYS).take(choice.position / SPAN_KEYS + 1);
                spans.enumerate().map(move |(span, scores)| (choice, span, scores))
            });
            pool.run_each(spans, |_, (choice, span, scores)| {
                dispatch!(isa, V => self.score::<<V as Simd>::Floats>(choice, *span, scores));
            });
            pool.run_each(batch.iter().zip(scores.chunks_mut(width)), |_, (choice, scores)| {
                self.choose(choice, scores)
            });
        }
    }

    /// Scores one span of keys. What it gives those after the row's position is meaningless.
    fn score<V: Simd>(&self, choice: &CellChoice, span: usize, scores: &mut [f32]) {
        let tokens = SPAN_KEYS.min(choice.position + 1 - span * SPAN_KEYS);
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let mut cells = [std::ptr::null(); SPAN_PAGES];
        let mut copies = Vec::new();
        if let Some(heads) = &self.entries {
            let reach = EntryReach { ratio: heads.ratio, top: usize::MAX, window: 0 };
            let (run, position) = (choice.run, heads.position(choice.position));
            let row = EntryRow { pages: self.pages, run, heads, position, reach, chosen: None, window: None };
            copies.resize(row.scratch_floats(), 0.0);
            row.find(span, &mut cells, &mut copies);
        } else {
            let addresses = self.pages.tiles_from(choice.run, span * SPAN_PAGES, &self.kv, choice.cell);
            cells[..pages].iter_mut().zip(addresses).for_each(|(cell, address)| *cell = address);
        }
        let scores = &mut scores[..pages * PAGE_TOKENS];
        match self.kv.layout.kv_type {
            KvType::Bf16 => self.score_pages::<V>(choice, &Bf16Reader, cells, scores),
            KvType::Fp8 => {
                // SAFETY: the step holds the run's pages.
                let reader = enter!(V, unsafe { Fp8Reader::new(&self.kv.layout, &cells, 0..pages, tokens) });
                self.score_pages::<V>(choice, &reader, cells, scores);
            }
        }
    }

    fn score_pages<V: Simd>(
        &self,
        choice: &CellChoice,
        reader: &impl TileReader,
        keys: [*const u8; SPAN_PAGES],
        scores: &mut [f32],
    ) {
        let (dim, pages) = (self.kv.layout.key_dim, scores.len() / PAGE_TOKENS);
        let (key_pairs, floats) = (dim / 2, query_floats::<V>(dim));
        let span =
            KeySpan { reader, keys, values: keys, next: keys, key_pairs, value_vectors: 0, scale: 1.0, soft_cap: None };
        let own = choice.cell * self.heads..(choice.cell + 1) * self.heads;
        let queries = &self.queries.get(choice.row)[own.start * dim..own.end * dim];
        with_scratch([TILE_HEADS * floats, TILE_HEADS * SPAN_KEYS], |[packed, products]| {
            let Some(weights) = &self.weights else {
                enter!(V, pack_query::<V>(queries, packed));
                // SAFETY: the step holds the tiles of these pages.
                enter!(V, unsafe { span.score::<V, 1, 2>(packed, 0..pages, false, products) });
                return scores.copy_from_slice(&products[..scores.len()]);
            };
            scores.fill(0.0);
            packed.fill(0.0);
            let weights = weights.get(choice.row)[own].chunks(TILE_HEADS);
            for (queries, weights) in queries.chunks(TILE_HEADS * dim).zip(weights) {
                enter!(V, {
                    for (query, packed) in queries.chunks(dim).zip(packed.chunks_mut(floats)) {
                        pack_query::<V>(query, packed);
                    }
                    // SAFETY: the step holds the tiles of these pages.
                    unsafe {
                        if V::WIDE {
                            span.score::<V, TILE_HEADS, 4>(packed, 0..pages, false, products);
                        } else {
                            span.score::<V, TILE_HEADS, 1>(packed, 0..pages, false, products);
                        }
                    }
                    for (products, &weight) in products.chunks(SPAN_KEYS).zip(weights) {
                        for (sum, products) in scores.chunks_mut(LANES).zip(products.chunks(LANES)) {
                            V::load(products).max(V::zero()).mul_add(V::splat(weight), V::load(sum)).store(sum);
                        }
                    }
                },);
            }
        });
    }

    fn choose(&self, choice: &CellChoice, scores: &mut [f32]) {
        let sparsity @ Sparsity { block, pooled, .. } = self.index.chosen.sparsity;
        let (keys, blocks) = (choice.position + 1, choice.position / block + 1);
        for number in 0..blocks {
            let end = keys.min((number + 1) * block);
            let first = if pooled { end - 1 } else { number * block };
            // This drops NaN, makes the two zeros one, and leaves infinity to the local blocks.
            let best = scores[first..end].iter().fold(f32::MIN, |a, &b| a.max(b));
            scores[number] = best.min(f32::MAX) + 0.0;
        }
        let local_blocks = if sparsity.ends_pool(choice.position) { 0 } else { self.index.local_blocks };
        scores[blocks - local_blocks..blocks].fill(f32::INFINITY);
        let top = sparsity.blocks(choice.position);
        let mut order = Vec::from_iter(0..blocks);
        let (best, ..) = order.select_nth_unstable_by(top, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        best.sort_unstable();
        self.write(choice, best.iter().copied());
    }

    fn write(&self, choice: &CellChoice, blocks: impl Iterator<Item = usize>) {
        let top = self.index.chosen.sparsity.top;
        // SAFETY: each row and cell has one choice, which one thread writes.
        let chosen = unsafe { self.chosen.part_mut(choice.row, choice.cell * top, top) };
        chosen.iter_mut().zip(blocks).for_each(|(chosen, number)| *chosen = number as f32);
    }
}
