//! Cuts one segment's product into tiles. A band is the rows of one tile, and a strip is its panels.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::Activation;

use super::format::{GroupStats, PanelFormat, PanelKind, STEPS};
use super::matrix::PanelSegment;
use super::product::ProductThreads;
use super::shape::SWEEP_INPUTS;
use super::tile::{ProductTile, expand, group_lines};
use super::{CpuProduct, ProductEnd};
use crate::memory::{CpuScratch, with_scratch};
use crate::simd::{LANES, LINE, Simd, enter, math};
use crate::thread_pool::{ThreadPool, share};

/// A strip over this many bands is enough work to count as progress.
const LONG_STRIP_BANDS: usize = 64;

const TALLEST: usize = 8;

pub struct SegmentProduct<'a, V, F> {
    product: &'a CpuProduct<'a>,
    segment: &'a PanelSegment,
    height: usize,
    width: usize,
    bands: usize,
    /// This is 2 if each output needs both a gate sum and an up sum. `outputs` and `strips` count those of one side.
    sides: usize,
    outputs: usize,
    strips: usize,
    types: PhantomData<fn(V, F)>,
}

impl<'a, V: Simd, F: PanelFormat> SegmentProduct<'a, V, F> {
    /// This many lines are prefetched ahead of a lone band, over all its panels. With AVX2 twice as many were 7%
    /// slower.
    const LINES_IN_FLIGHT: usize = if V::WIDE { 96 } else { 48 };
    /// Weights that need no unpacking leave registers for two more rows.
    const TALL: bool = match F::KIND {
        PanelKind::Bf16 => V::BF16,
        PanelKind::Int8 => V::BYTES,
        PanelKind::Fp8 => V::BF16 && F::EXPANDS,
        PanelKind::Int4 | PanelKind::StoredInt8 | PanelKind::Fp4 => false,
    };

    pub fn new(product: &'a CpuProduct, segment: &'a PanelSegment) -> Self {
        // Few rows take more panels, so that there are still enough independent sums to hide latency.
        let (height, width) = match (V::WIDE, product.rows()) {
            (true, rows @ 1..=2) => (rows, 6),
            (true, _) => (if Self::TALL { TALLEST } else { 6 }, 3),
            (false, 1) => (1, 3),
            (false, _) => (4, 1),
        };
        let sides = if matches!(product.finish, ProductEnd::Gated(_)) { 2 } else { 1 };
        let (bands, outputs) = (product.rows().div_ceil(height), segment.outputs / sides);
        assert!(segment.first_output + outputs <= product.output.columns);
        let strips = outputs.div_ceil(width * LANES);
        Self { product, segment, height, width, bands, sides, outputs, strips, types: PhantomData }
    }

    fn run_tile(&self, tile: &ProductTile, rows: usize, sums: &mut [f32]) {
        if V::WIDE {
            match (self.height, rows) {
                (1, _) => tile.run::<V, F, 1, 6>(sums),
                (2, _) => tile.run::<V, F, 2, 6>(sums),
                (_, ..=4) => tile.run::<V, F, 4, 3>(sums),
                _ if Self::TALL => tile.run::<V, F, TALLEST, 3>(sums),
                _ => tile.run::<V, F, 6, 3>(sums),
            }
        } else {
            match (self.height, rows) {
                (1, _) => tile.run::<V, F, 1, 3>(sums),
                (_, ..=2) => tile.run::<V, F, 2, 1>(sums),
                _ => tile.run::<V, F, 4, 1>(sums),
            }
        }
    }

    fn band_input_floats(&self) -> usize {
        self.segment.shape.blocks * self.height * STEPS * F::step_floats::<V>()
    }

    /// Returns the size of a band's packed activations together with their stats.
    fn band_floats(&self) -> usize {
        self.band_input_floats() + (self.segment.shape.groups() * self.height * 2).next_multiple_of(LANES)
    }

    fn band_rows(&self, band: usize) -> Range<usize> {
        band * self.height..self.product.rows().min((band + 1) * self.height)
    }

    /// Returns a strip's first panel, and the distance between its panels. A lone band is bound by memory, so its
    /// panels lie far apart and each continues where the last strip's ended: that makes a few long streams.
    #[inline(always)]
    fn panels(&self, strip: usize) -> (usize, usize) {
        if self.bands == 1 { (strip, self.strips) } else { (strip * self.width, 1) }
    }

    pub fn run(&self, threads: ProductThreads, scratch: &mut CpuScratch) {
        let packed = scratch.floats(self.bands * self.band_floats());
        match threads {
            ProductThreads::All(pool) => self.run_together(pool, packed),
            ProductThreads::One { piece, pieces, progress } => {
                let strips = share(self.strips, pieces, piece);
                if !strips.is_empty() {
                    self.pack(0, packed);
                    self.multiply(packed, strips, 0..self.bands, progress);
                }
            }
        }
    }

    fn run_together(&self, pool: &ThreadPool, packed: &mut [f32]) {
        let Self { bands, strips, .. } = *self;
        let together = bands.div_ceil(2 * pool.threads()).max(4);
        if bands <= together {
            self.pack(0, packed);
        } else {
            let pieces = packed.chunks_mut(together * self.band_floats());
            pool.run_each(pieces, |piece, packed| self.pack(piece * together, packed));
        }

        let tasks = if pool.threads() == 1 { 1 } else { pool.threads() * bands.min(6) };
        let across = strips.min(tasks);
        let down = (tasks / across).min(bands);
        let (packed, progress) = (&*packed, pool.progress());
        pool.run(across * down, &|task| {
            self.multiply(packed, share(strips, across, task / down), share(bands, down, task % down), progress);
        });
    }

    fn pack(&self, first_band: usize, packed: &mut [f32]) {
        let order = self.segment.shape.order.as_deref().unwrap_or_default();
        with_scratch([order.len()], |[reordered]| {
            for (band, packed) in (first_band..).zip(packed.chunks_mut(self.band_floats())) {
                // Stale values in unused rows could be subnormal, which some processors multiply slowly.
                if self.band_rows(band).len() < self.height {
                    packed.fill(0.0);
                }
                let (inputs, group_stats) = packed.split_at_mut(self.band_input_floats());
                for (row, index) in self.band_rows(band).enumerate() {
                    let values = self.product.input.get(self.product.row(index).0);
                    for (value, input) in reordered.iter_mut().zip(order) {
                        *value = input.map_or(0.0, |input| values[input as usize]);
                    }
                    let values = if order.is_empty() { values } else { &*reordered };
                    enter!(V, self.pack_row(values, row, inputs, group_stats.as_chunks_mut().0));
                }
            }
        });
    }

    #[inline(always)]
    fn pack_row(&self, values: &[f32], row: usize, inputs: &mut [f32], group_stats: &mut [GroupStats]) {
        let (row_floats, block_inputs) = (STEPS * F::step_floats::<V>(), F::KIND.block_inputs());
        let mut start = row * row_floats;
        for (group, values) in values.chunks(self.segment.shape.group_inputs()).enumerate() {
            let mut stats = F::initial_stats::<V>(values);
            for values in values.chunks(block_inputs) {
                F::pack::<V>(values, &mut inputs[start..][..row_floats], &mut stats);
                start += self.height * row_floats;
            }
            group_stats[group * self.height + row] = stats;
        }
    }

    fn multiply(&self, packed: &[f32], strips: Range<usize>, bands: Range<usize>, progress: &AtomicU64) {
        let (shape, tile_floats) = (&self.segment.shape, self.height * self.width * LANES);
        let (all_groups, panel_lines) = (shape.groups(), shape.panel_lines());
        let (band_floats, input_floats) = (self.band_floats(), self.band_input_floats());
        // A lone band uses each weight once, so it has nothing to keep in cache.
        let sweep_blocks = if self.bands == 1 { shape.blocks } else { SWEEP_INPUTS / F::KIND.block_inputs() };
        let sweep_groups = sweep_blocks.div_ceil(shape.group_blocks);
        // The tiles of one strip share the fetching of the next, so that memory and arithmetic overlap.
        let ahead_lines = (shape.kind.block_lines() / 4).div_ceil(bands.len());
        let band_sums = if sweep_groups < all_groups || self.sides == 2 { self.sides * tile_floats } else { 0 };
        let first_panel = |strip: usize, side: usize| side * self.outputs / LANES + self.panels(strip).0;
        let expanded_group = if F::EXPANDS { self.width * group_lines::<F>(shape) * LANES } else { 0 };
        let lengths = [tile_floats.max(bands.len() * band_sums), sweep_groups * expanded_group];
        with_scratch(lengths, |[sums, expanded]| {
            for (strip, side) in strips.flat_map(|strip| (0..self.sides).map(move |side| (strip, side))) {
                if bands.len() >= LONG_STRIP_BANDS {
                    progress.fetch_add(1, Ordering::Relaxed);
                }
                let (this, next) =
                    (first_panel(strip, side), first_panel(strip + (side + 1) / self.sides, (side + 1) % self.sides));
                let lead = if self.bands == 1 {
                    Self::LINES_IN_FLIGHT / self.width
                } else {
                    next.wrapping_sub(this).wrapping_mul(panel_lines)
                };
                let column = self.segment.first_output + self.panels(strip).0 * LANES;
                let mut fetched = 0;
                for first_group in (0..all_groups).step_by(sweep_groups) {
                    let groups = first_group..all_groups.min(first_group + sweep_groups);
                    let blocks = shape.blocks.min(groups.end * shape.group_blocks) - first_group * shape.group_blocks;
                    let last = groups.end == all_groups && side + 1 == self.sides;
                    let panels = &self.segment.panels.words()[this * panel_lines * LANES..];
                    if F::EXPANDS {
                        expand::<V, F>(shape, panels, groups.clone(), &mut expanded[..groups.len() * expanded_group]);
                    }
                    for band in bands.clone() {
                        let (inputs, group_stats) = packed[band * band_floats..].split_at(input_floats);
                        let (rows, mut outputs) = (self.band_rows(band), [std::ptr::null_mut(); TALLEST]);
                        let outputs = &mut outputs[..if last { rows.len() } else { 0 }];
                        for (output, index) in outputs.iter_mut().zip(rows.clone()) {
                            *output = self.product.output.address(self.product.row(index).1).wrapping_add(column);
                        }
                        let tile = ProductTile {
                            shape,
                            groups: groups.clone(),
                            panels,
                            panel_step: self.panels(strip).1,
                            expanded,
                            inputs,
                            group_stats: group_stats.as_chunks().0,
                            height: self.height,
                            ahead: lead.wrapping_add(fetched).wrapping_mul(LINE),
                            ahead_lines: if fetched < panel_lines { ahead_lines } else { 0 },
                            next_band: band_floats * size_of::<f32>(),
                            outputs: if self.bands > 1 { outputs } else { &[] },
                        };
                        fetched += ahead_lines * blocks * STEPS / 4 + groups.len() * F::KIND.header_lines();
                        let sums = &mut sums[(band - bands.start) * band_sums..];
                        self.run_tile(&tile, rows.len(), &mut sums[side * tile_floats..][..tile_floats]);
                        if last {
                            enter!(V, self.write(sums.as_chunks().0, strip, outputs));
                        }
                    }
                }
            }
        });
    }

    /// Visits each vector of a tile's outputs, with its index among the sums and its column. `rows` point at the
    /// strip's first output.
    #[inline(always)]
    fn each_output(&self, strip: usize, rows: &[*mut f32], mut visit: impl FnMut(usize, usize, &mut [f32])) {
        let ((first, step), width) = (self.panels(strip), self.width);
        for panel in 0..width {
            let start = (first + panel * step) * LANES;
            let (column, length) = (self.segment.first_output + start, self.outputs.saturating_sub(start));
            for (row, output) in rows.iter().enumerate() {
                let (index, output) = (row * width + panel, output.wrapping_add(panel * step * LANES));
                // SAFETY: the columns are within the segment, this tile belongs to one task, and rows are distinct.
                unsafe {
                    // A constant length takes the tests for short vectors out of the usual case.
                    if length >= LANES {
                        visit(index, column, std::slice::from_raw_parts_mut(output, LANES));
                    } else if length > 0 {
                        visit(index, column, std::slice::from_raw_parts_mut(output, length));
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn write(&self, sums: &[[f32; LANES]], strip: usize, rows: &[*mut f32]) {
        match self.product.finish {
            // The usual activation gets a loop of its own, with no choice left inside it.
            ProductEnd::Gated(Activation::Silu) => self.write_gated(sums, strip, rows, Activation::Silu),
            ProductEnd::Gated(activation) => self.write_gated(sums, strip, rows, activation),
            ProductEnd::Linear { bias, scale, accumulate } => {
                let bias = bias.as_ref().map(|bias| bias.get(0));
                self.each_output(
                    strip,
                    rows,
                    #[inline(always)]
                    move |index, column, outputs| {
                        let mut value = V::load(&sums[index]);
                        if let Some(bias) = bias {
                            value = value + V::load(&bias[column..]);
                        }
                        value = value * V::splat(scale);
                        if accumulate {
                            value = value + V::load(outputs);
                        }
                        value.store(outputs);
                    },
                );
            }
        }
    }

    #[inline(always)]
    fn write_gated(&self, sums: &[[f32; LANES]], strip: usize, rows: &[*mut f32], activation: Activation) {
        let ups = &sums[self.height * self.width..];
        self.each_output(
            strip,
            rows,
            #[inline(always)]
            move |index, _, outputs| {
                math::gate(V::load(&sums[index]), activation, V::load(&ups[index])).store(outputs);
            },
        );
    }
}
