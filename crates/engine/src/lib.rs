//! An [`Engine`] runs a worker's steps, on one device or on a group of ranks.

mod checked_tables;
mod device;
mod engine;
mod expert_meter;
mod group;
mod options;
mod padding;
mod sharing;
mod single;
mod sizing;
mod updater;

pub use baton_cpu::{Isa, SharedFile};
pub use baton_cuda::SelfTest;
pub use baton_kernels::host_memory_bytes;
pub use baton_model::{
    Checkpoint, Collective, DrafterInfo, DrafterSource, Error, ExpertWork, Generation, MOST_SPARE_EXPERTS, ModelConfig,
    ModelNeeds, ModelOutline, Result, ServingPlan, Shard, Spread, TileEmbeddings,
};
pub use baton_protocol::MemoryParts;
pub use device::{run_gpu_self_test, usable_gpus};
pub use engine::{Engine, EngineInfo, WeightUpdater};
pub use expert_meter::ExpertMeter;
pub use group::{AgreedChanges, LeaderEvent, LeaderLine, Lockstep, LockstepLeader, LockstepMember, RankStatus};
pub use group::{Group, GroupShape, JoinToken, LocalRanks, RankConfig, StepMeter, run_rank};
pub use options::{Device, EngineOptions, KvCapacity, Quantize};
pub use sharing::hold_weights;
pub use single::{load, load_shard};
