//! The worker's core: everything that a worker decides about a job, with no I/O and no clock.
//!
//! A shell feeds [`WorkerCore`] its [`WorkerInput`]s and the time, runs the steps that it plans, carries out its
//! [`WorkerAction`]s and sends its reports. `baton-worker` is the real shell, and `baton-sim` a simulated one.
//!
//! Start reading at `worker.rs`, which faces the routers, and then `scheduler.rs`, which gives out pages and steps.

mod action;
mod adapters;
mod admit;
mod claims;
mod connections;
mod drain;
mod encodings;
mod export;
mod express;
mod grammar;
mod host_cache;
mod ids;
mod import;
mod input;
mod job;
mod limits;
mod pacing;
mod pause;
mod plan;
pub mod planted;
mod preempt;
mod prompt_reader;
mod recurrent;
mod saves;
mod scheduler;
mod sequence;
mod sequence_kv;
mod shares;
mod spec;
mod step;
mod table;
#[cfg(test)]
mod tests;
mod timeouts;
mod token_rules;
mod turns;
mod whole_images;
mod worker;

pub use action::{Offer, Wanted, WorkerAction};
pub use adapters::LoadedAdapters;
pub use grammar::{MaskBatch, MaskRequest, StepMasks};
pub use ids::{Address, ConnectionId, TransferId, WorkerJobId};
pub use input::{Transferred, WorkerInput};
pub use limits::{MAX_DRAFT_TOKENS, WorkerLimits, WritePolicy};
pub use pacing::OtherRanks;
pub use scheduler::WorkerCounters;
pub use shares::FairShares;
pub use spec::{JobSpec, WorkerModel};
pub use whole_images::WholeImages;
pub use worker::{Decoding, WorkerCore};
