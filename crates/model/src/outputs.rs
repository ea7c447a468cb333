//! Sorts the outputs that a step asks for by row, as the back end needs them, and puts the results back in order.

use baton_kernels::KEPT_SAMPLES;
use baton_protocol::{Chunk, OutputSpec, Pick, RowOutput, Step};

use crate::Shard;

/// Lists each chunk with its first row in the step.
pub fn with_rows(step: &Step) -> impl Iterator<Item = (&Chunk, usize)> {
    step.chunks.iter().scan(0, |next, chunk| Some((chunk, std::mem::replace(next, *next + chunk.tokens.len()))))
}

/// The outputs that a step asks for, in the order of their rows.
pub struct WantedOutputs<'a> {
    /// These are the distinct rows of the step that give outputs.
    pub rows: Vec<u32>,
    pub by_row: Vec<WantedOutput<'a>>,
    /// Some output wants its routed experts. Every stage knows that, although only the last gives outputs.
    pub has_experts: bool,
}

pub struct WantedOutput<'a> {
    /// An index into [`WantedOutputs::rows`].
    pub row: usize,
    pub spec: &'a OutputSpec,
    /// This is the chunk's index, and the output's index within that chunk.
    place: (usize, usize),
}

impl<'a> WantedOutputs<'a> {
    pub fn new(step: &'a Step, shard: Shard) -> Self {
        let mut by_row = Vec::new();
        let has_experts = step.chunks.iter().flat_map(|chunk| &chunk.outputs).any(|spec| spec.routed_experts);
        if !shard.is_last_stage() {
            return Self { rows: Vec::new(), by_row, has_experts };
        }
        for (index, (chunk, first_row)) in with_rows(step).enumerate() {
            let wanted = chunk.outputs.iter().enumerate();
            by_row.extend(wanted.map(|(place, spec)| WantedOutput {
                row: first_row + spec.row,
                spec,
                place: (index, place),
            }));
        }
        by_row.sort_by_key(|output| output.row);
        let mut rows = Vec::new();
        for output in &mut by_row {
            if rows.last() != Some(&(output.row as u32)) {
                rows.push(output.row as u32);
            }
            output.row = rows.len() - 1;
        }
        Self { rows, by_row, has_experts }
    }

    /// Lists the step's row for each output that wants its routed experts.
    pub fn expert_rows(&self) -> impl Iterator<Item = usize> {
        self.by_row.iter().filter(|output| output.spec.routed_experts).map(|output| self.rows[output.row] as usize)
    }

    /// Returns the number of each chunk's sample, where it has just one and the back end keeps that.
    pub fn sample_numbers(&self, chunks: usize) -> Vec<Option<u32>> {
        let (mut numbers, mut last_chunk) = (vec![None; chunks], None);
        let samples = self.by_row.iter().filter(|output| matches!(output.spec.pick, Pick::Sample(_)));
        for (number, &WantedOutput { place: (chunk, _), .. }) in samples.enumerate() {
            let is_first = last_chunk.replace(chunk) != Some(chunk);
            numbers[chunk] = (is_first && number < KEPT_SAMPLES).then_some(number as u32);
        }
        numbers
    }

    pub fn order(&self, chunks: usize) -> OutputOrder {
        let routed = self.by_row.iter().enumerate().filter(|(_, output)| output.spec.routed_experts);
        OutputOrder {
            chunks,
            places: self.by_row.iter().map(|output| output.place).collect(),
            routed: routed.map(|(index, _)| index).collect(),
        }
    }
}

/// Remembers which chunk each of the back end's outputs belongs to.
pub struct OutputOrder {
    chunks: usize,
    places: Vec<(usize, usize)>,
    /// The outputs that want their routed experts. The back end gives those after all others, as hidden states.
    routed: Vec<usize>,
}

impl OutputOrder {
    pub fn arrange(self, mut outputs: Vec<RowOutput>) -> Vec<Vec<RowOutput>> {
        let logged = outputs.split_off(self.places.len().min(outputs.len()));
        for (index, logged) in self.routed.into_iter().zip(logged) {
            outputs[index].routed_experts = logged.hidden.map(|numbers| numbers.iter().map(|&it| it as u16).collect());
        }
        let mut placed: Vec<_> = self.places.into_iter().zip(outputs).collect();
        placed.sort_by_key(|(place, _)| *place);
        let mut chunks = vec![Vec::new(); self.chunks];
        for ((chunk, _), output) in placed {
            chunks[chunk].push(output);
        }
        chunks
    }
}
