//! Runs one decoder layer. It has three parts (store, mix and finish), because in the last layer a row that gives no
//! output needs only the first.

use baton_kernels::{Norm, Rotary, View};

use super::mixer::Mixer;
use super::mlp::Mlp;
use super::moe::MoeBlock;
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, Residual};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Slice};

enum FeedForward {
    Dense(Mlp),
    Moe(Box<MoeBlock>),
}

pub struct DecoderLayer {
    input_norm: Norm,
    mixer: Mixer,
    after_attention: Option<Norm>,
    /// This is `None` if the feed-forward block takes the same input as attention.
    before_mlp: Option<Norm>,
    feed_forward: FeedForward,
    after_mlp: Option<Norm>,
    normed: ScratchBuffer,
    delta: ScratchBuffer,
}

impl DecoderLayer {
    pub fn load(loader: &mut WeightLoader, model: &DecoderConfig, slice: &Slice, index: usize) -> Result<Self> {
        Self::load_named(loader, &format!("{}layers.{index}", loader.prefix), model, slice, index)
    }

    /// Loads layer `index` from the tensors whose names begin with `name`.
    pub fn load_named(
        loader: &mut WeightLoader,
        name: &str,
        model: &DecoderConfig,
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let norm_names = match model.residual {
            Residual::Sequential => [None, Some(model.names.mlp_norm), None],
            Residual::Parallel => [None; 3],
            Residual::Sandwich { after_attention, before_mlp, after_mlp } => {
                [after_attention, before_mlp, after_mlp].map(Some)
            }
        };
        let mut norm = |norm_name: &str| loader.norm(&format!("{name}.{norm_name}"), model.hidden, model.norm);
        let input_norm = norm(model.names.input_norm)?;
        let [after_attention, before_mlp, after_mlp] = norm_names.map(|name| name.map(&mut norm).transpose());
        let mlp = format!("{name}.{}", model.names.mlp);
        Ok(Self {
            input_norm,
            mixer: Mixer::load(loader, name, model, slice, index)?,
            after_attention: after_attention?,
            before_mlp: before_mlp?,
            feed_forward: match model.experts.as_ref().filter(|experts| experts.sparse[index]) {
                Some(experts) => FeedForward::Moe(MoeBlock::load(loader, name, model, experts)?.into()),
                None => FeedForward::Dense(Mlp::gated(loader, &mlp, model, model.intermediate)?),
            },
            after_mlp: after_mlp?,
            normed: loader.buffer(ScratchSlot::Normed, model.hidden).bf16(),
            delta: loader.buffer(ScratchSlot::Delta, model.hidden),
        })
    }

    /// Computes the first layer's input. The other layers get theirs from the layer before.
    pub fn normalize(&self, pass: &mut ForwardPass, residual: View) -> Result<View> {
        pass.norm(residual, &self.input_norm, self.normed)
    }

    /// Writes the rows' KV or state to their pages, and returns the input of [`mix`](Self::mix).
    pub fn store(&self, pass: &mut ForwardPass, normed: View, rotary: Rotary) -> Result<View> {
        pass.note_progress();
        self.mixer.store(pass, normed, rotary)
    }

    /// Returns the mixer's outputs, for every row or just for some.
    pub fn mix(&self, pass: &mut ForwardPass, stored: View, only: Option<&[u32]>) -> Result<View> {
        self.mixer.mix(pass, stored, only)
    }

    /// Adds the mixer's and the feed-forward block's results to the residual stream, and returns the input of `next`.
    pub fn finish(&self, pass: &mut ForwardPass, mixed: View, residual: View, next: Option<&Self>) -> Result<View> {
        let normed = pass.view(self.normed, residual.rows);
        if self.before_mlp.is_none() {
            // Attention read this too, but the rows may have been narrowed since.
            self.normalize(pass, residual)?;
        }
        let mixer = |pass: &mut ForwardPass, mode, output| self.mixer.project(pass, mixed, mode, output);
        self.add_block(pass, mixer, self.after_attention, residual, self.before_mlp.as_ref())?;
        let feed_forward = |pass: &mut ForwardPass, mode, output| match &self.feed_forward {
            FeedForward::Dense(block) => block.run(pass, normed, mode, output),
            FeedForward::Moe(block) => block.run(pass, normed, mode, output),
        };
        self.add_block(pass, feed_forward, self.after_mlp, residual, next.map(|layer| &layer.input_norm))?;
        Ok(normed)
    }

    /// Adds a block's output to the residual stream, and normalizes that for the next block, which a GPU can fuse.
    fn add_block(
        &self,
        pass: &mut ForwardPass,
        block: impl FnOnce(&mut ForwardPass, WriteMode, View) -> Result<()>,
        norm: Option<Norm>,
        residual: View,
        next_norm: Option<&Norm>,
    ) -> Result<()> {
        let next = next_norm.map(|norm| (norm, pass.view(self.normed, residual.rows)));
        let Some(norm) = norm else {
            block(pass, WriteMode::Add, residual)?;
            return Ok(next.map_or(Ok(()), |(norm, normed)| pass.backend.norm(residual, norm, normed))?);
        };
        let delta = pass.view(self.delta, residual.rows);
        block(pass, WriteMode::Replace, delta)?;
        Ok(pass.backend.add_normalized(delta, &norm, residual, next)?)
    }
}
