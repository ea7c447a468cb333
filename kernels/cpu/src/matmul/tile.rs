//! Holds the innermost loop of matmul, which multiplies a few rows by a few panels with every sum in a register.

use std::ops::Range;

use super::format::{GroupStats, PanelFormat, PanelKind, STEPS, multiply};
use super::shape::PanelShape;
use crate::simd::{LINE, Simd, enter, prefetch, unrolled};

pub struct ProductTile<'a> {
    pub shape: &'a PanelShape,
    pub groups: Range<usize>,
    /// These reach from the tile's first panel to the end of the segment. A tile that overhangs repeats the last panel.
    pub panels: &'a [u32],
    /// The tile's own panels lie this many panels apart.
    pub panel_step: usize,
    /// If the format [expands](PanelFormat::EXPANDS), this holds what [`expand`] wrote, panel after panel.
    pub expanded: &'a [f32],
    /// The packed activations are `[block][row][step]`, and their stats are `[group][row]`.
    pub inputs: &'a [f32],
    pub group_stats: &'a [GroupStats],
    /// `inputs` and `group_stats` are laid out for this many rows.
    pub height: usize,
    /// Fetching starts this many bytes past each panel's start, and takes `ahead_lines` for every four steps.
    pub ahead: usize,
    pub ahead_lines: usize,
    /// The next band's stats lie this many bytes further on, and are fetched meanwhile.
    pub next_band: usize,
    /// These output rows are written next. One is prefetched with each block, so that the misses overlap arithmetic.
    pub outputs: &'a [*mut f32],
}

/// Returns the lines of one group, as the tile reads it.
pub fn group_lines<F: PanelFormat>(shape: &PanelShape) -> usize {
    F::HEADER_LINES + shape.group_blocks * F::BLOCK_LINES
}

/// Returns one of a tile's panels, as it is stored.
#[inline(always)]
fn stored_panel<'a>(shape: &PanelShape, panels: &'a [u32], index: usize) -> &'a [u32] {
    let panel_words = shape.panel_lines() * LINE / 4;
    &panels[(panels.len() - panel_words).min(index * panel_words)..][..panel_words]
}

/// Rewrites some groups of neighbouring panels, as many as `expanded` can hold.
pub fn expand<V: Simd, F: PanelFormat>(shape: &PanelShape, panels: &[u32], groups: Range<usize>, expanded: &mut [f32]) {
    let expanded = bytemuck::cast_slice_mut::<_, V>(expanded).chunks_mut(groups.len() * group_lines::<F>(shape));
    enter!(V, {
        for (index, expanded) in expanded.enumerate() {
            let stored = bytemuck::cast_slice::<_, V>(stored_panel(shape, panels, index)).chunks(shape.group_lines());
            for (stored, group) in stored.skip(groups.start).zip(expanded.chunks_mut(group_lines::<F>(shape))) {
                F::expand(shape.kind, stored, group);
            }
        }
    });
}

impl ProductTile<'_> {
    /// Adds the groups' products to `sums`, which is `[row][panel]`. Group 0 starts them afresh.
    #[inline(always)]
    pub fn run<V: Simd, F: PanelFormat, const R: usize, const P: usize>(&self, sums: &mut [f32]) {
        let shape = self.shape;
        let (row_floats, group_floats) = (STEPS * F::step_floats::<V>(), group_lines::<F>(shape) * LINE / 4);
        assert!((F::EXPANDS || F::KIND == shape.kind) && R <= self.height && self.groups.start < self.groups.end);
        assert!((self.groups.end - 1) * shape.group_blocks < shape.blocks);
        assert!(self.inputs.len() >= shape.blocks * self.height * row_floats);
        assert!(self.group_stats.len() >= self.groups.end * self.height);
        let stored: [*const u8; P] =
            std::array::from_fn(|panel| stored_panel(shape, self.panels, panel * self.panel_step).as_ptr().cast());
        let first_groups: [*const u8; P] = std::array::from_fn(|panel| {
            if F::EXPANDS {
                let floats = self.groups.len() * group_floats;
                self.expanded[panel * floats..][..floats].as_ptr().cast()
            } else {
                stored[panel].wrapping_add(self.groups.start * group_floats * 4)
            }
        });
        let sums = &mut bytemuck::cast_slice_mut::<_, V>(sums).as_chunks_mut::<P>().0[..R];
        // SAFETY: the assertions cover every group of every panel, and all blocks and stats of the inputs.
        enter!(V, unsafe { self.run_unchecked::<V, F, R, P>(stored, first_groups, sums) },);
    }

    #[inline(always)]
    unsafe fn run_unchecked<V: Simd, F: PanelFormat, const R: usize, const P: usize>(
        &self,
        stored: [*const u8; P],
        panels: [*const u8; P],
        sums: &mut [[V; P]],
    ) {
        let Self { shape, height, mut ahead, ahead_lines, next_band, .. } = *self;
        let mut fetch = || {
            stored.iter().for_each(|panel| prefetch(panel.wrapping_add(ahead)));
            ahead = ahead.wrapping_add(LINE);
        };
        let step_floats = F::step_floats::<V>();
        let row_floats = STEPS * step_floats;

        let sums = &mut sums[..R];
        if F::HEADER_LINES > 0 && self.groups.start == 0 {
            sums.fill([V::zero(); P]);
        }
        let first_block = self.groups.start * shape.group_blocks;
        let mut inputs = self.inputs.as_ptr().wrapping_add(first_block * height * row_floats);
        let mut group_stats = self.group_stats.as_ptr().wrapping_add(self.groups.start * height);
        let (mut outputs, mut offset, mut blocks_left) = (self.outputs.iter(), 0, shape.blocks - first_block);
        for group in self.groups.clone() {
            // SAFETY: `run` asserted that there are stats for every row of this group.
            let row_stats = unsafe { &*group_stats.cast::<[GroupStats; R]>() };
            let (header, mut products) = (offset, [[V::zero(); P]; R]);
            for row in 0..R {
                for panel in 0..P {
                    // SAFETY: `header` is the offset of this group's first line.
                    products[row][panel] = unsafe { F::start(&row_stats[row], panels[panel].add(header)) };
                }
            }
            if F::HEADER_LINES > 0 {
                prefetch(group_stats.cast::<u8>().wrapping_add(next_band));
                if ahead_lines > 0 {
                    for _ in 0..F::KIND.header_lines() {
                        fetch();
                    }
                }
            }
            offset += F::HEADER_LINES * LINE;
            // An int8 group is always one block, and saying so lets the compiler remove the loop.
            let blocks = if F::KIND == PanelKind::Int8 { 1 } else { blocks_left.min(shape.group_blocks) };
            for block in 0..blocks {
                if let Some(row) = outputs.next() {
                    (0..P).for_each(|panel| prefetch(row.cast::<u8>().wrapping_add(panel * LINE)));
                }
                for quarter in 0..STEPS / 4 {
                    for line in 0..F::KIND.block_lines() / 4 {
                        if line < ahead_lines {
                            fetch();
                        }
                    }
                    let inputs = inputs.wrapping_add(4 * quarter * step_floats);
                    unrolled!(step in 4, {
                        let mut weights = [[V::zero(); 2]; P];
                        // SAFETY: `run` asserted that this block lies within the panels and the inputs.
                        unsafe {
                            for panel in 0..P {
                                let codes = F::weights(panels[panel].add(offset), step);
                                weights[panel] = F::scaled(codes, panels[panel].add(header), 4 * block + quarter);
                            }
                            multiply::<V, F, R, P>(&mut products, weights, inputs.add(step * step_floats), row_floats);
                        }
                    });
                    offset += F::BLOCK_LINES * LINE / 4;
                }
                inputs = inputs.wrapping_add(height * row_floats);
            }
            unrolled!(panel in P, {
                // SAFETY: this is the group's first line, which a format without headers ignores.
                let header = unsafe { V::read(panels[panel].add(header)) };
                unrolled!(row in R, {
                    let sum = if F::HEADER_LINES == 0 && group == 0 { V::zero() } else { sums[row][panel] };
                    sums[row][panel] = F::finish(products[row][panel], header, &row_stats[row], sum);
                });
            });
            (group_stats, blocks_left) = (group_stats.wrapping_add(height), blocks_left - blocks);
        }
    }
}
