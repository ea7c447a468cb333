//! Holds the kernels that work on one row at a time.

use baton_kernels::{Activation, Norm, NormKind};

use crate::simd::{LANES, Simd, math};

/// Computes `output += input * scale`.
#[inline(always)]
pub fn add<V: Simd>(input: &[f32], scale: f32, output: &mut [f32]) {
    for (input, output) in input.chunks(LANES).zip(output.chunks_mut(LANES)) {
        (V::load(input) * V::splat(scale) + V::load(output)).store(output);
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

/// `weight` and `bias` are as wide as one run or as the row.
#[inline(always)]
pub fn normalize<V: Simd>(row: &mut [f32], norm: &Norm, weight: &[f32], bias: Option<&[f32]>) {
    for (run, values) in row.chunks_mut(norm.width).enumerate() {
        let mut mean = 0.0;
        if norm.kind == NormKind::Layer {
            let mut total = V::zero();
            for values in values.chunks(LANES) {
                total = total + V::load(values);
            }
            mean = total.sum() / norm.width as f32;
        }
        let mut squares = V::zero();
        for values in values.chunks(LANES) {
            let centred = V::load_or(values, mean) - V::splat(mean);
            squares = centred.mul_add(centred, squares);
        }
        let factor = (squares.sum() / norm.width as f32 + norm.epsilon).sqrt().recip();
        let start = if weight.len() == norm.width { 0 } else { run * norm.width };
        for (value, weight) in values.iter_mut().zip(&weight[start..]) {
            *value = (*value - mean) * factor * weight;
        }
        if let Some(bias) = bias {
            add::<V>(&bias[start..], 1.0, values);
        }
    }
}

/// Applies an activation. Without `input` it works in place.
#[inline(always)]
pub fn activate<V: Simd>(input: Option<&[f32]>, activation: Activation, up: Option<&[f32]>, output: &mut [f32]) {
    for (index, output) in output.chunks_mut(LANES).enumerate() {
        let start = index * LANES;
        let value = V::load(input.map_or(&*output, |input| &input[start..]));
        let value = match up {
            Some(up) => math::gate(value, activation, V::load(&up[start..])),
            None => math::activate(value, activation),
        };
        value.store(output);
    }
}

/// Rotates the leading `table.len()` dimensions.
#[inline(always)]
pub fn rotate(dims: &mut [f32], table: &[f32], interleaved: bool) {
    let (cosines, sines) = table.split_at(table.len() / 2);
    let angles = cosines.iter().zip(sines);
    if interleaved {
        for ([x, y], (cos, sin)) in dims.as_chunks_mut().0.iter_mut().zip(angles) {
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    } else {
        let (first, second) = dims.split_at_mut(cosines.len());
        for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
            (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        }
    }
}
