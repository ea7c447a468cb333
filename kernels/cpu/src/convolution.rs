//! Computes a gated causal convolution, one token after another, from a sequence's state.
//!
//! A task is one KV head's channels of one sequence. Its sums use no fused multiply-add, so every instruction set gives
//! the same bits.

use baton_kernels::{Convolution, Result, StatePlace, View};

use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::pages::StepPages;
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// Fewer values than this are not worth handing to another thread.
const TASK_VALUES: usize = 4096;

pub struct GatedConvolution<'a> {
    pages: &'a StepPages,
    state: StatePlace,
    /// These are the input gate, the output gate and the values.
    inputs: [CpuRows; 3],
    weight: CpuRows,
    bias: Option<CpuRows>,
    output: CpuRows,
    /// Each KV head has this many channels.
    width: usize,
}

impl<'a> GatedConvolution<'a> {
    pub fn new(
        pages: &'a StepPages,
        convolution: &Convolution,
        buffers: &CpuBuffers,
        inputs: [View; 3],
        output: View,
    ) -> Result<Self> {
        convolution.check(pages.layout(), pages.rows(), pages.state_pages(), output)?;
        let [input_gate, output_gate, values] =
            inputs.map(|view| buffers.input(view, [output.rows, output.columns], output));
        Ok(Self {
            pages,
            state: convolution.state,
            inputs: [input_gate?, output_gate?, values?],
            weight: buffers.input(convolution.weight, [convolution.taps(), output.columns], output)?,
            bias: buffers.optional_input(convolution.bias, [1, output.columns], output)?,
            output: buffers.resolve(output)?,
            width: output.columns / pages.layout().kv_heads,
        })
    }

    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool) {
        let (heads, runs) = (self.pages.layout().kv_heads, self.pages.runs.len());
        let task_values = self.width * self.output.count / runs.max(1);
        pool.run_ranges(runs * heads, TASK_VALUES / task_values.max(1), &|tasks| {
            with_scratch([self.weight.count * self.width], |[window]| {
                vectorized!(isa, V => for task in tasks {
                    self.run_head(task / heads, task % heads, window);
                });
            });
        });
    }

    /// `window` has a row for each tap. Between tokens, all its rows but the last are the state.
    #[inline(always)]
    fn run_head(&self, sequence: usize, head: usize, window: &mut [f32]) {
        let (run, work) = (&self.pages.runs[sequence], self.pages.state(sequence));
        let (width, state_floats) = (self.width, window.len() - self.width);
        let channels = head * width..(head + 1) * width;
        // The whole state is read before anything is saved, so a save may take its place.
        self.pages.load_state(&work.from, self.state, head, &mut window[..state_floats]);
        for token in 0..run.tokens {
            let row = run.first_row + token;
            let [input_gate, output_gate, values] = self.inputs.each_ref().map(|rows| &rows.get(row)[channels.clone()]);
            for ((newest, gate), value) in window[state_floats..].iter_mut().zip(input_gate).zip(values) {
                *newest = gate * value;
            }
            // SAFETY: only this task has these channels of the sequence's rows, and no input overlaps the output.
            let sums = unsafe { self.output.part_mut(row, channels.start, width) };
            match &self.bias {
                Some(bias) => sums.copy_from_slice(&bias.get(0)[channels.clone()]),
                None => sums.fill(0.0),
            }
            for (tap, inputs) in window.chunks_exact(width).enumerate() {
                for ((sum, weight), input) in sums.iter_mut().zip(&self.weight.get(tap)[channels.clone()]).zip(inputs) {
                    *sum += weight * input;
                }
            }
            sums.iter_mut().zip(output_gate).for_each(|(sum, gate)| *sum *= gate);
            window.copy_within(width.., 0);
            for save in work.saves.iter().filter(|save| save.tokens == token + 1) {
                // SAFETY: `begin` checked that no other sequence uses these pages, and only this task has this head.
                unsafe { self.pages.save_state(&save.pages, self.state, head, &window[..state_floats]) };
            }
        }
    }
}
