//! Makes random matrices in each format that checkpoints use, with the weights that they stand for.

use baton_kernels::{ByteCode, ByteWeights, FloatType, Floats, Fp4, Int4, Int4Packing, MatrixPart, Storage, Weights};
use half::{bf16, f16};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::rig::random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Dense(FloatType, Storage),
    Int4 { packing: Int4Packing, group: usize, shuffled: bool },
    Fp8 { block: usize },
    Int8 { kind: ByteCode, group: usize },
    Fp4 { scales: FloatType, group: usize },
}

pub const FORMATS: [Format; 15] = [
    Format::Dense(FloatType::Bf16, Storage::Native),
    Format::Dense(FloatType::F16, Storage::Native),
    Format::Dense(FloatType::F32, Storage::Native),
    Format::Dense(FloatType::Bf16, Storage::Int8),
    Format::Int4 { packing: Int4Packing::Awq, group: 128, shuffled: false },
    Format::Int4 { packing: Int4Packing::Gptq, group: 32, shuffled: true },
    Format::Int4 { packing: Int4Packing::GptqV2, group: 24, shuffled: false },
    Format::Fp8 { block: 128 },
    Format::Fp8 { block: 20 },
    Format::Int4 { packing: Int4Packing::Rows, group: 32, shuffled: false },
    Format::Int4 { packing: Int4Packing::Rows, group: 64, shuffled: true },
    // One group is longer than any row.
    Format::Int8 { kind: ByteCode::Signed, group: 5000 },
    Format::Int8 { kind: ByteCode::Offset, group: 48 },
    Format::Fp4 { scales: FloatType::E8m0, group: 32 },
    Format::Fp4 { scales: FloatType::E4m3, group: 16 },
];

const FP4_FACTOR: f32 = 0.0371;

pub struct Tensor {
    pub format: Format,
    pub outputs: usize,
    pub inputs: usize,
    pub weights: Vec<f32>,
    /// For dense weights these follow a spare byte, which misaligns them.
    bytes: Vec<u8>,
    scales: Vec<f32>,
    scale_bytes: Vec<u8>,
    zeros: Vec<u32>,
    groups: Vec<u32>,
}

fn e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
    if code < 128 { magnitude } else { -magnitude }
}

fn transposed<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}

impl Tensor {
    pub fn random(rng: &mut StdRng, format: Format, outputs: usize, inputs: usize) -> Self {
        let weights = random(rng, outputs * inputs, 1.0);
        let (bytes, scales, scale_bytes, zeros, groups) = Default::default();
        let mut tensor = Self { format, outputs, inputs, weights, bytes, scales, scale_bytes, zeros, groups };
        match format {
            Format::Dense(kind, _) => {
                let encode = |&weight: &f32| match kind {
                    FloatType::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
                    FloatType::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
                    _ => weight.to_le_bytes().to_vec(),
                };
                tensor.bytes = [0].into_iter().chain(tensor.weights.iter().flat_map(encode)).collect();
            }
            Format::Int4 { packing, group, shuffled } => tensor.fill_int4(rng, packing, group, shuffled),
            Format::Int8 { kind, group } => {
                tensor.scales = random(rng, outputs * inputs.div_ceil(group), 0.01);
                tensor.bytes = (0..outputs * inputs).map(|_| rng.random()).collect();
                for (index, (weight, &code)) in tensor.weights.iter_mut().zip(&tensor.bytes).enumerate() {
                    let steps = if kind == ByteCode::Signed { f32::from(code as i8) } else { f32::from(code) - 128.0 };
                    *weight = steps * tensor.scales[index / inputs * inputs.div_ceil(group) + index % inputs / group];
                }
            }
            Format::Fp4 { scales, group } => tensor.fill_fp4(rng, scales, group),
            Format::Fp8 { block } => {
                tensor.scales = random(rng, outputs.div_ceil(block) * inputs.div_ceil(block), 1.0);
                // Some whole rows get small codes, so that large ones cannot hide a wrong subnormal.
                let limit = |index: usize| if (index / inputs).is_multiple_of(2) { 127 } else { 12 };
                tensor.bytes =
                    (0..outputs * inputs).map(|i| rng.random_range(0..limit(i)) | rng.random::<u8>() & 128).collect();
                for (index, weight) in tensor.weights.iter_mut().enumerate() {
                    let scale = tensor.scales[index / inputs / block * inputs.div_ceil(block) + index % inputs / block];
                    *weight = e4m3(tensor.bytes[index]) * scale;
                }
            }
        }
        tensor
    }

    fn fill_fp4(&mut self, rng: &mut StdRng, kind: FloatType, group: usize) {
        let Self { outputs, inputs, .. } = *self;
        let (groups, across) = (inputs.div_ceil(group), inputs.div_ceil(2));
        self.bytes = (0..outputs * across).map(|_| rng.random()).collect();
        // Some whole rows get subnormal scales.
        let range = |index: usize| match kind {
            FloatType::E8m0 => 118..130,
            _ if (index / groups).is_multiple_of(2) => 1..70,
            _ => 1..12,
        };
        self.scale_bytes = (0..outputs * groups).map(|index| rng.random_range(range(index))).collect();
        for (index, weight) in self.weights.iter_mut().enumerate() {
            let (output, input) = (index / inputs, index % inputs);
            let code = self.bytes[output * across + input / 2] >> (input % 2 * 4);
            let (exponent, mantissa) = (i32::from(code >> 1 & 3), f32::from(code & 1) / 2.0);
            let magnitude = if exponent == 0 { mantissa } else { (1.0 + mantissa) * 2f32.powi(exponent - 1) };
            let byte = self.scale_bytes[output * groups + input / group];
            let scale = if kind == FloatType::E8m0 { 2f32.powi(i32::from(byte) - 127) } else { e4m3(byte) };
            *weight = if code & 8 == 0 { magnitude } else { -magnitude } * scale * FP4_FACTOR;
        }
    }

    fn fill_int4(&mut self, rng: &mut StdRng, packing: Int4Packing, group: usize, shuffled: bool) {
        let Self { outputs, inputs, .. } = *self;
        let (groups, across, awq) = (inputs.div_ceil(group), outputs.div_ceil(8), packing == Int4Packing::Awq);
        self.groups = (0..inputs).map(|input| (input / group) as u32).collect();
        if shuffled {
            self.groups.shuffle(rng);
        }
        let is_symmetric = packing == Int4Packing::Rows && !shuffled;
        self.scales = random(rng, groups * outputs, 0.1);
        self.zeros = vec![0; groups * across];
        let mut words = vec![0u32; if awq { inputs * across } else { inputs.div_ceil(8) * outputs }];
        for output in 0..outputs {
            let shift = 4 * if awq { [0, 4, 1, 5, 2, 6, 3, 7][output % 8] } else { output % 8 };
            let zeros: Vec<u32> = (0..groups).map(|_| if is_symmetric { 8 } else { rng.random_range(0..16) }).collect();
            for (group, zero) in zeros.iter().enumerate() {
                self.zeros[group * across + output / 8] |= zero << shift;
            }
            for input in 0..inputs {
                let (code, group) = (rng.random_range(0..16u32), self.groups[input] as usize);
                if awq {
                    words[input * across + output / 8] |= code << shift;
                } else {
                    words[input / 8 * outputs + output] |= code << (input % 8 * 4);
                }
                self.weights[output * inputs + input] =
                    (code as f32 - zeros[group] as f32) * self.scales[group * outputs + output];
            }
        }
        if packing == Int4Packing::Gptq {
            self.zeros.iter_mut().for_each(|word| *word = word.wrapping_sub(0x1111_1111));
        }
        if packing == Int4Packing::Rows {
            (words, self.scales) = (transposed(&words, outputs), transposed(&self.scales, outputs));
            self.zeros = if is_symmetric { Vec::new() } else { transposed(&self.zeros, across) };
        }
        self.bytes = bytemuck::cast_slice(&words).to_vec();
    }

    pub fn storage(&self) -> Storage {
        if let Format::Dense(_, storage) = self.format { storage } else { Storage::Native }
    }

    pub fn part(&self) -> MatrixPart<'_> {
        let scales = Floats::from_f32(&self.scales);
        let weights = match self.format {
            Format::Dense(kind, _) => Weights::Dense(Floats { kind, bytes: &self.bytes[1..] }),
            Format::Int4 { packing, group, shuffled } => Weights::Int4(Int4 {
                packing,
                qweight: &self.bytes,
                qzeros: bytemuck::cast_slice(&self.zeros),
                scales,
                group_size: group,
                input_groups: shuffled.then(|| bytemuck::cast_slice(&self.groups)),
            }),
            Format::Fp8 { block } => Weights::Bytes(ByteWeights::fp8(&self.bytes, scales, block)),
            Format::Int8 { kind, group } => {
                Weights::Bytes(ByteWeights { kind, codes: &self.bytes, scales, block_outputs: 1, block_inputs: group })
            }
            Format::Fp4 { scales: kind, group } => {
                let scales = Floats { kind, bytes: &self.scale_bytes };
                Weights::Fp4(Fp4 { codes: &self.bytes, scales, group_size: group, factor: FP4_FACTOR })
            }
        };
        MatrixPart::whole(weights, self.outputs, self.inputs)
    }
}
