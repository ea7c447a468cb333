//! Copies the residual stream at the layers that a drafter reads, and passes the copies down a pipeline.

use std::ops::Range;

use baton_kernels::View;

use crate::Result;
use crate::blocks::ForwardPass;
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

/// A model without a drafter has no taps, and then nothing here does anything.
pub struct Taps {
    layers: Vec<usize>,
    /// The layers that this stage holds.
    stage: Range<usize>,
    hidden: usize,
    /// A row has the taps side by side.
    buffer: ScratchBuffer,
}

impl Taps {
    pub fn new(loader: &mut WeightLoader, layers: Vec<usize>, stage: Range<usize>, hidden: usize) -> Self {
        Self { buffer: loader.buffer(ScratchSlot::Tapped, layers.len() * hidden).bf16(), layers, stage, hidden }
    }

    /// Tells whether every row must go through this one of the stage's layers, for a tap after it.
    pub fn has_after(&self, index: usize) -> bool {
        self.layers.iter().any(|&layer| layer > self.stage.start + index)
    }

    /// Keeps the stream after `done` of the stage's layers, if that is one of the taps.
    pub fn take(&self, pass: &mut ForwardPass, done: usize, residual: View) -> Result<()> {
        let Some(tap) = self.layers.iter().position(|&layer| layer == self.stage.start + done) else { return Ok(()) };
        let copy = self.all(pass, residual.rows).head(tap, self.layers.len(), self.hidden);
        Ok(pass.backend.copy(residual, 1.0, copy)?)
    }

    pub fn all(&self, pass: &ForwardPass, rows: usize) -> View {
        pass.view(self.buffer, rows)
    }

    /// Sends the next stage what this one and those before it have taken.
    pub fn send(&self, pass: &mut ForwardPass, rows: usize) -> Result<()> {
        self.before(pass, self.stage.end, rows).map_or(Ok(()), |taken| pass.links.send(pass.backend, taken))
    }

    pub fn receive(&self, pass: &mut ForwardPass, rows: usize) -> Result<()> {
        self.before(pass, self.stage.start, rows).map_or(Ok(()), |taken| pass.links.receive(pass.backend, taken))
    }

    fn before(&self, pass: &ForwardPass, layer: usize, rows: usize) -> Option<View> {
        let count = self.layers.partition_point(|&tapped| tapped < layer);
        (count > 0).then(|| self.all(pass, rows).columns(0..count * self.hidden))
    }
}
