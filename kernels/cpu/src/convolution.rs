//! Computes a causal convolution, one token after another, from a sequence's state.
//!
//! A task is a block of one KV head's channels of one sequence.

use baton_kernels::{Activation, Convolution, ConvolutionInputs, Result, StatePlace, View};

use crate::buffers::{CpuBuffers, CpuRows};
use crate::isa::DetectedIsa;
use crate::memory::with_scratch;
use crate::pages::StepPages;
use crate::pointwise;
use crate::simd::{Simd, vectorized};
use crate::thread_pool::ThreadPool;

/// Fewer values than this are not worth handing to another thread.
const TASK_VALUES: usize = 4096;
/// The taps and the inputs of this many channels fit in the first-level cache.
const BLOCK_CHANNELS: usize = 512;

pub struct CpuConvolution<'a> {
    pages: &'a StepPages,
    state: StatePlace,
    /// These are the input gate and the output gate.
    gates: Option<(CpuRows, CpuRows)>,
    values: CpuRows,
    weight: CpuRows,
    bias: Option<CpuRows>,
    output: CpuRows,
    /// Each KV head has this many channels.
    width: usize,
}

impl<'a> CpuConvolution<'a> {
    pub fn new(
        pages: &'a StepPages,
        convolution: &Convolution,
        buffers: &CpuBuffers,
        inputs: ConvolutionInputs,
        output: View,
    ) -> Result<Self> {
        convolution.check(pages.layout(), pages.rows(), pages.state_pages(), output)?;
        let ((gates, values), shape) = (inputs.parts(), [output.rows, output.columns]);
        let [input_gate, output_gate] = gates.map(|gate| buffers.optional_input(gate, shape, output));
        Ok(Self {
            pages,
            state: convolution.state,
            gates: input_gate?.zip(output_gate?),
            values: buffers.input(values, shape, output)?,
            weight: buffers.input(convolution.weight, [convolution.taps(), output.columns], output)?,
            bias: buffers.optional_input(convolution.bias, [1, output.columns], output)?,
            output: buffers.resolve(output)?,
            width: output.columns / pages.layout().kv_heads,
        })
    }

    pub fn run(&self, isa: DetectedIsa, pool: &ThreadPool) {
        let (heads, runs) = (self.pages.layout().kv_heads, self.pages.runs.len());
        let blocks = self.width.div_ceil(BLOCK_CHANNELS);
        let task_values = self.width / blocks * self.output.count / runs.max(1);
        // Neighbouring tasks are of different sequences, so that every thread gets its share of a long prompt.
        pool.run_ranges(heads * blocks * runs, TASK_VALUES / task_values.max(1), &|tasks| {
            with_scratch([self.weight.count * BLOCK_CHANNELS], |[window]| {
                vectorized!(isa, V => for task in tasks {
                    let (head, first) = (task / runs / blocks, task / runs % blocks * BLOCK_CHANNELS);
                    let window = &mut window[..self.weight.count * BLOCK_CHANNELS.min(self.width - first)];
                    self.run_block::<V>(task % runs, head, first, window);
                });
            });
        });
    }

    /// Runs a head's channels from `first` on. `window` has a row of them for each tap. Between tokens, all its rows but
    /// the last are the state.
    #[inline(always)]
    fn run_block<V: Simd>(&self, sequence: usize, head: usize, first: usize, window: &mut [f32]) {
        let (run, work) = (&self.pages.runs[sequence], self.pages.state(sequence));
        let width = window.len() / self.weight.count;
        let (start, state_floats) = (head * self.width + first, window.len() - width);
        let (channels, place) = (start..start + width, |row: usize| self.state.after(row * self.width + first));
        // The whole state is read before anything is saved, so a save may take its place.
        for (row, inputs) in window[..state_floats].chunks_exact_mut(width).enumerate() {
            self.pages.load_state(&work.from, place(row), head, inputs);
        }
        for token in 0..run.tokens {
            let row = run.first_row + token;
            window[state_floats..].copy_from_slice(&self.values.get(row)[channels.clone()]);
            if let Some((input_gate, _)) = &self.gates {
                multiply(&mut window[state_floats..], &input_gate.get(row)[channels.clone()]);
            }
            // SAFETY: only this task has these channels of the sequence's rows, and no input overlaps the output.
            let sums = unsafe { self.output.part_mut(row, start, width) };
            match &self.bias {
                Some(bias) => sums.copy_from_slice(&bias.get(0)[channels.clone()]),
                None => sums.fill(0.0),
            }
            for (tap, inputs) in window.chunks_exact(width).enumerate() {
                for ((sum, weight), input) in sums.iter_mut().zip(&self.weight.get(tap)[channels.clone()]).zip(inputs) {
                    *sum += weight * input;
                }
            }
            match &self.gates {
                Some((_, output_gate)) => multiply(sums, &output_gate.get(row)[channels.clone()]),
                None => pointwise::activate::<V>(None, Activation::Silu, None, sums),
            }
            window.copy_within(width.., 0);
            for save in work.saves.iter().filter(|save| save.tokens == token + 1) {
                for (row, inputs) in window[..state_floats].chunks_exact(width).enumerate() {
                    // SAFETY: `begin` checked that no other sequence uses these pages, and only this task has these
                    // channels.
                    unsafe { self.pages.save_state(&save.pages, place(row), head, inputs) };
                }
            }
        }
    }
}

#[inline(always)]
fn multiply(values: &mut [f32], factors: &[f32]) {
    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}
