//! Checkpoints, the forward pass over a [`baton_kernels::Backend`], and the engine that a worker drives.
//!
//! `docs/use/models.md` lists the families and formats.

mod blocks;
mod checkpoint;
mod config;
mod device;
mod engine;
mod error;
mod forward;
pub mod generated;
mod image_rows;
mod loader;
mod lora;
mod options;
mod pooling;
mod shard;
mod sharing;
mod sizing;
mod tensors;

pub use baton_cpu::{Isa, SharedFile};
pub use baton_cuda::SelfTest;
pub use baton_protocol::{AdapterId, AdapterInfo, Chunk, ImageRows, Step, TileSlice};
pub use baton_protocol::{Logprobs, LogprobsWanted, OutputSpec, Pick, RowOutput, Sample, SamplingParams};
pub use checkpoint::Checkpoint;
pub use config::{Generation, SamplingDefaults};
pub use device::{run_gpu_self_test, usable_gpus};
pub use engine::{Engine, EngineInfo, load, load_shard};
pub use error::{Error, Result};
pub use image_rows::image_rows;
pub use options::{Device, EngineOptions, KvCapacity, Quantize};
pub use pooling::{Pooler, Pooling};
pub use shard::{Collective, Shard, Slice};
pub use sharing::hold_weights;
