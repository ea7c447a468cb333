//! Computes elementary functions on whole vectors. Tails are padded to a vector, so a value never depends on its place
//! in a row.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use baton_kernels::Activation;

use super::{LANES, Simd};

/// Adding this to a small float leaves its nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Returns `2^x` for `x` up to 127, within 2e-7. It is exactly 1 at 0, and exactly 0 from -127 down and for NaN.
#[inline(always)]
pub fn exp2<V: Simd>(x: V) -> V {
    let x = x.max(V::splat(-127.0));
    let biased = x + V::splat(ROUNDER + 127.0);
    let fraction = x - (biased - V::splat(ROUNDER + 127.0));
    // The series is a minimax fit on [-0.5, 0.5].
    let series = [1.326_472_7e-3, 9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2 - 2e-7, 1.0];
    polynomial(fraction, &series) * biased.shift_left(23)
}

/// Coefficients go from the highest power down.
#[inline(always)]
pub fn polynomial<V: Simd>(x: V, coefficients: &[f32]) -> V {
    let mut value = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, V::splat(coefficient));
    }
    value
}

/// Returns `numerator * sigmoid(x * slope)`.
#[inline(always)]
fn times_sigmoid<V: Simd>(numerator: V, x: V, slope: f32) -> V {
    numerator / (V::splat(1.0) + exp2((x * V::splat(-slope * LOG2_E)).min(V::splat(100.0))))
}

#[inline(always)]
pub fn soft_cap<V: Simd>(x: V, cap: f32) -> V {
    times_sigmoid(V::splat(2.0 * cap), x, 2.0 / cap) - V::splat(cap)
}

/// Computes GELU with the complementary error function of Abramowitz and Stegun, formula 7.1.26.
#[inline(always)]
fn gelu<V: Simd>(x: V) -> V {
    let z = x.abs() * V::splat(FRAC_1_SQRT_2);
    let t = V::splat(1.0) / z.mul_add(V::splat(0.327_591_1), V::splat(1.0));
    let series = polynomial(t, &[1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let erfc = series * exp2(z * z * V::splat(-LOG2_E));
    x.max(V::zero()) - V::splat(0.5) * x.abs() * erfc
}

#[inline(always)]
pub fn activate<V: Simd>(x: V, activation: Activation) -> V {
    match activation {
        Activation::Silu => times_sigmoid(x, x, 1.0),
        Activation::Gelu => gelu(x),
        Activation::GeluTanh => times_sigmoid(x, (x * x * V::splat(0.044_715)).mul_add(x, x), 1.595_769_2),
        Activation::QuickGelu => times_sigmoid(x, x, 1.702),
        Activation::Sigmoid => times_sigmoid(V::splat(1.0), x, 1.0),
        Activation::SoftCap(cap) => soft_cap(x, cap),
        Activation::Clamp { least, most } => V::splat(least).max(V::splat(most).min(x)),
        Activation::ReluSquared => V::zero().max(x) * V::zero().max(x),
        Activation::ClampedSwiglu { slope, limit } => {
            let x = V::splat(limit).min(x);
            times_sigmoid(x, x, slope)
        }
        Activation::ClampedSilu(limit) => {
            let x = V::splat(limit).min(x);
            times_sigmoid(x, x, 1.0)
        }
    }
}

/// Multiplies `up` by the activation of `x`.
#[inline(always)]
pub fn gate<V: Simd>(x: V, activation: Activation, up: V) -> V {
    let up = match activation {
        Activation::ClampedSwiglu { limit, .. } => V::splat(-limit).max(V::splat(limit).min(up)) + V::splat(1.0),
        Activation::ClampedSilu(limit) => V::splat(-limit).max(V::splat(limit).min(up)),
        _ => up,
    };
    activate(x, activation) * up
}

/// Returns the greatest value that is not NaN, or minus infinity.
#[inline(always)]
pub fn greatest<V: Simd>(values: &[f32]) -> f32 {
    let mut best = V::splat(f32::NEG_INFINITY);
    let (whole, tail) = values.as_chunks::<LANES>();
    for chunk in whole {
        best = V::load(chunk).max(best);
    }
    if !tail.is_empty() {
        best = V::load_or(tail, f32::NEG_INFINITY).max(best);
    }
    best.greatest()
}

/// Sums each column of `values`, weighted by the softmax of that of `gates`.
#[inline(always)]
pub fn softmax_mean<V: Simd>(values: &[f32], gates: &[f32], output: &mut [f32]) {
    let dim = output.len();
    for (first, output) in (0..).step_by(LANES).zip(output.chunks_mut(LANES)) {
        let (mut peak, mut total, mut sum) = (V::splat(f32::MIN), V::zero(), V::zero());
        for gates in gates.chunks(dim) {
            peak = V::load(&gates[first..]).max(peak);
        }
        for (values, gates) in values.chunks(dim).zip(gates.chunks(dim)) {
            let weight = exp2((V::load(&gates[first..]) - peak) * V::splat(LOG2_E));
            (total, sum) = (total + weight, weight.mul_add(V::load(&values[first..]), sum));
        }
        (sum / total).store(output);
    }
}
