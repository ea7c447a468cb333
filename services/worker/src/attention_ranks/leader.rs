//! The process that starts the first host's ranks, and answers for the group to probes and to `baton serve`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_engine::LockstepLeader;
use baton_wire::Probes;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::probes::GroupProbes;
use crate::args::{ModelFolders, WorkerArgs};
use crate::{group, ports, setup};

pub async fn lead(
    args: WorkerArgs,
    folders: ModelFolders,
    secret: String,
    on_ready: impl FnOnce(&[SocketAddr], Arc<dyn Probes>),
    stop: CancellationToken,
) -> Result<()> {
    let (shape, options) = (args.engine.shape()?, setup::engine_options(&args, &folders)?);
    let probes = Arc::new(GroupProbes::new(shape.members(), stop.clone()));
    let _server = ports::serve_probes(&args, probes.clone()).await?;
    let (ended, mut end) = oneshot::channel();
    let (statuses, draining) = (probes.clone(), stop.clone());
    let watch = move || -> Result<()> {
        let (listener, token, ranks) = group::start_as_leader(&args, args.host, &folders, options, &secret)?;
        let leader = LockstepLeader::assemble(shape, &listener, token, ranks)?;
        Ok(leader.run(args.engine.kv_type, || draining.is_cancelled(), |rank, status| statuses.set(rank, status))?)
    };
    std::thread::Builder::new().name("leader".into()).spawn(move || ended.send(watch()).is_ok())?;
    tokio::select! {
        addresses = probes.addresses() => {
            tracing::info!(ranks = addresses.len(), "group ready");
            on_ready(&addresses, probes.clone());
        }
        outcome = &mut end => return outcome.context("the group's leader failed")?,
        // No stream has begun, and the kernel ends the ranks with this process.
        () = stop.cancelled() => return Ok(()),
    }
    end.await.context("the group's leader failed")?
}
