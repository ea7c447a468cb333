//! A whole cluster in one thread, on a simulated clock. A run is a function of its seed.
//!
//! Routers and workers are the production cores, `baton-routing` and `baton-sched`. Only their surroundings are made up:
//! the network, the transport, storage, and a model whose pages hold a hash of their prefix, so that a misplaced page
//! gives a wrong token. `baton plan` predicts with it, and `tests/simulation` looks for bugs with it.

mod clients;
mod cluster;
mod config;
mod engine;
mod host;
mod links;
mod lockstep;
pub mod model;
mod network;
mod page_users;
mod router;
mod timeline;
mod trainer;
mod transport;
mod worker;

pub use clients::ClientRecord;
pub use cluster::SimCluster;
pub use config::{Fault, Hazards, PausePurpose, SimConfig, SimWorkerSpec, TrainerRound};
pub use worker::ShellCounters;
