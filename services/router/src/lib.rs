//! The router: HTTP and gRPC fronts over a [`Cluster`] of workers.
//!
//! Each dialect in `http` and `grpc` translates to one `request::Request`, and reads one `answer::Answer`.

mod answer;
mod args;
mod blocking;
pub mod cluster;
mod front;
mod grpc;
mod http;
mod request;
mod sandbox;

use std::net::SocketAddr;

pub use args::RoutingArgs;
use baton_request::{memory, quota};
pub use baton_routing::Disaggregate;
use baton_wire::Security;
pub use cluster::{Cluster, Discovery, StaticWorkers};
pub use front::FrontArgs;
use front::{Front, Listeners};
pub use sandbox::{CHILD_COMMAND, run_child};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Debug, clap::Args)]
pub struct RouterArgs {
    #[command(flatten)]
    pub front: FrontArgs,
    #[command(flatten)]
    pub routing: RoutingArgs,
}

/// Serves until `stop`, then lets open requests finish. `on_listening` gets the HTTP and the gRPC address.
pub async fn run(
    args: RouterArgs,
    security: Security,
    discovery: Discovery,
    on_listening: impl FnOnce(SocketAddr, SocketAddr),
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let listeners = Listeners::bind(&args.front)?;
    let cluster = Cluster::start(&args.routing, security, discovery);
    Front::new(cluster, args.front, stop)?.serve(listeners, on_listening).await
}
