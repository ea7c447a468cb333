//! Runs one decoder layer. It has three parts (store, attend and finish), because in the last layer a row that gives no
//! output needs only the first.

use std::ops::Range;

use baton_kernels::{Attention, HeadShape, Norm, Rotary, View};

use super::gqa::GqaAttention;
use super::mla::MlaAttention;
use super::mlp::Mlp;
use super::moe::MoeBlock;
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, Residual};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Shard, Slice};

enum AttentionBlock {
    Gqa(Box<GqaAttention>),
    Mla(Box<MlaAttention>),
}

enum FeedForward {
    Dense(Mlp),
    Moe(Box<MoeBlock>),
}

pub struct DecoderLayer {
    input_norm: Norm,
    heads: AttentionBlock,
    attention: Attention,
    /// This lists each rank's columns of the attention output.
    head_columns: Vec<Range<usize>>,
    output: Linear,
    after_attention: Option<Norm>,
    /// This is `None` if the feed-forward block takes the same input as attention.
    before_mlp: Option<Norm>,
    feed_forward: FeedForward,
    after_mlp: Option<Norm>,
    normed: ScratchBuffer,
    attended: ScratchBuffer,
    narrowed: ScratchBuffer,
    delta: ScratchBuffer,
}

impl DecoderLayer {
    pub fn load(loader: &mut WeightLoader, model: &DecoderConfig, slice: &Slice, index: usize) -> Result<Self> {
        let name = format!("{}layers.{index}", loader.prefix);
        let norm_names = match model.residual {
            Residual::Sequential => [None, Some("post_attention_layernorm"), None],
            Residual::Parallel => [None; 3],
            Residual::Sandwich { after_attention, before_mlp, after_mlp } => {
                [after_attention, before_mlp, after_mlp].map(Some)
            }
        };
        let mut norm = |norm_name: &str| loader.norm(&format!("{name}.{norm_name}"), model.hidden, model.norm);
        let input_norm = norm("input_layernorm")?;
        let [after_attention, before_mlp, after_mlp] = norm_names.map(|name| name.map(&mut norm).transpose());

        let block = format!("{name}.self_attn");
        let (heads, value_dim) = match model.mla {
            Some(shape) => {
                (AttentionBlock::Mla(MlaAttention::load(loader, &block, model, shape, slice)?.into()), shape.value_dim)
            }
            None => (AttentionBlock::Gqa(GqaAttention::load(loader, &block, model, slice)?.into()), model.head_dim),
        };
        let attended = model.heads * value_dim;
        let head_columns = (0..loader.shard.ranks).map(|rank| {
            let heads = Slice::new(model, Shard { rank, ..loader.shard }, slice.layout.kv_type)?.heads;
            Ok(heads.start * value_dim..heads.end * value_dim)
        });
        let head_columns = head_columns.collect::<Result<_>>()?;
        let (group, layout) = (slice.heads.len() / slice.kv_heads.len(), slice.layout);
        let output_dim = model.mla.map_or(value_dim, |shape| shape.kv_rank);
        loader.attends(HeadShape {
            key_dim: layout.key_dim,
            value_dim: layout.value_dim,
            output_dim,
            group,
            kv_type: layout.kv_type,
        });
        Ok(Self {
            input_norm,
            heads,
            attention: Attention {
                layer: slice.attention_layer(index),
                group,
                scale: model.attention_scale,
                window: model.windows[index],
                soft_cap: model.attention_cap,
            },
            head_columns,
            output: loader.shared_linear(format!("{block}.o_proj"), attended, model.hidden, model.output_bias)?,
            after_attention: after_attention?,
            before_mlp: before_mlp?,
            feed_forward: match model.experts.as_ref().filter(|experts| experts.sparse[index]) {
                Some(experts) => FeedForward::Moe(MoeBlock::load(loader, &name, model, experts)?.into()),
                None => FeedForward::Dense(Mlp::gated(loader, &format!("{name}.mlp"), model, model.intermediate)?),
            },
            after_mlp: after_mlp?,
            normed: loader.buffer(ScratchSlot::Normed, model.hidden).bf16(),
            attended: loader.buffer(ScratchSlot::Activated, attended).bf16(),
            narrowed: loader.buffer(ScratchSlot::Projected, attended).bf16(),
            delta: loader.buffer(ScratchSlot::Delta, model.hidden),
        })
    }

    /// Computes the first layer's input. The other layers get theirs from the layer before.
    pub fn normalize(&self, pass: &mut ForwardPass, residual: View) -> Result<View> {
        pass.norm(residual, &self.input_norm, self.normed)
    }

    /// Writes the rows' keys and values to their pages, and returns their queries.
    pub fn store(&self, pass: &mut ForwardPass, normed: View, rotary: Rotary) -> Result<View> {
        pass.note_progress();
        match &self.heads {
            AttentionBlock::Gqa(heads) => heads.store(pass, normed, self.attention.layer, rotary),
            AttentionBlock::Mla(heads) => heads.store(pass, normed, self.attention.layer, rotary),
        }
    }

    /// Returns all heads' outputs, for every row or just for some.
    pub fn attend(&self, pass: &mut ForwardPass, queries: View, only: Option<&[u32]>) -> Result<View> {
        let mut attended = pass.view(self.attended, queries.rows);
        let own = attended.columns(self.head_columns[pass.links.shard.rank].clone());
        match &self.heads {
            AttentionBlock::Gqa(_) => pass.backend.attend(queries, &self.attention, own)?,
            AttentionBlock::Mla(heads) => heads.attend(pass, queries, &self.attention, own)?,
        }
        if let Some(rows) = only {
            let narrowed = pass.view(self.narrowed, rows.len());
            pass.backend.gather(attended, rows, narrowed)?;
            attended = narrowed;
        }
        pass.links.all_gather(pass.backend, attended, &self.head_columns)?;
        Ok(attended)
    }

    /// Adds attention's and the feed-forward block's results to the residual stream, and returns the input of `next`.
    pub fn finish(&self, pass: &mut ForwardPass, attended: View, residual: View, next: Option<&Self>) -> Result<View> {
        let normed = pass.view(self.normed, residual.rows);
        if self.before_mlp.is_none() {
            // Attention read this too, but the rows may have been narrowed since.
            self.normalize(pass, residual)?;
        }
        let attention =
            |pass: &mut ForwardPass, mode, output| pass.project_shared(attended, &self.output, mode, output);
        self.add_block(pass, attention, self.after_attention, residual, self.before_mlp.as_ref())?;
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
