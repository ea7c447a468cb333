//! Holds the block through which a layer's tokens see earlier ones: attention, or a recurrence.

use std::ops::Range;

use baton_kernels::{Attention, HeadShape, Rotary, StatePlace, View};
use baton_kv::PageLayout;

use super::convolution::ShortConvolution;
use super::gqa::GqaAttention;
use super::mla::MlaAttention;
use super::{ForwardPass, WriteMode};
use crate::config::{DecoderConfig, LayerPlace, Recurrence};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::{Result, Shard, Slice};

enum MixerBlock {
    Gqa(Box<GqaAttention>, Attention),
    Mla(Box<MlaAttention>, Attention),
    Convolution(Box<ShortConvolution>),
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
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let (block, width, output_name, has_bias) = match model.recurrences[index] {
            None => {
                let name = format!("{name}.self_attn");
                let width = model.heads * model.mla.map_or(model.head_dim, |shape| shape.value_dim);
                let block = load_attention(loader, &name, model, slice, index)?;
                (block, width, format!("{name}.{}", model.names.attention_output), model.output_bias)
            }
            Some(Recurrence::Convolution { taps, bias }) => {
                let (name, LayerPlace { slot, state_offset, .. }) = (format!("{name}.conv"), slice.place(index));
                let state = StatePlace { slot, offset: state_offset };
                let block = ShortConvolution::load(loader, &name, model, slice, taps, bias, state)?;
                (MixerBlock::Convolution(block.into()), model.hidden, format!("{name}.out_proj"), bias)
            }
        };
        // A rank gives the share of the columns that goes with its query heads.
        let columns = (0..loader.shard.ranks).map(|rank| {
            let heads =
                Slice::new(model, Shard { rank, ranks: loader.shard.ranks, ..Shard::WHOLE }, slice.layout.kv_type)?
                    .heads;
            Ok(heads.start * width / model.heads..heads.end * width / model.heads)
        });
        Ok(Self {
            block,
            columns: columns.collect::<Result<_>>()?,
            output: loader.shared_linear(output_name, width, model.hidden, has_bias)?,
            mixed: loader.buffer(ScratchSlot::Activated, width).bf16(),
            narrowed: loader.buffer(ScratchSlot::Projected, width).bf16(),
        })
    }

    /// Writes what later tokens need of the rows to their pages, and returns the input of [`mix`](Self::mix). For
    /// attention that is the queries. A recurrence finds its state and its outputs in one pass, and returns the outputs.
    pub fn store(&self, pass: &mut ForwardPass, normed: View, rotary: Rotary) -> Result<View> {
        match &self.block {
            MixerBlock::Gqa(heads, attention) => heads.store(pass, normed, attention.layer, rotary),
            MixerBlock::Mla(heads, attention) => heads.store(pass, normed, attention.layer, rotary),
            MixerBlock::Convolution(convolution) => {
                let mixed = pass.view(self.mixed, normed.rows);
                convolution.run(pass, normed, mixed).map(|()| mixed)
            }
        }
    }

    /// Returns all ranks' outputs, for every row or just for some.
    pub fn mix(&self, pass: &mut ForwardPass, stored: View, only: Option<&[u32]>) -> Result<View> {
        let mut mixed = pass.view(self.mixed, stored.rows);
        let own = mixed.columns(self.columns[pass.links.shard.rank].clone());
        match &self.block {
            MixerBlock::Gqa(_, attention) => pass.backend.attend(stored, attention, own)?,
            MixerBlock::Mla(heads, attention) => heads.attend(pass, stored, attention, own)?,
            MixerBlock::Convolution(_) => {}
        }
        if let Some(rows) = only {
            let narrowed = pass.view(self.narrowed, rows.len());
            pass.backend.gather(mixed, rows, narrowed)?;
            mixed = narrowed;
        }
        pass.links.all_gather(pass.backend, mixed, &self.columns)?;
        Ok(mixed)
    }

    pub fn project(&self, pass: &mut ForwardPass, mixed: View, mode: WriteMode, output: View) -> Result<()> {
        pass.project_shared(mixed, &self.output, mode, output)
    }
}

fn load_attention(
    loader: &mut WeightLoader,
    name: &str,
    model: &DecoderConfig,
    slice: &Slice,
    index: usize,
) -> Result<MixerBlock> {
    let (group, PageLayout { key_dim, value_dim, kv_type, .. }) =
        (slice.heads.len() / slice.kv_heads.len(), slice.layout);
    let output_dim = model.mla.map_or(model.head_dim, |shape| shape.kv_rank);
    loader.attends(HeadShape { key_dim, value_dim, output_dim, group, kv_type });
    let attention = Attention {
        layer: slice.attention_layer(index),
        group,
        scale: model.attention_scale,
        window: model.windows[index],
        skipped_keys: model.skipped_keys,
        soft_cap: model.attention_cap,
    };
    Ok(match model.mla {
        Some(shape) => MixerBlock::Mla(MlaAttention::load(loader, name, model, shape, slice)?.into(), attention),
        None => MixerBlock::Gqa(GqaAttention::load(loader, name, model, slice)?.into(), attention),
    })
}
