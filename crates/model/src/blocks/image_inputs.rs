//! Puts what the vision encoder made into the decoder's residual stream.

use std::ops::Range;

use baton_kernels::View;
use baton_protocol::{Chunk, Step};

use super::ForwardPass;
use crate::loader::WeightLoader;
use crate::outputs::with_rows;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, ensure};

/// Every stage of a pipeline gets the whole step, and so finds the features for its own layers in it.
pub struct ImageInputs {
    /// This many of the decoder's first layers are followed by features. The last layer is not among them.
    fed_layers: usize,
    /// This is the stage's first layer.
    first_layer: usize,
    features: ScratchBuffer,
}

impl ImageInputs {
    pub fn new(loader: &mut WeightLoader, hidden: usize, fed_layers: usize, first_layer: usize) -> Self {
        Self { fed_layers, first_layer, features: loader.buffer(ScratchSlot::Delta, hidden) }
    }

    pub fn check(&self, chunk: &Chunk) -> Result<()> {
        let hidden = self.features.columns;
        let mut end = 0;
        for image in &chunk.images {
            let (length, capacity) = (image.values.len(), chunk.tokens.len().saturating_sub(image.row) * hidden);
            let has_features = image.added.iter().map(Vec::len).eq(std::iter::repeat_n(length, self.fed_layers));
            let fits = length.is_multiple_of(hidden) && (1..=capacity).contains(&length) && has_features;
            ensure!(fits && end <= image.row, BadStep, "an image's embeddings do not fit their chunk");
            end = image.row + length / hidden;
        }
        Ok(())
    }

    /// Returns the rows that each image has in a chunk whose first row is `first_row`.
    pub fn rows(&self, chunk: &Chunk, first_row: usize) -> Vec<Range<usize>> {
        let starts = chunk.images.iter().map(|image| (first_row + image.row, image.values.len()));
        starts.map(|(start, values)| start..start + values / self.features.columns).collect()
    }

    /// Replaces the embeddings of image tokens with the encoder's.
    pub fn replace(&self, pass: &mut ForwardPass, step: &Step, residual: View) -> Result<()> {
        for (chunk, first_row) in with_rows(step) {
            for image in &chunk.images {
                pass.backend.write(&image.values, rows_for(&image.values, residual, first_row + image.row))?;
            }
        }
        Ok(())
    }

    /// Adds the features that follow this one of the stage's layers, and tells whether there were any.
    pub fn add(&self, pass: &mut ForwardPass, step: &Step, layer: usize, residual: View) -> Result<bool> {
        let (layer, mut has_added) = (self.first_layer + layer, false);
        if layer >= self.fed_layers {
            return Ok(false);
        }
        for (chunk, first_row) in with_rows(step) {
            for image in &chunk.images {
                let rows = rows_for(&image.values, residual, first_row + image.row);
                let features = pass.view(self.features, rows.rows);
                pass.backend.write(&image.added[layer], features)?;
                pass.backend.add(features, 1.0, rows)?;
                has_added = true;
            }
        }
        Ok(has_added)
    }
}

fn rows_for(values: &[f32], residual: View, first: usize) -> View {
    residual.rows(first..first + values.len() / residual.columns)
}
