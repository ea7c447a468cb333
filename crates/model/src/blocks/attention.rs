//! Runs one layer's attention, of either kind, on the heads and the part of the pages that this rank has.

use std::ops::Range;

use baton_kernels::{Attention, CellHeads, ChosenKeys, HeadShape, KvPlace, Sparsity, View};
use baton_kv::PageLayout;

use super::ForwardPass;
use super::gqa::GqaAttention;
use super::index::Indexer;
use super::mla::MlaAttention;
use super::rotary::RowPositions;
use crate::config::{AttentionConfig, NormStyle};
use crate::loader::WeightLoader;
use crate::scratch::{ScratchBuffer, ScratchSlot};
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
    indexer: Option<Indexer>,
    /// Sparse attention finds its keys here, where this layer's index or an earlier one's has put them.
    chosen: Option<(Sparsity, ScratchBuffer)>,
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
        let place = |first_byte: usize, count, key_dim, value_dim| {
            let offset = slice.place(index).kv_offset + first_byte;
            KvPlace {
                layer: slice.attention_layer(index),
                heads: Some(CellHeads { offset, count, key_dim, value_dim }),
            }
        };
        let index_dim = config.index.map_or(0, |index| index.stored_heads().1);
        let index_bytes = PageLayout { key_dim: index_dim, value_dim: 0, ..cell }.head_bytes();
        let index_places = [0, index_bytes].map(|before| place(cell.page_bytes() + before, 1, index_dim, 0));
        let indexer = Indexer::load(loader, name, config, style, &own, index_places)?;
        let sparsity = config.index.map(|index| index.sparsity);
        let chosen = sparsity.map(|it| (it, loader.buffer(ScratchSlot::Chosen, own.attended.len() * it.top)));
        let group = own.heads.len() / own.attended.len();
        let output_dim = config.mla.map_or(config.head_dim, |shape| shape.kv_rank);
        loader.attends(HeadShape { key_dim, value_dim, output_dim, group, kv_type });
        let sinks = config.sinks.then(|| {
            let all = loader.values(&format!("{name}.sinks"), &[config.heads])?;
            loader.constant(&all[own.heads.clone()])
        });
        let AttentionConfig { scale, window, skipped_keys, soft_cap, growth_start, bidirectional, .. } = *config;
        let (first, count) = (own.attended.start - own.kv_heads.start, own.attended.len() / slice.kv_heads.len());
        let plain = Attention::new(place(first * cell.head_bytes(), count, key_dim, value_dim), group, scale);
        let settings = Attention {
            window,
            skipped_keys,
            soft_cap,
            growth_start,
            sinks: sinks.transpose()?,
            bidirectional,
            ..plain
        };
        Ok(Self { heads, stored: place(0, cell.kv_heads, key_dim, value_dim), settings, indexer, chosen, columns })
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
        if let Some((indexer, chosen)) = self.indexer.as_ref().zip(self.chosen_keys(pass, normed.rows)) {
            let compressed = match &self.heads {
                AttentionHeads::Gqa(_) => None,
                AttentionHeads::Mla(heads) => heads.compressed_queries(pass, normed.rows),
            };
            indexer.choose(pass, [normed, compressed.unwrap_or(normed)], positions, chosen)?;
        }
        Ok(queries)
    }

    fn chosen_keys(&self, pass: &ForwardPass, rows: usize) -> Option<ChosenKeys> {
        self.chosen.map(|(sparsity, buffer)| ChosenKeys { sparsity, blocks: pass.view(buffer, rows) })
    }

    pub fn attend(&self, pass: &mut ForwardPass, queries: View, output: View) -> Result<()> {
        let settings = Attention { chosen: self.chosen_keys(pass, queries.rows), ..self.settings };
        match &self.heads {
            AttentionHeads::Gqa(heads) => heads.attend(pass, queries, &settings, output),
            AttentionHeads::Mla(heads) => heads.attend(pass, queries, &settings, output),
        }
    }
}
