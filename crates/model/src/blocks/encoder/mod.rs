//! Runs a vision encoder, and projects its output into the decoder's residual stream.

mod idefics;
mod layer;
mod llava;
mod parts;
mod plan;
mod qwen;
mod slices;
mod square;

pub use slices::VisionEncoder;
