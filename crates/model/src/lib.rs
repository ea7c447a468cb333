//! Checkpoints, the forward pass over a [`baton_kernels::Backend`], and the engine that a worker drives.
//!
//! `docs/models.md` lists the families and formats.

mod blocks;
mod checkpoint;
mod config;
mod device;
mod engine;
mod error;
mod forward;
pub mod generated;
mod loader;
mod lora;
mod options;
mod pooling;
mod shard;
mod sharing;
mod sizing;
mod step;
mod tensors;

pub use baton_cuda::SelfTest;
pub use baton_kernels::cpu::{Isa, SharedFile};
pub use baton_kernels::{Draw, Logprobs, Pick, Read, Reading, SamplingParams, Wanted};
pub use checkpoint::Checkpoint;
pub use config::{Generation, SamplingDefaults};
pub use device::usable_gpus;
pub use engine::{Engine, EngineInfo, load, load_shard};
pub use error::{Error, Result};
pub use options::{Device, EngineOptions, KvCapacity, Quantize};
pub use pooling::{Pooler, Pooling};
pub use shard::{Collective, Shard, Slice};
pub use sharing::hold_weights;
pub use step::{AdapterId, AdapterInfo, Chunk, ImageRows, Step, TileSlice};
