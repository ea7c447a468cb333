//! Holds the block through which a layer's tokens see earlier ones: attention, or a recurrence.

use std::ops::Range;

use baton_kernels::{StatePlace, View};

use super::attention::AttentionBlock;
use super::compressed::CompressedAttention;
use super::convolution::ShortConvolution;
use super::linear_attention::LinearAttention;
use super::rotary::RowPositions;
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, LayerPlace, LinearKind, MixerConfig, Recurrence};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Shard, Slice};

enum MixerBlock {
    Attention(Box<AttentionBlock>),
    Compressed(Box<CompressedAttention>),
    Convolution(Box<ShortConvolution>),
    Linear(Box<LinearAttention>),
}

pub struct Mixer {
    block: MixerBlock,
    /// This lists each rank's columns of the block's output.
    columns: Vec<Range<usize>>,
    output: Linear,
    mixed: ScratchBuffer,
    narrowed: ScratchBuffer,
}

impl Mixer {
    /// Loads the mixer of layer `index`, whose tensors' names begin with `name`.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        model: &DecoderConfig,
        config: &MixerConfig,
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let (block, width, output_name, has_bias) = match *config {
            MixerConfig::Attention(ref config) => {
                let (name, width) = (format!("{name}.{}", config.names.block), config.outputs());
                let block = match config.compressed {
                    Some(shape) => MixerBlock::Compressed(
                        CompressedAttention::load(loader, &name, (config, shape), model.norm, slice, index)?.into(),
                    ),
                    None => MixerBlock::Attention(
                        AttentionBlock::load(loader, &name, config, model.norm, slice, index)?.into(),
                    ),
                };
                (block, width, format!("{name}.{}", config.names.output), config.output_bias)
            }
            MixerConfig::Recurrence(Recurrence::Convolution { taps, bias }) => {
                let (name, state) = (format!("{name}.conv"), state_place(slice, index));
                let block = ShortConvolution::load(loader, &name, model, slice, taps, bias, state)?;
                (MixerBlock::Convolution(block.into()), model.hidden, format!("{name}.out_proj"), bias)
            }
            MixerConfig::Recurrence(Recurrence::Linear(ref config)) => {
                let name = format!("{name}.{}", config.name);
                let block = LinearAttention::load(loader, &name, model, config, slice, state_place(slice, index))?;
                let is_kda = matches!(config.kind, LinearKind::Kda { .. });
                let output_name = format!("{name}.{}", if is_kda { "o_proj" } else { "out_proj" });
                (MixerBlock::Linear(block.into()), config.heads.outputs(), output_name, config.projection_bias)
            }
        };
        Ok(Self {
            columns: match &block {
                MixerBlock::Attention(block) => block.columns.clone(),
                MixerBlock::Compressed(block) => block.columns.clone(),
                _ => head_shares(loader.shard, model, slice, width)?,
            },
            block,
            output: loader.shared_linear(output_name, width, model.hidden, has_bias)?,
            mixed: loader.buffer(ScratchSlot::Activated, width).bf16(),
            narrowed: loader.buffer(ScratchSlot::Projected, width).bf16(),
        })
    }

    /// Writes what later tokens need of the rows to their pages, and returns the input of [`mix`](Self::mix). For
    /// attention that is the queries. The other blocks store and mix in one pass, and return their outputs.
    pub fn store(&self, pass: &mut ForwardPass, normed: View, positions: Option<RowPositions>) -> Result<View> {
        match &self.block {
            MixerBlock::Attention(attention) => attention.store(pass, normed, positions),
            MixerBlock::Compressed(attention) => {
                let mixed = pass.view(self.mixed, normed.rows);
                attention.run(pass, normed, positions, mixed).map(|()| mixed)
            }
            MixerBlock::Convolution(convolution) => {
                let mixed = pass.view(self.mixed, normed.rows);
                convolution.run(pass, normed, mixed).map(|()| mixed)
            }
            MixerBlock::Linear(heads) => {
                let mixed = pass.view(self.mixed, normed.rows);
                heads.run(pass, normed, mixed).map(|()| mixed)
            }
        }
    }

    /// Returns all ranks' outputs, for every row or just for some.
    pub fn mix(&self, pass: &mut ForwardPass, stored: View, only: Option<&[u32]>) -> Result<View> {
        let mut mixed = pass.view(self.mixed, stored.rows);
        let own = mixed.columns(self.columns[pass.links.shard.rank].clone());
        match &self.block {
            MixerBlock::Attention(attention) => attention.attend(pass, stored, own)?,
            MixerBlock::Compressed(_) | MixerBlock::Convolution(_) | MixerBlock::Linear(_) => {}
        }
        if let Some(rows) = only {
            let narrowed = pass.view(self.narrowed, rows.len());
            pass.backend.gather(mixed, rows, narrowed)?;
            mixed = narrowed;
        }
        pass.links.all_gather(pass.backend, mixed, &self.columns)?;
        if let MixerBlock::Linear(heads) = &self.block {
            heads.finish(pass, mixed)?;
        }
        Ok(mixed)
    }

    pub fn project(&self, pass: &mut ForwardPass, mixed: View, mode: WriteMode, output: View) -> Result<()> {
        pass.project_shared(mixed, &self.output, mode, output)
    }
}

/// Lists each rank's share of a recurrent block's `width` columns, which is the share that goes with its query heads.
pub fn head_shares(shard: Shard, model: &DecoderConfig, slice: &Slice, width: usize) -> Result<Vec<Range<usize>>> {
    let column = |head: usize| head * width / model.first_attention().heads;
    let of_rank = |rank| {
        let heads = Slice::new(model, Shard { rank, stage: 0, stages: 1, ..shard }, slice.layout.kv_type)?.heads;
        Ok(column(heads.start)..column(heads.end))
    };
    (0..shard.ranks).map(of_rank).collect()
}

pub fn state_place(slice: &Slice, index: usize) -> StatePlace {
    let LayerPlace { slot, state_offset, .. } = slice.place(index);
    StatePlace { slot, offset: state_offset }
}
