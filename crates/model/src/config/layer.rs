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
}

impl LayerConfig {
    pub fn attention(&self) -> Option<&AttentionConfig> {
        if let Some(MixerConfig::Attention(attention)) = &self.mixer { Some(attention) } else { None }
    }

    pub fn experts(&self) -> Option<&MoeConfig> {
        if let Some(FeedForwardConfig::Moe(experts)) = &self.feed_forward { Some(experts) } else { None }
    }
}
