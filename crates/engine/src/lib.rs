//! What a worker runs its steps on: one device, or a group of ranks.

mod group;

pub use baton_model::{
    AdapterId, AdapterInfo, Checkpoint, Chunk, Device, Engine, EngineInfo, EngineOptions, Error, Generation, ImageRows,
    Isa, KvCapacity, Logprobs, LogprobsWanted, OutputSpec, Pick, Pooler, Pooling, Quantize, Result, RowOutput, Sample,
    SamplingDefaults, SamplingParams, SelfTest, Shard, SharedFile, Step, TileSlice, hold_weights, image_rows, load,
    run_gpu_self_test, usable_gpus,
};
pub use group::{Group, GroupShape, JoinToken, LocalRanks, RankConfig, run_rank};
