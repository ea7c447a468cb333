//! What a checkpoint's JSON files say, checked and in one spelling.

mod decoder;
mod embedding;
mod families;
mod fields;
mod generation;
mod model;
mod quantization;
mod rotary;
mod vision;

pub use decoder::{Decoder, Experts, HeadNorm, Latent, NormStyle, Residual, SharedExpert};
pub use embedding::Embedding;
pub use fields::Fields;
pub use generation::Generation;
pub use model::Config;
pub use quantization::Quantization;
pub use rotary::Rope;
pub use vision::{Tower, Vision};
