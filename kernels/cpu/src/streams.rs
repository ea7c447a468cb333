//! Weighs, collapses and updates several residual streams, one row at a time.

use baton_kernels::{Activation, MOST_STREAMS, Result, StreamBalance, StreamWork, View};

use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::pointwise;
use crate::simd::{LANES, Simd, math, vectorized};
use crate::thread_pool::ThreadPool;

/// Fewer floats than this are not worth handing to another thread.
const TASK_FLOATS: usize = 8192;
/// Balancing a row takes about as long as updating this many floats.
const BALANCE_FLOATS: usize = 2048;

pub fn run(work: &StreamWork, buffers: &CpuBuffers, isa: DetectedIsa, pool: &ThreadPool) -> Result<()> {
    let count = work.count()?;
    let each_row = |output: View, floats: usize, task: &(dyn Fn(usize, &mut [f32]) + Sync)| {
        let output: CpuRows = buffers.resolve(output)?;
        pool.run_ranges(output.count, TASK_FLOATS / floats, &|rows| {
            // SAFETY: each row is in one range, and no input overlaps the output.
            rows.for_each(|row| task(row, unsafe { output.get_mut(row) }));
        });
        Ok(())
    };
    match *work {
        StreamWork::Balance { balance, weights } => {
            let parameters = buffers.input(balance.parameters, [2, weights.columns], weights)?;
            each_row(weights, BALANCE_FLOATS, &|_, weights| {
                for ((weight, factor), bias) in weights.iter_mut().zip(parameters.get(0)).zip(parameters.get(1)) {
                    *weight = *weight * factor + bias;
                }
                balance_row(&balance, weights);
            })
        }
        StreamWork::Collapse { streams, weights, output } => {
            let weights = buffers.optional_input(weights, [output.rows, count], output)?;
            let streams = buffers.input(streams, [output.rows, streams.columns], output)?;
            each_row(output, streams.columns, &|row, output| {
                output.fill(0.0);
                vectorized!(isa, V => for (number, stream) in streams.get(row).chunks(output.len()).enumerate() {
                    let weight = weights.as_ref().map_or((count as f32).recip(), |weights| weights.get(row)[number]);
                    pointwise::add::<V>(stream, weight, output);
                });
            })
        }
        StreamWork::Update { delta, logits, matrix, streams } => {
            let delta = buffers.input(delta, [streams.rows, delta.columns], streams)?;
            let logits = buffers.input(logits, [streams.rows, count], streams)?;
            let matrix = buffers.optional_input(matrix, [streams.rows, count * count], streams)?;
            each_row(streams, streams.columns, &|row, streams| {
                let matrix = matrix.as_ref().map(|matrix| matrix.get(row));
                vectorized!(isa, V => update::<V>(delta.get(row), logits.get(row), matrix, streams));
            })
        }
        StreamWork::Gate { queries, keys, value, output } => {
            let [queries, keys] = [queries, keys].map(|it| buffers.input(it, [output.rows, output.columns], output));
            let (queries, keys, value) = (queries?, keys?, buffers.input(value, [output.rows, value.columns], output)?);
            each_row(output, output.columns, &|row, output| {
                vectorized!(isa, V => gate::<V>([queries.get(row), keys.get(row)], value.get(row), output));
            })
        }
    }
}

/// In double precision, the last bits in which systems' libraries differ are rounded away.
fn exp(value: f32) -> f32 {
    f64::from(value).exp() as f32
}

fn sigmoid(value: f32) -> f32 {
    (1.0 + exp(-value)).recip()
}

fn balance_row(&StreamBalance { count, rounds, epsilon, .. }: &StreamBalance, weights: &mut [f32]) {
    weights[..count].iter_mut().for_each(|weight| *weight = sigmoid(*weight) + epsilon);
    let Some(matrix) = weights.get_mut(2 * count..) else { return };
    for row in matrix.chunks_mut(count) {
        let greatest = row.iter().fold(f32::MIN, |a, &b| a.max(b));
        row.iter_mut().for_each(|entry| *entry = exp(*entry - greatest));
        let sum: f32 = row.iter().sum();
        row.iter_mut().for_each(|entry| *entry = *entry / sum + epsilon);
    }
    for turn in 1..2 * rounds {
        let (between, within) = if turn % 2 == 1 { (1, count) } else { (count, 1) };
        for line in 0..count {
            let entries = (0..count).map(|entry| line * between + entry * within);
            let sum = entries.clone().map(|entry| matrix[entry]).sum::<f32>() + epsilon;
            entries.for_each(|entry| matrix[entry] /= sum);
        }
    }
}

#[inline(always)]
fn update<V: Simd>(delta: &[f32], logits: &[f32], matrix: Option<&[f32]>, streams: &mut [f32]) {
    let (count, width) = (logits.len(), delta.len());
    let gates = (math::activate(V::load(logits), Activation::Sigmoid) * V::splat(2.0)).to_array();
    let Some(matrix) = matrix else {
        for (stream, gate) in streams.chunks_mut(width).zip(gates) {
            pointwise::add::<V>(delta, gate, stream);
        }
        return;
    };
    let mut old = [V::zero(); MOST_STREAMS];
    for first in (0..width).step_by(LANES) {
        for (old, stream) in old.iter_mut().zip(streams.chunks(width)) {
            *old = V::load(&stream[first..]);
        }
        for (target, stream) in streams.chunks_mut(width).enumerate() {
            let mut sum = V::load(&delta[first..]) * V::splat(gates[target]);
            for (source, old) in old[..count].iter().enumerate() {
                sum = old.mul_add(V::splat(matrix[source * count + target]), sum);
            }
            sum.store(&mut stream[first..]);
        }
    }
}

#[inline(always)]
fn gate<V: Simd>([queries, keys]: [&[f32]; 2], value: &[f32], output: &mut [f32]) {
    let width = value.len();
    for ((query, key), output) in queries.chunks(width).zip(keys.chunks(width)).zip(output.chunks_mut(width)) {
        let mut sums = V::zero();
        for (query, key) in query.chunks(LANES).zip(key.chunks(LANES)) {
            sums = V::load(query).mul_add(V::load(key), sums);
        }
        let score = sums.sum() / (width as f32).sqrt();
        output.copy_from_slice(value);
        pointwise::scale(output, sigmoid(score.abs().sqrt().copysign(score)));
    }
}
