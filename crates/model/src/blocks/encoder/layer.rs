//! Implements the layer of most encoders, which has a norm before attention and another before its feed-forward block.

use baton_kernels::{Norm, View};

use super::parts::{EncoderLayer, PatchRows};
use crate::Result;
use crate::blocks::mlp::Mlp;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::VisionConfig;
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct PreNormLayer {
    before_attention: Norm,
    qkv: Linear,
    head_dim: usize,
    output: Linear,
    before_mlp: Norm,
    mlp: Mlp,
    normed: ScratchBuffer,
}

impl PreNormLayer {
    /// `names` are those of the first norm, the output projection and the second norm.
    pub fn load(
        loader: &mut WeightLoader,
        vision: &VisionConfig,
        qkv: &[ProjectionPart],
        [first_norm, output, second_norm]: [String; 3],
        mlp: Mlp,
    ) -> Result<Self> {
        let VisionConfig { hidden, norm, .. } = *vision;
        Ok(Self {
            before_attention: loader.norm(&first_norm, hidden, norm)?,
            qkv: loader.linear(qkv, hidden, true)?,
            head_dim: vision.head_dim(),
            output: loader.shared_linear(output, hidden, hidden, true)?,
            before_mlp: loader.norm(&second_norm, hidden, norm)?,
            mlp,
            normed: loader.buffer(ScratchSlot::Normed, hidden).bf16(),
        })
    }

    /// Loads the layers of a CLIP or SigLIP encoder.
    pub fn clip(loader: &mut WeightLoader, prefix: &str, vision: &VisionConfig) -> Result<Vec<Self>> {
        let parts = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"];
        Self::stack(loader, &format!("{prefix}encoder.layers"), parts, vision)
    }

    /// Loads layers whose attention has CLIP's names. The parts are the two norms and the feed-forward projections.
    pub fn stack(
        loader: &mut WeightLoader,
        layers: &str,
        [first_norm, second_norm, up, down]: [&str; 4],
        vision: &VisionConfig,
    ) -> Result<Vec<Self>> {
        let VisionConfig { hidden, intermediate, heads, activation, .. } = *vision;
        let own_heads = loader.shard.share(heads);
        let load = |index: usize| {
            let name = |part: &str| format!("{layers}.{index}.{part}");
            let qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
                .map(|part| ProjectionPart::heads(name(part), heads, &own_heads, vision.head_dim()));
            let widths = [hidden, intermediate, hidden];
            let mlp = Mlp::plain(loader, [up, down].map(name), widths, activation, true)?;
            Self::load(loader, vision, &qkv, [first_norm, "self_attn.out_proj", second_norm].map(name), mlp)
        };
        (0..vision.layers).map(load).collect()
    }
}

impl EncoderLayer for PreNormLayer {
    fn heads(&self, pass: &mut ForwardPass, patches: &PatchRows, residual: View, qkv: View) -> Result<()> {
        let normed = pass.norm(residual, &self.before_attention, self.normed)?;
        pass.project(normed, &self.qkv, WriteMode::Replace, qkv)?;
        if let Some(rotary) = patches.rotary {
            pass.backend.rotate(qkv.columns(0..qkv.columns / 3 * 2), self.head_dim, rotary)?;
        }
        Ok(())
    }

    fn finish(&self, pass: &mut ForwardPass, attended: View, residual: View) -> Result<()> {
        pass.project_shared(attended, &self.output, WriteMode::Add(1.0), residual)?;
        let normed = pass.norm(residual, &self.before_mlp, self.normed)?;
        self.mlp.run(pass, normed, WriteMode::Add(1.0), residual)
    }
}
