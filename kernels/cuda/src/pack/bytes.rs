//! Packs 8-bit weights: FP8 and int8 as the checkpoint has them, or int8 quantized here.

use baton_kernels::{ByteCode, StoredRow, Weights};

use super::layout::{INT8_GROUP, Packing, STEP, place};

pub(super) fn pack(packing: &Packing, rows: &[StoredRow], codes: &mut [u8], scales: &mut [u32]) {
    let (mut row_codes, mut row_scales) = (vec![0; packing.output_bytes()], vec![0.0; packing.groups]);
    for (index, &row) in rows.iter().enumerate() {
        encode(packing, row, &mut row_codes, &mut row_scales);
        for (step, in_order) in row_codes.as_chunks::<STEP>().0.iter().enumerate() {
            let pairs: [u16; 32] = bytemuck::cast(*in_order);
            let by_lane: [u16; 32] = std::array::from_fn(|place| pairs[place % 8 * 4 + place / 8]);
            codes.as_chunks_mut::<STEP>().0[place(index, step, packing.steps)] = bytemuck::cast(by_lane);
        }
        for (group, scale) in row_scales.iter().enumerate() {
            scales[place(index, group, packing.groups)] = scale.to_bits();
        }
    }
}

/// Writes one output's codes by packed column, and its scales by group.
fn encode(packing: &Packing, (part, output): StoredRow, codes: &mut [u8], scales: &mut [f32]) {
    let (inputs, first) = (part.inputs, output * part.inputs);
    match part.weights {
        Weights::Dense(values) => {
            let row: Vec<f32> = (first..first + inputs).map(|index| values.get(index)).collect();
            for ((group, codes), scale) in row.chunks(INT8_GROUP).zip(codes.chunks_mut(INT8_GROUP)).zip(scales) {
                *scale = (group.iter().fold(0.0, |top, weight| weight.abs().max(top)) / 127.0).max(f32::MIN_POSITIVE);
                for (weight, code) in group.iter().zip(codes) {
                    *code = (weight / *scale + 128.5) as u8;
                }
            }
        }
        Weights::Bytes(bytes) => {
            let row = &bytes.codes[first..][..inputs];
            match &packing.order {
                None => codes[..inputs].copy_from_slice(row),
                Some(order) => {
                    for (code, &input) in codes.iter_mut().zip(order) {
                        *code = row.get(input as usize).copied().unwrap_or(0);
                    }
                }
            }
            if bytes.kind == ByteCode::Signed {
                codes.iter_mut().for_each(|code| *code ^= 128);
            }
            for (group, scale) in scales.iter_mut().enumerate() {
                *scale = bytes.scale(inputs, output, group * bytes.block_inputs);
            }
        }
        Weights::Int4(_) | Weights::Fp4(_) => unreachable!("4-bit weights have formats of their own"),
    }
}
