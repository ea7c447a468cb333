//! Runs a vision or audio encoder, and projects its output into the decoder's residual stream.

mod audio;
mod gemma3;
mod gemma4;
mod gemma4_layer;
mod idefics;
mod layer;
mod llava;
mod parts;
mod plan;
mod pooling;
mod qwen;
mod slices;
mod square;
mod yi;

pub use slices::VisionEncoder;
