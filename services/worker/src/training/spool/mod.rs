//! Copies of checkpoints under `--weights-spool`, which workers pass to each other so that storage is read only once.
//!
//! A worker keeps the copy of the weights that it runs, for peers that start later. Start at `copies.rs`.

mod copies;
mod fetch;
mod folder;
mod segments;
mod service;

pub use copies::WeightsSpool;
pub use service::spool_service;
