//! Puts checkpoint weights in the order that `device/matmul.cu` reads: `[8 outputs][step][output][32 inputs]`.

use std::ops::Range;

use baton_kernels::{Error, FloatType, MatrixPart, Result, Storage, Weights};
use half::bf16;

pub(crate) const STEP: usize = 32;
const INT8_GROUP: usize = 128;
/// Marks a packed column that is only padding.
const NO_INPUT: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Bf16,
    Int8,
    Int4,
    Fp8,
}

/// How a part's inputs are packed. Neighbouring parts that agree on it share one launch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Packing {
    pub format: Format,
    pub steps: usize,
    pub steps_per_group: usize,
    /// The input of each packed column, if groups had to be brought together or padded to whole steps.
    pub order: Option<Vec<u32>>,
}

impl Packing {
    pub fn of(part: &MatrixPart, storage: Storage) -> Result<Self> {
        match (part.weights, storage) {
            (Weights::Dense(_), Storage::Native) => Self::grouped(Format::Bf16, part.inputs, part.inputs, |_| 0),
            (Weights::Dense(_), Storage::Int8) => {
                Self::grouped(Format::Int8, part.inputs, INT8_GROUP, |input| input / INT8_GROUP)
            }
            (Weights::Int4(int4), _) => Self::grouped(Format::Int4, part.inputs, int4.group_size, |i| int4.group(i)),
            (Weights::Fp8(fp8), _) => {
                Self::grouped(Format::Fp8, part.inputs, fp8.block_inputs, |i| i / fp8.block_inputs)
            }
        }
    }

    fn grouped(format: Format, inputs: usize, group_size: usize, group_of: impl Fn(usize) -> usize) -> Result<Self> {
        let (groups, steps_per_group) = (inputs.div_ceil(group_size), group_size.min(inputs).div_ceil(STEP));
        let columns = steps_per_group * STEP;
        if (0..inputs).all(|input| group_of(input) == input / columns) {
            return Ok(Self { format, steps: inputs.div_ceil(STEP), steps_per_group, order: None });
        }
        let (mut order, mut filled) = (vec![NO_INPUT; groups * columns], vec![0; groups]);
        for input in 0..inputs {
            let group = group_of(input);
            if filled[group] == columns {
                return Err(Error::Unsupported(format!("g_idx puts more than {group_size} inputs in group {group}")));
            }
            order[group * columns + filled[group]] = input as u32;
            filled[group] += 1;
        }
        Ok(Self { format, steps: groups * steps_per_group, steps_per_group, order: Some(order) })
    }

    /// Scales for each output.
    pub fn groups(&self) -> usize {
        if self.format == Format::Bf16 { 0 } else { self.steps.div_ceil(self.steps_per_group) }
    }

    fn step_bytes(&self) -> usize {
        match self.format {
            Format::Bf16 => 2 * STEP,
            Format::Int8 | Format::Fp8 => STEP,
            Format::Int4 => STEP / 2,
        }
    }

    pub fn output_bytes(&self) -> usize {
        self.steps * self.step_bytes()
    }

    /// Packs a multiple of eight outputs of the stacked parts, on all cores. Outputs past their end are zero.
    pub fn pack(&self, parts: &[MatrixPart], outputs: Range<usize>) -> (Vec<u8>, Vec<f32>) {
        const WEIGHTS_WORTH_A_THREAD: usize = 1 << 18;
        let (mut codes, mut scales) =
            (vec![0; outputs.len() * self.output_bytes()], vec![0.0; outputs.len() * self.groups()]);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let share = outputs.len().div_ceil(cores).max(WEIGHTS_WORTH_A_THREAD / (self.steps * STEP)).next_multiple_of(8);
        std::thread::scope(|scope| {
            let mut scales = scales.as_mut_slice();
            for (first, codes) in outputs.step_by(share).zip(codes.chunks_mut(share * self.output_bytes())) {
                let count = codes.len() / self.output_bytes();
                let scales = scales.split_off_mut(..count * self.groups()).expect("every output has its scales");
                scope.spawn(move || self.pack_share(parts, first..first + count, codes, scales));
            }
        });
        (codes, scales)
    }

    fn pack_share(&self, parts: &[MatrixPart], outputs: Range<usize>, codes: &mut [u8], scales: &mut [f32]) {
        let stacked = parts.iter().flat_map(|part| part.take.clone().map(move |output| (part, output)));
        let (mut row_codes, mut row_scales) = (vec![0; self.output_bytes()], vec![0.0; self.groups()]);
        for (index, (part, output)) in stacked.skip(outputs.start).take(outputs.len()).enumerate() {
            row_codes.fill(0);
            self.encode(part, output, &mut row_codes, &mut row_scales);
            let place = |item: usize, items: usize| (index / 8 * items + item) * 8 + index % 8;
            for (step, run) in row_codes.chunks(self.step_bytes()).enumerate() {
                codes[place(step, self.steps) * run.len()..][..run.len()].copy_from_slice(run);
            }
            for (group, &scale) in row_scales.iter().enumerate() {
                scales[place(group, self.groups())] = scale;
            }
        }
    }

    /// Each packed column that has an input, with that input.
    fn columns(&self, inputs: usize) -> impl Iterator<Item = (usize, usize)> {
        let input = |column| self.order.as_ref().map_or(column, |order| order[column] as usize);
        (0..self.steps * STEP).map(move |column| (column, input(column))).filter(move |&(_, input)| input < inputs)
    }

    /// One output's codes by packed column, and its scales by group.
    fn encode(&self, part: &MatrixPart, output: usize, codes: &mut [u8], scales: &mut [f32]) {
        let (inputs, first) = (part.inputs, output * part.inputs);
        match part.weights {
            Weights::Dense(values) if self.format == Format::Int8 => {
                let row: Vec<f32> = (first..first + inputs).map(|index| values.get(index)).collect();
                for ((group, codes), scale) in row.chunks(INT8_GROUP).zip(codes.chunks_mut(INT8_GROUP)).zip(scales) {
                    *scale =
                        (group.iter().fold(0.0, |top, weight| weight.abs().max(top)) / 127.0).max(f32::MIN_POSITIVE);
                    for (weight, code) in group.iter().zip(codes) {
                        *code = (weight / *scale + 128.5) as u8;
                    }
                }
            }
            Weights::Dense(values) if values.kind == FloatType::Bf16 => {
                codes[..2 * inputs].copy_from_slice(&values.bytes[2 * first..][..2 * inputs]);
            }
            Weights::Dense(values) => {
                for (index, code) in (first..first + inputs).zip(codes.chunks_mut(2)) {
                    code.copy_from_slice(&bf16::from_f32(values.get(index)).to_le_bytes());
                }
            }
            Weights::Int4(int4) => {
                for (column, input) in self.columns(inputs) {
                    codes[column / 2] |= int4.code(part.outputs, output, input) << (column % 2 * 4);
                }
                for (group, scale) in scales.iter_mut().enumerate() {
                    // Checkpoints' scales have 16 bits, so the lowest four of a float are spare.
                    let bits = int4.scale(part.outputs, output, group).to_bits() & !15;
                    *scale = f32::from_bits(bits | u32::from(int4.zero(part.outputs, output, group)));
                }
            }
            Weights::Fp8(fp8) => {
                for (column, input) in self.columns(inputs) {
                    codes[column] = fp8.codes[first + input];
                }
                for (group, scale) in scales.iter_mut().enumerate() {
                    *scale = fp8.scale(inputs, output, group * fp8.block_inputs);
                }
            }
        }
    }
}
