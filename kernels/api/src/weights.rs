//! Reads matrices as checkpoints store them, which is in little-endian bytes at any alignment.

use std::ops::Range;

use half::{bf16, f16};

use crate::{Result, require};

/// How a back end keeps dense weights. Quantized checkpoints stay in their own format either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    /// The weights are kept in bfloat16.
    #[default]
    Native,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatType {
    Bf16,
    F16,
    F32,
    /// This and the next are only for scales.
    E4m3,
    /// A power of two.
    E8m0,
}

impl FloatType {
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::E4m3 | Self::E8m0 => 1,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Floats<'a> {
    pub kind: FloatType,
    pub bytes: &'a [u8],
}

impl<'a> Floats<'a> {
    pub fn from_f32(values: &'a [f32]) -> Self {
        Self { kind: FloatType::F32, bytes: bytemuck::cast_slice(values) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() / self.kind.bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(&self, index: usize) -> f32 {
        let half = || [self.bytes[2 * index], self.bytes[2 * index + 1]];
        match self.kind {
            FloatType::Bf16 => bf16::from_le_bytes(half()).to_f32(),
            FloatType::F16 => f16::from_le_bytes(half()).to_f32(),
            FloatType::F32 => f32::from_bits(word(self.bytes, index)),
            FloatType::E4m3 => e4m3_to_f32(self.bytes[index]),
            FloatType::E8m0 => f32::from_bits(u32::from(self.bytes[index]) << 23),
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        (0..self.len()).map(|index| self.get(index)).collect()
    }

    /// Tells whether no value is NaN or infinite, or would become so in bfloat16. It runs at memory speed.
    pub fn are_finite(&self) -> bool {
        // Adding the distance from the least bad magnitude to the sign bit carries into that bit for bad values alone.
        let halves = |least_bad: u16| {
            let raised = |bytes: &[u8; 2]| (u16::from_le_bytes(*bytes) & 0x7fff).wrapping_add(0x8000 - least_bad);
            self.bytes.as_chunks().0.iter().fold(0, |all, bytes| all | raised(bytes)) < 0x8000
        };
        match self.kind {
            FloatType::Bf16 => halves(bf16::INFINITY.to_bits()),
            FloatType::F16 => halves(f16::INFINITY.to_bits()),
            FloatType::F32 => {
                let raised = |bytes: &[u8; 4]| (u32::from_le_bytes(*bytes) & 0x7fff_ffff).wrapping_add(0x0080_8000);
                self.bytes.as_chunks().0.iter().fold(0, |all, bytes| all | raised(bytes)) < 0x8000_0000
            }
            FloatType::E4m3 => self.bytes.iter().fold(0, |most, byte| most.max(byte & 0x7f)) < 0x7f,
            FloatType::E8m0 => !self.bytes.contains(&0xff),
        }
    }
}

#[inline]
fn word(bytes: &[u8], index: usize) -> u32 {
    bytemuck::pod_read_unaligned::<u32>(&bytes[4 * index..4 * index + 4]).to_le()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Packing {
    /// AWQ's GEMM layout: `qweight` is `[inputs][outputs / 8]` words, whose nibbles hold outputs 0 2 4 6 1 3 5 7.
    Awq,
    /// `qweight` is `[inputs / 8][outputs]` words. Each zero point is stored minus one. GPTQ subtracts those ones from
    /// a whole word at once, so a zero point of 0 borrows from its neighbour.
    Gptq,
    /// GPTQ with zero points stored as they are.
    GptqV2,
    /// compressed-tensors' layout, in which all three tensors are the transposes of [`GptqV2`](Self::GptqV2)'s. If
    /// `qzeros` is empty, every zero point is 8.
    Rows,
}

/// `weight = (code - zero) * scale`, with a zero and a scale for each output and group of inputs.
#[derive(Clone, Copy, Debug)]
pub struct Int4<'a> {
    pub packing: Int4Packing,
    pub qweight: &'a [u8],
    /// The zero points are `[groups][outputs / 8]` words.
    pub qzeros: &'a [u8],
    /// The scales are `[groups][outputs]`.
    pub scales: Floats<'a>,
    pub group_size: usize,
    /// GPTQ's `g_idx`: a 32-bit group number for each input.
    pub input_groups: Option<&'a [u8]>,
}

impl Int4<'_> {
    /// Returns the bit position of each of the eight outputs that share a word.
    #[inline(always)]
    fn shifts(&self) -> [u32; 8] {
        if self.packing == Int4Packing::Awq { [0, 16, 4, 20, 8, 24, 12, 28] } else { [0, 4, 8, 12, 16, 20, 24, 28] }
    }

    /// Returns one weight's 4-bit code. Here and below, `outputs` is the whole tensor's count.
    #[inline]
    pub fn code(&self, outputs: usize, output: usize, input: usize) -> u8 {
        let (index, shift) = match self.packing {
            Int4Packing::Awq => (input * outputs.div_ceil(8) + output / 8, self.shifts()[output % 8]),
            Int4Packing::Rows => (output * (self.qweight.len() / 4 / outputs) + input / 8, input as u32 % 8 * 4),
            _ => (input / 8 * outputs + output, input as u32 % 8 * 4),
        };
        (word(self.qweight, index) >> shift) as u8 & 15
    }

    /// Returns the [`code`](Self::code) of outputs `8 * eighth..8 * eighth + 8`. Those past the last output have any
    /// value.
    #[inline(always)]
    pub fn eight_codes(&self, outputs: usize, eighth: usize, input: usize) -> [u32; 8] {
        let (mut words, shifts) = if self.packing == Int4Packing::Awq {
            ([word(self.qweight, input * outputs.div_ceil(8) + eighth); 8], self.shifts())
        } else {
            (self.eight_words(outputs, eighth, input), [input as u32 % 8 * 4; 8])
        };
        for (word, shift) in words.iter_mut().zip(shifts) {
            *word = *word >> shift & 15;
        }
        words
    }

    /// Returns, for the same outputs, the words that hold an input's code and its neighbours'. AWQ has no such words.
    #[inline(always)]
    pub fn eight_words(&self, outputs: usize, eighth: usize, input: usize) -> [u32; 8] {
        let mut words = [0; 8];
        if self.packing == Int4Packing::Rows {
            let across = self.qweight.len() / 4 / outputs;
            for (found, output) in words.iter_mut().zip(8 * eighth..outputs) {
                *found = word(self.qweight, output * across + input / 8);
            }
            return words;
        }
        let rest = &self.qweight[4 * (input / 8 * outputs + 8 * eighth)..];
        match rest.first_chunk::<32>() {
            Some(whole) => words = bytemuck::cast(*whole),
            None => bytemuck::bytes_of_mut(&mut words)[..rest.len()].copy_from_slice(rest),
        }
        words
    }

    /// Returns the index of a group's scale or word of zero points, of which each group has `across`.
    #[inline]
    fn index(&self, outputs: usize, group: usize, place: usize, across: usize) -> usize {
        if self.packing == Int4Packing::Rows {
            place * (self.scales.len() / outputs) + group
        } else {
            group * across + place
        }
    }

    #[inline]
    pub fn zero(&self, outputs: usize, output: usize, group: usize) -> u8 {
        if self.qzeros.is_empty() {
            return 8;
        }
        let ones = if self.packing == Int4Packing::Gptq { 0x1111_1111 } else { 0 };
        let zeros = word(self.qzeros, self.index(outputs, group, output / 8, outputs.div_ceil(8))).wrapping_add(ones);
        (zeros >> self.shifts()[output % 8]) as u8 & 15
    }

    #[inline]
    pub fn scale(&self, outputs: usize, output: usize, group: usize) -> f32 {
        self.scales.get(self.index(outputs, group, output, outputs))
    }

    #[inline]
    pub fn group(&self, input: usize) -> usize {
        self.input_groups.map_or(input / self.group_size, |groups| word(groups, input) as usize)
    }
}

/// What a weight's byte stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteCode {
    E4m3,
    Signed,
    /// An integer plus 128.
    Offset,
}

/// `weight = code * scale`, with a scale for each block.
#[derive(Clone, Copy, Debug)]
pub struct ByteWeights<'a> {
    pub kind: ByteCode,
    /// The codes are `[outputs][inputs]`.
    pub codes: &'a [u8],
    /// The scales are `[output blocks][input blocks]`. The last block in each direction may be short.
    pub scales: Floats<'a>,
    pub block_outputs: usize,
    pub block_inputs: usize,
}

impl<'a> ByteWeights<'a> {
    /// Describes FP8 in square blocks.
    pub fn fp8(codes: &'a [u8], scales: Floats<'a>, block: usize) -> Self {
        Self { kind: ByteCode::E4m3, codes, scales, block_outputs: block, block_inputs: block }
    }

    #[inline]
    pub fn scale(&self, inputs: usize, output: usize, input: usize) -> f32 {
        self.scales.get(output / self.block_outputs * inputs.div_ceil(self.block_inputs) + input / self.block_inputs)
    }
}

/// `weight = e2m1(code) * scale * factor`, with a scale for each output and group of inputs: MXFP4 or NVFP4.
#[derive(Clone, Copy, Debug)]
pub struct Fp4<'a> {
    /// The codes are `[outputs][inputs / 2]` bytes, with the first of two inputs in the low bits.
    pub codes: &'a [u8],
    /// The scales are `[outputs][groups]`, of one byte each. As on NVIDIA's hardware, they have no sign.
    pub scales: Floats<'a>,
    /// This is a multiple of [`GROUP`](Self::GROUP).
    pub group_size: usize,
    pub factor: f32,
}

impl<'a> Fp4<'a> {
    /// Back ends keep a scale for this many inputs.
    pub const GROUP: usize = 16;
    /// A back end's scale is the float with these bits, and its byte in bits 20 to 27: from 2^-31 to 1.875.
    pub const SCALE_BASE: u32 = 96 << 23;

    pub fn row(&self, inputs: usize, output: usize) -> &'a [u8] {
        &self.codes[output * inputs.div_ceil(2)..][..inputs.div_ceil(2)]
    }

    #[inline]
    fn scale(&self, inputs: usize, output: usize, group: usize) -> f32 {
        self.scales.get(output * inputs.div_ceil(self.group_size) + group).abs()
    }

    /// Writes an output's scales as back ends keep them for both formats, and returns the factor that goes with them.
    ///
    /// Each is exact, unless it is below 2^-31 of the output's largest, which a float32 sum could not show anyway. Its
    /// product with a code is exact in bfloat16.
    pub fn short_scales(&self, inputs: usize, output: usize, bytes: &mut [u8]) -> f32 {
        let scales = (0..inputs.div_ceil(self.group_size)).map(|group| self.scale(inputs, output, group));
        let largest = scales.clone().fold(f32::MIN_POSITIVE, f32::max);
        let power_below = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits());
        for (bytes, scale) in bytes.chunks_mut(self.group_size / Self::GROUP).zip(scales) {
            bytes.fill(((scale / power_below).to_bits().saturating_sub(Self::SCALE_BASE) >> 20) as u8);
        }
        power_below * self.factor
    }
}

fn e2m1_to_f32(code: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// Returns the value of a finite E4M3 code. Its bits, moved into a half's fields, are the value over 256.
pub fn e4m3_to_f32(code: u8) -> f32 {
    let code = u16::from(code);
    f16::from_bits((code & 0x80) << 8 | (code & 0x7f) << 7).to_f32() * 256.0
}

#[derive(Clone, Copy, Debug)]
pub enum Weights<'a> {
    /// The values are `[outputs][inputs]`.
    Dense(Floats<'a>),
    Int4(Int4<'a>),
    Bytes(ByteWeights<'a>),
    Fp4(Fp4<'a>),
}

/// Some outputs of one stored tensor. Only their bytes are read.
#[derive(Clone, Debug)]
pub struct MatrixPart<'a> {
    pub weights: Weights<'a>,
    /// `outputs` and `inputs` are the whole tensor's shape.
    pub outputs: usize,
    pub inputs: usize,
    pub take: Range<usize>,
}

/// A stored tensor, and the index of one of its outputs.
pub type StoredRow<'a> = (&'a MatrixPart<'a>, usize);

impl<'a> MatrixPart<'a> {
    pub fn whole(weights: Weights<'a>, outputs: usize, inputs: usize) -> Self {
        Self { weights, outputs, inputs, take: 0..outputs }
    }

    /// Checks that the bytes match the shape, after which no accessor can go out of bounds.
    pub fn validate(&self) -> Result<()> {
        let Self { outputs, inputs, ref take, .. } = *self;
        require!(inputs > 0 && take.start <= take.end && take.end <= outputs, "outputs {take:?} of {outputs}x{inputs}");
        let sized = |name: &str, found: usize, expected: usize| {
            require!(found == expected, "a {outputs}x{inputs} matrix needs {expected} {name}, and has {found}");
            Ok(())
        };
        match self.weights {
            Weights::Dense(values) => sized("weights", values.len(), outputs * inputs),
            Weights::Int4(int4) => {
                require!(int4.group_size > 0, "the quantization group size is 0");
                let groups = inputs.div_ceil(int4.group_size);
                let words = match int4.packing {
                    Int4Packing::Awq => inputs * outputs.div_ceil(8),
                    _ => inputs.div_ceil(8) * outputs,
                };
                let is_symmetric = int4.packing == Int4Packing::Rows && int4.qzeros.is_empty();
                let zero_words = if is_symmetric { 0 } else { groups * outputs.div_ceil(8) };
                sized("bytes of qweight", int4.qweight.len(), 4 * words)?;
                sized("bytes of qzeros", int4.qzeros.len(), 4 * zero_words)?;
                sized("scales", int4.scales.len(), groups * outputs)?;
                sized("bytes of g_idx", int4.input_groups.map_or(4 * inputs, <[u8]>::len), 4 * inputs)?;
                require!((0..inputs).all(|input| int4.group(input) < groups), "g_idx names a group past {groups}");
                Ok(())
            }
            Weights::Bytes(bytes) => {
                require!(bytes.block_outputs > 0 && bytes.block_inputs > 0, "the quantization block size is 0");
                sized("weights", bytes.codes.len(), outputs * inputs)?;
                let blocks = outputs.div_ceil(bytes.block_outputs) * inputs.div_ceil(bytes.block_inputs);
                sized("scales", bytes.scales.len(), blocks)
            }
            Weights::Fp4(Fp4 { codes, scales, group_size, .. }) => {
                let fits = group_size > 0 && group_size.is_multiple_of(Fp4::GROUP) && scales.kind.bytes() == 1;
                require!(fits, "FP4 cannot have {:?} scales for groups of {group_size}", scales.kind);
                sized("bytes of codes", codes.len(), outputs * inputs.div_ceil(2))?;
                sized("scales", scales.len(), outputs * inputs.div_ceil(group_size))
            }
        }
    }

    /// Returns one weight's value. `output` counts from the start of the whole tensor.
    pub fn weight(&self, output: usize, input: usize) -> f32 {
        let Self { outputs, inputs, .. } = *self;
        match self.weights {
            Weights::Dense(values) => values.get(output * inputs + input),
            Weights::Int4(int4) => {
                let group = int4.group(input);
                let steps = f32::from(int4.code(outputs, output, input)) - f32::from(int4.zero(outputs, output, group));
                steps * int4.scale(outputs, output, group)
            }
            Weights::Bytes(bytes) => {
                let code = bytes.codes[output * inputs + input];
                let value = match bytes.kind {
                    ByteCode::E4m3 => e4m3_to_f32(code),
                    ByteCode::Signed => f32::from(code.cast_signed()),
                    ByteCode::Offset => f32::from(code) - 128.0,
                };
                value * bytes.scale(inputs, output, input)
            }
            Weights::Fp4(fp4) => {
                let code = fp4.row(inputs, output)[input / 2] >> (input % 2 * 4);
                e2m1_to_f32(code) * fp4.scale(inputs, output, input / fp4.group_size) * fp4.factor
            }
        }
    }
}
