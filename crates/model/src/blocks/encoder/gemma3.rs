//! Loads Gemma 3's SigLIP encoder, which averages each square of patches and projects that to one token.

use baton_kernels::{Epilogue, Floats, MatrixId, MatrixPart, Norm, Storage, View, Weights};

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use super::pooling::pool;
use super::square::SquareTower;
use crate::Result;
use crate::blocks::ForwardPass;
use crate::config::{NormStyle, VisionConfig};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

struct Gemma3Ends {
    tower: SquareTower,
    last_norm: Norm,
    token_norm: Norm,
    projection: MatrixId,
    pooled: ScratchBuffer,
}

pub fn load(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<EncoderParts> {
    let (tower, hidden) = (SquareTower::load(loader, vision)?, vision.hidden);
    let layers = PreNormLayer::clip(loader, tower.prefix, vision)?;
    let projector =
        loader.prefix_of("mm_soft_emb_norm.weight", &["multi_modal_projector.", "model.multi_modal_projector."]);
    let token_style = NormStyle { offset: 1.0, ..NormStyle::rms(vision.norm.epsilon) };
    let ends = Gemma3Ends {
        last_norm: loader.norm(&format!("{}post_layernorm", tower.prefix), hidden, vision.norm)?,
        token_norm: loader.norm(&format!("{projector}mm_soft_emb_norm"), hidden, token_style)?,
        projection: transposed(loader, &format!("{projector}mm_input_projection_weight"), hidden, text_hidden)?,
        pooled: loader.buffer(ScratchSlot::Normed, hidden),
        tower,
    };
    Ok(EncoderParts::new(ends, layers))
}

/// Loads this rank's outputs of a projection that is stored with a row for each input.
fn transposed(loader: &mut WeightLoader, name: &str, inputs: usize, outputs: usize) -> Result<MatrixId> {
    let (stored, own) = (loader.values(name, &[inputs, outputs])?, loader.shard.share(outputs));
    let values: Vec<f32> = own.clone().flat_map(|output| stored[output..].iter().step_by(outputs).copied()).collect();
    let weights = Weights::Dense(Floats::from_f32(&values));
    loader.backend.load_matrix(&[MatrixPart::whole(weights, own.len(), inputs)], Storage::Native)
}

impl EncoderEnds for Gemma3Ends {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        self.tower.embed(pass, patches, pixels, residual)
    }

    fn project(&self, pass: &mut ForwardPass, _: Option<usize>, patches: View, output: View) -> Result<()> {
        let pooled = pass.view(self.pooled, output.rows);
        pass.backend.norm(patches, &self.last_norm, patches)?;
        pool(pass, patches, 1.0, pooled)?;
        pass.backend.norm(pooled, &self.token_norm, pooled)?;
        pass.backend.matmul(pooled, self.projection, Epilogue::STORE, pass.own(output))?;
        pass.gather_shares(output)
    }
}
