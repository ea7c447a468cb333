//! Loads LLaVA's CLIP encoder, in which each patch becomes a token.

use baton_kernels::{Activation, Norm, View};

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use super::square::SquareTower;
use crate::Result;
use crate::blocks::mlp::Mlp;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::WeightLoader;

struct LlavaEnds {
    tower: SquareTower,
    first_norm: Norm,
    projector: Mlp,
}

/// `activation` and `bias` are the projector's.
pub fn load(
    loader: &mut WeightLoader,
    vision: &VisionConfig,
    text_hidden: usize,
    activation: Activation,
    bias: bool,
) -> Result<EncoderParts> {
    let tower = SquareTower::load(loader, vision)?;
    let layers = PreNormLayer::clip(loader, tower.prefix, vision)?;
    // The misspelling is the checkpoint's.
    let first_norm = loader.norm(&format!("{}pre_layrnorm", tower.prefix), vision.hidden, vision.norm)?;
    let prefix = loader.prefix_of("multi_modal_projector.linear_1.weight", &["", "model."]);
    let names = [1, 2].map(|index| format!("{prefix}multi_modal_projector.linear_{index}"));
    let projector = Mlp::plain(loader, names, [vision.hidden, text_hidden, text_hidden], activation, bias)?;
    Ok(EncoderParts::new(LlavaEnds { tower, first_norm, projector }, layers))
}

impl EncoderEnds for LlavaEnds {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.tower.embed(pass, patches, pixels, residual)?;
        Ok(pass.backend.norm(residual, &self.first_norm, residual)?)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        self.projector.run(pass, patches, WriteMode::Replace, output)
    }
}
