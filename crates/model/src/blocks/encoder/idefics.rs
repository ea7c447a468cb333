//! Loads SmolVLM's SigLIP encoder, which projects each square of patches to one token.

use baton_kernels::{Norm, View};

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use super::square::SquareTower;
use crate::Result;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, WeightLoader};

struct IdeficsEnds {
    tower: SquareTower,
    last_norm: Norm,
    projection: Linear,
}

pub fn load(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<EncoderParts> {
    let tower = SquareTower::load(loader, vision)?;
    let layers = PreNormLayer::clip(loader, tower.prefix, vision)?;
    let last_norm = loader.norm(&format!("{}post_layernorm", tower.prefix), vision.hidden, vision.norm)?;
    let inputs = vision.hidden * vision.processor.patches().per_token();
    let projection =
        loader.shared_linear("model.connector.modality_projection.proj".into(), inputs, text_hidden, false)?;
    Ok(EncoderParts::new(IdeficsEnds { tower, last_norm, projection }, layers))
}

impl EncoderEnds for IdeficsEnds {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.tower.embed(pass, patches, pixels, residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        pass.backend.norm(patches, &self.last_norm, patches)?;
        let squares = patches.reshape(output.rows, patches.len() / output.rows);
        pass.project_shared(squares, &self.projection, WriteMode::Replace, output)
    }
}
