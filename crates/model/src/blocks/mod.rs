//! Holds the blocks that all families are built from.
//!
//! Each block cuts its own slice of the weights. Every projection is split by outputs and its results are gathered, so
//! no sum crosses ranks and the bits do not depend on their number. Only routed experts may be held whole instead.

mod attention;
mod classifier;
mod compressed;
mod convolution;
mod dense_and_moe;
pub mod dispatch;
mod encoder;
pub mod expert_copies;
mod expert_log;
mod experts;
mod gqa;
mod image_inputs;
mod index;
mod layer;
mod layer_inputs;
mod linear_attention;
mod links;
mod mixer;
mod mla;
mod mlp;
mod moe;
mod ngrams;
mod pass;
mod rotary;
mod streams;
mod text_encoder;
mod token_experts;
mod vocabulary;

pub use classifier::ClassifierHead;
pub use encoder::VisionEncoder;
pub use expert_log::ExpertLog;
pub use image_inputs::ImageInputs;
pub use layer::DecoderLayer;
pub use layer_inputs::LayerInputs;
pub use links::ShardLinks;
pub use pass::{ForwardPass, PassParts, WriteMode};
pub use rotary::{RotaryTables, TokenPosition};
pub use streams::{StreamConnection, StreamReader, load_input_norm, start_streams};
pub use text_encoder::TextEncoder;
pub use vocabulary::{LmHead, TokenEmbedding};
