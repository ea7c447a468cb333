//! Packs 4-bit weights a word at a time. Checkpoints keep eight neighbouring outputs together, so those go together.

use baton_kernels::{Int4, Int4Packing, StoredRow, Weights};

use super::layout::{Packing, STEP, place};

/// This many runs of outputs go through the inputs side by side, so that each line of the checkpoint is read once.
const RUNS_AT_ONCE: usize = 16;

/// One step of eight outputs: for each output, two words for each of its four lanes.
type NibbleStep = [[u32; 8]; 8];

/// Outputs that share the checkpoint's words.
struct OutputRun<'a> {
    int4: Int4<'a>,
    rows: &'a [StoredRow<'a>],
    /// The run's first output is packed at this index.
    index: usize,
}

pub(super) fn pack(packing: &Packing, rows: &[StoredRow], codes: &mut [u8], scales: &mut [u32]) {
    let together = |a: &StoredRow, b: &StoredRow| std::ptr::eq(a.0, b.0) && a.1 + 1 == b.1 && a.1 / 8 == b.1 / 8;
    let mut next = 0;
    let runs = rows.chunk_by(together).map(|rows| {
        let Weights::Int4(int4) = rows[0].0.weights else { unreachable!("the format is that of 4-bit weights") };
        next += rows.len();
        OutputRun { int4, rows, index: next - rows.len() }
    });
    let codes = codes.as_chunks_mut::<{ STEP / 2 }>().0;
    for runs in runs.collect::<Vec<_>>().chunks(RUNS_AT_ONCE) {
        for step in 0..packing.steps {
            // Padding repeats the last input's codes, which are only ever multiplied by zeros.
            let inputs = std::array::from_fn(|column| packing.input(step * STEP + column).min(rows[0].0.inputs - 1));
            let is_whole = packing.order.is_none() && (step + 1) * STEP <= rows[0].0.inputs;
            for run in runs {
                let words = run.step(&inputs, is_whole);
                for (index, (_, output)) in (run.index..).zip(run.rows) {
                    codes[place(index, step, packing.steps)] = bytemuck::cast(words[output % 8]);
                }
            }
        }
        for group in 0..packing.groups {
            for OutputRun { int4, rows, index } in runs {
                for (index, &(part, output)) in (*index..).zip(*rows) {
                    let scale = split(int4.scale(part.outputs, output, group));
                    scales[place(index, group, packing.groups)] =
                        scale | u32::from(int4.zero(part.outputs, output, group));
                }
            }
        }
    }
}

/// The first of the rows must be the first of eight.
pub(super) fn pack_fp4(packing: &Packing, rows: &[StoredRow], codes: &mut [u8], scales: &mut [u32]) {
    let codes = codes.as_chunks_mut::<{ STEP / 2 }>().0;
    let (mut stored, mut row_scales) = ([(); 8].map(|()| vec![0u32; 8 * packing.steps]), vec![0; packing.groups]);
    for (first, rows) in (0..).step_by(8).zip(rows.chunks(8)) {
        for ((index, &(part, output)), words) in (first..).zip(rows).zip(&mut stored) {
            let Weights::Fp4(fp4) = part.weights else { unreachable!("the format is that of FP4 weights") };
            let row = fp4.row(part.inputs, output);
            bytemuck::cast_slice_mut(words)[..row.len()].copy_from_slice(row);
            let factor =
                fp4.short_scales(part.inputs, output, bytemuck::cast_slice_mut(&mut row_scales[..packing.steps]));
            row_scales[packing.steps] = factor.to_bits();
            for (group, &scale) in row_scales.iter().enumerate() {
                scales[place(index, group, packing.groups)] = scale;
            }
        }
        for step in 0..packing.steps {
            let words = spread_step(|word| stored.each_ref().map(|words| words[8 * step + word]));
            for (index, words) in (first..first + rows.len()).zip(words) {
                codes[place(index, step, packing.steps)] = bytemuck::cast(words);
            }
        }
    }
}

/// Makes a step from its eight words of eight consecutive inputs, each of which `words` returns for all eight outputs.
#[inline(always)]
fn spread_step(words: impl Fn(usize) -> [u32; 8]) -> NibbleStep {
    let mut step = NibbleStep::default();
    for half in 0..2 {
        for (lane, by_output) in
            spread_pairs(std::array::from_fn(|pair| words(half * 4 + pair))).into_iter().enumerate()
        {
            step.iter_mut().zip(by_output).for_each(|(words, word)| words[lane * 2 + half] = word);
        }
    }
    step
}

/// Splits a scale into a bfloat16 and the first 12 bits of another, whose sum is exact for any 16-bit scale.
fn split(scale: f32) -> u32 {
    let high = scale.to_bits() & 0xffff_0000;
    let remainder = (scale - f32::from_bits(high)).to_bits();
    high | remainder.wrapping_add(1 << 19) >> 16 & 0xfff0
}

/// Returns the column within a step that belongs in a nibble of one of an output's eight words.
const fn column(word: usize, nibble: usize) -> usize {
    word % 2 * 32 + nibble % 4 * 8 + word / 2 * 2 + nibble / 4
}

impl OutputRun<'_> {
    /// `is_whole` says that the inputs are consecutive, from a multiple of 64.
    fn step(&self, inputs: &[usize; STEP], is_whole: bool) -> NibbleStep {
        let (part, first) = self.rows[0];
        let (words, eighth) = (self.int4.qweight.as_chunks::<4>().0, first / 8);
        let mut step = NibbleStep::default();
        if self.int4.packing == Int4Packing::Awq {
            let across = part.outputs.div_ceil(8);
            for (nibble, row) in step.iter_mut().enumerate() {
                *row = std::array::from_fn(|word| {
                    u32::from_le_bytes(words[inputs[column(word, nibble)] * across + eighth])
                });
            }
            transpose_nibbles(&mut step);
            // AWQ's nibbles hold outputs 0 2 4 6 1 3 5 7.
            return std::array::from_fn(|output| step[output / 2 + output % 2 * 4]);
        }
        if is_whole {
            return spread_step(|word| self.int4.eight_words(part.outputs, eighth, inputs[8 * word]));
        }
        for word in 0..8 {
            let mut by_output = [0; 8];
            for nibble in 0..8 {
                let codes = self.int4.eight_codes(part.outputs, eighth, inputs[column(word, nibble)]);
                by_output.iter_mut().zip(codes).for_each(|(packed, code)| *packed |= code << (4 * nibble));
            }
            step.iter_mut().zip(by_output).for_each(|(words, packed)| words[word] = packed);
        }
        step
    }
}

/// Exchanges the bits of `mask` in each word of one row with those `shift` higher in the other's.
#[inline(always)]
fn exchange<const N: usize>(rows: &mut [[u32; 8]; N], [upper, lower]: [usize; 2], shift: usize, mask: u32) {
    let changed: [u32; 8] = std::array::from_fn(|index| (rows[upper][index] >> shift ^ rows[lower][index]) & mask);
    rows[upper] = std::array::from_fn(|index| rows[upper][index] ^ changed[index] << shift);
    rows[lower] = std::array::from_fn(|index| rows[lower][index] ^ changed[index]);
}

/// In each column of words, nibble `n` of row `r` changes places with nibble `r` of row `n`.
#[inline(always)]
fn transpose_nibbles(rows: &mut NibbleStep) {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for index in 0..4 {
            let row = index / distance * 2 * distance + index % distance;
            exchange(rows, [row, row + distance], 4 * distance, mask);
        }
    }
}

/// Turns four GPTQ words, each with one pair for every lane, into a word for each lane.
#[inline(always)]
fn spread_pairs(mut rows: [[u32; 8]; 4]) -> [[u32; 8]; 4] {
    for (pair, shift, mask) in
        [([0, 2], 16, 0xffff), ([1, 3], 16, 0xffff), ([0, 1], 8, 0xff_00ff), ([2, 3], 8, 0xff_00ff)]
    {
        exchange(&mut rows, pair, shift, mask);
    }
    // Each byte is now a pair. Its first nibble goes to the word's lower half, and its second to the upper.
    for word in rows.as_flattened_mut() {
        for (shift, mask) in [(4, 0x00f0_00f0), (8, 0x0000_ff00)] {
            let changed = (*word >> shift ^ *word) & mask;
            *word ^= changed | changed << shift;
        }
    }
    rows
}
