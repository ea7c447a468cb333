//! Drives foreign engines, which are servers of vLLM and SGLang, so that a router can treat each as a worker.
//!
//! [`ForeignEngines`] finds them, and opens a [`ForeignEngine`] for each. That takes a router's orders and gives
//! reports, as a worker does. Start reading at `session.rs`, which does so. All that differs between the two kinds is in
//! `vllm.rs` and `sglang.rs`.

mod address;
mod api;
mod args;
mod assignment;
mod blocks;
mod cache;
mod costs;
mod engine;
mod engines;
mod frames;
mod http;
mod kubernetes;
mod listing;
mod names;
mod queue;
mod rooms;
mod sequence;
mod session;
mod sglang;
mod vllm;

pub use address::EngineAddress;
pub use args::ForeignArgs;
pub use engine::ForeignEngine;
pub use engines::{ForeignEngines, ForeignModel};
pub use listing::EngineListing;
