//! The ports that a worker's flags ask it to listen on.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_wire::Probes;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::args::WorkerArgs;

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Serves `--metrics-port`, if it is set, until the result is dropped.
pub async fn serve_probes(args: &WorkerArgs, probes: Arc<dyn Probes>) -> Result<Option<AbortOnDropHandle<()>>> {
    let Some(port) = args.metrics_port else { return Ok(None) };
    let listener = bind((args.host, port).into()).await?;
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(baton_wire::serve_probes(listener, probes)))))
}
