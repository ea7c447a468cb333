//! Lists the checkpoints to measure, and counts the work that their steps take.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_fixtures::generated::{GeneratedExperts, GeneratedLlama, LayerPattern};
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

/// Qwen3.5-0.8B, with a head of its own. That makes 1.0 billion parameters.
const HYBRID: GeneratedLlama = GeneratedLlama {
    vocab: 248_320,
    hidden: 1024,
    intermediate: 3584,
    layers: 24,
    heads: 8,
    kv_heads: 2,
    head_dim: 256,
    pattern: LayerPattern::DeltaNet { interval: 4, heads: 16, dim: 128 },
    ..SMALL
};

/// The shape of Granite 3.1 1B-A400M, with a head of its own. A token uses 0.43 of its 1.4 billion parameters.
const EXPERTS: GeneratedLlama = GeneratedLlama {
    hidden: 1024,
    intermediate: 512,
    layers: 24,
    heads: 16,
    kv_heads: 8,
    experts: Some(GeneratedExperts { count: 32, top_k: 8 }),
    ..SMALL
};

/// Returns the folder of a model. One with random weights is written under `generated` unless it is there already.
pub fn folder(model: &str, generated: &Path) -> Result<PathBuf> {
    let shape = match model.trim_end_matches("-awq") {
        "135m" => SMALL,
        "3b" => LARGE,
        "mla" => LATENT,
        "hybrid" => HYBRID,
        "moe" => EXPERTS,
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

/// Counts for a 16-bit embedding table. It knows Qwen's DeltaNet, and routed experts in every layer; any other layer
/// counts as a Llama's.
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
    #[serde(default)]
    layer_types: Vec<String>,
    #[serde(flatten)]
    delta_net: Option<DeltaNetSizes>,
    #[serde(flatten)]
    experts: Option<ExpertSizes>,
    #[serde(skip)]
    pub file_bytes: usize,
}

#[derive(Deserialize)]
struct DeltaNetSizes {
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
}

#[derive(Deserialize)]
struct ExpertSizes {
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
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

    /// Returns the weights that one token reads: all but the other experts, and an embedding table that is not also the
    /// head.
    pub fn step_bytes(&self) -> usize {
        let table = 2 * self.vocab_size * self.hidden_size;
        let read = self.file_bytes - if self.tie_word_embeddings { 0 } else { table };
        let Some(experts) = &self.experts else { return read };
        // The layers' weights are taken to be all of one format.
        let expert = 3 * experts.moe_intermediate_size * self.hidden_size;
        let unused = self.num_hidden_layers * (experts.num_experts - experts.num_experts_per_tok) * expert;
        let used: usize = (0..self.num_hidden_layers).map(|layer| self.products(layer).iter().sum::<usize>()).sum();
        table + ((read - table) as f64 * used as f64 / (used + unused) as f64) as usize
    }

    /// Counts the operations for `tokens` tokens from `start` on. Only the last of them goes past the last layer's mixer.
    pub fn operations(&self, start: usize, tokens: usize) -> usize {
        let attended_dims = self.kv_lora_rank.map_or(2 * self.head_dim(), |rank| 2 * rank + self.qk_rope_head_dim);
        let attention = (start + 1..=start + tokens).sum::<usize>() * self.num_attention_heads * attended_dims;
        let layers = (0..self.num_hidden_layers).map(|layer| {
            // A token reads a matrix with its key and with its query, and writes to it.
            let mixing =
                self.delta_net(layer).map_or(attention, |it| 3 * tokens * it.linear_key_head_dim * it.values());
            let [before, after] = self.products(layer);
            tokens * before + mixing + if layer + 1 < self.num_hidden_layers { tokens * after } else { after }
        });
        2 * (layers.sum::<usize>() + self.vocab_size * self.hidden_size)
    }

    fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn delta_net(&self, layer: usize) -> Option<&DeltaNetSizes> {
        self.delta_net.as_ref().filter(|_| self.layer_types.get(layer).is_some_and(|kind| kind == "linear_attention"))
    }

    /// Counts the weights that a token is multiplied by in a layer, before its tokens are mixed and after.
    fn products(&self, layer: usize) -> [usize; 2] {
        let (hidden, heads, head_dim) = (self.hidden_size, self.num_attention_heads, self.head_dim());
        let (before, mixed) = match (self.delta_net(layer), self.kv_lora_rank) {
            (Some(sizes), _) => {
                let keys = sizes.linear_num_key_heads * sizes.linear_key_head_dim;
                (2 * (keys + sizes.values() + sizes.linear_num_value_heads) * hidden, sizes.values())
            }
            (None, Some(rank)) => {
                let projected = heads * (head_dim + self.qk_rope_head_dim) + rank + self.qk_rope_head_dim;
                (projected * hidden + 2 * heads * head_dim * rank, heads * head_dim)
            }
            (None, None) => {
                // Qwen's hybrids have a gate beside each query.
                let gates = if self.delta_net.is_some() { heads } else { 0 };
                ((heads + gates + 2 * self.num_key_value_heads) * head_dim * hidden, heads * head_dim)
            }
        };
        let feed_forward = self.experts.as_ref().map_or(3 * self.intermediate_size, |experts| {
            experts.num_experts + 3 * experts.num_experts_per_tok * experts.moe_intermediate_size
        });
        [before, (mixed + feed_forward) * hidden]
    }
}

impl DeltaNetSizes {
    fn values(&self) -> usize {
        self.linear_num_value_heads * self.linear_value_head_dim
    }
}
