//! Looks up each token's n-grams, gates what it finds into every residual stream, and adds a convolution of that.
//!
//! A rank holds the tables of some heads. The convolution's channels are cut as the KV heads are, since they have a state.

use std::ops::Range;

use baton_kernels::{Convolution, ConvolutionInputs, NgramHead, NgramTables, Norm, StatePlace, StreamWork, View};

use super::convolution::taps_of;
use super::mixer::{head_shares, state_place};
use super::{ForwardPass, WriteMode, load_input_norm};
use crate::config::{DecoderConfig, MixerConfig, NgramConfig};
use crate::loader::{Linear, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::share;
use crate::{Error, Result, Slice, ensure};

pub struct NgramBlock {
    tables: OwnTables,
    key: Linear,
    value: Linear,
    key_norm: Norm,
    query_norm: Norm,
    convolution_norm: Norm,
    convolution: Convolution,
    /// This rank convolves these channels, and each rank gives its share of the result.
    channels: Range<usize>,
    shares: Vec<Range<usize>>,
    keys: ScratchBuffer,
    values: ScratchBuffer,
    queries: ScratchBuffer,
    gated: ScratchBuffer,
}

/// The tables of this rank's heads.
struct OwnTables {
    state: StatePlace,
    multipliers: Vec<u64>,
    boundary: u32,
    heads: Vec<NgramHead>,
    scale: f32,
    /// This lists each rank's columns of what is found.
    shares: Vec<Range<usize>>,
    found: ScratchBuffer,
}

impl NgramBlock {
    /// Returns `None` if layer `index`, whose tensors' names begin with `layer`, has no tables.
    pub fn load(
        loader: &mut WeightLoader,
        layer: &str,
        model: &DecoderConfig,
        slice: &Slice,
        index: usize,
    ) -> Result<Option<Self>> {
        let (Some(config), Some(MixerConfig::Recurrence(mixer))) = (model.ngrams_of(index), &model.layers[index].mixer)
        else {
            return Ok(None);
        };
        let (name, width) = (format!("{layer}.ple"), model.residual_width());
        let (head_channels, span) = (width / slice.cells, config.span());
        let channels = slice.kv_heads.start * head_channels..slice.kv_heads.end * head_channels;
        let state = state_place(slice, index).after(mixer.head_floats(model.hidden, slice.cells));
        let tokens_state = state.after((span - 1) * head_channels);

        // Taps of zero between the stored ones make a dilated convolution a plain one.
        let stored = loader.values(&format!("{name}.conv1d.weight"), &[width, 1, config.taps])?;
        let mut dilated = vec![0.0; width * span];
        for (dilated, stored) in dilated.chunks_mut(span).zip(stored.chunks(config.taps)) {
            dilated.iter_mut().step_by(config.longest).zip(stored).for_each(|(tap, stored)| *tap = *stored);
        }
        let norms =
            ["key", "query", "conv"].map(|it| load_input_norm(loader, &format!("{name}.norm_{it}"), model, model.norm));
        let [key_norm, query_norm, convolution_norm] = norms;
        Ok(Some(Self {
            tables: OwnTables::load(loader, &format!("{name}.ple_embedding"), config, tokens_state)?,
            key: loader.shared_linear(format!("{name}.key_proj"), config.width, width, false)?,
            value: loader.shared_linear(format!("{name}.value_proj"), config.width, model.hidden, false)?,
            key_norm: key_norm?,
            query_norm: query_norm?,
            convolution_norm: convolution_norm?,
            convolution: taps_of(loader, &dilated, span, &Vec::from_iter(channels.clone()), state)?,
            channels,
            shares: head_shares(loader.shard, model, slice, width)?,
            keys: loader.buffer(ScratchSlot::Projected, width).bf16(),
            values: loader.buffer(ScratchSlot::Small, model.hidden).bf16(),
            queries: loader.buffer(ScratchSlot::NormedStreams, width).bf16(),
            gated: loader.buffer(ScratchSlot::StreamGates, width),
        }))
    }

    /// Adds to the streams, and saves the states that the step asks for.
    pub fn run(&self, pass: &mut ForwardPass, streams: View) -> Result<()> {
        let found = self.tables.look_up(pass, streams.rows)?;
        let [keys, value, gated] = [self.keys, self.values, self.gated].map(|buffer| pass.view(buffer, streams.rows));
        pass.project_shared(found, &self.key, WriteMode::Replace, keys)?;
        pass.project_shared(found, &self.value, WriteMode::Replace, value)?;
        pass.backend.norm(keys, &self.key_norm, keys)?;
        let queries = pass.norm(streams, &self.query_norm, self.queries)?;
        pass.backend.mix_streams(&StreamWork::Gate { queries, keys, value, output: gated })?;
        pass.backend.add(gated, 1.0, streams)?;

        let (normed, convolved) = (pass.norm(gated, &self.convolution_norm, self.keys)?, queries);
        let [normed, own] = [normed, convolved].map(|view| view.columns(self.channels.clone()));
        pass.backend.convolve(ConvolutionInputs::Activated(normed), &self.convolution, own)?;
        pass.links.all_gather(pass.backend, convolved, &self.shares)?;
        Ok(pass.backend.add(convolved, 1.0, streams)?)
    }
}

impl OwnTables {
    fn load(loader: &mut WeightLoader, name: &str, config: &NgramConfig, state: StatePlace) -> Result<Self> {
        let (count, ranks) = (config.heads(), loader.shard.ranks);
        ensure!(ranks <= count, Unsupported, "--tp {ranks} is more than the model's {count} heads of n-grams");
        let mut numbers = |tensor: &str, count: usize| -> Result<Vec<u64>> {
            let tensor = format!("{name}.{tensor}");
            let numbers: Result<Vec<_>, _> =
                loader.integers(&tensor, &[count])?.into_iter().map(u64::try_from).collect();
            numbers.map_err(|_| Error::Malformed(format!("tensor {tensor} has a negative number")))
        };
        let multipliers = numbers("layer_multipliers", config.longest)?;
        let (firsts, sizes) = (numbers("ngram_heads_offsets", count)?, numbers("ngram_heads_vocab_sizes", count)?);

        // All heads' rows lie end to end in one table, which is published in pieces.
        let (table, width) = (format!("{name}.ngram_embedding"), config.width / count);
        let pieces = (0..).map(|piece| format!("{table}.shard_{piece}.weight"));
        let mut pieces = Vec::from_iter(pieces.take_while(|piece| loader.find(piece).is_some()));
        if pieces.is_empty() {
            pieces.push(format!("{table}.weight"));
        }
        let mut heads = Vec::new();
        for head in loader.shard.share(count) {
            let rows = firsts[head] as usize..(firsts[head] + sizes[head]) as usize;
            heads.push(NgramHead {
                table: loader.table(&pieces, rows, width)?,
                tokens: 2 + head / config.heads_per_length,
            });
        }
        let scale = format!("{table}.weight_scale");
        let scale = loader.find(&scale).map(|tensor| loader.values(&scale, tensor.shape())).transpose()?;
        let scale = scale.unwrap_or(vec![1.0]);
        ensure!(scale.len() == 1, Unsupported, "tensor {table}.weight_scale is more than one number");
        pieces.iter().for_each(|piece| loader.skip(piece));
        let columns = |heads: Range<usize>| heads.start * width..heads.end * width;
        Ok(Self {
            state,
            multipliers,
            boundary: config.boundary,
            heads,
            scale: scale[0],
            shares: (0..ranks).map(|rank| columns(share(count, rank, ranks))).collect(),
            found: loader.buffer(ScratchSlot::Activated, config.width).bf16(),
        })
    }

    /// Returns what all ranks' heads find for the rows.
    fn look_up(&self, pass: &mut ForwardPass, rows: usize) -> Result<View> {
        let &Self { state, ref multipliers, boundary, ref heads, scale, .. } = self;
        let found = pass.view(self.found, rows);
        let own = found.columns(self.shares[pass.links.shard.rank].clone());
        pass.backend.embed_ngrams(&NgramTables { state, multipliers, boundary, heads, scale }, &pass.tokens, own)?;
        pass.links.all_gather(pass.backend, found, &self.shares)?;
        Ok(found)
    }
}
