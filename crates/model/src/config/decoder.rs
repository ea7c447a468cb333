//! Defines the one description that every decoder family is translated into.

use baton_kernels::Activation;
use baton_protocol::ExpertShape;

use super::{
    AttentionConfig, ConfigFields, FeedForwardConfig, LayerConfig, LongRope, MixerConfig, MlpConfig, NgramConfig,
    NormStyle, Recurrence, StreamsConfig,
};
use crate::Result;

/// This is far above any real model, and bounds what is allocated before the tensors are seen.
pub(super) const MOST_LAYERS: usize = 4096;

#[derive(Clone, Debug)]
pub struct DecoderConfig {
    pub vocab: usize,
    pub hidden: usize,
    /// At least one of them has attention.
    pub layers: Vec<LayerConfig>,
    /// This many layers for multi-token prediction are stored after the others. `--speculate mtp` runs the first.
    pub draft_layers: usize,
    pub max_length: usize,
    pub norm: NormStyle,
    /// The norms after the blocks, under [`Residual::Sandwich`], have this style if it is not `norm`.
    pub after_block_norm: Option<NormStyle>,
    /// The norm before the head has this style if it is not `norm`.
    pub final_norm: Option<NormStyle>,
    pub residual: Residual,
    /// Each block's output is multiplied by this as it joins the residual stream.
    pub residual_scale: f32,
    /// Each layer ends by multiplying the residual stream by its `layer_scalar`.
    pub layer_scalars: bool,
    pub layer_inputs: Option<LayerInputsConfig>,
    /// With this there are several residual streams. The blocks join them one after the other, unscaled.
    pub streams: Option<StreamsConfig>,
    pub ngrams: Option<NgramConfig>,
    pub names: NormNames,

    /// A layer's number follows this, which must be one of the loader's `LAYER_LISTS`.
    pub layers_name: &'static str,
    pub head_name: &'static str,
    /// A tensor whose name begins with the first text of a pair is read as if it began with the second.
    pub renames: &'static [(&'static str, &'static str)],
    pub embedding_name: &'static str,
    pub embedding_scale: f32,
    /// Embeddings are normalized, without weights.
    pub embedding_norm: bool,
    pub tied: bool,
    pub has_head: bool,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
}

/// Gemma 4's per-layer embeddings, which give each layer a short input of its own for each token.
#[derive(Clone, Copy, Debug)]
pub struct LayerInputsConfig {
    pub width: usize,
    pub activation: Activation,
    /// An image's rows are looked up as this token.
    pub image_token: u32,
}

/// What a checkpoint calls the norms of the residual stream.
#[derive(Clone, Copy, Debug)]
pub struct NormNames {
    pub input_norm: &'static str,
    /// This is the norm before the feed-forward block, under [`Residual::Sequential`].
    pub mlp_norm: &'static str,
    pub final_norm: &'static str,
}

/// How the mixer and the feed-forward block join the residual stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    Sequential,
    /// Both read the same normalized input. This also describes layers that have only one of the two.
    Parallel,
    /// Each block's output is normalized too. The fields name the norms.
    Sandwich {
        after_attention: &'static str,
        before_mlp: &'static str,
        after_mlp: &'static str,
    },
}

impl DecoderConfig {
    /// Reads the settings that all families spell alike. The others are set as for a Llama without biases.
    pub(super) fn read(fields: &ConfigFields) -> Result<Self> {
        fields.unset(&["use_bidirectional_attention", "rope_interleaved", "add_cross_attention", "clip_qkv"])?;
        fields.unset(&["per_layer_config"])?;
        fields.only("is_causal", true)?;
        let layers = fields.size("num_hidden_layers")?;
        if layers > MOST_LAYERS {
            return Err(fields.unsupported("num_hidden_layers"));
        }
        let attention = AttentionConfig::read(fields)?;
        let stretched_length = attention.rope.as_ref().map_or(0, |rope| rope.stretched_length);
        let layer = LayerConfig {
            mixer: Some(MixerConfig::Attention(attention.into())),
            feed_forward: Some(FeedForwardConfig::Dense(MlpConfig::read(fields, "intermediate_size")?)),
        };
        Ok(Self {
            vocab: fields.size("vocab_size")?,
            hidden: fields.size("hidden_size")?,
            layers: vec![layer; layers],
            draft_layers: fields.optional("num_nextn_predict_layers")?.unwrap_or(0),
            max_length: fields.size("max_position_embeddings")?.max(stretched_length),
            norm: NormStyle::rms(fields.positive("rms_norm_eps")?),
            after_block_norm: None,
            final_norm: None,
            residual: Residual::Sequential,
            residual_scale: 1.0,
            layer_scalars: false,
            layer_inputs: None,
            streams: None,
            ngrams: None,
            names: NormNames {
                input_norm: "input_layernorm",
                mlp_norm: "post_attention_layernorm",
                final_norm: "norm",
            },
            layers_name: "layers",
            head_name: "lm_head",
            renames: &[],
            embedding_name: "embed_tokens",
            embedding_scale: 1.0,
            embedding_norm: false,
            tied: fields.flag("tie_word_embeddings")?,
            has_head: true,
            logit_scale: 1.0,
            logit_cap: None,
        })
    }

    /// Changes each layer's attention. The closure is also given the layer's index.
    pub(crate) fn each_attention(&mut self, mut change: impl FnMut(usize, &mut AttentionConfig)) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Some(MixerConfig::Attention(attention)) = &mut layer.mixer {
                change(index, attention);
            }
        }
    }

    /// Changes each feed-forward block that has no experts.
    pub(super) fn each_mlp(&mut self, mut change: impl FnMut(usize, &mut MlpConfig)) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Some(FeedForwardConfig::Dense(mlp)) = &mut layer.feed_forward {
                change(index, mlp);
            }
        }
    }

    /// Returns the width of all residual streams together.
    pub fn residual_width(&self) -> usize {
        self.streams.map_or(1, |streams| streams.count) * self.hidden
    }

    /// Returns the description of a layer's n-gram tables, if it has any.
    pub fn ngrams_of(&self, layer: usize) -> Option<&NgramConfig> {
        self.ngrams.as_ref().filter(|ngrams| ngrams.layers.contains(&layer))
    }

    pub fn attentions(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.layers.iter().filter_map(LayerConfig::attention)
    }

    /// Returns how many cells a slot has. That is the greatest number that divides every layer's KV heads.
    pub fn cells(&self) -> usize {
        self.attentions().fold(0, |mut cells, attention| {
            let mut heads = attention.kv_heads;
            while heads > 0 {
                (cells, heads) = (heads, cells % heads);
            }
            cells
        })
    }

    /// Returns the attention with whose heads ranks share out the blocks that have no heads of their own.
    pub fn first_attention(&self) -> &AttentionConfig {
        self.attentions().next().expect("a model without attention is refused")
    }

    /// Returns `None` for a dense model, and for one with more experts than 16 bits can number.
    pub fn expert_shape(&self) -> Option<ExpertShape> {
        let routed = || self.layers.iter().filter_map(LayerConfig::experts);
        let count = routed().map(|experts| experts.count).max().filter(|&count| count <= 1 << u16::BITS)?;
        let top_k = routed().map(|experts| experts.routing.top_k).max()?;
        Some(ExpertShape { layers: self.layers.len() as u32, top_k: top_k as u32, count: count as u32 })
    }

    pub fn long_rope(&self) -> Option<&LongRope> {
        self.layers.iter().find_map(|layer| layer.attention()?.rope.as_ref()?.long.as_ref())
    }

    pub fn has_linear_attention(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, Some(MixerConfig::Recurrence(Recurrence::Linear(_)))))
    }
}
