//! Writes one panel from a checkpoint's bytes, in the layouts that [`format`](super::format) reads.

use baton_kernels::{ByteCode, FloatType, Floats, Fp4, Int4Packing, StoredRow, Weights};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::format::{FP4_GROUP_INPUTS, PanelKind, STEPS, quantize};
use super::shape::PanelShape;
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::simd::{LANES, LINE, Simd, prefetch, vectorized};

type PanelLines = [[u32; LANES]];

/// Fills a zeroed panel with up to 16 rows of this shape.
pub fn pack_panel(isa: DetectedIsa, shape: &PanelShape, rows: &[StoredRow], panel: &mut PanelLines) {
    match shape.kind {
        PanelKind::Bf16 | PanelKind::Int8 => pack_dense(isa, shape.kind, rows, panel),
        PanelKind::Int4 => vectorized!(isa, V => pack_int4(shape, rows, panel)),
        PanelKind::Fp8 | PanelKind::StoredInt8 => pack_bytes(shape, rows, panel),
        PanelKind::Fp4 => pack_fp4(shape, rows, panel),
    }
}

fn pack_dense(isa: DetectedIsa, kind: PanelKind, rows: &[StoredRow], panel: &mut PanelLines) {
    let (inputs, lines) = (rows[0].0.inputs, panel.len());
    with_scratch([inputs, inputs, LANES * lines], |[halves, values, converted]| {
        let mut lanes: [&[u8]; LANES] = Default::default();
        for ((lane, &(part, output)), words) in lanes.iter_mut().zip(rows).zip(converted.chunks_mut(lines)) {
            let Weights::Dense(all) = part.weights else { unreachable!("the shape is that of dense weights") };
            let length = inputs * all.kind.bytes();
            let row = Floats { bytes: &all.bytes[output * length..][..length], ..all };
            *lane = if kind == PanelKind::Int8 {
                widen(row, halves, values);
                vectorized!(isa, V => to_int8::<V>(values, bytemuck::cast_slice_mut(words)));
                bytemuck::cast_slice(words)
            } else if row.kind == FloatType::Bf16 {
                row.bytes
            } else {
                widen(row, halves, values);
                let rounded: &mut [bf16] = &mut bytemuck::cast_slice_mut(words)[..inputs];
                rounded.convert_from_f32_slice(values);
                bytemuck::cast_slice(rounded)
            };
        }
        vectorized!(isa, V => interleave(&lanes, panel));
    });
}

/// Converts to `f32`, with `halves` as space to align 16-bit values in.
fn widen(row: Floats, halves: &mut [f32], values: &mut [f32]) {
    match row.kind {
        FloatType::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(row.bytes),
        FloatType::F16 => {
            let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(halves)[..row.len()];
            bytemuck::cast_slice_mut(halves).copy_from_slice(row.bytes);
            halves.convert_to_f32_slice(values);
        }
        FloatType::E4m3 | FloatType::E8m0 => values.copy_from_slice(&row.to_vec()),
        FloatType::Bf16 => {
            for (value, &bytes) in values.iter_mut().zip(row.bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            }
        }
    }
}

#[inline(always)]
fn to_int8<V: Simd>(values: &[f32], words: &mut [u32]) {
    for (group, values) in words.chunks_mut(1 + STEPS).zip(values.chunks(4 * STEPS)) {
        let quantized = quantize::<V>(values);
        group[0] = quantized.scale.to_bits();
        for (word, signed) in group[1..].iter_mut().zip(bytemuck::cast::<_, [u32; STEPS]>(quantized.bytes())) {
            *word = signed ^ 0x8080_8080;
        }
    }
}

/// Puts word `n` of each lane's bytes in line `n`. It goes a square at a time, so that each cache line is visited once.
#[inline(always)]
fn interleave(lanes: &[&[u8]; LANES], panel: &mut PanelLines) {
    for (index, lines) in panel.chunks_mut(LANES).enumerate() {
        let mut square = [[0u32; LANES]; LANES];
        for (words, bytes) in square.iter_mut().zip(lanes) {
            let rest = bytes.get(index * LINE..).unwrap_or_default();
            // This fetches the same place in the next panel, because the processor's own prefetcher stops at each small
            // page.
            prefetch(rest.as_ptr().wrapping_add(LANES * bytes.len()));
            match rest.first_chunk::<LINE>() {
                Some(whole) => *words = bytemuck::cast(*whole),
                None => bytemuck::bytes_of_mut(words)[..rest.len()].copy_from_slice(rest),
            }
        }
        for (place, line) in lines.iter_mut().enumerate() {
            for lane in 0..LANES {
                line[lane] = square[lane][place];
            }
        }
    }
}

#[inline(always)]
fn pack_int4(shape: &PanelShape, rows: &[StoredRow], panel: &mut PanelLines) {
    // Checkpoints keep eight neighbouring outputs together, so those are read together.
    let together = |a: &StoredRow, b: &StoredRow| std::ptr::eq(a.0, b.0) && a.1 + 1 == b.1 && a.1 / 8 == b.1 / 8;
    for (group, lines) in panel.chunks_mut(shape.group_lines()).enumerate() {
        let mut lanes = 0..0;
        for run in rows.chunk_by(together) {
            let (part, first) = run[0];
            let Weights::Int4(int4) = part.weights else { unreachable!("the shape is that of 4-bit weights") };
            lanes = lanes.end..lanes.end + run.len();
            for (header, output) in lines[0][lanes.clone()].iter_mut().zip(first..) {
                let scale = int4.scale(part.outputs, output, group).to_bits() & !15;
                *header = scale | u32::from(int4.zero(part.outputs, output, group));
            }
            for (index, line) in lines[1..].iter_mut().enumerate() {
                let (position, mut words) = (group * shape.group_inputs() + 8 * index, [0; 8]);
                // Where these words must be gathered from eight rows, that is done once for all their codes.
                let is_gathered = int4.packing == Int4Packing::Rows && shape.order.is_none() && position < part.inputs;
                let gathered = is_gathered.then(|| int4.eight_words(part.outputs, first / 8, position));
                for place in 0..8 {
                    let Some(input) = shape.input_at(position + place, part.inputs) else { continue };
                    let codes = match gathered {
                        Some(stored) => stored.map(|word| word >> (4 * place) & 15),
                        None => int4.eight_codes(part.outputs, first / 8, input),
                    };
                    for (word, code) in words.iter_mut().zip(codes) {
                        *word |= code << (place / 2 * 4 + place % 2 * 16);
                    }
                }
                match <&mut [u32; 8]>::try_from(&mut line[lanes.clone()]) {
                    Ok(all) => *all = words,
                    Err(_) => line[lanes.clone()].copy_from_slice(&words[first % 8..][..run.len()]),
                }
            }
        }
    }
}

fn pack_bytes(shape: &PanelShape, rows: &[StoredRow], panel: &mut PanelLines) {
    for (group, lines) in panel.chunks_mut(shape.group_lines()).enumerate() {
        let (header, lines) = lines.split_first_mut().expect("a group has a header");
        for (lane, &(part, output)) in rows.iter().enumerate() {
            let Weights::Bytes(bytes) = part.weights else { unreachable!("the shape is that of 8-bit weights") };
            // A group is one block's inputs or one sweep's, and then padding.
            let span = bytes.block_inputs.min(shape.group_inputs());
            let codes = bytes.codes[output * part.inputs..][group * span..part.inputs].iter().take(span);
            let scale = bytes.scale(part.inputs, output, group * span);
            if bytes.kind == ByteCode::E4m3 {
                header[lane] = (scale * 256.0).to_bits();
                for (column, &code) in bytemuck::cast_slice_mut::<_, [u8; LANES]>(lines).iter_mut().zip(codes) {
                    column[lane] = code;
                }
            } else {
                header[lane] = (scale / 65536.0).to_bits();
                let (steps, offset) =
                    (bytemuck::cast_slice_mut::<_, [[u8; 2]; LANES]>(lines), bytes.kind == ByteCode::Offset);
                for (input, &code) in codes.enumerate() {
                    steps[input / 2][lane][input % 2] = if offset { code ^ 128 } else { code };
                }
            }
        }
    }
}

fn pack_fp4(shape: &PanelShape, rows: &[StoredRow], panel: &mut PanelLines) {
    const GROUP_SCALES: usize = FP4_GROUP_INPUTS / Fp4::GROUP;
    let (inputs, mut scales) = (rows[0].0.inputs, vec![0; LANES * shape.groups() * GROUP_SCALES]);
    let (mut factors, mut lanes) = ([0; LANES], [[&[][..]; LANES]; 2]);
    for (lane, (&(part, output), scales)) in
        rows.iter().zip(scales.chunks_mut(shape.groups() * GROUP_SCALES)).enumerate()
    {
        let Weights::Fp4(fp4) = part.weights else { unreachable!("the shape is that of FP4 weights") };
        factors[lane] = (4.0 * fp4.short_scales(inputs, output, scales)).to_bits();
        (lanes[0][lane], lanes[1][lane]) = (&*scales, fp4.row(inputs, output));
    }
    for (group, lines) in panel.chunks_mut(shape.group_lines()).enumerate() {
        let (header, codes) = lines.split_at_mut(shape.kind.header_lines());
        header[0] = factors;
        interleave(&lanes[0].map(|bytes| bytes.get(group * GROUP_SCALES..).unwrap_or_default()), &mut header[1..]);
        interleave(&lanes[1].map(|bytes| bytes.get(group * FP4_GROUP_INPUTS / 2..).unwrap_or_default()), codes);
    }
}
