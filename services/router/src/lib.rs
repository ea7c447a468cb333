//! The router: it listens for clients, checks their keys, and serves the public APIs over a [`Cluster`] of workers.
//!
//! The APIs themselves are in `baton-dialects`, and what happens to a request is in `baton-request`.

mod api_key;
mod args;
mod blocking;
pub mod cluster;
mod cluster_api;
mod front_args;
mod grpc;
mod handoffs;
mod http;
mod keys;
mod listen;
mod published;
mod refusal_log;
mod state;

use std::net::SocketAddr;
use std::time::Duration;

pub use args::RoutingArgs;
pub use baton_request::{CHILD_COMMAND, ffmpeg_version, run_child};
pub use baton_routing::Disaggregate;
use baton_wire::Security;
pub use cluster::{Cluster, Discovery, StaticWorkers};
pub use front_args::FrontArgs;
use handoffs::{HandoffArgs, Handoffs};
use listen::{Listeners, PortRoutes};
use published::{CachePublisher, KvEventsConfig};
use state::{GatewayParts, RouterState};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// How long the requests that were aborted at shutdown get to tell their clients.
const ABORT_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, clap::Args)]
pub struct RouterArgs {
    #[command(flatten)]
    pub front: FrontArgs,
    #[command(flatten)]
    pub routing: RoutingArgs,
    #[command(flatten)]
    pub handoffs: HandoffArgs,
    /// Publish KV events over ZeroMQ, with vLLM's settings, such as {"endpoint": "tcp://*:5557", "topic": "kv"}
    #[arg(long, value_name = "JSON", help_heading = "Behind a gateway")]
    pub kv_events_config: Option<KvEventsConfig>,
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
    let cluster = Cluster::start(&args.routing, security.clone(), discovery);
    let handoffs = Handoffs::start(&args.handoffs, args.front.host, security, cluster.clone()).await?;
    let publisher = match args.kv_events_config.and_then(|config| config.settings(args.front.host)) {
        Some(settings) => Some(CachePublisher::start(settings, &cluster).await?),
        None => None,
    };
    let state = RouterState::new(cluster, args.front, GatewayParts { handoffs, publisher }, stop)?;

    let full = listeners.refusal();
    let http = PortRoutes { usual: http::routes(&state), overflow: http::overflow_routes(&state.args, full.clone()) };
    let grpc = PortRoutes { usual: grpc::routes(&state)?, overflow: grpc::overflow_routes(&state, full) };
    let connections = listeners.accept(http, grpc, &state.args, &state.shutdown, on_listening).await?;

    if timeout(state.args.shutdown_timeout, connections.wait()).await.is_err() {
        let requests = state.cluster.abort_all();
        tracing::warn!(requests, "aborting what is still open after --shutdown-timeout-seconds");
        let _ = timeout(ABORT_GRACE, connections.wait()).await;
    }
    Ok(())
}
