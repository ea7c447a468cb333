//! Reads checkpoints, and runs their forward pass on any [`baton_kernels::Backend`].
//!
//! `docs/use/models.md` lists the families and formats.

mod blocks;
mod checkpoint;
mod config;
mod drafter;
mod drafter_files;
mod error;
mod formats;
mod forward;
mod load_target;
mod loader;
mod lora;
mod marlin;
mod needs;
mod outputs;
mod part_source;
mod scratch;
mod shard;
mod spread;
mod stacked;
mod successor;
mod tensors;
mod tile_embeddings;

pub use checkpoint::Checkpoint;
pub use config::{Generation, ModelConfig, ModelOutline};
pub use drafter_files::{DrafterInfo, DrafterSource};
pub use error::{Error, Result};
pub use forward::{BatchLimits, LoadPlan, LoadedModel};
pub use needs::{ModelNeeds, ServingPlan};
pub use outputs::OutputOrder;
pub use shard::{Collective, ExpertShare, MOST_SPARE_EXPERTS, Shard, Slice, Spread};
pub use spread::ExpertWork;
pub use successor::{ModelRecipe, StagedModel};
pub use tile_embeddings::TileEmbeddings;
