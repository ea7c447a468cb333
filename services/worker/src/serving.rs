//! The life of one worker: it loads its model, opens its port, registers, and drains.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_engine::LockstepMember;
use baton_sched::WorkerInput;
use baton_wire::{Etcd, Probes, Security};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::args::{ModelFolders, WorkerArgs};
use crate::status::WorkerStatus;
use crate::{adapter_folder, machine, ports, setup};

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

/// `member` is set for a rank of `--dp-attention`.
pub async fn serve(
    args: WorkerArgs,
    folders: ModelFolders,
    ClusterAccess { security, secret, etcd }: ClusterAccess,
    status: Arc<WorkerStatus>,
    member: Option<LockstepMember>,
    on_ready: impl FnOnce(&[SocketAddr], Arc<dyn Probes>),
    stop: CancellationToken,
) -> Result<()> {
    let listener = ports::bind((args.host, args.port).into()).await?;
    let etcd_urls = etcd.iter().flat_map(Etcd::urls);
    let address = machine::advertised(args.advertise.as_deref(), listener.local_addr()?, etcd_urls)?;
    if args.host.is_unspecified() && address.ip().is_loopback() {
        tracing::warn!(%address, "other machines cannot reach this worker at a loopback address; set --advertise");
    }

    let adapter_folder = adapter_folder::service(args.engine.adapter_dir.clone());
    let (started, start) = oneshot::channel();
    let (ended, mut end) = oneshot::channel();
    let context = setup::WorkerContext {
        args,
        folders,
        address,
        status: status.clone(),
        security: security.clone(),
        secret,
        member,
    };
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
    on_ready(&[address], status);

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
