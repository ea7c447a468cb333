//! Runs a text encoder. Each chunk of a step is a whole prompt, whose tokens all attend to each other without pages.

use std::ops::Range;

use baton_kernels::{HeadShape, Norm, RowToken, View};
use baton_protocol::{Chunk, Step};

use super::mlp::Mlp;
use super::{ClassifierHead, ForwardPass, TokenEmbedding, WriteMode};
use crate::Result;
use crate::config::{DecoderConfig, ModelConfig, TextEncoderConfig};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::outputs::{WantedOutputs, with_rows};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::share;

/// Published checkpoints keep the encoder under one of these prefixes.
const PREFIXES: [&str; 3] = ["", "bert.", "roberta."];

/// The blocks of an encoder that this stage holds.
pub struct TextEncoder {
    config: TextEncoderConfig,
    /// Only the first stage has the embeddings.
    embeddings: Option<InputEmbeddings>,
    layers: Vec<PostNormLayer>,
    /// Only the last stage of a classifier has the head.
    head: Option<ClassifierHead>,
    own_heads: usize,
    head_columns: Vec<Range<usize>>,
    residual: ScratchBuffer,
    narrowed: ScratchBuffer,
    projected: ScratchBuffer,
    attended: ScratchBuffer,
}

struct InputEmbeddings {
    words: TokenEmbedding,
    token_types: View,
    positions: View,
    norm: Norm,
    gathered: ScratchBuffer,
}

/// A layer that normalizes the residual stream itself, after each block has added to it.
struct PostNormLayer {
    qkv: Linear,
    output: Linear,
    after_attention: Norm,
    mlp: Mlp,
    after_mlp: Norm,
}

impl TextEncoder {
    pub fn load(
        loader: &mut WeightLoader,
        model: &ModelConfig,
        config: TextEncoderConfig,
        layers: Range<usize>,
    ) -> Result<Self> {
        let (sizes, shard) = (&model.decoder, loader.shard);
        let prefix = loader.prefix_of("embeddings.word_embeddings.weight", &PREFIXES);
        let embeddings = shard.is_first_stage().then(|| InputEmbeddings::load(loader, prefix, sizes, &config));
        let embeddings = embeddings.transpose()?;
        let layer_name = |index: usize| format!("{prefix}encoder.layer.{index}.");
        let loaded = layers.clone().map(|index| PostNormLayer::load(loader, &layer_name(index), sizes, &config));
        let loaded = loaded.collect::<Result<_>>()?;
        let head = model.classifier.as_ref().filter(|_| shard.is_last_stage()).map(|classifier| {
            let names = config.head_names.map(|name| name.replace("{}", prefix));
            ClassifierHead::of_encoder(loader, names, sizes.hidden, classifier.labels.len())
        });
        let head = head.transpose()?;

        let mut own_names: Vec<_> = layers.chain([sizes.layers.len()]).map(layer_name).collect();
        own_names.extend(shard.is_first_stage().then(|| format!("{prefix}embeddings.")));
        // Old checkpoints store the default positions and token types, as tensors whose names end like this.
        loader.refuse_unused(|name| !name.ends_with("_ids") && own_names.iter().any(|own| name.starts_with(own)))?;

        let (own_heads, head_dim) = (shard.share(config.heads).len(), sizes.hidden / config.heads);
        loader.attends(HeadShape::of_encoder(head_dim));
        let heads_of = |rank| share(config.heads, rank, shard.ranks);
        Ok(Self {
            config,
            embeddings,
            layers: loaded,
            head,
            own_heads,
            head_columns: (0..shard.ranks).map(heads_of).map(|it| it.start * head_dim..it.end * head_dim).collect(),
            residual: loader.buffer(ScratchSlot::Residual, sizes.hidden),
            narrowed: loader.buffer(ScratchSlot::Narrowed, sizes.hidden),
            projected: loader.buffer(ScratchSlot::Projected, 3 * own_heads * head_dim).bf16(),
            attended: loader.buffer(ScratchSlot::Activated, sizes.hidden).bf16(),
        })
    }

    pub fn run(&self, pass: &mut ForwardPass, step: &Step, tokens: &[RowToken], wanted: &WantedOutputs) -> Result<()> {
        let residual = pass.view(self.residual, tokens.len());
        match &self.embeddings {
            Some(embeddings) => embeddings.run(pass, step, tokens, &self.config, residual)?,
            None => pass.links.receive(pass.backend, residual)?,
        }
        for layer in &self.layers {
            pass.note_progress();
            self.attend(pass, step, layer, residual)?;
            pass.backend.norm(residual, &layer.after_attention, residual)?;
            layer.mlp.run(pass, residual, WriteMode::Add(1.0), residual)?;
            pass.backend.norm(residual, &layer.after_mlp, residual)?;
        }
        if !pass.links.shard.is_last_stage() {
            return pass.links.send(pass.backend, residual);
        }
        if wanted.rows.is_empty() {
            return Ok(());
        }
        let states = pass.view(self.narrowed, wanted.rows.len());
        pass.backend.gather(residual, &wanted.rows, states)?;
        let outputs = self.head.as_ref().map_or(Ok(states), |head| head.run(pass, states))?;
        let specs: Vec<_> = wanted.by_row.iter().map(|output| (output.row, output.spec)).collect();
        Ok(pass.backend.compute_outputs(None, outputs, &specs)?)
    }

    fn attend(&self, pass: &mut ForwardPass, step: &Step, layer: &PostNormLayer, residual: View) -> Result<()> {
        let projected = pass.project_into(residual, &layer.qkv, self.projected)?;
        let attended = pass.view(self.attended, residual.rows);
        let own = attended.columns(self.head_columns[pass.links.shard.rank].clone());
        let qkv = [0, 1, 2].map(|index| projected.head(index, 3, own.columns));
        let scale = ((own.columns / self.own_heads) as f32).powf(-0.5);
        for (chunk, first_row) in with_rows(step) {
            let of_prompt = |view: View| view.rows(first_row..first_row + chunk.tokens.len());
            pass.backend.attend_all(qkv.map(of_prompt), self.own_heads, scale, of_prompt(own))?;
        }
        pass.links.all_gather(pass.backend, attended, &self.head_columns)?;
        pass.project_shared(attended, &layer.output, WriteMode::Add(1.0), residual)
    }
}

impl InputEmbeddings {
    fn load(
        loader: &mut WeightLoader,
        prefix: &str,
        sizes: &DecoderConfig,
        config: &TextEncoderConfig,
    ) -> Result<Self> {
        let mut table = |name: &str, rows: usize| -> Result<View> {
            let values = loader.values(&format!("{prefix}embeddings.{name}.weight"), &[rows, sizes.hidden])?;
            Ok(loader.constant(&values)?.reshape(rows, sizes.hidden))
        };
        Ok(Self {
            token_types: table("token_type_embeddings", config.token_types)?,
            positions: table("position_embeddings", config.positions)?,
            words: TokenEmbedding::load_named(loader, sizes, format!("{prefix}embeddings.word_embeddings"))?,
            norm: layer_norm(loader, &format!("{prefix}embeddings."), sizes)?,
            gathered: loader.buffer(ScratchSlot::Delta, sizes.hidden),
        })
    }

    fn run(
        &self,
        pass: &mut ForwardPass,
        step: &Step,
        tokens: &[RowToken],
        config: &TextEncoderConfig,
        residual: View,
    ) -> Result<()> {
        self.words.run(pass, tokens, residual)?;
        let types: Vec<_> = step.chunks.iter().flat_map(|chunk| token_types(chunk, config)).collect();
        let positions: Vec<_> = step.chunks.iter().flat_map(|chunk| positions(chunk, config)).collect();
        let gathered = pass.view(self.gathered, residual.rows);
        for (table, rows) in [(self.token_types, types), (self.positions, positions)] {
            pass.backend.gather(table, &rows, gathered)?;
            pass.backend.add(gathered, 1.0, residual)?;
        }
        Ok(pass.backend.norm(residual, &self.norm, residual)?)
    }
}

/// A model with a single type gives it to both texts of a pair.
fn token_types(chunk: &Chunk, config: &TextEncoderConfig) -> impl Iterator<Item = u32> {
    let second = chunk.second_segment.filter(|_| config.token_types > 1).unwrap_or(u32::MAX);
    (0..chunk.tokens.len() as u32).map(move |position| u32::from(position >= second))
}

fn positions(chunk: &Chunk, config: &TextEncoderConfig) -> impl Iterator<Item = u32> {
    let (padding, mut next) = (config.padding, config.first_position());
    chunk.tokens.iter().map(move |&id| {
        if Some(id) == padding {
            return id;
        }
        next += 1;
        next - 1
    })
}

impl PostNormLayer {
    /// `name` ends with a dot.
    fn load(loader: &mut WeightLoader, name: &str, sizes: &DecoderConfig, config: &TextEncoderConfig) -> Result<Self> {
        let (hidden, heads) = (sizes.hidden, config.heads);
        let own_heads = loader.shard.share(heads);
        let qkv = ["query", "key", "value"].map(|part| {
            ProjectionPart::heads(format!("{name}attention.self.{part}"), heads, &own_heads, hidden / heads)
        });
        let mlp_names = ["intermediate", "output"].map(|part| format!("{name}{part}.dense"));
        Ok(Self {
            qkv: loader.linear(&qkv, hidden, true)?,
            output: loader.shared_linear(format!("{name}attention.output.dense"), hidden, hidden, true)?,
            after_attention: layer_norm(loader, &format!("{name}attention.output."), sizes)?,
            mlp: Mlp::plain(loader, mlp_names, [hidden, config.intermediate, hidden], config.activation, true)?,
            after_mlp: layer_norm(loader, &format!("{name}output."), sizes)?,
        })
    }
}

/// Checkpoints that came from TensorFlow call the weight gamma, and the bias beta.
fn layer_norm(loader: &mut WeightLoader, parent: &str, sizes: &DecoderConfig) -> Result<Norm> {
    let (name, width) = (format!("{parent}LayerNorm"), sizes.hidden);
    if loader.find(&format!("{name}.gamma")).is_none() {
        return loader.norm(&name, width, sizes.norm);
    }
    let [weight, bias] = ["gamma", "beta"].map(|part| loader.values(&format!("{name}.{part}"), &[width]));
    Ok(Norm { bias: Some(loader.constant(&bias?)?), ..loader.norm_of(weight?, width, sizes.norm)? })
}
