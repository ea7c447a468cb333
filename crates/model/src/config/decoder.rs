//! Defines the one description that every decoder family is translated into.

use baton_kernels::{Activation, NormKind, Routing};

use super::{ConfigFields, LayerCache, Rope};
use crate::Result;

/// This is far above any real model, and bounds what is allocated before the tensors are seen.
const MOST_LAYERS: usize = 4096;

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub vocab: usize,
    pub hidden: usize,
    pub layers: usize,
    /// This many layers for multi-token prediction are stored after the others. `--speculate mtp` runs the first.
    pub draft_layers: usize,
    pub max_length: usize,
    pub norm: NormStyle,
    pub residual: Residual,
    pub names: BlockNames,

    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The width of what the query, key and value projections read. Only in an EAGLE-3 head is it not `hidden`.
    pub attention_inputs: usize,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub head_norm: Option<HeadNorm>,
    pub mla: Option<MlaShape>,
    pub rope: Rope,
    pub attention_scale: f32,
    pub attention_cap: Option<f32>,
    /// In each layer, a query sees at most this many keys.
    pub windows: Vec<Option<usize>>,
    /// In each layer, this takes the place of attention.
    pub recurrences: Vec<Option<Recurrence>>,
    /// Attention ignores this many keys at the start of a sequence. Only a drafter has any.
    pub skipped_keys: usize,

    pub intermediate: usize,
    pub activation: Activation,
    pub mlp_bias: bool,
    /// The gate and up projections are stored as one tensor.
    pub fused_gate_up: bool,
    pub experts: Option<MoeConfig>,

    pub embedding_scale: f32,
    pub tied: bool,
    pub has_head: bool,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
}

/// What a checkpoint calls the blocks that every family has.
#[derive(Clone, Copy, Debug)]
pub struct BlockNames {
    pub input_norm: &'static str,
    /// This is the norm before the feed-forward block, under [`Residual::Sequential`].
    pub mlp_norm: &'static str,
    pub final_norm: &'static str,
    /// This follows `q_` and `k_`.
    pub head_norm: &'static str,
    pub attention_output: &'static str,
    pub mlp: &'static str,
    /// These name the gate, up and down projections.
    pub mlp_projections: [&'static str; 3],
}

impl BlockNames {
    const LLAMA: Self = Self {
        input_norm: "input_layernorm",
        mlp_norm: "post_attention_layernorm",
        final_norm: "norm",
        head_norm: "norm",
        attention_output: "o_proj",
        mlp: "mlp",
        mlp_projections: ["gate_proj", "up_proj", "down_proj"],
    };
}

/// A mixer that keeps a state of a fixed size, where attention keeps every token's KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrence {
    /// A gated causal convolution of each channel over this many tokens.
    Convolution { taps: usize, bias: bool },
}

impl Recurrence {
    /// Returns how many floats of a layer's state go with each KV head.
    fn head_floats(self, model: &DecoderConfig) -> usize {
        let Self::Convolution { taps, .. } = self;
        (taps - 1) * (model.hidden / model.kv_heads)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct NormStyle {
    pub kind: NormKind,
    pub epsilon: f32,
    pub bias: bool,
    /// The offset is added to the stored weights.
    pub offset: f32,
}

impl NormStyle {
    pub fn rms(epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, epsilon, bias: false, offset: 0.0 }
    }

    pub fn layer(epsilon: f32) -> Self {
        Self { kind: NormKind::Layer, epsilon, bias: true, offset: 0.0 }
    }
}

/// How attention and the feed-forward block join the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    Sequential,
    /// Both read the same normalized input.
    Parallel,
    /// Each block's output is normalized too. The fields name the norms.
    Sandwich {
        after_attention: &'static str,
        before_mlp: &'static str,
        after_mlp: &'static str,
    },
}

/// How the weights of a norm over each query and key head are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNorm {
    /// `q_norm` serves all heads.
    Shared,
    /// `q_norm` has a row for each head.
    Stacked,
    /// `q_layernorm.norms.N` is head N's.
    Listed,
}

/// The sizes of MLA, whose keys and values are projections of one short cached vector.
#[derive(Clone, Copy, Debug)]
pub struct MlaShape {
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// This many dimensions of a key head are not rotated.
    pub plain_dim: usize,
    pub value_dim: usize,
}

#[derive(Clone, Debug)]
pub struct MoeConfig {
    pub count: usize,
    pub intermediate: usize,
    /// The routing's bias is a tensor, so it is set only when the layer is loaded.
    pub routing: Routing,
    pub selection_bias: bool,
    pub shared: Option<SharedExpert>,
    /// This says for each layer whether it has experts instead of one feed-forward block.
    pub sparse: Vec<bool>,
    pub block_name: &'static str,
    /// These name the gate, up and down projections.
    pub projection_names: [&'static str; 3],
}

/// An expert that every token visits.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub name: &'static str,
    pub intermediate: usize,
    /// If set, its output is weighted by a sigmoid of the input.
    pub gated: bool,
}

impl DecoderConfig {
    /// Reads the settings that all families spell alike. The others are set as for a Llama without biases.
    pub(super) fn read(fields: &ConfigFields) -> Result<Self> {
        fields.unset(&["use_bidirectional_attention", "rope_interleaved", "add_cross_attention", "clip_qkv"])?;
        fields.only("is_causal", true)?;
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let kv_heads = fields.optional_size("num_key_value_heads")?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            return Err(fields.invalid("num_key_value_heads", "must divide num_attention_heads"));
        }
        let layers = fields.size("num_hidden_layers")?;
        if layers > MOST_LAYERS {
            return Err(fields.unsupported("num_hidden_layers"));
        }
        let head_dim = fields.optional_size(fields.spelling(["qk_rope_head_dim", "head_dim"]))?;
        let head_dim = head_dim.unwrap_or(hidden / heads);
        let rope = Rope::read(fields, head_dim)?;
        Ok(Self {
            vocab: fields.size("vocab_size")?,
            hidden,
            layers,
            draft_layers: fields.optional("num_nextn_predict_layers")?.unwrap_or(0),
            max_length: fields.size("max_position_embeddings")?.max(rope.stretched_length),
            norm: NormStyle::rms(fields.positive("rms_norm_eps")?),
            residual: Residual::Sequential,
            names: BlockNames::LLAMA,
            heads,
            kv_heads,
            head_dim,
            attention_inputs: hidden,
            qkv_bias: false,
            output_bias: false,
            head_norm: None,
            mla: None,
            rope,
            attention_scale: (head_dim as f32).powf(-0.5),
            attention_cap: None,
            windows: vec![None; layers],
            recurrences: vec![None; layers],
            skipped_keys: 0,
            intermediate: fields.size("intermediate_size")?,
            activation: fields.activation("hidden_act")?,
            mlp_bias: false,
            fused_gate_up: false,
            experts: None,
            embedding_scale: 1.0,
            tied: fields.flag("tie_word_embeddings")?,
            has_head: true,
            logit_scale: 1.0,
            logit_cap: None,
        })
    }

    /// Returns what each layer keeps of a sequence.
    pub fn layer_caches(&self) -> Vec<LayerCache> {
        let cache = |layer: usize| match self.recurrences[layer] {
            Some(recurrence) => LayerCache::State { head_floats: recurrence.head_floats(self) },
            // A window that no sequence can leave is as good as none.
            None => LayerCache::Attention { window: self.windows[layer].filter(|&keys| keys < self.max_length) },
        };
        (0..self.layers).map(cache).collect()
    }

    /// Returns the widths of a cached key and value.
    pub fn cached_dims(&self) -> (usize, usize) {
        self.mla.map_or((self.head_dim, self.head_dim), |mla| (mla.kv_rank + self.rope.dims(), 0))
    }
}
