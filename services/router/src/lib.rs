//! The router: HTTP and gRPC fronts over a [`Cluster`] of workers.

#![forbid(unsafe_code)]

mod args;
pub mod cluster;

pub use args::{Disaggregate, Policy, RoutingArgs};
pub use cluster::{Cluster, Discovery, StaticWorkers};
