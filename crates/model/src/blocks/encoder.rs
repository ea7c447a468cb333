//! Runs a vision encoder, and projects its output into the decoder's residual stream.

use std::ops::Range;

use baton_kernels::{HeadShape, Norm, View};
use baton_protocol::TileSlice;

use super::mlp::Mlp;
use super::{ForwardPass, WriteMode};
use crate::config::{EncoderKind, VisionConfig};
use crate::ensure;
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};
use crate::shard::share;
use crate::{Error, Result};

/// Published checkpoints keep the vision encoder under one of these prefixes.
const ENCODER_PREFIXES: [&str; 5] = [
    "model.vision_model.",
    "vision_tower.vision_model.",
    "model.vision_tower.vision_model.",
    "vision_tower.",
    "model.vision_tower.",
];

pub struct VisionEncoder {
    patch_embedding: Linear,
    /// The position embeddings have a row for each patch, after the class token's if there is one.
    positions: View,
    layers: Vec<EncoderLayer>,
    own_heads: usize,
    head_columns: Vec<Range<usize>>,
    ends: EncoderEnds,
    /// A tile becomes this many tokens.
    tokens: usize,
    patches: ScratchBuffer,
    residual: ScratchBuffer,
    normed: ScratchBuffer,
    projected: ScratchBuffer,
    attended: ScratchBuffer,
    output: ScratchBuffer,
    /// The tile under way has been through this many half layers.
    halves_done: Option<usize>,
}

struct EncoderLayer {
    before_attention: Norm,
    qkv: Linear,
    output: Linear,
    before_mlp: Norm,
    mlp: Mlp,
}

/// The blocks before and after the encoder's layers.
enum EncoderEnds {
    Clip {
        first_norm: Norm,
        projector: Mlp,
    },
    /// `order` lists the patches square by square.
    Siglip {
        last_norm: Norm,
        order: Vec<u32>,
        projection: Linear,
    },
}

impl VisionEncoder {
    pub fn load(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<Self> {
        let VisionConfig { hidden, heads, ref processor, .. } = *vision;
        let ranks = loader.shard.ranks;
        ensure!(ranks <= heads, Unsupported, "--tp {ranks} is more than the vision encoder's {heads} attention heads");
        let prefix = loader.prefix_of("embeddings.patch_embedding.weight", &ENCODER_PREFIXES);
        let is_clip = matches!(vision.encoder, EncoderKind::Clip { .. });
        let rows = processor.patches_per_side().pow(2) + usize::from(is_clip);
        loader.rows = rows;

        let mut positions = loader.values(&format!("{prefix}embeddings.position_embedding.weight"), &[rows, hidden])?;
        if is_clip {
            let class = loader.values(&format!("{prefix}embeddings.class_embedding"), &[hidden])?;
            positions.iter_mut().zip(class).for_each(|(position, class)| *position += class);
        }
        let (embedding, patch_values) = (format!("{prefix}embeddings.patch_embedding"), processor.patch_values());
        let layers = (0..vision.layers)
            .map(|index| EncoderLayer::load(loader, &format!("{prefix}encoder.layers.{index}"), vision));
        let layers = layers.collect::<Result<_>>()?;
        let (own_heads, head_dim) = (loader.shard.share(heads).len(), hidden / heads);
        loader.attends(HeadShape::of_encoder(head_dim));
        let columns_of = |rank| share(heads, rank, ranks).start * head_dim..share(heads, rank, ranks).end * head_dim;
        Ok(Self {
            patch_embedding: loader.shared_linear(embedding, patch_values, hidden, !is_clip)?,
            positions: loader.constant(&positions)?.reshape(rows, hidden),
            layers,
            own_heads,
            head_columns: (0..ranks).map(columns_of).collect(),
            ends: EncoderEnds::load(loader, prefix, vision, text_hidden)?,
            tokens: processor.tokens_per_tile(),
            patches: loader.buffer(ScratchSlot::Projected, patch_values),
            residual: loader.buffer(ScratchSlot::Tile, hidden),
            normed: loader.buffer(ScratchSlot::Normed, hidden).bf16(),
            projected: loader.buffer(ScratchSlot::Projected, 3 * own_heads * head_dim).bf16(),
            attended: loader.buffer(ScratchSlot::Activated, hidden).bf16(),
            output: loader.buffer(ScratchSlot::Delta, text_hidden),
            halves_done: None,
        })
    }

    /// Runs one slice, which overwrites the decoder's buffers. A tile's last slice returns the embeddings of its
    /// tokens, row after row.
    pub fn encode(&mut self, pass: &mut ForwardPass, slice: &TileSlice) -> Result<Option<Vec<f32>>> {
        pass.note_progress();
        let residual = pass.view(self.residual, self.positions.rows);
        if let TileSlice::First(patches) = slice {
            self.embed(pass, patches, residual)?;
            self.halves_done = Some(0);
            return Ok(None);
        }
        let done = self.halves_done.take().ok_or_else(|| Error::BadStep("no tile is being encoded".into()))?;
        let Some(layer) = self.layers.get(done / 2) else { return self.project(pass, residual).map(Some) };
        if done % 2 == 0 {
            self.attend(pass, layer, residual)?;
        } else {
            let normed = pass.norm(residual, &layer.before_mlp, self.normed)?;
            layer.mlp.run(pass, normed, WriteMode::Add(1.0), residual)?;
        }
        self.halves_done = Some(done + 1);
        Ok(None)
    }

    /// Returns all rows but the class token's.
    fn patch_rows(&self, residual: View) -> View {
        residual.rows(usize::from(matches!(self.ends, EncoderEnds::Clip { .. }))..residual.rows)
    }

    fn embed(&self, pass: &mut ForwardPass, patch_values: &[f32], residual: View) -> Result<()> {
        let of_patches = self.patch_rows(residual);
        let patches = pass.view(self.patches, of_patches.rows);
        ensure!(patch_values.len() == patches.len(), BadStep, "a tile has {} values", patches.len());
        pass.backend.write(patch_values, patches)?;
        pass.backend.copy(self.positions, 1.0, residual)?;
        pass.project_shared(patches, &self.patch_embedding, WriteMode::Add(1.0), of_patches)?;
        if let EncoderEnds::Clip { first_norm, .. } = &self.ends {
            pass.backend.norm(residual, first_norm, residual)?;
        }
        Ok(())
    }

    fn project(&self, pass: &mut ForwardPass, residual: View) -> Result<Vec<f32>> {
        let output = pass.view(self.output, self.tokens);
        match &self.ends {
            EncoderEnds::Clip { projector, .. } => {
                projector.run(pass, self.patch_rows(residual), WriteMode::Replace, output)?
            }
            EncoderEnds::Siglip { last_norm, order, projection } => {
                let normed = pass.norm(residual, last_norm, self.normed)?;
                pass.backend.gather(normed, order, residual)?;
                let squares = residual.reshape(self.tokens, residual.len() / self.tokens);
                pass.project_shared(squares, projection, WriteMode::Replace, output)?;
            }
        }
        let mut embeddings = vec![0.0; output.len()];
        pass.backend.fetch(output, &mut embeddings)?;
        Ok(embeddings)
    }

    fn attend(&self, pass: &mut ForwardPass, layer: &EncoderLayer, residual: View) -> Result<()> {
        let normed = pass.norm(residual, &layer.before_attention, self.normed)?;
        let projected = pass.project_into(normed, &layer.qkv, self.projected)?;
        let attended = pass.view(self.attended, residual.rows);
        let own = attended.columns(self.head_columns[pass.links.shard.rank].clone());
        let qkv = [0, 1, 2].map(|index| projected.columns(index * own.columns..(index + 1) * own.columns));
        let scale = ((own.columns / self.own_heads) as f32).powf(-0.5);
        pass.backend.attend_all(qkv, self.own_heads, scale, own)?;
        pass.links.all_gather(pass.backend, attended, &self.head_columns)?;
        pass.project_shared(attended, &layer.output, WriteMode::Add(1.0), residual)
    }
}

impl EncoderLayer {
    fn load(loader: &mut WeightLoader, name: &str, vision: &VisionConfig) -> Result<Self> {
        let VisionConfig { hidden, intermediate, heads, norm, activation, .. } = *vision;
        let own_heads = loader.shard.share(heads);
        let qkv = ["q", "k", "v"].map(|part| {
            ProjectionPart::heads(format!("{name}.self_attn.{part}_proj"), heads, &own_heads, hidden / heads)
        });
        let mlp_names = ["fc1", "fc2"].map(|part| format!("{name}.mlp.{part}"));
        Ok(Self {
            before_attention: loader.norm(&format!("{name}.layer_norm1"), hidden, norm)?,
            qkv: loader.linear(&qkv, hidden, true)?,
            output: loader.shared_linear(format!("{name}.self_attn.out_proj"), hidden, hidden, true)?,
            before_mlp: loader.norm(&format!("{name}.layer_norm2"), hidden, norm)?,
            mlp: Mlp::plain(loader, mlp_names, [hidden, intermediate, hidden], activation, true)?,
        })
    }
}

impl EncoderEnds {
    fn load(loader: &mut WeightLoader, prefix: &str, vision: &VisionConfig, text_hidden: usize) -> Result<Self> {
        let VisionConfig { hidden, norm, ref processor, .. } = *vision;
        if let EncoderKind::Clip { projector_activation, projector_bias } = vision.encoder {
            let projector = loader.prefix_of("multi_modal_projector.linear_1.weight", &["", "model."]);
            let names = [1, 2].map(|index| format!("{projector}multi_modal_projector.linear_{index}"));
            let widths = [hidden, text_hidden, text_hidden];
            return Ok(Self::Clip {
                // The misspelling is the checkpoint's.
                first_norm: loader.norm(&format!("{prefix}pre_layrnorm"), hidden, norm)?,
                projector: Mlp::plain(loader, names, widths, projector_activation, projector_bias)?,
            });
        }
        let (side, merge) = (processor.patches_per_side(), processor.merged_per_side());
        let mut order: Vec<usize> = (0..side * side).collect();
        order.sort_by_key(|patch| (patch / side / merge, patch % side / merge));
        let name = "model.connector.modality_projection.proj".to_owned();
        Ok(Self::Siglip {
            last_norm: loader.norm(&format!("{prefix}post_layernorm"), hidden, norm)?,
            order: order.into_iter().map(|patch| patch as u32).collect(),
            projection: loader.shared_linear(name, hidden * merge * merge, text_hidden, false)?,
        })
    }
}
