//! Implements DeepSeek-V4's attention: a window of tokens, and entries that each stand for several earlier ones.
//!
//! A rank attends with whole groups of heads, so only the narrow outputs of the groups' projections are gathered. Every
//! rank makes the same keys and entries, and the same choice among them.

use std::ops::Range;

use baton_kernels::{
    Attention, CellHeads, ChosenKeys, Compression, Entries, HeadShape, KeyIndex, KvPlace, MatrixId, Norm, Rotary,
    Sparsity, TailPlace, View,
};

use super::ForwardPass;
use super::rotary::RowPositions;
use crate::config::{AttentionConfig, CompressedShape, EntryIndex, EntryPlace, EntryShape, NormStyle};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::{share, share_or_team};
use crate::{Result, Slice, ensure};

/// The names of attention's own compressor and of its index's, in the order of [`AttentionConfig::entry_shapes`].
const COMPRESSORS: [&str; 2] = ["compressor", "indexer.compressor"];

fn one_key(layer: usize, offset: usize, key_dim: usize) -> KvPlace {
    KvPlace { layer, heads: Some(CellHeads { offset, count: 1, key_dim, value_dim: 0 }) }
}

/// It is a head's last dimensions that rotate.
fn at_end(rotary: Rotary, dim: usize) -> Rotary {
    Rotary { start: dim - rotary.table.columns, ..rotary }
}

struct Compressor {
    /// These columns of the block's first projection are its tails.
    columns: Range<usize>,
    settings: Compression,
    norm: Norm,
    place: KvPlace,
    entries: ScratchBuffer,
}

impl Compressor {
    /// `layer` gives the back end's number for the layer's slot in a group.
    fn load(
        loader: &mut WeightLoader,
        name: &str,
        (shape, place): (EntryShape, EntryPlace),
        style: NormStyle,
        columns: Range<usize>,
        layer: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let EntryShape { ratio, dim, halves } = shape;
        let bias = loader.values(&format!("{name}.ape"), &[ratio, halves * dim])?;
        let position_bias = loader.constant(&bias)?.reshape(ratio, halves * dim);
        let tails = TailPlace { layer: layer(place.tail_group), column: place.tail_column };
        Ok(Self {
            columns,
            settings: Compression { tails, ratio, overlaps: halves > 1, position_bias },
            norm: loader.norm(&format!("{name}.norm"), dim, style)?,
            place: one_key(layer(0), place.offset, dim),
            entries: loader.buffer(ScratchSlot::Projected, dim),
        })
    }

    /// Stores the entries that end with some of the rows.
    fn run(&self, pass: &mut ForwardPass, projected: View, entry_start: Rotary) -> Result<()> {
        let entries = pass.view(self.entries, projected.rows);
        pass.backend.compress(projected.columns(self.columns.clone()), &self.settings, entries)?;
        pass.backend.norm(entries, &self.norm, entries)?;
        pass.backend.rotate(entries, entries.columns, at_end(entry_start, entries.columns))?;
        Ok(pass.backend.store_entries(entries, self.place, self.settings.ratio)?)
    }
}

struct EntryChooser {
    shape: EntryIndex,
    query: Linear,
    queries: ScratchBuffer,
    chosen: ScratchBuffer,
}

impl EntryChooser {
    /// transformers also multiplies all scores by one positive number, which changes no choice.
    fn run(&self, pass: &mut ForwardPass, keys: &Compressor, [input, weights]: [View; 2], at: Rotary) -> Result<View> {
        let EntryIndex { dim, top, .. } = self.shape;
        let queries = pass.project_into(input, &self.query, self.queries)?;
        pass.backend.rotate(queries, dim, at_end(at, dim))?;
        let chosen = ChosenKeys {
            sparsity: Sparsity { block: 1, top, pooled: false },
            blocks: pass.view(self.chosen, input.rows),
        };
        let (place, ratio) = (keys.place, Some(keys.settings.ratio));
        pass.backend
            .choose_keys(queries, &KeyIndex { place, weights: Some(weights), local_blocks: 0, chosen, ratio })?;
        Ok(chosen.blocks)
    }
}

pub struct CompressedAttention {
    /// This gives the compressed query, the key, each compressor's tails, and the weights of the index's heads.
    first: Linear,
    compressed_query_norm: Norm,
    query: Linear,
    query_norm: Norm,
    key_norm: Norm,
    compressors: Vec<Compressor>,
    chooser: Option<EntryChooser>,
    settings: Attention,
    /// Each of the rank's groups has a matrix.
    groups: Vec<MatrixId>,
    /// This lists each rank's columns of the output.
    pub columns: Vec<Range<usize>>,
    projected: ScratchBuffer,
    queries: ScratchBuffer,
    attended: ScratchBuffer,
}

impl CompressedAttention {
    /// Loads the attention of layer `index`, whose tensors' names begin with `name`.
    pub fn load(
        loader: &mut WeightLoader,
        name: &str,
        (config, shape): (&AttentionConfig, CompressedShape),
        style: NormStyle,
        slice: &Slice,
        index: usize,
    ) -> Result<Self> {
        let CompressedShape { query_rank, output_groups, output_rank, .. } = shape;
        let (dim, ranks, group_heads) = (config.head_dim, loader.shard.ranks, config.heads / output_groups);
        ensure!(ranks <= config.outputs(), Unsupported, "--tp {ranks} is more than the outputs of {name}.wo_a");
        // Ranks that share a group all attend with its heads, and share out its outputs.
        let columns = Vec::from_iter((0..ranks).map(|rank| {
            let (groups, member, team) = share_or_team(output_groups, rank, ranks);
            let (first, own) = (groups.start * output_rank, share(groups.len() * output_rank, member, team));
            first + own.start..first + own.end
        }));
        let (own, own_groups) = (&columns[loader.shard.rank], share_or_team(output_groups, loader.shard.rank, ranks).0);
        let heads = own_groups.start * group_heads..own_groups.end * group_heads;
        let groups = own_groups.map(|group| {
            let take = own.start.max(group * output_rank)..own.end.min((group + 1) * output_rank);
            let part = ProjectionPart { name: format!("{name}.wo_a"), outputs: config.outputs(), take };
            loader.matrix(&[part], group_heads * dim, loader.storage)
        });
        let groups = groups.collect::<Result<_>>()?;

        let part = |projection: &str, outputs| ProjectionPart::whole(format!("{name}.{projection}"), outputs);
        let (mut parts, mut compressors) = (vec![part("wq_a", query_rank), part("wkv", dim)], Vec::new());
        let entries = config.entry_shapes().into_iter().zip(slice.cache.entries.get(index).into_iter().flatten());
        for ((shape, &place), own_name) in entries.zip(COMPRESSORS) {
            let (start, width) = (parts.iter().map(|part| part.outputs).sum::<usize>(), shape.tail_columns());
            parts.extend(["wkv", "wgate"].map(|projection| part(&format!("{own_name}.{projection}"), width / 2)));
            let (name, layer) = (format!("{name}.{own_name}"), |group| slice.layer_in(group, index));
            compressors.push(Compressor::load(loader, &name, (shape, place), style, start..start + width, layer)?);
        }
        let mut chooser = None;
        if let Some(shape @ EntryIndex { heads, dim, top }) = shape.index {
            parts.push(part("indexer.weights_proj", heads));
            chooser = Some(EntryChooser {
                shape,
                query: loader.linear(&[part("indexer.wq_b", heads * dim)], query_rank, false)?,
                queries: loader.buffer(ScratchSlot::Mixed, heads * dim).bf16(),
                chosen: loader.buffer(ScratchSlot::Chosen, top),
            });
        }
        let first = loader.linear(&parts, config.inputs, false)?;
        let query = ProjectionPart::heads(format!("{name}.wq_b"), config.heads, &heads, dim);

        let (group, kv_type) = (heads.len(), slice.layout.kv_type);
        loader.attends(HeadShape { key_dim: dim, value_dim: 0, output_dim: dim, group, kv_type });
        let sinks = loader.values(&format!("{name}.attn_sink"), &[config.heads])?;
        let place = one_key(slice.attention_layer(index), slice.place(index).kv_offset, dim);
        let (window, sinks) = (config.window, Some(loader.constant(&sinks[heads])?));
        // transformers saves the key's norm under the name of the compressors' norms.
        let key_norm = if loader.find(&format!("{name}.norm.weight")).is_some() { "norm" } else { "kv_norm" };
        Ok(Self {
            first,
            compressed_query_norm: loader.norm(&format!("{name}.q_norm"), query_rank, style)?,
            query: loader.linear(&[query], query_rank, false)?,
            query_norm: loader.unweighted_norm(dim, style)?,
            key_norm: loader.norm(&format!("{name}.{key_norm}"), dim, style)?,
            compressors,
            chooser,
            settings: Attention { window, sinks, ..Attention::new(place, group, config.scale) },
            groups,
            columns,
            projected: loader.buffer(ScratchSlot::Small, first.outputs),
            queries: loader.buffer(ScratchSlot::Wide, group * dim).bf16(),
            attended: loader.buffer(ScratchSlot::Mixed, group * dim).bf16(),
        })
    }

    /// Stores what later tokens need of the rows, and writes this rank's columns of `output`.
    pub fn run(
        &self,
        pass: &mut ForwardPass,
        input: View,
        positions: Option<RowPositions>,
        output: View,
    ) -> Result<()> {
        let RowPositions { rotary, backward, entry_start, .. } = positions.expect("these layers always rotate");
        let (rank, dim) = (self.compressed_query_norm.width, self.key_norm.width);
        let projected = pass.project_into(input, &self.first, self.projected)?;
        let [compressed, keys] = [0..rank, rank..rank + dim].map(|columns| projected.columns(columns));
        pass.backend.norm(compressed, &self.compressed_query_norm, compressed)?;
        pass.backend.norm(keys, &self.key_norm, keys)?;
        let queries = pass.project_into(compressed, &self.query, self.queries)?;
        pass.backend.norm(queries, &self.query_norm, queries)?;
        pass.backend.rotate_and_store(self.settings.place, Some(at_end(rotary, dim)), queries, keys, None)?;

        for compressor in &self.compressors {
            compressor.run(pass, projected, entry_start.expect("a layer with entries has their positions"))?;
        }
        let chosen = self.chooser.as_ref().zip(self.compressors.last()).map(|(chooser, keys)| {
            chooser.run(pass, keys, [compressed, projected.columns(keys.columns.end..projected.columns)], rotary)
        });
        let chosen = chosen.transpose()?;
        let entries = self.compressors.first().map(|it| Entries { place: it.place, ratio: it.settings.ratio, chosen });
        let attended = pass.view(self.attended, input.rows);
        pass.backend.attend(queries, &Attention { entries, ..self.settings }, attended)?;
        // Keys are also the values, so the outputs are rotated. Turning them back leaves only relative positions.
        pass.backend.rotate(attended, dim, at_end(backward.expect("these layers turn their outputs back"), dim))?;

        let own = output.columns(self.columns[pass.links.shard.rank].clone());
        let shape = [own.columns, attended.columns].map(|columns| columns / self.groups.len());
        Ok(pass.backend.head_matmul(attended, &self.groups, shape, own)?)
    }
}
