//! One decoder layer, in three parts, because the last layer needs only the first for rows that nobody reads.

use std::ops::Range;

use baton_kernels::{Attention, HeadShape, Norm, Rotary, View};

use super::attention::GroupedAttention;
use super::experts::Mixture;
use super::latent::LatentAttention;
use super::mlp::Mlp;
use super::{Join, Pass};
use crate::config::{Decoder, Residual};
use crate::loader::{Linear, Loader};
use crate::scratch::{Buffer, Slot};
use crate::{Result, Shard, Slice};

enum Heads {
    Grouped(Box<GroupedAttention>),
    Latent(Box<LatentAttention>),
}

enum FeedForward {
    Dense(Mlp),
    Sparse(Box<Mixture>),
}

pub struct Layer {
    input_norm: Norm,
    heads: Heads,
    attention: Attention,
    /// Each rank's columns of the attention output.
    head_columns: Vec<Range<usize>>,
    output: Linear,
    after_attention: Option<Norm>,
    /// `None` if the feed-forward block reads what attention read.
    before_mlp: Option<Norm>,
    feed_forward: FeedForward,
    after_mlp: Option<Norm>,
    normed: Buffer,
    attended: Buffer,
    narrowed: Buffer,
    delta: Buffer,
}

impl Layer {
    pub fn load(loader: &mut Loader, model: &Decoder, slice: &Slice, index: usize) -> Result<Self> {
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
        let (heads, value_dim) = match model.latent {
            Some(shape) => {
                (Heads::Latent(LatentAttention::load(loader, &block, model, shape, slice)?.into()), shape.value_dim)
            }
            None => (Heads::Grouped(GroupedAttention::load(loader, &block, model, slice)?.into()), model.head_dim),
        };
        let attended = model.heads * value_dim;
        let head_columns = (0..loader.shard.ranks).map(|rank| {
            let heads = Slice::new(model, Shard { rank, ..loader.shard })?.heads;
            Ok(heads.start * value_dim..heads.end * value_dim)
        });
        let head_columns = head_columns.collect::<Result<_>>()?;
        let (group, layout) = (slice.heads.len() / slice.kv_heads.len(), slice.layout);
        let output_dim = model.latent.map_or(value_dim, |shape| shape.kv_rank);
        loader.attends(HeadShape { key_dim: layout.key_dim, value_dim: layout.value_dim, output_dim, group });
        Ok(Self {
            input_norm,
            heads,
            attention: Attention {
                layer: index - slice.layers.start,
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
                Some(experts) => FeedForward::Sparse(Mixture::load(loader, &name, model, experts)?.into()),
                None => FeedForward::Dense(Mlp::gated(loader, &format!("{name}.mlp"), model, model.intermediate)?),
            },
            after_mlp: after_mlp?,
            normed: loader.buffer(Slot::Normed, model.hidden).bf16(),
            attended: loader.buffer(Slot::Activated, attended).bf16(),
            narrowed: loader.buffer(Slot::Projected, attended).bf16(),
            delta: loader.buffer(Slot::Delta, model.hidden),
        })
    }

    /// The first layer's input. The others get theirs from the layer before.
    pub fn normalize(&self, pass: &mut Pass, residual: View) -> Result<View> {
        pass.norm(residual, &self.input_norm, self.normed)
    }

    /// Writes the rows' keys and values to their pages, and returns their queries.
    pub fn store(&self, pass: &mut Pass, normed: View, rotary: Rotary) -> Result<View> {
        pass.note_progress();
        match &self.heads {
            Heads::Grouped(heads) => heads.store(pass, normed, self.attention.layer, rotary),
            Heads::Latent(heads) => heads.store(pass, normed, self.attention.layer, rotary),
        }
    }

    /// Returns all heads' outputs, for every row or just for some.
    pub fn attend(&self, pass: &mut Pass, queries: View, only: Option<&[u32]>) -> Result<View> {
        let mut attended = pass.view(self.attended, queries.rows);
        let own = attended.columns(self.head_columns[pass.peers.shard.rank].clone());
        match &self.heads {
            Heads::Grouped(_) => pass.backend.attend(queries, &self.attention, own)?,
            Heads::Latent(heads) => heads.attend(pass, queries, &self.attention, own)?,
        }
        if let Some(rows) = only {
            let narrowed = pass.view(self.narrowed, rows.len());
            pass.backend.gather(attended, rows, narrowed)?;
            attended = narrowed;
        }
        pass.peers.all_gather(pass.backend, attended, &self.head_columns)?;
        Ok(attended)
    }

    /// Adds attention's and the feed-forward block's results to the residual stream, and returns the input of `next`.
    pub fn finish(&self, pass: &mut Pass, attended: View, residual: View, next: Option<&Self>) -> Result<View> {
        let normed = pass.view(self.normed, residual.rows);
        if self.before_mlp.is_none() {
            // Attention read this too, but the rows may have been narrowed since.
            self.normalize(pass, residual)?;
        }
        let attention = |pass: &mut Pass, join, output| pass.project_shared(attended, &self.output, join, output);
        self.join(pass, attention, self.after_attention, residual, self.before_mlp.as_ref())?;
        let feed_forward = |pass: &mut Pass, join, output| match &self.feed_forward {
            FeedForward::Dense(block) => block.run(pass, normed, join, output),
            FeedForward::Sparse(block) => block.run(pass, normed, join, output),
        };
        self.join(pass, feed_forward, self.after_mlp, residual, next.map(|layer| &layer.input_norm))?;
        Ok(normed)
    }

    /// Adds a block's output to the residual stream, and normalizes that for the next block, which a GPU can fuse.
    fn join(
        &self,
        pass: &mut Pass,
        block: impl FnOnce(&mut Pass, Join, View) -> Result<()>,
        norm: Option<Norm>,
        residual: View,
        next_norm: Option<&Norm>,
    ) -> Result<()> {
        let next = next_norm.map(|norm| (norm, pass.view(self.normed, residual.rows)));
        let Some(norm) = norm else {
            block(pass, Join::Add, residual)?;
            return Ok(next.map_or(Ok(()), |(norm, normed)| pass.backend.norm(residual, norm, normed))?);
        };
        let delta = pass.view(self.delta, residual.rows);
        block(pass, Join::Replace, delta)?;
        Ok(pass.backend.add_normalized(delta, &norm, residual, next)?)
    }
}
