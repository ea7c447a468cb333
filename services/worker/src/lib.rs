//! A worker: the I/O around the core in `baton-sched`.
//!
//! One thread, `engine`, owns the core and runs the model; see `engine_loop.rs`. Everything else, such as the gRPC service
//! in `service.rs`, sends that thread an `EngineMessage`.

mod abort_relay;
mod adapter_folder;
mod adapters;
mod admin;
mod args;
mod background;
mod encoder_service;
mod encoders;
mod engine_loop;
mod grammar;
mod group;
mod held_weights;
mod host_tier;
mod images;
mod inbox;
mod known_peers;
mod lru;
mod machine;
mod mask_deadline;
mod metrics;
mod peers;
mod probe;
mod service;
mod setup;
mod slicing;
mod speculate;
mod status;
mod traces;
mod training;
mod transfers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_sched::WorkerInput;
use baton_wire::{Etcd, Probes, Security, serve_probes};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use args::{EngineArgs, ModelFolders, WorkerArgs};
pub use baton_engine::host_memory_bytes;
pub use group::run_rank;
pub use held_weights::HeldWeights;
pub use machine::{advertised, cores};
pub use setup::{chat_warnings, read_generation};

use status::WorkerStatus;

/// How long the last reports get to reach the routers.
const LAST_REPORTS_TIMEOUT: Duration = Duration::from_secs(1);

/// How the worker joins its cluster.
pub struct ClusterAccess {
    pub security: Security,
    /// The cluster secret, which also admits the hosts of a group. It is empty if there is none.
    pub secret: String,
    /// This is `None` under `baton serve`.
    pub etcd: Option<Etcd>,
}

/// Loads the model and serves until `stop`, then drains. `on_ready` gets the address that routers should use,
/// and the worker's health.
pub async fn run(
    args: WorkerArgs,
    folders: ModelFolders,
    ClusterAccess { security, secret, etcd }: ClusterAccess,
    on_ready: impl FnOnce(SocketAddr, Arc<dyn Probes>),
    stop: CancellationToken,
) -> Result<()> {
    let args = args.for_its_role()?;
    let open_group = args.group_hosts > 1 && secret.is_empty() && !args.host.is_loopback();
    anyhow::ensure!(!open_group, "--group-hosts needs --cluster-secret, which is what admits a host to the group");
    if args.engine.weights_spool.is_some() {
        let is_open = secret.is_empty() && !args.host.is_loopback();
        anyhow::ensure!(!is_open, "--weights-spool needs --cluster-secret, or anyone could fetch the weights");
        anyhow::ensure!(args.group_hosts == 1, "--weights-spool cannot be used with --group-hosts");
    }
    let status = Arc::new(WorkerStatus::default());
    let _probes = match args.metrics_port {
        Some(port) => {
            let listener = bind((args.host, port).into()).await?;
            Some(AbortOnDropHandle::new(tokio::spawn(serve_probes(listener, status.clone()))))
        }
        None => None,
    };

    if args.group_index > 0 {
        let options = setup::engine_options(&args, &folders)?;
        status.follow();
        return tokio::task::spawn_blocking(move || group::follow(&args, &folders, options, &secret, &stop)).await?;
    }
    let listener = bind((args.host, args.port).into()).await?;
    let etcd_urls = etcd.iter().flat_map(Etcd::urls);
    let address = machine::advertised(args.advertise.as_deref(), listener.local_addr()?, etcd_urls)?;
    if args.host.is_unspecified() && address.ip().is_loopback() {
        tracing::warn!(%address, "other machines cannot reach this worker at a loopback address; set --advertise");
    }

    let adapter_folder = adapter_folder::service(args.engine.adapter_dir.clone());
    let (started, start) = oneshot::channel();
    let (ended, mut end) = oneshot::channel();
    let context =
        setup::WorkerContext { args, folders, address, status: status.clone(), security: security.clone(), secret };
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().name("engine".into()).spawn(move || {
        let _inside = runtime.enter();
        match setup::start(context) {
            Ok((engine_loop, service)) => _ = started.send(Ok(service)).map(|()| ended.send(engine_loop.run())),
            Err(error) => _ = started.send(Err(error)),
        }
    })?;
    let Some(service) = stop.run_until_cancelled(start).await else { return Ok(()) };
    let service = service.context("the engine failed while loading")??;

    let (inbox, worker) = (service.inbox(), service.worker());
    let closing = CancellationToken::new();
    let server = security.serve(listener, service.into_routes().add_service(adapter_folder), closing.cancelled());
    let registration = etcd.map(|etcd| {
        let status = status.clone();
        etcd.register(&worker, move || status.mark_discoverable())
    });
    if registration.is_none() {
        status.mark_discoverable();
    }
    tracing::info!(id = worker.id, role = worker.role().name(), device = worker.device, kv_tokens = worker.kv_tokens, %address, "worker ready");
    on_ready(address, status);

    let work = async {
        let result = match stop.run_until_cancelled(&mut end).await {
            Some(result) => result,
            None => {
                inbox.send_input(WorkerInput::Drain);
                end.await
            }
        };
        if let Some(registration) = registration {
            registration.withdraw().await;
        }
        closing.cancel();
        result.context("the engine failed")?
    };
    tokio::pin!(server);
    tokio::select! {
        biased;
        result = work => {
            let _ = tokio::time::timeout(LAST_REPORTS_TIMEOUT, server).await;
            result
        }
        result = &mut server => Ok(result?),
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
