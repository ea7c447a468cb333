//! Puts checkpoint weights in the order that `device/weights.cuh` describes.

mod bytes;
mod layout;
mod nibbles;

use std::ops::Range;

use baton_kernels::{FloatType, MatrixPart, StoredRow, Weights};
use half::bf16;
pub(crate) use layout::{Packing, STEP, WeightFormat};

/// Packs a multiple of eight outputs of the stacked parts, on all cores. Outputs past their end are zero.
pub fn pack(packing: &Packing, parts: &[MatrixPart], outputs: Range<usize>) -> (Vec<u8>, Vec<u32>) {
    const WEIGHTS_WORTH_A_THREAD: usize = 1 << 18;
    let (mut codes, mut scales) =
        (vec![0; outputs.len() * packing.output_bytes()], vec![0; outputs.len() * packing.groups]);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = outputs.len().div_ceil(cores).max(WEIGHTS_WORTH_A_THREAD / (packing.steps * STEP)).next_multiple_of(8);
    std::thread::scope(|scope| {
        let mut scales = scales.as_mut_slice();
        for (first, codes) in outputs.step_by(share).zip(codes.chunks_mut(share * packing.output_bytes())) {
            let count = codes.len() / packing.output_bytes();
            let scales = scales.split_off_mut(..count * packing.groups).expect("every output has its scales");
            let stacked = parts.iter().flat_map(|part| part.take.clone().map(move |output| (part, output)));
            let rows: Vec<StoredRow> = stacked.skip(first).take(count).collect();
            scope.spawn(move || match packing.format {
                WeightFormat::Bf16 => rows.iter().zip(codes.chunks_mut(packing.output_bytes())).for_each(round),
                WeightFormat::Int4 => nibbles::pack(packing, &rows, codes, scales),
                WeightFormat::Fp4 => nibbles::pack_fp4(packing, &rows, codes, scales),
                WeightFormat::Int8 | WeightFormat::Fp8 => bytes::pack(packing, &rows, codes, scales),
            });
        }
    });
    (codes, scales)
}

fn round((&(part, output), codes): (&StoredRow, &mut [u8])) {
    let Weights::Dense(values) = part.weights else { unreachable!("only dense weights are kept in bfloat16") };
    let (inputs, first) = (part.inputs, output * part.inputs);
    if values.kind == FloatType::Bf16 {
        return codes[..2 * inputs].copy_from_slice(&values.bytes[2 * first..][..2 * inputs]);
    }
    for (index, code) in (first..first + inputs).zip(codes.chunks_mut(2)) {
        code.copy_from_slice(&bf16::from_f32(values.get(index)).to_le_bytes());
    }
}
