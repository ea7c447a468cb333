//! A worker's side of pauses, of updates in place, and of giving memory back. Start at `follower.rs`.

mod folder;
mod follower;
mod memory;
mod preparer;
mod spool;
mod tokenizer;

pub use folder::WeightsFolder;
pub use follower::{FollowedParts, RecordFollower};
pub use preparer::{CheckpointReader, WeightsPreparer};
pub use spool::{WeightsSpool, spool_service};
