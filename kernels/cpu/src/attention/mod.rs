//! Computes paged attention. Keys are cut into spans at fixed positions; each span is attended on its own, and the
//! results are merged from left to right. A row's result is thus the same in any chunk and on any number of threads.

mod chosen;
mod entries;
mod fp8;
mod index;
mod pooling;
mod span;

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::sync::atomic::Ordering;

use baton_kernels::tile::{PAGE_TOKENS, key_index, value_index};
use baton_kernels::{Attention, EntryHeads, EntryReach, KvHeads, Result, Sparsity, View, require};
use baton_kv::{KvType, PageLayout};
use chosen::ChosenRow;
use entries::EntryRow;
use fp8::Fp8Reader;
pub use index::KeyChooser;
pub use pooling::pool_keys;
use span::{
    Bf16Reader, KeySpan, SPAN_KEYS, SPAN_PAGES, SpanScratch, TileReader, clear, merge, pack_query, query_floats,
    state_floats,
};

use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::memory::{CpuScratch, with_scratch};
use crate::pages::{SequenceRun, StepPages};
use crate::simd::math::exp2;
use crate::simd::{LANES, Simd, dispatch, enter, prefetch, unrolled};
use crate::thread_pool::ThreadPool;

/// This many query rows share each span while it is in cache.
const ITEM_ROWS: usize = 192;
const TALLEST_TILE: usize = 6;
/// With more rows than this, it pays to expand a span of FP8 once for all of them.
const MOST_IN_PLACE_ROWS: usize = 12;
/// A sink that outweighs all keys by this power of two leaves nothing of them, and its weight is still finite.
const LARGEST_EXPONENT: f32 = 100.0;

pub struct PagedAttention<'a> {
    pages: &'a StepPages,
    settings: &'a Attention,
    kv: KvHeads,
    sinks: Option<CpuRows>,
    /// This lists the chosen blocks, or the chosen entries.
    chosen: Option<CpuRows>,
    entries: Option<(EntryHeads, EntryReach)>,
    queries: CpuRows,
    output: CpuRows,
    heads: usize,
}

/// Some tokens of one sequence, with the query heads that share one KV head. Its rows are `[token][head]`.
struct AttentionItem<'a> {
    run: &'a SequenceRun,
    tokens: Range<usize>,
    kv_head: usize,
    heads: Range<usize>,
    /// Some row sees each of these positions, or each of these among its chosen keys.
    keys: Range<usize>,
    /// The pages are stale from this key on.
    end: usize,
    spans: Range<usize>,
}

impl AttentionItem<'_> {
    fn rows(&self) -> usize {
        self.tokens.len() * self.heads.len()
    }

    /// Lists each row's token within the run, and its head.
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.tokens.clone().flat_map(|token| self.heads.clone().map(move |head| (token, head)))
    }
}

impl<'a> PagedAttention<'a> {
    pub fn new(
        pages: &'a StepPages,
        settings: &'a Attention,
        buffers: &CpuBuffers,
        queries: View,
        output: View,
    ) -> Result<Self> {
        let kv = pages.heads(settings.place)?;
        let PageLayout { kv_heads, key_dim, value_dim, .. } = kv.layout;
        let Attention { group, scale, window, soft_cap, .. } = *settings;
        let (rows, heads) = (pages.rows(), queries.columns / key_dim);
        require!(
            heads > 0 && heads <= kv_heads.saturating_mul(group),
            "{heads} query heads for {kv_heads} KV heads in {settings:?}"
        );
        require!(
            scale > 0.0 && window != Some(0) && soft_cap.is_none_or(|cap| cap > 0.0),
            "cannot attend with {settings:?}"
        );
        let value_dim = if value_dim == 0 { (output.columns / heads).clamp(1, key_dim) } else { value_dim };
        require!(
            [output.rows, output.columns] == [rows, heads * value_dim],
            "{output:?} for {rows} rows of {heads} heads"
        );
        let queries = buffers.input(queries, [rows, heads * key_dim], output)?;
        let sinks = buffers.optional_input(settings.sinks, [1, heads], output)?;
        settings.check_chosen(&kv, rows)?;
        let entries = settings.entries.map(|entries| {
            let heads = pages.entries(entries.place, entries.ratio)?;
            settings.check_entries(entries, &kv, &heads, rows).map(|reach| (heads, reach))
        });
        let entries = entries.transpose()?;
        let chosen = settings.chosen.map(|it| it.blocks).or(settings.entries.and_then(|it| it.chosen));
        let chosen = chosen.map(|it| buffers.input(it, [rows, it.columns], output)).transpose()?;
        for run in &pages.runs {
            let seen = window.map_or(0, |window| (run.start + 1).saturating_sub(window));
            require!(pages.first_position(run, kv.group) <= seen, "position {seen} is before its block table");
        }
        Ok(Self { pages, settings, kv, sinks, chosen, entries, queries, output: buffers.resolve(output)?, heads })
    }

    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool, scratch: &mut CpuScratch) {
        dispatch!(isa, V => self.run_with::<<V as Simd>::Floats>(pool, scratch));
    }

    fn run_with<V: Simd>(&self, pool: &ThreadPool, scratch: &mut CpuScratch) {
        let items = self.items();
        let state = state_floats(self.value_dim());
        let spans: usize = items.iter().map(|item| item.spans.len()).sum();
        let few_rows = items.iter().all(|item| item.rows() <= ITEM_ROWS / 4);
        if pool.threads() == 1 || items.len() >= 4 * pool.threads() || spans == items.len() || !few_rows {
            // A thread takes several items in a row, so that it can fetch the next one's pages meanwhile.
            let together = if pool.threads() == 1 { items.len() } else { items.len() / (8 * pool.threads()) };
            let progress = pool.progress();
            return pool.run_each(items.chunks(together.max(1)), |_, items| {
                for (index, item) in items.iter().enumerate() {
                    if item.rows() > ITEM_ROWS / 4 {
                        progress.fetch_add(1, Ordering::Relaxed);
                    }
                    let next = items.get(index + 1).map(|next| (next, next.spans.start));
                    self.attend::<V>(item, item.spans.clone(), next, |states| self.write::<V>(item, states));
                }
            });
        }

        // There are too few items to keep the threads busy, as when one long sequence decodes, so their spans are
        // shared out.
        let floats = items.iter().map(|item| item.spans.len() * item.rows() * state).sum();
        let mut rest = scratch.floats(floats);
        let pieces =
            items.iter().flat_map(|item| item.spans.clone().map(move |span| (item, span))).map(|(item, span)| {
                (item, span, rest.split_off_mut(..item.rows() * state).expect("the lengths were summed above"))
            });
        let mut pieces = Vec::from_iter(pieces);
        pool.run_each(pieces.chunks_mut(spans.div_ceil(2 * pool.threads())), |_, pieces| {
            for index in 0..pieces.len() {
                let next = pieces.get(index + 1).map(|&(item, span, _)| (item, span));
                let (item, span, kept) = &mut pieces[index];
                self.attend::<V>(item, *span..*span + 1, next, |states| kept.copy_from_slice(states));
            }
        });
        let mut rest = scratch.floats(floats);
        for item in &items {
            let kept = rest.split_off_mut(..item.spans.len() * item.rows() * state).expect("as above");
            let (states, later) = kept.split_at_mut(item.rows() * state);
            enter!(V, {
                for (row, later) in later.chunks(state).enumerate() {
                    merge::<V>(&mut states[row % item.rows() * state..][..state], later);
                }
            },);
            self.write::<V>(item, states);
        }
    }

    fn value_dim(&self) -> usize {
        self.output.columns / self.heads
    }

    /// Returns the positions that a run's token sees. Chosen keys and entries are numbered from 0 instead.
    #[inline(always)]
    fn visible(&self, run: &SequenceRun, token: usize) -> Range<usize> {
        let Attention { window, skipped_keys, bidirectional, .. } = *self.settings;
        if let Some(chosen) = &self.settings.chosen {
            return 0..chosen.sparsity.keys(run.start + token);
        }
        if let Some((_, reach)) = &self.entries {
            return 0..reach.keys(run.start + token);
        }
        let next = run.start + token + 1;
        let end = if bidirectional { self.pages.reach(run.first_row + token) } else { next };
        window.map_or(0, |window| next.saturating_sub(window)).max(skipped_keys.min(next - 1))..end
    }

    /// Returns how many of a run's first tokens read their pages in order. Each later one has keys of its own.
    fn dense_tokens(&self, run: &SequenceRun) -> usize {
        let first_sparse = self.settings.chosen.map_or(usize::MAX, |chosen| chosen.sparsity.most_keys());
        if self.entries.is_some() { 0 } else { first_sparse.saturating_sub(run.start).min(run.tokens) }
    }

    fn entry_row<'i>(&'i self, &AttentionItem { run, ref tokens, .. }: &AttentionItem<'i>) -> Option<EntryRow<'i>> {
        let ((heads, reach), position) = (self.entries.as_ref()?, run.start + tokens.start);
        let chosen = self.chosen.as_ref().map(|rows| rows.get(run.first_row + tokens.start));
        Some(EntryRow { pages: self.pages, run, heads, position, reach: *reach, chosen, window: Some(&self.kv) })
    }

    fn chosen_row<'i>(
        &'i self,
        &AttentionItem { run, ref tokens, kv_head, .. }: &AttentionItem<'i>,
    ) -> Option<ChosenRow<'i>> {
        let rows = self.chosen.as_ref().filter(|_| tokens.start >= self.dense_tokens(run))?;
        let Sparsity { block, top, .. } = self.settings.chosen?.sparsity;
        let (position, blocks) =
            (run.start + tokens.start, &rows.get(run.first_row + tokens.start)[kv_head * top..][..top]);
        Some(ChosenRow { pages: self.pages, run, kv: &self.kv, kv_head, position, block, blocks })
    }

    /// Cuts the step into items. Within a run the costliest come first, so that the threads finish together.
    fn items(&self) -> Vec<AttentionItem<'a>> {
        let group = self.settings.group;
        let item_tokens = (ITEM_ROWS / group).max(1);
        let mut items = Vec::new();
        for run in &self.pages.runs {
            let dense = self.dense_tokens(run);
            for kv_head in 0..self.heads.div_ceil(group) {
                let heads = kv_head * group..self.heads.min((kv_head + 1) * group);
                let together = (0..dense).step_by(item_tokens).map(|first| first..dense.min(first + item_tokens));
                for tokens in together.chain((dense..run.tokens).map(|token| token..token + 1)).rev() {
                    let keys = self.visible(run, tokens.start).start..self.visible(run, tokens.end - 1).end;
                    let spans = keys.start / SPAN_KEYS..keys.end.div_ceil(SPAN_KEYS);
                    let end = if tokens.start < dense { run.end() } else { keys.end };
                    items.push(AttentionItem { run, tokens, kv_head, heads: heads.clone(), keys, end, spans });
                }
            }
        }
        items
    }

    /// Sets the cells of those of a span's pages that the item sees, and returns which they are.
    fn find_cells(&self, item: &AttentionItem, span: usize, cells: &mut [*const u8; SPAN_PAGES]) -> Range<usize> {
        let within = |page: usize| page.saturating_sub(span * SPAN_PAGES).min(SPAN_PAGES);
        let pages = within(item.keys.start / PAGE_TOKENS)..within(item.keys.end.div_ceil(PAGE_TOKENS));
        let first = span * SPAN_PAGES + pages.start;
        let addresses = self.pages.tiles_from(item.run, first, &self.kv, item.kv_head);
        cells[pages.clone()].iter_mut().zip(addresses).for_each(|(cell, address)| *cell = address);
        pages
    }

    /// Merges the rows' states over `spans`, and hands them to `done`. Meanwhile it prefetches the `next` span of some
    /// item.
    fn attend<V: Simd>(
        &self,
        item: &AttentionItem,
        spans: Range<usize>,
        next: Option<(&AttentionItem, usize)>,
        done: impl FnOnce(&[f32]),
    ) {
        let layout @ &PageLayout { key_dim, value_dim, kv_type, .. } = &self.kv.layout;
        let query_floats = query_floats::<V>(key_dim);
        let (rows, state) = (item.rows(), state_floats(self.value_dim()));
        let in_place = rows <= MOST_IN_PLACE_ROWS && value_dim > 0 && value_dim.is_multiple_of(LANES);
        let is_dense = |item: &AttentionItem| item.tokens.start < self.dense_tokens(item.run);
        let (chosen, entries, next) = (self.chosen_row(item), self.entry_row(item), next.filter(|it| is_dense(it.0)));
        let lengths = [
            (rows + TALLEST_TILE) * query_floats,
            rows * state,
            SPAN_KEYS / 2 * (state - LANES),
            TALLEST_TILE * SPAN_KEYS,
            TALLEST_TILE * SPAN_KEYS,
            TALLEST_TILE * state,
            if kv_type == KvType::Fp8 && !in_place { SPAN_KEYS / 2 * (key_dim + value_dim) } else { 0 },
            chosen.as_ref().map_or(0, ChosenRow::scratch_floats) + entries.as_ref().map_or(0, EntryRow::scratch_floats),
        ];
        with_scratch(lengths, |[queries, states, staging, scores, weights, partial, expanded, gathered]| {
            enter!(V, {
                for ((token, head), packed) in item.places().zip(queries.chunks_mut(query_floats)) {
                    let query = &self.queries.get(item.run.first_row + token)[head * key_dim..][..key_dim];
                    pack_query::<V>(query, packed);
                }
            },);
            queries[rows * query_floats..].fill(0.0);
            partial.fill(0.0);
            states.chunks_mut(state).for_each(clear);
            let mut space = SpanScratch { scores, weights, partial, growths: &mut [1.0; TALLEST_TILE] };
            for index in spans.clone() {
                // Spare entries point at something harmless to prefetch.
                let mut cells = [staging.as_ptr().cast(); SPAN_PAGES];
                let pages = match (&chosen, &entries) {
                    (Some(chosen), _) => chosen.find(index, item.end, &mut cells, gathered),
                    (_, Some(entries)) => entries.find(index, &mut cells, gathered),
                    _ => self.find_cells(item, index, &mut cells),
                };
                let mut ahead = cells;
                let own_next = is_dense(item).then_some((item, index + 1));
                if let Some((item, index)) = if index + 1 < spans.end { own_next } else { next } {
                    self.find_cells(item, index, &mut ahead);
                }
                if kv_type == KvType::Fp8 {
                    ahead.iter().for_each(|cell| prefetch(cell.wrapping_add(layout.tiles_bytes())));
                    let tokens = item.end - index * SPAN_KEYS;
                    // SAFETY: the step holds the run's pages.
                    let reader = enter!(V, unsafe { Fp8Reader::new(layout, &cells, pages.clone(), tokens) });
                    if in_place {
                        let span = self.span(&reader, cells, ahead);
                        self.attend_span::<V>(item, index, &span, queries, states, &mut space);
                        continue;
                    }
                    // SAFETY: as above.
                    enter!(V, unsafe { reader.expand::<V>(layout, &mut cells, pages.clone(), expanded) });
                    // Fetching ahead in steps of bfloat16 would run on into the next head.
                    ahead = cells;
                }
                let mut span = self.span(&Bf16Reader, cells, ahead);
                enter!(V, self.stage_values(item, index, pages, &mut span, staging));
                self.attend_span::<V>(item, index, &span, queries, states, &mut space);
            }
            done(states);
        });
    }

    fn attend_span<V: Simd>(
        &self,
        item: &AttentionItem,
        index: usize,
        span: &KeySpan<impl TileReader>,
        queries: &[f32],
        states: &mut [f32],
        space: &mut SpanScratch,
    ) {
        let (rows, state) = (item.rows(), state_floats(self.value_dim()));
        let height = if V::WIDE { TALLEST_TILE } else { 4 };
        let within = |position: usize| position.saturating_sub(index * SPAN_KEYS).min(SPAN_KEYS);
        let mut places = item.places();
        for (first, states) in (0..).step_by(height).zip(states.chunks_mut(height * state)) {
            let mut visible = [const { 0..0 }; TALLEST_TILE];
            let visible = &mut visible[..height.min(rows - first)];
            for ((visible, growth), (token, _)) in visible.iter_mut().zip(&mut *space.growths).zip(&mut places) {
                let keys = self.visible(item.run, token);
                *visible = within(keys.start)..within(keys.end);
                *growth = self.settings.growth(item.run.start + token);
            }
            let (queries, fetch_next) = (&queries[first * query_floats::<V>(self.kv.layout.key_dim)..], first == 0);
            // SAFETY: visible keys lie within the run's pages, which `span` holds; `queries` has a spare tile of rows.
            unsafe {
                if V::WIDE && visible.len() > 3 {
                    span.attend::<V, TALLEST_TILE, 4>(queries, visible, fetch_next, space);
                } else if V::WIDE {
                    span.attend::<V, 3, 4>(queries, visible, fetch_next, space);
                } else if visible.len() > 3 {
                    span.attend::<V, 4, 1>(queries, visible, fetch_next, space);
                } else if visible.len() == 3 {
                    span.attend::<V, 3, 1>(queries, visible, fetch_next, space);
                } else {
                    span.attend::<V, 2, 2>(queries, visible, fetch_next, space);
                }
            }
            enter!(V, {
                for (state, later) in states.chunks_mut(state).zip(space.partial.chunks(state)) {
                    merge::<V>(state, later);
                }
            },);
        }
    }

    fn span<'r, T: TileReader>(
        &self,
        reader: &'r T,
        cells: [*const u8; SPAN_PAGES],
        next: [*const u8; SPAN_PAGES],
    ) -> KeySpan<'r, T> {
        let (key_pairs, value_vectors) = (self.kv.layout.key_dim / 2, self.value_dim().div_ceil(LANES));
        let values = cells.map(|cell| cell.wrapping_add(key_pairs * T::LINE_BYTES));
        let Attention { scale, soft_cap, .. } = *self.settings;
        KeySpan { reader, keys: cells, values, next, key_pairs, value_vectors, scale, soft_cap }
    }

    /// Rewrites into `staging` the values that cannot be multiplied where they lie. That applies to MLA, to widths that
    /// are not whole vectors, and to the last page, whose stale tail could turn a weight of 0 into NaN.
    #[inline(always)]
    fn stage_values(
        &self,
        item: &AttentionItem,
        index: usize,
        pages: Range<usize>,
        KeySpan { keys, values, .. }: &mut KeySpan<Bf16Reader>,
        staging: &mut [f32],
    ) {
        let layout = PageLayout { kv_type: KvType::Bf16, ..self.kv.layout };
        let (value_dim, latent) = (self.value_dim(), layout.value_dim == 0);
        let padded = value_dim.next_multiple_of(LANES);
        let staged_tiles = bytemuck::cast_slice_mut::<_, u32>(staging).chunks_mut(PAGE_TOKENS / 2 * padded);
        for (page, staged) in pages.zip(staged_tiles) {
            let tokens = PAGE_TOKENS.min(item.end - index * SPAN_KEYS - page * PAGE_TOKENS);
            if !latent && padded == value_dim && tokens == PAGE_TOKENS {
                continue;
            }
            // SAFETY: these are two tiles that the step holds, or their expansion, and nothing writes to them now.
            let words = unsafe { std::slice::from_raw_parts(keys[page].cast::<u32>(), layout.head_bytes() / 4) };
            if latent && padded == value_dim && tokens == PAGE_TOKENS {
                keys_as_values(words, staged);
                values[page] = staged.as_ptr().cast();
                continue;
            }
            for (token, staged) in (0..).step_by(2).zip(staged.chunks_mut(padded)) {
                if token >= tokens {
                    staged.fill(0);
                    continue;
                }
                let live = if token + 1 < tokens { u32::MAX } else { 0xffff };
                if latent {
                    for (dim, staged) in (0..value_dim).step_by(2).zip(staged.as_chunks_mut().0) {
                        let (even, odd) = (words[key_index(token, dim) / 2], words[key_index(token + 1, dim) / 2]);
                        *staged = [(even & 0xffff | odd << 16) & live, (even >> 16 | odd & !0xffff) & live];
                    }
                } else {
                    let row = &words[layout.key_tile_bytes() / 4 + value_index(token, 0, value_dim) / 2..][..value_dim];
                    staged.iter_mut().zip(row).for_each(|(staged, word)| *staged = word & live);
                }
            }
            values[page] = staged.as_ptr().cast();
        }
    }

    fn write<V: Simd>(&self, item: &AttentionItem, states: &[f32]) {
        let value_dim = self.value_dim();
        enter!(V, {
            for ((token, head), state) in item.places().zip(states.chunks(state_floats(value_dim))) {
                // SAFETY: each token and head belongs to one item, which one thread writes.
                let output = unsafe { self.output.part_mut(item.run.first_row + token, head * value_dim, value_dim) };
                let mut total = state[1];
                if let Some(sinks) = &self.sinks {
                    total += exp2(V::splat((sinks.get(0)[head] * LOG2_E - state[0]).min(LARGEST_EXPONENT))).greatest();
                }
                let factor = V::splat(total.recip());
                for (output, sum) in output.chunks_mut(LANES).zip(state[LANES..].chunks(LANES)) {
                    (V::load(sum) * factor).store(output);
                }
            }
        },);
    }
}

/// Rewrites the leading dimensions of a whole key tile as a value tile. Two dimensions of two tokens stay together in
/// 64 bits, so this transposes squares of eight lines, which the compiler does with shuffles.
#[inline(always)]
fn keys_as_values(keys: &[u32], values: &mut [u32]) {
    type PairLine = [[u16; 4]; PAGE_TOKENS / 2];
    let (keys, values) = (bytemuck::cast_slice::<_, PairLine>(keys), bytemuck::cast_slice_mut::<_, PairLine>(values));
    let row_lines = values.len() / (PAGE_TOKENS / 2);
    for (column, square) in keys.as_chunks::<8>().0[..row_lines].iter().enumerate() {
        unrolled!(pair in PAGE_TOKENS / 2, {
            let mut line = PairLine::default();
            for (place, keys) in line.iter_mut().zip(square) {
                let [a, b, c, d] = keys[pair];
                *place = [a, c, b, d];
            }
            values[pair * row_lines + column] = line;
        });
    }
}
