//! A whole cluster in one thread, on a simulated clock.
//!
//! It drives the production scheduler, rooms, placement and recovery. Only their surroundings are made up: the
//! network, the transport, storage, and a model whose pages hold a hash of their prefix, so that a misplaced
//! page gives a wrong token. A run is a function of its seed.

mod cluster;
mod model;
mod scenario;
mod timeline;

pub use cluster::{Ask, Bug, Cluster, Config, End, Fault, Hazards, NodeSpec, Record};
pub use scenario::{Coverage, check_seed};
