//! Lists the checkpoints to measure, and counts the work that their steps take.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_fixtures::generated::GeneratedLlama;
use serde::Deserialize;

/// The shape of SmolLM2-135M.
const SMALL: GeneratedLlama = GeneratedLlama {
    vocab: 49_152,
    hidden: 576,
    intermediate: 1536,
    layers: 30,
    heads: 9,
    kv_heads: 3,
    head_dim: 64,
    ..GeneratedLlama::tiny(1)
};

/// Llama 3.2 3B, with a head of its own in place of four of its layers.
const LARGE: GeneratedLlama = GeneratedLlama {
    vocab: 128_256,
    hidden: 3072,
    intermediate: 8192,
    layers: 24,
    heads: 24,
    kv_heads: 8,
    head_dim: 128,
    ..SMALL
};

/// Six layers of DeepSeek-V2-Lite, each with one dense block as large as the experts that a token uses.
const LATENT: GeneratedLlama = GeneratedLlama {
    vocab: 22_768,
    hidden: 2048,
    intermediate: 11_264,
    layers: 6,
    heads: 16,
    kv_heads: 16,
    head_dim: 128,
    latent: true,
    ..SMALL
};

/// Returns the folder of a model. One with random weights is written under `generated` unless it is there already.
pub fn folder(model: &str, generated: &Path) -> Result<PathBuf> {
    let shape = match model.trim_end_matches("-awq") {
        "135m" => SMALL,
        "3b" => LARGE,
        "mla" => LATENT,
        _ => return Ok(model.into()),
    };
    let (folder, partial) = (generated.join(model), generated.join("partial"));
    if !folder.exists() {
        eprintln!("writing {}", folder.display());
        GeneratedLlama { awq: model.ends_with("-awq"), ..shape }.write(&partial)?;
        // Otherwise the system would still be writing it out while it is timed.
        File::open(partial.join("model.safetensors"))?.sync_all()?;
        fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

/// Counts as for a dense model with a 16-bit embedding table, so it overstates a model with experts.
#[derive(Deserialize)]
pub struct Work {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    kv_lora_rank: Option<usize>,
    #[serde(default)]
    qk_rope_head_dim: usize,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(skip)]
    pub file_bytes: usize,
}

impl Work {
    pub fn of(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let config = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut work: Self = serde_json::from_slice(&config).context("this is not a model of text alone")?;
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                work.file_bytes += fs::metadata(path)?.len() as usize;
            }
        }
        Ok(work)
    }

    /// Returns the weights that a step reads: all but an embedding table that is not also the head.
    pub fn step_bytes(&self) -> usize {
        self.file_bytes - if self.tie_word_embeddings { 0 } else { 2 * self.vocab_size * self.hidden_size }
    }

    /// Counts the operations for `tokens` tokens from `start` on. Only the last of them goes past the last layer's
    /// attention.
    pub fn operations(&self, start: usize, tokens: usize) -> usize {
        let Self { hidden_size: hidden, num_hidden_layers: layers, num_attention_heads: heads, .. } = *self;
        let head_dim = self.head_dim.unwrap_or(hidden / heads);
        let rotated = self.qk_rope_head_dim;
        let (before_attention, attended_dims) = match self.kv_lora_rank {
            Some(rank) => {
                let projected = heads * (head_dim + rotated) + rank + rotated;
                (projected * hidden + 2 * heads * head_dim * rank, 2 * rank + rotated)
            }
            None => ((heads + 2 * self.num_key_value_heads) * head_dim * hidden, 2 * head_dim),
        };
        let after_attention = (heads * head_dim + 3 * self.intermediate_size) * hidden;
        let attention = (start + 1..=start + tokens).sum::<usize>() * heads * attended_dims;
        2 * (layers * (tokens * before_attention + attention)
            + ((layers - 1) * tokens + 1) * after_attention
            + self.vocab_size * hidden)
    }
}
