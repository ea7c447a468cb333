//! Loads Gemma 4's encoder, which takes a tile of any shape, and averages each square of patches into one token.

use baton_kernels::{Norm, View};

use super::gemma4_layer::Gemma4Layer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use super::pooling::pool;
use crate::Result;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

struct Gemma4Ends {
    patch_embedding: Linear,
    /// A patch's position embedding is the sum of a row of the first table for its column, and of the second for its row.
    positions: [Vec<f32>; 2],
    /// The first is taken from each pooled token, which is then multiplied by the second.
    standardization: Option<[Vec<f32>; 2]>,
    token_norm: Norm,
    projection: Linear,
    pooled: ScratchBuffer,
}

/// Each table of positions has `positions` rows.
pub fn load(
    loader: &mut WeightLoader,
    vision: &VisionConfig,
    text_hidden: usize,
    positions: usize,
    clipped: bool,
    standardized: bool,
) -> Result<EncoderParts> {
    let root = loader.prefix_of("vision_tower.patch_embedder.input_proj.weight", &["model.", ""]);
    let (tower, hidden, patches) = (format!("{root}vision_tower."), vision.hidden, vision.processor.patches());
    let layer = |index| Gemma4Layer::load(loader, &format!("{tower}encoder.layers.{index}"), vision, clipped);
    let layers = (0..vision.layers).map(layer).collect::<Result<Vec<_>>>()?;
    let tables = loader.values(&format!("{tower}patch_embedder.position_embedding_table"), &[2, positions, hidden])?;
    let longest_side = vision.processor.most_tokens() * patches.merged;
    let mut standardization = None;
    if standardized {
        let [bias, scale] = ["std_bias", "std_scale"].map(|name| loader.values(&format!("{tower}{name}"), &[hidden]));
        standardization = Some([bias?, scale?]);
    }
    let [embedding, projection] =
        [format!("{tower}patch_embedder.input_proj"), format!("{root}embed_vision.embedding_projection")];
    let ends = Gemma4Ends {
        patch_embedding: loader.shared_linear(embedding, patches.values(), hidden, false)?,
        positions: [0, 1].map(|axis| tables[axis * positions * hidden..][..longest_side * hidden].to_vec()),
        standardization,
        token_norm: loader.unweighted_norm(hidden, vision.norm)?,
        projection: loader.shared_linear(projection, hidden, text_hidden, false)?,
        pooled: loader.buffer(ScratchSlot::Normed, hidden),
    };
    loader.refuse_unused(|name| name.starts_with(&tower))?;
    Ok(EncoderParts::new(ends, layers))
}

impl EncoderEnds for Gemma4Ends {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        let hidden = residual.columns;
        let positions = patches.places.iter().flat_map(|place| {
            let [across, down] = [0, 1].map(|axis| &self.positions[axis][place[axis] * hidden..][..hidden]);
            across.iter().zip(down).map(|(across, down)| across + down)
        });
        pass.backend.write(&Vec::from_iter(positions), residual)?;
        pass.project_shared(pixels, &self.patch_embedding, WriteMode::Add(1.0), residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        let pooled = pass.view(self.pooled, output.rows);
        pool(pass, patches, (pooled.columns as f32).sqrt(), pooled)?;
        // These few rows are not worth an operation of their own, and the slice ends by waiting for the device anyway.
        if let Some([bias, scale]) = &self.standardization {
            let mut values = vec![0.0; pooled.len()];
            pass.backend.fetch(pooled, &mut values)?;
            for (value, (bias, scale)) in values.iter_mut().zip(bias.iter().zip(scale).cycle()) {
                *value = (*value - bias) * scale;
            }
            pass.backend.write(&values, pooled)?;
        }
        pass.backend.norm(pooled, &self.token_norm, pooled)?;
        pass.project_shared(pooled, &self.projection, WriteMode::Replace, output)
    }
}
