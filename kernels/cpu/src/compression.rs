//! Makes the entries of compressed attention from their tokens' tails, and stores them.

use std::ops::Range;

use baton_kernels::tile::{PAGE_TOKENS, fp8_scale, to_fp8};
use baton_kernels::{Compression, KvPlace, Result, TailPlace, View, require};
use baton_kv::KvType;

use crate::buffers::{CpuBuffers, CpuRows};
use crate::cell::round;
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::pages::{SequenceRun, StepPages};
use crate::simd::math::softmax_mean;
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// Lists each of the step's rows with its run and its position.
fn rows(pages: &StepPages) -> impl Iterator<Item = (usize, &SequenceRun, usize)> {
    pages.runs.iter().flat_map(|run| (0..run.tokens).map(move |token| (run.first_row + token, run, run.start + token)))
}

pub struct CpuCompression<'a> {
    pages: &'a StepPages,
    settings: &'a Compression,
    inputs: CpuRows,
    position_bias: CpuRows,
    output: CpuRows,
}

impl<'a> CpuCompression<'a> {
    pub fn new(
        pages: &'a StepPages,
        settings: &'a Compression,
        buffers: &CpuBuffers,
        inputs: View,
        output: View,
    ) -> Result<Self> {
        require!(output.rows == pages.rows(), "{output:?} for {} rows", pages.rows());
        for group in settings.check(pages.layout(), pages.groups(), inputs, output)? {
            for run in &pages.runs {
                let seen = (run.start + 1).saturating_sub(settings.reach());
                require!(pages.first_position(run, group) <= seen, "position {seen} is before its block table");
            }
        }
        let bias = settings.position_bias;
        Ok(Self {
            pages,
            settings,
            inputs: buffers.input(inputs, [output.rows, inputs.columns], output)?,
            position_bias: buffers.input(bias, [bias.rows, bias.columns], output)?,
            output: buffers.resolve(output)?,
        })
    }

    /// Tails are always read back from their pages, so an entry has the same bits however its tokens were cut in chunks.
    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool) {
        pool.run_each(rows(self.pages), |_, &mut (row, run, position)| {
            for (tail, columns) in self.pieces(run, position, 0..self.inputs.columns) {
                // SAFETY: the step has a write guard on each row's page, and only this row writes this token's columns.
                let tail = unsafe { std::slice::from_raw_parts_mut(tail, columns.len()) };
                tail.iter_mut().zip(&self.inputs.get(row)[columns]).for_each(|(tail, &input)| *tail = round(input));
            }
        });
        pool.run_each(rows(self.pages), |_, &mut (row, run, position)| {
            // SAFETY: each row has one task, and no input overlaps the output.
            let output = unsafe { self.output.get_mut(row) };
            if !(position + 1).is_multiple_of(self.settings.ratio) {
                return output.fill(0.0);
            }
            let tokens = (position + 1).saturating_sub(self.settings.reach())..position + 1;
            with_scratch([tokens.len() * output.len(); 2], |[values, gates]| {
                self.load(run, tokens, values, gates);
                vectorized!(isa, V => softmax_mean::<V>(values, gates, output));
            });
        });
    }

    /// Finds some columns of a token's tail. Each piece has its address, and its range of those columns.
    fn pieces(
        &self,
        run: &SequenceRun,
        position: usize,
        columns: Range<usize>,
    ) -> impl Iterator<Item = (*mut u16, Range<usize>)> {
        let (layout, tails) = (self.pages.layout(), self.settings.tails);
        let cell = layout.head_range(layout.locate(tails.layer).1, 0).start;
        let first = position % PAGE_TOKENS * TailPlace::cell_columns(layout.head_bytes());
        tails.pieces(layout, columns).map(move |piece| {
            let cell = self.pages.page_at(run, piece.group, position).wrapping_add(cell).cast::<u16>();
            (cell.wrapping_add(first + piece.first), piece.columns)
        })
    }

    /// Fills a row of `values` and of `gates` for each token of an entry.
    fn load(&self, run: &SequenceRun, tokens: Range<usize>, values: &mut [f32], gates: &mut [f32]) {
        let (ratio, dim, end) = (self.settings.ratio, self.output.columns, tokens.end);
        for (position, (values, gates)) in tokens.zip(values.chunks_mut(dim).zip(gates.chunks_mut(dim))) {
            let half = if self.settings.overlaps && position + ratio >= end { dim } else { 0 };
            for (first, row) in [(half, values), (self.inputs.columns / 2 + half, &mut *gates)] {
                for (tail, columns) in self.pieces(run, position, first..first + dim) {
                    // SAFETY: the step holds the page, and nothing writes to it now.
                    let tail = unsafe { std::slice::from_raw_parts(tail.cast_const(), columns.len()) };
                    row[columns]
                        .iter_mut()
                        .zip(tail)
                        .for_each(|(to, &bits)| *to = f32::from_bits(u32::from(bits) << 16));
                }
            }
            let bias = &self.position_bias.get(position % ratio)[half..];
            gates.iter_mut().zip(bias).for_each(|(gate, bias)| *gate += bias);
        }
    }
}

pub fn store_entries(pages: &StepPages, buffers: &CpuBuffers, keys: View, place: KvPlace, ratio: usize) -> Result<()> {
    let heads = pages.entries(place, ratio)?;
    require!([keys.rows, keys.columns] == [pages.rows(), heads.kv.layout.key_dim], "{keys:?} does not fit {place:?}");
    let keys = buffers.resolve(keys)?;
    for (row, run, position) in rows(pages).filter(|(.., position)| (position + 1).is_multiple_of(ratio)) {
        let (key, page) = (keys.get(row), pages.page_at(run, heads.kv.group, position));
        let [elements, scale] = heads.starts(position).map(|byte| page.wrapping_add(byte));
        match heads.kv.layout.kv_type {
            KvType::Bf16 => {
                // SAFETY: the step has a write guard on each row's page, and the entry lies within a cell of it.
                let elements = unsafe { std::slice::from_raw_parts_mut(elements.cast::<u16>(), key.len()) };
                elements.iter_mut().zip(key).for_each(|(element, &value)| *element = round(value));
            }
            KvType::Fp8 => {
                // SAFETY: as above, and the scale follows the elements of all the page's entries.
                let (codes, scale) = unsafe { (std::slice::from_raw_parts_mut(elements, key.len()), &mut *scale) };
                *scale = fp8_scale(key);
                codes.iter_mut().zip(key).for_each(|(code, &value)| *code = to_fp8(value, *scale));
            }
        }
    }
    Ok(())
}
