//! Computes gated DeltaNet, KDA and Mamba2, one token after another, from a sequence's state.
//!
//! A task is one head of one sequence. The columns of its matrix do not affect each other, so it takes a strip of them
//! through several tokens at a time, and that strip stays in the first-level cache.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_kernels::{Activation, MatrixRecurrence, RecurrentHeads, Result, StatePlace, UpdateRule, View};

use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::pages::StepPages;
use crate::pointwise;
use crate::simd::{LANES, Simd, math, prefetch, vectorized};
use crate::thread_pool::ThreadPool;

const _: () = assert!(RecurrentHeads::STRIP == LANES);

/// The queries, keys and values of this many tokens fit in the cache beside a strip.
const TILE_TOKENS: usize = 12;
/// Updating fewer floats than this is not worth handing to another thread.
const TASK_FLOATS: usize = 16_384;

/// A stretch of a strip: where it is read, where it is written, and its range of the strip's floats.
type StripPiece = (*const f32, *mut f32, Range<usize>);

pub struct CpuRecurrence<'a> {
    pages: &'a StepPages,
    state: StatePlace,
    rule: UpdateRule,
    heads: RecurrentHeads,
    inputs: CpuRows,
    controls: CpuRows,
    parameters: CpuRows,
    output: CpuRows,
}

/// What all strips of a head need of one token, besides its vectors.
#[derive(Clone, Copy, Default)]
struct TokenFactors {
    decay: f32,
    /// This multiplies what the token writes to the matrix.
    gain: f32,
    /// This is the product of its query and its key.
    overlap: f32,
    skip: f32,
}

impl<'a> CpuRecurrence<'a> {
    pub fn new(
        pages: &'a StepPages,
        recurrence: &MatrixRecurrence,
        buffers: &CpuBuffers,
        [inputs, controls]: [View; 2],
        output: View,
    ) -> Result<Self> {
        recurrence.check(pages.layout(), pages.rows(), pages.state_pages(), output)?;
        let MatrixRecurrence { state, rule, heads, parameters } = *recurrence;
        let kv_heads = pages.layout().kv_heads;
        Ok(Self {
            pages,
            state,
            rule,
            heads,
            inputs: buffers.input(inputs, [output.rows, kv_heads * heads.inputs()], output)?,
            controls: buffers.input(
                controls,
                [output.rows, rule.controls(heads.key_dim) * kv_heads * heads.count],
                output,
            )?,
            parameters: buffers.input(parameters, [MatrixRecurrence::PARAMETERS, kv_heads * heads.count], output)?,
            output: buffers.resolve(output)?,
        })
    }

    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool) {
        let (RecurrentHeads { key_dim, value_dim, .. }, runs) = (self.heads, self.pages.runs.len());
        let task_floats = key_dim * value_dim * self.output.count / runs.max(1);
        // Neighbouring tasks are of different sequences, so that every thread gets its share of a long prompt.
        pool.run_ranges(self.parameters.columns * runs, TASK_FLOATS / task_floats.max(1), &|tasks| {
            with_scratch([key_dim * value_dim, TILE_TOKENS * self.token_floats()], |[matrix, vectors]| {
                vectorized!(isa, V => for task in tasks {
                    self.run_head::<V>(task % runs, task / runs, matrix, vectors);
                });
            });
        });
    }

    /// A token has a query, a key and a value. Under KDA its decays follow, and its key times those.
    #[inline(always)]
    fn token_floats(&self) -> usize {
        let keys = if matches!(self.rule, UpdateRule::ChannelDelta { .. }) { 4 } else { 2 };
        keys * self.heads.key_dim + self.heads.value_dim
    }

    #[inline(always)]
    fn run_head<V: Simd>(&self, sequence: usize, head: usize, matrix: &mut [f32], vectors: &mut [f32]) {
        let (run, work) = (&self.pages.runs[sequence], self.pages.state(sequence));
        let RecurrentHeads { count, key_dim, value_dim, .. } = self.heads;
        let (kv_head, strip_floats, width) = (head / count, key_dim * LANES, self.token_floats());
        // A lone token goes from page to page without a copy, unless a cell ends within a pair of rows.
        let has_whole_pairs = self.pages.layout().head_bytes().is_multiple_of(4 * RecurrentHeads::ALIGNMENT);
        let is_direct = has_whole_pairs && run.tokens == 1 && work.saves.len() == 1 && !work.from.is_empty();

        for first in (0..run.tokens).step_by(TILE_TOKENS) {
            let tokens = first..run.tokens.min(first + TILE_TOKENS);
            let mut factors = [TokenFactors::default(); TILE_TOKENS];
            for (token, vectors) in tokens.clone().zip(vectors.chunks_exact_mut(width)) {
                factors[token - first] = self.prepare::<V>(run.first_row + token, head, vectors);
            }
            for (number, strip) in matrix.chunks_exact_mut(strip_floats).enumerate() {
                let place = self.state.after(head % count * key_dim * value_dim + number * strip_floats);
                // A strip is read before any of it is saved, so a save may take its place.
                if first == 0 && !is_direct {
                    self.pages.load_state(&work.from, place, kv_head, strip);
                }
                for (token, vectors) in tokens.clone().zip(vectors.chunks_exact(width)) {
                    let (query, key) = vectors[..2 * key_dim].split_at(key_dim);
                    let by_row = vectors[2 * key_dim + value_dim..].split_at_checked(key_dim);
                    let (values, factors) = (V::load(&vectors[2 * key_dim + number * LANES..]), factors[token - first]);
                    let read = if is_direct {
                        let states = [&work.from[..], &work.saves[0].pages];
                        let pieces = self.pages.state_pieces(states, place, kv_head, strip_floats);
                        // SAFETY: the step has guards on the pages, `begin` checked that no other sequence uses those of
                        // a save, and only this task has this head. Every piece has whole pairs of rows.
                        unsafe { advance(self.rule, pieces, [query, key], by_row, values, factors) }
                    } else {
                        let start = strip.as_mut_ptr();
                        let whole = std::iter::once((start.cast_const(), start, 0..strip_floats));
                        // SAFETY: the one piece is the borrowed strip.
                        let read = unsafe { advance(self.rule, whole, [query, key], by_row, values, factors) };
                        for save in work.saves.iter().filter(|save| save.tokens == token + 1) {
                            // SAFETY: no other sequence uses these pages, and only this task has this head.
                            unsafe { self.pages.save_state(&save.pages, place, kv_head, strip) };
                        }
                        read
                    };
                    let column = head * value_dim + number * LANES;
                    // SAFETY: only this task has these columns of the sequence's rows, and no input overlaps the output.
                    read.store(unsafe { self.output.part_mut(run.first_row + token, column, LANES) });
                }
            }
        }
    }

    /// Puts a row's [floats](Self::token_floats) for one head in `vectors`.
    #[inline(always)]
    fn prepare<V: Simd>(&self, row: usize, head: usize, vectors: &mut [f32]) -> TokenFactors {
        let RecurrentHeads { count, groups, key_dim, value_dim } = self.heads;
        let inputs = &self.inputs.get(row)[head / count * self.heads.inputs()..];
        let group = head % count / (count / groups);
        let (query, rest) = vectors.split_at_mut(key_dim);
        let (key, rest) = rest.split_at_mut(key_dim);
        let (value, by_row) = rest.split_at_mut(value_dim);
        query.copy_from_slice(&inputs[group * key_dim..][..key_dim]);
        key.copy_from_slice(&inputs[(groups + group) * key_dim..][..key_dim]);
        value.copy_from_slice(&inputs[2 * groups * key_dim + head % count * value_dim..][..value_dim]);

        // In double precision, the last bits in which systems' libraries differ are rounded away.
        let [rate, bias, skip] = [0, 1, 2].map(|row| self.parameters.get(row)[head]);
        let controls = self.controls.get(row);
        let biased = f64::from(controls[head]) + f64::from(bias);
        let step = biased.max(0.0) + (-biased.abs()).exp().ln_1p();
        let gain = match self.rule {
            UpdateRule::Selective => step,
            UpdateRule::Delta | UpdateRule::ChannelDelta { .. } => {
                let query_length = (dot::<V>(query, query) + UpdateRule::LENGTH_EPSILON).sqrt();
                let key_length = (dot::<V>(key, key) + UpdateRule::LENGTH_EPSILON).sqrt();
                pointwise::scale(query, (query_length * (key_dim as f32).sqrt()).recip());
                pointwise::scale(key, key_length.recip());
                (1.0 + (-f64::from(controls[controls.len() - self.parameters.columns + head])).exp()).recip()
            }
        };
        let overlap = dot::<V>(query, key);
        if let UpdateRule::ChannelDelta { floor } = self.rule {
            let (controls, (decays, recalling)) = (&controls[head * key_dim..], by_row.split_at_mut(key_dim));
            // The query and the key read the old matrix, so each takes on the decays of its rows.
            for first in (0..key_dim).step_by(LANES) {
                let share = math::activate(V::load(&controls[first..]) * V::splat(rate), Activation::Sigmoid);
                let decay = math::exp2(share * V::splat(floor * LOG2_E));
                decay.store(&mut decays[first..]);
                (V::load(&key[first..]) * decay).store(&mut recalling[first..]);
                (V::load(&query[first..]) * decay).store(&mut query[first..]);
            }
            return TokenFactors { decay: 1.0, gain: gain as f32, overlap, skip };
        }
        // A decay that is nearly zero would make subnormal products, which some processors multiply slowly.
        let exponent = -f64::from(rate) * step;
        let decay = if exponent < -40.0 { 0.0 } else { exponent.exp() as f32 };
        TokenFactors { decay, gain: gain as f32, overlap, skip }
    }
}

#[inline(always)]
fn dot<V: Simd>(left: &[f32], right: &[f32]) -> f32 {
    let mut sums = V::zero();
    for (left, right) in left.as_chunks::<LANES>().0.iter().zip(right.as_chunks::<LANES>().0) {
        sums = V::load(left).mul_add(V::load(right), sums);
    }
    sums.sum()
}

/// Takes a strip past one token, and returns the token's output.
///
/// The query reads the old strip, together with the key, and what the token itself writes is added afterwards. Even and
/// odd rows have sums of their own, to hide latency. Under KDA, `by_row` has each row's decay, and the key times those.
///
/// # Safety
/// The pieces must cover the strip with whole pairs of rows. Each must be readable and writable where it says, and no
/// other thread may use what it writes.
#[inline(always)]
unsafe fn advance<V: Simd>(
    rule: UpdateRule,
    pieces: impl Iterator<Item = StripPiece> + Clone,
    [query, key]: [&[f32]; 2],
    by_row: Option<(&[f32], &[f32])>,
    values: V,
    TokenFactors { decay, gain, overlap, skip }: TokenFactors,
) -> V {
    const PAIR: usize = 2 * LANES;
    let recalling = by_row.map_or(key, |(_, recalling)| recalling);
    let (queries, keys, decay) = (query.as_chunks::<2>().0, recalling.as_chunks::<2>().0, V::splat(decay));
    let (mut read, mut recalled) = ([V::zero(); 2], [V::zero(); 2]);
    for (from, _, floats) in pieces.clone() {
        let pairs = floats.start / PAIR..floats.end / PAIR;
        for (pair, (query, key)) in queries[pairs.clone()].iter().zip(&keys[pairs]).enumerate() {
            // SAFETY: the pair lies within the piece.
            let [even, odd] = unsafe { from.add(pair * PAIR).cast::<[V; 2]>().read_unaligned() };
            read = [even.mul_add(V::splat(query[0]), read[0]), odd.mul_add(V::splat(query[1]), read[1])];
            if rule != UpdateRule::Selective {
                recalled = [even.mul_add(V::splat(key[0]), recalled[0]), odd.mul_add(V::splat(key[1]), recalled[1])];
            }
        }
    }
    let written = (values - (recalled[0] + recalled[1]) * decay) * V::splat(gain);
    for (from, to, floats) in pieces {
        for (row, &key) in key[floats.start / LANES..floats.end / LANES].iter().enumerate() {
            // This loop waits for no memory, and the next strip usually follows this one.
            prefetch(from.wrapping_add((row + query.len()) * LANES).cast());
            let decay = match by_row {
                Some((decays, _)) => V::splat(decays[floats.start / LANES + row]),
                None => decay,
            };
            // SAFETY: the row lies within the piece.
            unsafe {
                let old = V::read(from.add(row * LANES).cast());
                to.add(row * LANES).cast::<V>().write_unaligned(written.mul_add(V::splat(key), old * decay));
            }
        }
    }
    written.mul_add(V::splat(overlap), values.mul_add(V::splat(skip), (read[0] + read[1]) * decay))
}
