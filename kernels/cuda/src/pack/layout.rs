//! Defines the formats of weights on the GPU, and how a matrix's inputs are laid out in them.

use baton_kernels::{ByteCode, Error, MatrixPart, Result, Storage, Weights};
use serde::{Deserialize, Serialize};

/// These two constants must match `device/weights.cuh`.
pub(crate) const STEP: usize = 64;
const HALF_STEP: usize = 32;
pub(super) const INT8_GROUP: usize = 128;
/// Marks a packed column that is only padding.
const NO_INPUT: u32 = u32::MAX;

/// The variants are in the order of `Format` in `device/weights.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum WeightFormat {
    Bf16,
    Int8,
    Int4,
    Fp8,
    Fp4,
}

impl WeightFormat {
    /// Returns the bytes that one step of one output takes.
    pub fn step_bytes(self) -> usize {
        match self {
            Self::Bf16 => 2 * STEP,
            Self::Int8 | Self::Fp8 => STEP,
            Self::Int4 | Self::Fp4 => STEP / 2,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Fp8 => "fp8",
            Self::Fp4 => "fp4",
        }
    }
}

/// How a part's inputs are packed. Neighbouring parts that agree on it share one launch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Packing {
    pub format: WeightFormat,
    pub steps: usize,
    pub half_steps_per_group: usize,
    /// Each output has this many scales.
    pub groups: usize,
    /// This lists the input of each packed column, if groups had to be brought together or padded to whole steps.
    pub order: Option<Vec<u32>>,
}

impl Packing {
    pub fn of(part: &MatrixPart, storage: Storage) -> Result<Self> {
        match (part.weights, storage) {
            (Weights::Dense(_), Storage::Native) => Self::grouped(WeightFormat::Bf16, part.inputs, part.inputs, |_| 0),
            (Weights::Dense(_), Storage::Int8) => {
                Self::grouped(WeightFormat::Int8, part.inputs, INT8_GROUP, |input| input / INT8_GROUP)
            }
            (Weights::Int4(int4), _) => {
                Self::grouped(WeightFormat::Int4, part.inputs, int4.group_size, |i| int4.group(i))
            }
            (Weights::Bytes(bytes), _) => {
                let format = if bytes.kind == ByteCode::E4m3 { WeightFormat::Fp8 } else { WeightFormat::Int8 };
                Self::grouped(format, part.inputs, bytes.block_inputs, |i| i / bytes.block_inputs)
            }
            (Weights::Fp4(_), _) => {
                let steps = part.inputs.div_ceil(STEP);
                Ok(Self { format: WeightFormat::Fp4, steps, half_steps_per_group: 2, groups: steps + 1, order: None })
            }
        }
    }

    fn grouped(
        format: WeightFormat,
        inputs: usize,
        group_size: usize,
        group_of: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let (groups, half_steps_per_group) = (inputs.div_ceil(group_size), group_size.min(inputs).div_ceil(HALF_STEP));
        let columns = half_steps_per_group * HALF_STEP;
        if format == WeightFormat::Bf16 || (0..inputs).all(|input| group_of(input) == input / columns) {
            let groups = if format == WeightFormat::Bf16 { 0 } else { groups };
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

    /// Returns the input that a packed column stands for. For padding it is past the last.
    pub(super) fn input(&self, column: usize) -> usize {
        self.order.as_ref().map_or(column, |order| order[column] as usize)
    }
}

/// Returns where an output's step or scale lies, in the order `[8 outputs][item][output]`.
pub(super) fn place(output: usize, item: usize, items: usize) -> usize {
    (output / 8 * items + item) * 8 + output % 8
}
