//! Runs one layer's attention, of either kind, on the heads and the part of the pages that this rank has.

use std::ops::Range;

use baton_kernels::{Attention, CellHeads, HeadShape, KvPlace, View};
use baton_kv::PageLayout;

use super::ForwardPass;
use super::gqa::GqaAttention;
use super::mla::MlaAttention;
use super::rotary::RowPositions;
use crate::config::{AttentionConfig, NormStyle};
use crate::loader::WeightLoader;
use crate::shard::HeadSlice;
use crate::{Result, Shard, Slice};

enum AttentionHeads {
    Gqa(GqaAttention),
    Mla(MlaAttention),
}

pub struct AttentionBlock {
    heads: AttentionHeads,
    /// A rank stores all heads of its cells, even if it attends to only some.
    stored: KvPlace,
    settings: Attention,
    /// This lists each rank's columns of the output.
    pub columns: Vec<Range<usize>>,
}

impl AttentionBlock {
    /// Loads the attention of layer `index`, whose tensors' names begin with `name`.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        config: &AttentionConfig,
        style: NormStyle,
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let Shard { rank, ranks, .. } = loader.shard;
        let of_rank = |rank| HeadSlice::new(config, slice.cells, rank, ranks);
        let (own, width) = (of_rank(rank), config.outputs() / config.heads);
        let columns: Vec<_> = (0..ranks).map(of_rank).map(|it| it.heads.start * width..it.heads.end * width).collect();
        let heads = match config.mla {
            Some(shape) => AttentionHeads::Mla(MlaAttention::load(loader, name, config, shape, &own)?),
            None => AttentionHeads::Gqa(GqaAttention::load(loader, name, config, style, &own, columns.clone())?),
        };

        let cell @ PageLayout { key_dim, value_dim, kv_type, .. } =
            config.heads_of_cell(slice.cells, slice.layout.kv_type);
        let place = |first: usize, count: usize| {
            let offset = slice.place(index).kv_offset + first * cell.head_bytes();
            KvPlace {
                layer: slice.attention_layer(index),
                heads: Some(CellHeads { offset, count, key_dim, value_dim }),
            }
        };
        let group = own.heads.len() / own.attended.len();
        let output_dim = config.mla.map_or(config.head_dim, |shape| shape.kv_rank);
        loader.attends(HeadShape { key_dim, value_dim, output_dim, group, kv_type });
        let sinks = config.sinks.then(|| {
            let all = loader.values(&format!("{name}.sinks"), &[config.heads])?;
            loader.constant(&all[own.heads.clone()])
        });
        let AttentionConfig { scale, window, skipped_keys, soft_cap, bidirectional, .. } = *config;
        let attended = place(own.attended.start - own.kv_heads.start, own.attended.len() / slice.kv_heads.len());
        let sinks = sinks.transpose()?;
        let settings =
            Attention { place: attended, group, scale, window, skipped_keys, soft_cap, sinks, bidirectional };
        Ok(Self { heads, stored: place(0, cell.kv_heads), settings, columns })
    }

    /// Stores the rows' keys and values, and returns their queries.
    pub fn store(&self, pass: &mut ForwardPass, normed: View, positions: Option<RowPositions>) -> Result<View> {
        let rotary = positions.map(|positions| positions.rotary);
        let queries = match &self.heads {
            AttentionHeads::Gqa(heads) => heads.store(pass, normed, self.stored, rotary)?,
            AttentionHeads::Mla(heads) => heads.store(pass, normed, self.stored, rotary)?,
        };
        if let Some(scales) = positions.and_then(|positions| positions.query_scales) {
            pass.backend.scale_rows(scales, queries)?;
        }
        Ok(queries)
    }

    pub fn attend(&self, pass: &mut ForwardPass, queries: View, output: View) -> Result<()> {
        match &self.heads {
            AttentionHeads::Gqa(heads) => heads.attend(pass, queries, &self.settings, output),
            AttentionHeads::Mla(heads) => heads.attend(pass, queries, &self.settings, output),
        }
    }
}
