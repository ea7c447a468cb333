//! Matrix products: packs the activations, then shares tiles among the threads. No sum is ever split between them.

pub mod format;
mod matrix;
mod tile;

use std::marker::PhantomData;
use std::ops::Range;

use format::{Format, Kind, Note, STEPS};
pub use matrix::Matrix;
use matrix::{PASS_INPUTS, Segment};
use tile::Tile;

use super::buffers::Rows;
use super::isa::Detected;
use super::memory::{Scratch, with_scratch};
use super::pool::{Pool, share};
use super::simd::{LANES, LINE, Simd, dispatch};

pub struct Product<'a> {
    pub input: Rows,
    pub output: Rows,
    /// The input and output row of each product, where it is not all rows in order. Output rows are distinct.
    pub chosen: Option<&'a [(u32, u32)]>,
    pub bias: Option<Rows>,
    pub scale: f32,
    pub accumulate: bool,
}

impl Product<'_> {
    /// The operands' widths must match the matrix.
    pub fn run(&self, matrix: &Matrix, isa: Detected, pool: &Pool, scratch: &mut Scratch) {
        for segment in matrix.segments.iter().filter(|segment| segment.outputs > 0 && self.rows() > 0) {
            dispatch!(isa, V => {
                type Floats = <V as Simd>::Floats;
                match segment.shape.kind {
                    Kind::Bf16 => Job::<Floats, format::Bf16>::new(self, segment).run(pool, scratch),
                    Kind::Int4 => Job::<Floats, format::Int4>::new(self, segment).run(pool, scratch),
                    Kind::Fp8 => Job::<Floats, format::Fp8>::new(self, segment).run(pool, scratch),
                    Kind::Int8 => Job::<V, format::Int8>::new(self, segment).run(pool, scratch),
                }
            });
        }
    }

    fn rows(&self) -> usize {
        self.chosen.map_or(self.input.count, <[_]>::len)
    }

    #[inline(always)]
    fn row(&self, index: usize) -> (usize, usize) {
        self.chosen.map_or((index, index), |chosen| (chosen[index].0 as usize, chosen[index].1 as usize))
    }
}

/// One segment's product. A band is the rows of one tile, and a strip is its panels.
struct Job<'a, V, F> {
    product: &'a Product<'a>,
    segment: &'a Segment,
    height: usize,
    width: usize,
    types: PhantomData<fn(V, F)>,
}

impl<'a, V: Simd, F: Format> Job<'a, V, F> {
    fn new(product: &'a Product, segment: &'a Segment) -> Self {
        // Few rows take more panels, so that there are still enough independent sums to hide latency.
        let (height, width) = match (V::WIDE, product.rows()) {
            (true, rows @ 1..=2) => (rows, 6),
            (true, _) => (8, 3),
            (false, 1) => (1, 3),
            (false, _) => (4, 1),
        };
        Self { product, segment, height, width, types: PhantomData }
    }

    fn run_tile(&self, tile: &Tile, rows: usize, sums: &mut [f32]) {
        if V::WIDE {
            match (self.height, rows) {
                (1, _) => tile.run::<V, F, 1, 6>(sums),
                (2, _) => tile.run::<V, F, 2, 6>(sums),
                (_, ..=4) => tile.run::<V, F, 4, 3>(sums),
                _ => tile.run::<V, F, 8, 3>(sums),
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

    /// A band's packed activations, then its notes.
    fn band_floats(&self) -> usize {
        self.band_input_floats() + (self.segment.shape.groups() * self.height * 2).next_multiple_of(LANES)
    }

    fn band_rows(&self, band: usize) -> Range<usize> {
        band * self.height..self.product.rows().min((band + 1) * self.height)
    }

    fn run(&self, pool: &Pool, scratch: &mut Scratch) {
        let bands = self.product.rows().div_ceil(self.height);
        let packed = scratch.floats(bands * self.band_floats());
        let together = bands.div_ceil(2 * pool.threads()).max(4);
        if bands <= together {
            self.pack(0, packed);
        } else {
            let pieces = packed.chunks_mut(together * self.band_floats());
            pool.run_each(pieces, |piece, packed| self.pack(piece * together, packed));
        }

        let strips = self.segment.outputs.div_ceil(LANES * self.width);
        let tasks = if pool.threads() == 1 { 1 } else { pool.threads() * bands.clamp(1, 6) };
        let across = strips.min(tasks);
        let down = (tasks / across).min(bands);
        let packed = &*packed;
        pool.run(across * down, &|task| {
            self.multiply(packed, share(strips, across, task / down), share(bands, down, task % down));
        });
    }

    fn pack(&self, first_band: usize, packed: &mut [f32]) {
        let shape = &self.segment.shape;
        let row_floats = STEPS * F::step_floats::<V>();
        with_scratch([shape.order.as_ref().map_or(0, Vec::len)], |[reordered]| {
            V::enter(
                #[inline(always)]
                || {
                    for (band, packed) in (first_band..).zip(packed.chunks_mut(self.band_floats())) {
                        // Stale values in unused rows could be subnormal, which some processors multiply slowly.
                        if self.band_rows(band).len() < self.height {
                            packed.fill(0.0);
                        }
                        let (inputs, notes) = packed.split_at_mut(self.band_input_floats());
                        notes.fill(0.0);
                        let notes: &mut [Note] = notes.as_chunks_mut().0;
                        for (row, index) in self.band_rows(band).enumerate() {
                            let mut values = self.product.input.get(self.product.row(index).0);
                            if let Some(order) = &shape.order {
                                for (value, input) in reordered.iter_mut().zip(order) {
                                    *value = input.map_or(0.0, |input| values[input as usize]);
                                }
                                values = reordered;
                            }
                            let mut start = row * row_floats;
                            for (group, values) in
                                values.chunks(shape.group_blocks * F::KIND.block_inputs()).enumerate()
                            {
                                for values in values.chunks(F::KIND.block_inputs()) {
                                    F::pack::<V>(
                                        values,
                                        &mut inputs[start..][..row_floats],
                                        &mut notes[group * self.height + row],
                                    );
                                    start += self.height * row_floats;
                                }
                            }
                        }
                    }
                },
            );
        });
    }

    fn multiply(&self, packed: &[f32], strips: Range<usize>, bands: Range<usize>) {
        let shape = &self.segment.shape;
        let strip_lines = self.width * shape.panel_lines();
        let tile_floats = self.height * self.width * LANES;
        // A lone band uses each weight once, so it has nothing to keep in cache.
        let pass_blocks = if bands.len() == 1 { shape.blocks } else { PASS_INPUTS / F::KIND.block_inputs() };
        let pass_groups = pass_blocks.div_ceil(shape.group_blocks);
        let kept_tiles = if pass_groups < shape.groups() { bands.len() } else { 1 };
        // The tiles of one strip share the fetching of the next, so that memory and arithmetic overlap.
        let ahead_lines = strip_lines.div_ceil(bands.len() * shape.blocks * STEPS / 4);
        with_scratch([kept_tiles * tile_floats], |[sums]| {
            for strip in strips {
                let panels = &self.segment.panels.words()[strip * strip_lines * LANES..];
                let mut fetched = 0;
                for first_group in (0..shape.groups()).step_by(pass_groups) {
                    let groups = first_group..shape.groups().min(first_group + pass_groups);
                    let blocks = shape.blocks.min(groups.end * shape.group_blocks) - first_group * shape.group_blocks;
                    for band in bands.clone() {
                        let (inputs, notes) = packed[band * self.band_floats()..].split_at(self.band_input_floats());
                        let tile = Tile {
                            shape,
                            groups: groups.clone(),
                            panels,
                            inputs,
                            notes: notes.as_chunks().0,
                            height: self.height,
                            ahead: panels.as_ptr().cast::<u8>().wrapping_add((strip_lines + fetched) * LINE),
                            ahead_lines: if fetched < strip_lines { ahead_lines } else { 0 },
                        };
                        fetched += ahead_lines * blocks * STEPS / 4;
                        let sums = &mut sums[(band - bands.start) % kept_tiles * tile_floats..][..tile_floats];
                        self.run_tile(&tile, self.band_rows(band).len(), sums);
                        if groups.end == shape.groups() {
                            V::enter(
                                #[inline(always)]
                                || self.write(sums, strip, band),
                            );
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn write(&self, sums: &[f32], strip: usize, band: usize) {
        let Product { output, bias, scale, accumulate, .. } = self.product;
        let strip_outputs = self.width * LANES;
        let column = self.segment.first_output + strip * strip_outputs;
        let length = strip_outputs.min(self.segment.outputs - strip * strip_outputs);
        for (index, sums) in self.band_rows(band).zip(sums.chunks_exact(strip_outputs)) {
            // SAFETY: this tile belongs to one task, and output rows are distinct.
            let outputs = unsafe { output.part_mut(self.product.row(index).1, column, length) };
            for (start, outputs) in (0..).step_by(LANES).zip(outputs.chunks_mut(LANES)) {
                let mut value = V::load(&sums[start..]);
                if let Some(bias) = bias {
                    value = value + V::load(&bias.get(0)[column + start..]);
                }
                value = value * V::splat(*scale);
                if *accumulate {
                    value = value + V::load(outputs);
                }
                value.store(outputs);
            }
        }
    }
}
