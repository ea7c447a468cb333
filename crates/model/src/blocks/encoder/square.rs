//! Embeds the patches of CLIP and SigLIP, whose tiles are squares of one size with a learned position for each patch.

use baton_kernels::View;

use super::parts::PatchRows;
use crate::Result;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, WeightLoader};

/// Published checkpoints keep the encoder under one of these prefixes.
const PREFIXES: [&str; 6] = [
    "model.vision_model.",
    "vision_tower.vision_model.",
    "model.vision_tower.vision_model.",
    "vision_tower.",
    "model.vision_tower.",
    "model.vision_tower.vision_tower.vision_model.",
];

pub struct SquareTower {
    /// The names of the encoder's tensors begin with this.
    pub prefix: &'static str,
    patch_embedding: Linear,
    /// The position embeddings have a row for each patch, after the class token's if there is one.
    positions: View,
}

impl SquareTower {
    pub fn load(loader: &mut WeightLoader, vision: &VisionConfig) -> Result<Self> {
        let prefix = loader.prefix_of("embeddings.patch_embedding.weight", &PREFIXES);
        let (rows, hidden, has_class) = (vision.most_rows(), vision.hidden, vision.class_rows() > 0);
        let mut positions = loader.values(&format!("{prefix}embeddings.position_embedding.weight"), &[rows, hidden])?;
        if has_class {
            let class = loader.values(&format!("{prefix}embeddings.class_embedding"), &[hidden])?;
            positions.iter_mut().zip(class).for_each(|(position, class)| *position += class);
        }
        let (name, inputs) = (format!("{prefix}embeddings.patch_embedding"), vision.processor.patches().values());
        Ok(Self {
            prefix,
            // CLIP has no bias here, so nothing is added to its class token.
            patch_embedding: loader.shared_linear(name, inputs, hidden, !has_class)?,
            positions: loader.constant(&positions)?.reshape(rows, hidden),
        })
    }

    pub fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        pass.backend.copy(self.positions.rows(patches.rows.clone()), 1.0, residual)?;
        pass.project_shared(pixels, &self.patch_embedding, WriteMode::Add(1.0), residual)
    }
}
