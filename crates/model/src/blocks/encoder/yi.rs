//! Loads Yi-VL's CLIP encoder, whose projector has a norm after each of its two layers.

use baton_kernels::{Activation, Norm, View};

use super::llava::ClipTower;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use crate::Result;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::{NormStyle, VisionConfig};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

struct YiEnds {
    tower: ClipTower,
    projections: [Linear; 2],
    norms: [Norm; 2],
    middle: ScratchBuffer,
}

pub fn load(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<EncoderParts> {
    let (tower, layers) = ClipTower::load(loader, vision)?;
    let (name, style) = (|index: usize| format!("model.mm_projector.{index}"), NormStyle::layer(1e-5));
    let projections = [
        loader.shared_linear(name(0), vision.hidden, text_hidden, true)?,
        loader.shared_linear(name(3), text_hidden, text_hidden, true)?,
    ];
    let norms = [loader.norm(&name(1), text_hidden, style)?, loader.norm(&name(4), text_hidden, style)?];
    let middle = loader.buffer(ScratchSlot::Projected, text_hidden);
    Ok(EncoderParts::new(YiEnds { tower, projections, norms, middle }, layers))
}

impl EncoderEnds for YiEnds {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.tower.embed(pass, patches, pixels, residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        let middle = pass.view(self.middle, patches.rows);
        pass.project_shared(patches, &self.projections[0], WriteMode::Replace, middle)?;
        pass.backend.norm(middle, &self.norms[0], middle)?;
        pass.backend.activate(middle, Activation::Gelu, None, middle)?;
        pass.project_shared(middle, &self.projections[1], WriteMode::Replace, output)?;
        Ok(pass.backend.norm(output, &self.norms[1], output)?)
    }
}
