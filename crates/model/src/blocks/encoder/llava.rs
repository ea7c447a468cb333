//! Loads the CLIP encoder of LLaVA and LLaVA-NeXT, in which each patch becomes a token.

use baton_kernels::{Activation, Norm, View};

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use super::square::SquareTower;
use crate::Result;
use crate::blocks::mlp::Mlp;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::WeightLoader;

/// What comes before CLIP's layers.
pub struct ClipTower {
    square: SquareTower,
    first_norm: Norm,
}

impl ClipTower {
    pub fn load(loader: &mut WeightLoader, vision: &VisionConfig) -> Result<(Self, Vec<PreNormLayer>)> {
        let square = SquareTower::load(loader, vision)?;
        let layers = PreNormLayer::clip(loader, square.prefix, vision)?;
        // The misspelling is the checkpoint's.
        let first_norm = loader.norm(&format!("{}pre_layrnorm", square.prefix), vision.hidden, vision.norm)?;
        Ok((Self { square, first_norm }, layers))
    }

    pub fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.square.embed(pass, patches, pixels, residual)?;
        Ok(pass.backend.norm(residual, &self.first_norm, residual)?)
    }
}

struct LlavaEnds {
    tower: ClipTower,
    projector: Mlp,
    /// This is empty unless the model is a LLaVA-NeXT.
    newline: Vec<f32>,
}

/// `activation` and `bias` are the projector's.
pub fn load(
    loader: &mut WeightLoader,
    vision: &VisionConfig,
    text_hidden: usize,
    activation: Activation,
    bias: bool,
    has_newline: bool,
) -> Result<EncoderParts> {
    let (tower, layers) = ClipTower::load(loader, vision)?;
    let prefix = loader.prefix_of("multi_modal_projector.linear_1.weight", &["", "model."]);
    let names = [1, 2].map(|index| format!("{prefix}multi_modal_projector.linear_{index}"));
    let projector = Mlp::plain(loader, names, [vision.hidden, text_hidden, text_hidden], activation, bias)?;
    let newline = has_newline.then(|| loader.values(&format!("{prefix}image_newline"), &[text_hidden]));
    Ok(EncoderParts::new(LlavaEnds { tower, projector, newline: newline.transpose()?.unwrap_or_default() }, layers))
}

impl EncoderEnds for LlavaEnds {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.tower.embed(pass, patches, pixels, residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        self.projector.run(pass, patches, WriteMode::Replace, output)
    }

    fn filler(&self) -> &[f32] {
        &self.newline
    }
}
