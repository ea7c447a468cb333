//! Notes which experts each row goes through, in the steps that ask, and passes the notes down a pipeline.

use std::ops::Range;

use baton_kernels::View;
use baton_protocol::OutputSpec;

use super::ForwardPass;
use crate::Result;
use crate::config::DecoderConfig;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct ExpertLog {
    /// Each of the stage's layers has its columns here, or none if it has no experts.
    columns: Vec<Range<usize>>,
    /// The earlier stages fill this many columns, and this one fills those up to `own_end`.
    earlier_end: usize,
    own_end: usize,
    /// A row has the layers side by side. Nothing writes to the columns of a dense layer, so they stay zero.
    buffer: ScratchBuffer,
}

impl ExpertLog {
    /// Returns `None` for a dense model.
    pub fn new(loader: &mut WeightLoader, model: &DecoderConfig, stage: Range<usize>) -> Option<Self> {
        let shape = model.expert_shape()?;
        let top_k = shape.top_k as usize;
        let columns = |layer: usize| {
            let chosen = model.layers[layer].experts().map_or(0, |experts| experts.routing.top_k);
            layer * top_k..layer * top_k + chosen
        };
        Some(Self {
            earlier_end: stage.start * top_k,
            own_end: stage.end * top_k,
            columns: stage.map(columns).collect(),
            buffer: loader.buffer(ScratchSlot::ExpertLog, shape.width()),
        })
    }

    /// Notes the choice that this one of the stage's layers has just made for all of the step's rows.
    pub fn take(&self, pass: &mut ForwardPass, layer: usize, rows: usize) -> Result<()> {
        let numbers = self.view(pass, rows, self.columns[layer].clone());
        if numbers.is_empty() { Ok(()) } else { Ok(pass.backend.list_experts(numbers)?) }
    }

    pub fn send(&self, pass: &mut ForwardPass, rows: usize) -> Result<()> {
        let taken = self.view(pass, rows, 0..self.own_end);
        pass.links.send(pass.backend, taken)
    }

    pub fn receive(&self, pass: &mut ForwardPass, rows: usize) -> Result<()> {
        let taken = self.view(pass, rows, 0..self.earlier_end);
        pass.links.receive(pass.backend, taken)
    }

    /// Adds an output for each of the `wanted` rows, with its notes in the place of a hidden state. They then come back
    /// with the step's other outputs, and nothing waits for the device.
    pub fn output(&self, pass: &mut ForwardPass, rows: usize, wanted: impl Iterator<Item = usize>) -> Result<()> {
        let (all, spec) = (pass.view(self.buffer, rows), OutputSpec { hidden: true, ..OutputSpec::default() });
        Ok(pass.backend.compute_outputs(None, all, &Vec::from_iter(wanted.map(|row| (row, &spec))))?)
    }

    fn view(&self, pass: &ForwardPass, rows: usize, columns: Range<usize>) -> View {
        pass.view(self.buffer, rows).columns(columns)
    }
}
