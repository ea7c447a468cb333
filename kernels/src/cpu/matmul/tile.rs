//! The innermost loop of matmul: a few rows times a few panels, with every sum in a register.

use std::ops::Range;

use super::format::{Format, Note, STEPS, multiply};
use super::matrix::Shape;
use crate::cpu::simd::{LINE, Simd, enter, prefetch, unrolled};

pub struct Tile<'a> {
    pub shape: &'a Shape,
    pub groups: Range<usize>,
    /// From the tile's first panel to the end of the segment. A tile that overhangs repeats the last panel.
    pub panels: &'a [u32],
    /// How many panels apart the tile's own lie.
    pub panel_step: usize,
    /// Packed activations, as `[block][row][step]`, and their notes, as `[group][row]`.
    pub inputs: &'a [f32],
    pub notes: &'a [Note],
    /// The rows that `inputs` and `notes` have room for.
    pub height: usize,
    /// Fetching starts this many bytes past each panel's start, and takes `ahead_lines` for every four steps.
    pub ahead: usize,
    pub ahead_lines: usize,
    /// Rows of outputs that are written next. One is fetched with each block, so that the misses overlap arithmetic.
    pub outputs: &'a [*mut f32],
}

impl Tile<'_> {
    /// Adds the groups' products to `sums`, which is `[row][panel]`. Group 0 starts them afresh.
    pub fn run<V: Simd, F: Format, const R: usize, const P: usize>(&self, sums: &mut [f32]) {
        let shape = self.shape;
        let panel_words = shape.panel_lines() * LINE / 4;
        let row_floats = STEPS * F::step_floats::<V>();
        assert!(F::KIND == shape.kind && R <= self.height && self.groups.end <= shape.groups());
        assert!(self.panels.len() >= panel_words && self.inputs.len() >= shape.blocks * self.height * row_floats);
        let last = self.panels.len() - panel_words;
        let panels: [_; P] =
            std::array::from_fn(|panel| self.panels[last.min(panel * self.panel_step * panel_words)..].as_ptr().cast());
        let sums = &mut bytemuck::cast_slice_mut::<_, V>(sums).as_chunks_mut::<P>().0[..R];
        // SAFETY: the assertions cover every group of every panel, and every block of the inputs.
        enter!(V, unsafe { self.run_unchecked::<V, F, R, P>(panels, sums) },);
    }

    #[inline(always)]
    unsafe fn run_unchecked<V: Simd, F: Format, const R: usize, const P: usize>(
        &self,
        panels: [*const u8; P],
        sums: &mut [[V; P]],
    ) {
        let Self { shape, height, mut ahead, ahead_lines, .. } = *self;
        let mut fetch = || {
            panels.iter().for_each(|panel| prefetch(panel.wrapping_add(ahead)));
            ahead = ahead.wrapping_add(LINE);
        };
        let step_floats = F::step_floats::<V>();
        let row_floats = STEPS * step_floats;

        let sums = &mut sums[..R];
        if F::KIND.header_lines() > 0 && self.groups.start == 0 {
            sums.fill([V::zero(); P]);
        }
        let mut outputs = self.outputs.iter();
        for group in self.groups.clone() {
            let notes = &self.notes[group * height..][..R];
            let mut products = [[V::zero(); P]; R];
            for row in 0..R {
                products[row] = [F::start(&notes[row]); P];
            }
            if F::KIND.header_lines() > 0 && ahead_lines > 0 {
                fetch();
            }
            let header = group * (F::KIND.header_lines() + shape.group_blocks * F::KIND.block_lines()) * LINE;
            let mut offset = header + F::KIND.header_lines() * LINE;
            for block in group * shape.group_blocks..shape.blocks.min((group + 1) * shape.group_blocks) {
                if let Some(row) = outputs.next() {
                    (0..P).for_each(|panel| prefetch(row.cast::<u8>().wrapping_add(panel * LINE)));
                }
                let mut inputs = self.inputs.as_ptr().wrapping_add(block * height * row_floats);
                for _ in 0..STEPS / 4 {
                    for line in 0..F::KIND.block_lines() / 4 {
                        if line < ahead_lines {
                            fetch();
                        }
                    }
                    unrolled!(step in 4, {
                        let mut weights = [[V::zero(); 2]; P];
                        // SAFETY: the caller's promise.
                        unsafe {
                            for panel in 0..P {
                                weights[panel] = F::weights(panels[panel].add(offset), step);
                            }
                            multiply::<V, F, R, P>(&mut products, weights, inputs.add(step * step_floats), row_floats);
                        }
                    });
                    inputs = inputs.wrapping_add(4 * step_floats);
                    offset += F::KIND.block_lines() * LINE / 4;
                }
            }
            unrolled!(panel in P, {
                // SAFETY: the group's first line, which a format without headers ignores.
                let header = unsafe { V::read(panels[panel].add(header)) };
                unrolled!(row in R, {
                    let sum = if F::KIND.header_lines() == 0 && group == 0 { V::zero() } else { sums[row][panel] };
                    sums[row][panel] = F::finish(products[row][panel], header, &notes[row], sum);
                });
            });
        }
    }
}
