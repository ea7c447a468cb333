//! Puts checkpoint weights in the order that `device/weights.cuh` describes.

mod nibbles;

use std::ops::Range;

use baton_kernels::{Error, FloatType, MatrixPart, Result, Storage, Weights};
use half::bf16;
use serde::{Deserialize, Serialize};

/// These two are as in `device/weights.cuh`.
pub(crate) const STEP: usize = 64;
const HALF_STEP: usize = 32;
const INT8_GROUP: usize = 128;
/// Marks a packed column that is only padding.
const NO_INPUT: u32 = u32::MAX;

/// In the order of its twin in the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Format {
    Bf16,
    Int8,
    Int4,
    Fp8,
}

impl Format {
    /// Of one output.
    pub fn step_bytes(self) -> usize {
        match self {
            Self::Bf16 => 2 * STEP,
            Self::Int8 | Self::Fp8 => STEP,
            Self::Int4 => STEP / 2,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Fp8 => "fp8",
        }
    }
}

/// How a part's inputs are packed. Neighbouring parts that agree on it share one launch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Packing {
    pub format: Format,
    pub steps: usize,
    pub half_steps_per_group: usize,
    /// Scales for each output.
    pub groups: usize,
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
        let (groups, half_steps_per_group) = (inputs.div_ceil(group_size), group_size.min(inputs).div_ceil(HALF_STEP));
        let columns = half_steps_per_group * HALF_STEP;
        if format == Format::Bf16 || (0..inputs).all(|input| group_of(input) == input / columns) {
            let groups = if format == Format::Bf16 { 0 } else { groups };
            return Ok(Self { format, steps: inputs.div_ceil(STEP), half_steps_per_group, groups, order: None });
        }
        let steps = (groups * columns).div_ceil(STEP);
        let (mut order, mut filled) = (vec![NO_INPUT; steps * STEP], vec![0; groups]);
        for input in 0..inputs {
            let group = group_of(input);
            if filled[group] == columns {
                return Err(Error::Unsupported(format!("g_idx puts more than {group_size} inputs in group {group}")));
            }
            order[group * columns + filled[group]] = input as u32;
            filled[group] += 1;
        }
        Ok(Self { format, steps, half_steps_per_group, groups, order: Some(order) })
    }

    pub fn output_bytes(&self) -> usize {
        self.steps * self.format.step_bytes()
    }

    /// Packs a multiple of eight outputs of the stacked parts, on all cores. Outputs past their end are zero.
    pub fn pack(&self, parts: &[MatrixPart], outputs: Range<usize>) -> (Vec<u8>, Vec<u32>) {
        const WEIGHTS_WORTH_A_THREAD: usize = 1 << 18;
        let (mut codes, mut scales) =
            (vec![0; outputs.len() * self.output_bytes()], vec![0; outputs.len() * self.groups]);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let share = outputs.len().div_ceil(cores).max(WEIGHTS_WORTH_A_THREAD / (self.steps * STEP)).next_multiple_of(8);
        std::thread::scope(|scope| {
            let mut scales = scales.as_mut_slice();
            for (first, codes) in outputs.step_by(share).zip(codes.chunks_mut(share * self.output_bytes())) {
                let count = codes.len() / self.output_bytes();
                let scales = scales.split_off_mut(..count * self.groups).expect("every output has its scales");
                let stacked = parts.iter().flat_map(|part| part.take.clone().map(move |output| (part, output)));
                let rows: Vec<Row> = stacked.skip(first).take(count).collect();
                scope.spawn(move || match self.format {
                    Format::Bf16 => rows.iter().zip(codes.chunks_mut(self.output_bytes())).for_each(round),
                    Format::Int4 => nibbles::pack(self, &rows, codes, scales),
                    Format::Int8 | Format::Fp8 => self.pack_bytes(&rows, codes, scales),
                });
            }
        });
        (codes, scales)
    }

    /// The input that a packed column stands for. For padding it is past the last.
    fn input(&self, column: usize) -> usize {
        self.order.as_ref().map_or(column, |order| order[column] as usize)
    }

    fn pack_bytes(&self, rows: &[Row], codes: &mut [u8], scales: &mut [u32]) {
        let (mut row_codes, mut row_scales) = (vec![0; self.output_bytes()], vec![0.0; self.groups]);
        for (index, &row) in rows.iter().enumerate() {
            self.encode_bytes(row, &mut row_codes, &mut row_scales);
            for (step, in_order) in row_codes.as_chunks::<STEP>().0.iter().enumerate() {
                let pairs: [u16; 32] = bytemuck::cast(*in_order);
                let by_lane: [u16; 32] = std::array::from_fn(|place| pairs[place % 8 * 4 + place / 8]);
                codes.as_chunks_mut::<STEP>().0[place(index, step, self.steps)] = bytemuck::cast(by_lane);
            }
            for (group, scale) in row_scales.iter().enumerate() {
                scales[place(index, group, self.groups)] = scale.to_bits();
            }
        }
    }

    /// One output's codes by packed column, and its scales by group.
    fn encode_bytes(&self, (part, output): Row, codes: &mut [u8], scales: &mut [f32]) {
        let (inputs, first) = (part.inputs, output * part.inputs);
        match part.weights {
            Weights::Dense(values) => {
                let row: Vec<f32> = (first..first + inputs).map(|index| values.get(index)).collect();
                for ((group, codes), scale) in row.chunks(INT8_GROUP).zip(codes.chunks_mut(INT8_GROUP)).zip(scales) {
                    *scale =
                        (group.iter().fold(0.0, |top, weight| weight.abs().max(top)) / 127.0).max(f32::MIN_POSITIVE);
                    for (weight, code) in group.iter().zip(codes) {
                        *code = (weight / *scale + 128.5) as u8;
                    }
                }
            }
            Weights::Fp8(fp8) => {
                let row = &fp8.codes[first..][..inputs];
                match &self.order {
                    None => codes[..inputs].copy_from_slice(row),
                    Some(order) => {
                        for (code, &input) in codes.iter_mut().zip(order) {
                            *code = row.get(input as usize).copied().unwrap_or(0);
                        }
                    }
                }
                for (group, scale) in scales.iter_mut().enumerate() {
                    *scale = fp8.scale(inputs, output, group * fp8.block_inputs);
                }
            }
            Weights::Int4(_) => unreachable!("4-bit weights have a format of their own"),
        }
    }
}

/// One output of a stored tensor.
type Row<'a> = (&'a MatrixPart<'a>, usize);

/// Where an output's step or scale lies, in the order `[8 outputs][item][output]`.
fn place(output: usize, item: usize, items: usize) -> usize {
    (output / 8 * items + item) * 8 + output % 8
}

fn round((&(part, output), codes): (&Row, &mut [u8])) {
    let Weights::Dense(values) = part.weights else { unreachable!("only dense weights are kept in bfloat16") };
    let (inputs, first) = (part.inputs, output * part.inputs);
    if values.kind == FloatType::Bf16 {
        return codes[..2 * inputs].copy_from_slice(&values.bytes[2 * first..][..2 * inputs]);
    }
    for (index, code) in (first..first + inputs).zip(codes.chunks_mut(2)) {
        code.copy_from_slice(&bf16::from_f32(values.get(index)).to_le_bytes());
    }
}
