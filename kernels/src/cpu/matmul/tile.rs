//! The innermost loop of matmul: a few rows times a few panels, with every sum in a register.

use std::ops::Range;

use super::format::{Format, Note, STEPS, multiply};
use super::matrix::Shape;
use crate::cpu::simd::{LINE, Simd, prefetch};

pub struct Tile<'a> {
    pub shape: &'a Shape,
    pub groups: Range<usize>,
    /// From the tile's first panel to the end of the segment. A tile that overhangs repeats the last panel.
    pub panels: &'a [u32],
    /// Packed activations, as `[block][row][step]`, and their notes, as `[group][row]`.
    pub inputs: &'a [f32],
    pub notes: &'a [Note],
    /// The rows that `inputs` and `notes` have room for.
    pub height: usize,
    /// Weights that a later tile needs, and how many of their lines to fetch for every four steps.
    pub ahead: *const u8,
    pub ahead_lines: usize,
}

impl Tile<'_> {
    /// Adds the groups' products to `sums`, which is `[row][panel]`. Group 0 starts them afresh.
    pub fn run<V: Simd, F: Format, const R: usize, const P: usize>(&self, sums: &mut [f32]) {
        let shape = self.shape;
        let panel_words = shape.panel_lines() * LINE / 4;
        let row_floats = STEPS * F::step_floats::<V>();
        assert!(F::KIND == shape.kind && R <= self.height && self.groups.end <= shape.groups());
        assert!(self.panels.len() >= panel_words && self.inputs.len() >= shape.blocks * self.height * row_floats);
        let last = self.panels.len() / panel_words - 1;
        let panels: [_; P] = std::array::from_fn(|panel| self.panels[panel.min(last) * panel_words..].as_ptr().cast());
        let sums = &mut bytemuck::cast_slice_mut::<_, V>(sums).as_chunks_mut::<P>().0[..R];
        // SAFETY: the assertions cover every group of every panel, and every block of the inputs.
        V::enter(
            #[inline(always)]
            || unsafe { self.run_unchecked::<V, F, R, P>(panels, sums) },
        );
    }

    #[inline(always)]
    unsafe fn run_unchecked<V: Simd, F: Format, const R: usize, const P: usize>(
        &self,
        panels: [*const u8; P],
        sums: &mut [[V; P]],
    ) {
        let Self { shape, height, mut ahead, ahead_lines, .. } = *self;
        let step_floats = F::step_floats::<V>();
        let row_floats = STEPS * step_floats;
        if self.groups.start == 0 {
            sums[..R].fill([V::zero(); P]);
        }
        for group in self.groups.clone() {
            let notes = &self.notes[group * height..][..R];
            let mut products = [[V::zero(); P]; R];
            for row in 0..R {
                products[row] = [F::start(notes[row]); P];
            }
            let header = group * shape.group_lines() * LINE;
            let mut offset = header + F::KIND.header_lines() * LINE;
            for block in group * shape.group_blocks..shape.blocks.min((group + 1) * shape.group_blocks) {
                let mut inputs = self.inputs.as_ptr().wrapping_add(block * height * row_floats);
                for _ in 0..STEPS / 4 {
                    for _ in 0..ahead_lines {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(LINE);
                    }
                    // Spelled out, so that each step's shifts and offsets are constants.
                    macro_rules! steps {
                        ($($step:literal)*) => {$(
                            let mut weights = [[V::zero(); 2]; P];
                            // SAFETY: the caller's promise.
                            unsafe {
                                for panel in 0..P {
                                    weights[panel] = F::weights(panels[panel].add(offset), $step);
                                }
                                multiply::<V, F, R, P>(&mut products, weights, inputs, row_floats);
                            }
                            inputs = inputs.wrapping_add(step_floats);
                        )*};
                    }
                    steps!(0 1 2 3);
                    offset += F::KIND.block_lines() * LINE / 4;
                }
            }
            for panel in 0..P {
                // SAFETY: the group's first line, which a format without headers ignores.
                let header = unsafe { V::read(panels[panel].add(header)) };
                for row in 0..R {
                    sums[row][panel] = F::finish(products[row][panel], header, notes[row], sums[row][panel]);
                }
            }
        }
    }
}
