//! What a router needs to know of a model in order to validate requests.

use serde::{Deserialize, Serialize};

use crate::classifier::Classifier;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelInfo {
    pub served_name: String,
    /// Other names that requests may use.
    pub aliases: Vec<String>,
    /// The hub name or folder that the worker was given.
    pub source: String,
    pub model_type: String,
    pub architectures: Vec<String>,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub max_length: u32,
    pub eos_ids: Vec<u32>,
    pub defaults: SamplingDefaults,
    /// Tokens that are not sampled, unless a request gives them a bias or its grammar allows no other.
    pub suppressed_ids: Vec<u32>,
    /// No choice is longer than this, whatever its request says.
    pub most_tokens: Option<u32>,
    pub task: ModelTask,
    /// It attends in both directions, so it runs a prompt whole and caches nothing.
    pub is_encoder: bool,
    /// Its embeddings are not scaled to unit length, unless a request asks for that.
    pub unnormalized: bool,
    /// Foreign engines serve it.
    pub is_foreign: bool,
    /// This is `None` for a dense model. Workers of earlier releases never give it.
    pub experts: Option<ExpertShape>,
}

/// The shape of one token's routed experts: `top_k` numbers for each layer in turn, with the best expert first. A layer
/// without experts has zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertShape {
    pub layers: u32,
    pub top_k: u32,
    /// How many experts a layer chooses from.
    pub count: u32,
}

impl ExpertShape {
    /// How many numbers one token has.
    pub fn width(self) -> usize {
        self.layers as usize * self.top_k as usize
    }
}

/// What a model's head lets it do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModelTask {
    /// It also embeds.
    #[default]
    Generate,
    /// It has no head.
    Embed,
    /// The head's logits take the place of a prompt's embedding.
    Classify(Classifier),
}

impl ModelTask {
    pub fn classifier(&self) -> Option<&Classifier> {
        if let Self::Classify(classifier) = self { Some(classifier) } else { None }
    }
}

/// What the model's generation config sets for requests that are silent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub max_tokens: Option<u32>,
}
