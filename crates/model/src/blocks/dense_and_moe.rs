//! Runs a dense block and a mixture of experts side by side, as Gemma 4 does.

use baton_kernels::{Norm, View};

use super::mlp::Mlp;
use super::moe::MoeBlock;
use super::{ForwardPass, WriteMode};
use crate::Result;
use crate::config::{DecoderConfig, MlpConfig, MoeConfig};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct DenseAndMoe {
    dense: Mlp,
    after_dense: Norm,
    before_router: Norm,
    before_experts: Norm,
    experts: MoeBlock,
    after_experts: Norm,
    beside: ScratchBuffer,
}

impl DenseAndMoe {
    pub fn load(
        loader: &mut WeightLoader,
        layer: &str,
        model: &DecoderConfig,
        mlp: &MlpConfig,
        experts: &MoeConfig,
    ) -> Result<Self> {
        let hidden = model.hidden;
        let mut router_scale = loader.values(&format!("{layer}.router.scale"), &[hidden])?;
        router_scale.iter_mut().for_each(|scale| *scale /= (hidden as f32).sqrt());
        let [after_dense, before_experts, after_experts] =
            ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
                .map(|name| loader.norm(&format!("{layer}.{name}"), hidden, model.norm));
        Ok(Self {
            dense: Mlp::gated(loader, layer, hidden, mlp)?,
            after_dense: after_dense?,
            before_router: loader.norm_of(router_scale, hidden, model.norm)?,
            before_experts: before_experts?,
            experts: MoeBlock::load(loader, layer, hidden, experts)?,
            after_experts: after_experts?,
            beside: loader.buffer(ScratchSlot::Beside, hidden),
        })
    }

    /// Replaces `output` with the sum of both results. `normed` is the dense block's input, and is overwritten.
    pub fn run(&self, pass: &mut ForwardPass, residual: View, normed: View, output: View) -> Result<()> {
        self.dense.run(pass, normed, WriteMode::Replace, output)?;
        pass.backend.norm(output, &self.after_dense, output)?;
        let beside = pass.norm(residual, &self.before_router, self.beside)?;
        pass.backend.norm(residual, &self.before_experts, normed)?;
        self.experts.run_routed(pass, beside, normed, WriteMode::Replace, beside)?;
        Ok(pass.backend.add_normalized(beside, &self.after_experts, output, None)?)
    }
}
