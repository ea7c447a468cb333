//! Describes one decoder layer, as a choice of blocks.

use super::{AttentionConfig, MlpConfig, MoeConfig, Recurrence};

/// A layer has at least one of its two blocks.
#[derive(Clone, Debug)]
pub struct LayerConfig {
    pub mixer: Option<MixerConfig>,
    pub feed_forward: Option<FeedForwardConfig>,
}

#[derive(Clone, Debug)]
pub enum MixerConfig {
    Attention(Box<AttentionConfig>),
    Recurrence(Recurrence),
}

#[derive(Clone, Debug)]
pub enum FeedForwardConfig {
    Dense(MlpConfig),
    Moe(Box<MoeConfig>),
    /// Gemma 4 runs both blocks, each between norms of its own, and adds their outputs.
    DenseAndMoe(MlpConfig, Box<MoeConfig>),
}

impl LayerConfig {
    pub fn attention(&self) -> Option<&AttentionConfig> {
        if let Some(MixerConfig::Attention(attention)) = &self.mixer { Some(attention) } else { None }
    }

    /// Tells whether the layer writes KV or a state to pages.
    pub fn stores(&self) -> bool {
        self.mixer.is_some() && self.attention().is_none_or(|attention| attention.kv_from.is_none())
    }

    pub fn experts(&self) -> Option<&MoeConfig> {
        match self.feed_forward.as_ref()? {
            FeedForwardConfig::Moe(experts) | FeedForwardConfig::DenseAndMoe(_, experts) => Some(experts),
            FeedForwardConfig::Dense(_) => None,
        }
    }
}
