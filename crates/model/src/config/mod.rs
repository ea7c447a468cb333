//! Reads and checks a checkpoint's JSON files, and brings their many spellings into one.

mod cache;
mod decoder;
mod drafter;
mod embedding;
mod families;
mod fields;
mod generation;
mod lfm2;
mod model;
mod quantization;
mod rotary;
mod vision;

pub use cache::{CachePlan, LayerCache, LayerPlace};
pub use decoder::{
    BlockNames, DecoderConfig, HeadNorm, MlaShape, MoeConfig, NormStyle, Recurrence, Residual, SharedExpert,
};
pub use drafter::{DraftMethod, DrafterConfig, MtpNames};
pub use embedding::EmbeddingConfig;
pub use fields::ConfigFields;
pub use generation::Generation;
pub use model::ModelConfig;
pub use quantization::Quantization;
pub use rotary::Rope;
pub use vision::{EncoderKind, VisionConfig};
