//! Loads Qwen's encoders, which take a tile of any shape and merge each square of patches into one token.

use baton_kernels::{Activation, Norm, View};

use super::layer::PreNormLayer;
use super::parts::{EncoderEnds, EncoderParts, PatchRows};
use crate::Result;
use crate::blocks::mlp::Mlp;
use crate::blocks::{ForwardPass, WriteMode};
use crate::config::{EncoderKind, MlpConfig, Projections, VisionConfig};
use crate::loader::{Linear, ProjectionPart, WeightLoader};

/// Published checkpoints keep the encoder under one of these prefixes.
const PREFIXES: [&str; 2] = ["model.visual.", "visual."];

struct QwenEnds {
    patch_embedding: Linear,
    positions: Option<LearnedPositions>,
    merger: PatchMerger,
    tap_mergers: Vec<PatchMerger>,
}

struct PatchMerger {
    /// The norm is over each patch, or over all of a token's patches.
    norm: Norm,
    mlp: Mlp,
}

/// A square of position embeddings, which is stretched over each tile.
struct LearnedPositions {
    side: usize,
    values: Vec<f32>,
}

pub fn load(loader: &mut WeightLoader, vision: &VisionConfig, text_hidden: usize) -> Result<EncoderParts> {
    let prefix = loader.prefix_of("patch_embed.proj.weight", &PREFIXES);
    let (hidden, patches) = (vision.hidden, vision.processor.patches());
    let layers = (0..vision.layers).map(|index| load_layer(loader, &format!("{prefix}blocks.{index}"), vision));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let (positions, [norm, first, last]) = match vision.encoder {
        EncoderKind::Qwen3 { position_side: side } => {
            let values = loader.values(&format!("{prefix}pos_embed.weight"), &[side * side, hidden])?;
            (Some(LearnedPositions { side, values }), ["norm", "linear_fc1", "linear_fc2"])
        }
        _ => (None, ["ln_q", "mlp.0", "mlp.2"]),
    };
    let patch_embedding =
        loader.shared_linear(format!("{prefix}patch_embed.proj"), patches.values(), hidden, positions.is_some())?;

    // The mergers see a row for each token.
    loader.rows /= patches.per_token();
    let merged = hidden * patches.per_token();
    let mut load_merger = |name: &str, norm_width: usize| -> Result<PatchMerger> {
        let names = [first, last].map(|part| format!("{prefix}{name}.{part}"));
        Ok(PatchMerger {
            norm: loader.norm(&format!("{prefix}{name}.{norm}"), norm_width, vision.norm)?,
            mlp: Mlp::plain(loader, names, [merged, merged, text_hidden], Activation::Gelu, true)?,
        })
    };
    let merger = load_merger("merger", hidden)?;
    let tap_mergers = (0..vision.taps.len()).map(|tap| load_merger(&format!("deepstack_merger_list.{tap}"), merged));
    let tap_mergers = tap_mergers.collect::<Result<_>>()?;
    loader.refuse_unused(|name| name.starts_with(prefix))?;
    Ok(EncoderParts::new(QwenEnds { patch_embedding, positions, merger, tap_mergers }, layers))
}

fn load_layer(loader: &mut WeightLoader, layer: &str, vision: &VisionConfig) -> Result<PreNormLayer> {
    let VisionConfig { hidden, intermediate, heads, activation, .. } = *vision;
    let (name, widths) = (|part: &str| format!("{layer}.{part}"), [hidden, intermediate, hidden]);
    let mlp = match vision.encoder {
        EncoderKind::Qwen2 { gated: true } => {
            let config =
                MlpConfig { name: "mlp", projections: Projections::LLAMA, intermediate, activation, bias: true };
            Mlp::gated(loader, layer, hidden, &config)?
        }
        EncoderKind::Qwen2 { .. } => Mlp::plain(loader, ["mlp.fc1", "mlp.fc2"].map(name), widths, activation, true)?,
        _ => Mlp::plain(loader, ["mlp.linear_fc1", "mlp.linear_fc2"].map(name), widths, activation, true)?,
    };
    let own = ProjectionPart::heads(name("attn.qkv"), heads, &loader.shard.share(heads), vision.head_dim());
    let qkv = [0, 1, 2].map(|part| own.within(part * hidden, 3 * hidden));
    PreNormLayer::load(loader, vision, &qkv, ["norm1", "attn.proj", "norm2"].map(name), mlp)
}

impl EncoderEnds for QwenEnds {
    fn embed(&self, pass: &mut ForwardPass, patches: &PatchRows, pixels: View, residual: View) -> Result<()> {
        let Some(positions) = &self.positions else {
            return pass.project_shared(pixels, &self.patch_embedding, WriteMode::Replace, residual);
        };
        pass.backend.write(&positions.rows(patches, residual.columns), residual)?;
        pass.project_shared(pixels, &self.patch_embedding, WriteMode::Add(1.0), residual)
    }

    fn project(&self, pass: &mut ForwardPass, tap: Option<usize>, patches: View, output: View) -> Result<()> {
        let PatchMerger { norm, mlp } = tap.map_or(&self.merger, |tap| &self.tap_mergers[tap]);
        let tokens = patches.reshape(output.rows, patches.len() / output.rows);
        pass.backend.norm(tokens, norm, tokens)?;
        mlp.run(pass, tokens, WriteMode::Replace, output)
    }
}

impl LearnedPositions {
    /// Interpolates bilinearly, with the square's corners on the tile's corner patches.
    fn rows(&self, patches: &PatchRows, hidden: usize) -> Vec<f32> {
        let last = self.side - 1;
        let mut rows = vec![0.0; patches.places.len() * hidden];
        for (place, row) in patches.places.iter().zip(rows.chunks_mut(hidden)) {
            let [columns, lines] = [0, 1].map(|axis| {
                let at = (place[axis] * last) as f32 / (patches.grid[axis] - 1).max(1) as f32;
                [(at as usize, 1.0 - at.fract()), (last.min(at as usize + 1), at.fract())]
            });
            for (line, down) in lines {
                for (column, across) in columns {
                    let corner = &self.values[(line * self.side + column) * hidden..][..hidden];
                    row.iter_mut().zip(corner).for_each(|(sum, value)| *sum += value * (down * across));
                }
            }
        }
        rows
    }
}
