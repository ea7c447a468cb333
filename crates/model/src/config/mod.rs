//! Reads and checks a checkpoint's JSON files, and brings their many spellings into one.

mod attention;
mod cache;
mod cell;
mod decoder;
mod drafter;
mod embedding;
mod families;
mod feed_forward;
mod fields;
mod generation;
mod layer;
mod model;
mod norm;
mod quantization;
mod recurrence;
mod rotary;
mod state_balance;
mod vision;
mod wrapper;

pub use attention::{AttentionConfig, AttentionNames, HeadNorm, MlaShape, OutputGate};
pub use cache::{CachePlan, LayerCache, LayerPlace};
use decoder::MOST_LAYERS;
pub use decoder::{DecoderConfig, NormNames, Residual};
pub use drafter::{DraftMethod, DrafterConfig, MtpNames};
pub use embedding::EmbeddingConfig;
pub use feed_forward::{ExpertLatent, MlpConfig, MoeConfig, Projections, SharedExpert};
pub use fields::ConfigFields;
pub use generation::Generation;
pub use layer::{FeedForwardConfig, LayerConfig, MixerConfig};
pub use model::ModelConfig;
pub use norm::NormStyle;
pub use quantization::Quantization;
pub use recurrence::{LinearAttentionConfig, LinearKeys, LinearKind, Recurrence};
pub use rotary::{LongRope, Rope};
pub use state_balance::balance_states;
pub use vision::{EncoderKind, VisionConfig};
