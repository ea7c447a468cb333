//! Makes a layer's matrices with random weights, in each format.

use std::time::Instant;

use anyhow::Result;
use baton_kernels::{
    Backend, ByteWeights, FloatType, Floats, Int4, Int4Packing, MatrixId, MatrixPart, Storage, Weights,
};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::setup::Shape;

/// The inputs that share a scale, and in FP8 also the outputs.
const GROUP: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Bf16,
    Int4,
    Fp8,
    Int8,
}

impl Format {
    pub const ALL: [Self; 4] = [Self::Bf16, Self::Int4, Self::Fp8, Self::Int8];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int4 => "int4",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
        }
    }

    fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Int4 => 4,
            Self::Fp8 | Self::Int8 => 8,
        }
    }
}

pub struct Matrix {
    pub name: &'static str,
    pub outputs: usize,
    pub inputs: usize,
    pub copies: Vec<MatrixId>,
    /// Loading one copy took this long.
    pub load_seconds: f64,
}

/// Loads enough copies of each matrix to fill `rotation_bytes`, and at least one.
pub fn load_layer(
    backend: &mut dyn Backend,
    model: Shape,
    format: Format,
    rotation_bytes: usize,
) -> Result<Vec<Matrix>> {
    let shapes = [
        ("qkv", (model.heads + 2 * model.kv_heads) * model.head_dim, model.hidden),
        ("out", model.hidden, model.heads * model.head_dim),
        ("gate_up", 2 * model.intermediate, model.hidden),
        ("down", model.hidden, model.intermediate),
    ];
    shapes.into_iter().map(|shape| load(backend, shape, format, rotation_bytes)).collect()
}

pub fn load(
    backend: &mut dyn Backend,
    (name, outputs, inputs): (&'static str, usize, usize),
    format: Format,
    rotation_bytes: usize,
) -> Result<Matrix> {
    let (count, groups) = (outputs * inputs, inputs.div_ceil(GROUP));
    let mut bytes = vec![0; 2 * count];
    StdRng::seed_from_u64(count as u64).fill_bytes(&mut bytes);
    let scales = vec![0.01; groups * outputs];
    let weights = match format {
        Format::Bf16 | Format::Int8 => {
            // Magnitudes from 1/128 to 1/8, with either sign.
            bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x81 | 0x3c);
            Weights::Dense(Floats { kind: FloatType::Bf16, bytes: &bytes })
        }
        Format::Int4 => Weights::Int4(Int4 {
            packing: Int4Packing::Awq,
            qweight: &bytes[..count / 2],
            qzeros: &bytes[count..][..groups * outputs / 2],
            scales: Floats::from_f32(&scales),
            group_size: GROUP,
            input_groups: None,
        }),
        Format::Fp8 => {
            // Without its highest exponent bit, no code is NaN.
            bytes.iter_mut().for_each(|code| *code &= 0xbf);
            let scales = Floats::from_f32(&scales[..groups * outputs.div_ceil(GROUP)]);
            Weights::Bytes(ByteWeights::fp8(&bytes[..count], scales, GROUP))
        }
    };
    let parts = [MatrixPart::whole(weights, outputs, inputs)];
    let storage = if format == Format::Int8 { Storage::Int8 } else { Storage::Native };
    let (wanted, start) = (rotation_bytes.div_ceil(count * format.bits() / 8).max(1), Instant::now());
    let copies = (0..wanted).map(|_| backend.load_matrix(&parts, storage)).collect::<Result<_, _>>()?;
    Ok(Matrix { name, outputs, inputs, copies, load_seconds: start.elapsed().as_secs_f64() / wanted as f64 })
}
