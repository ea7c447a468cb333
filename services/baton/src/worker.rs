//! Runs `baton worker`, on its own or as a child of `baton serve`.

use anyhow::{Context, Result, ensure};
use baton_wire::{Etcd, EtcdArgs, Security, SecurityArgs, TelemetryArgs};
use baton_worker::{ClusterAccess, WorkerArgs};
use clap::{Args, ValueEnum};
use tokio_util::sync::CancellationToken;

use crate::hub;
use crate::serve::child;

#[derive(Args)]
pub struct WorkerCommand {
    #[command(flatten)]
    worker: WorkerArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    pub telemetry: TelemetryArgs,
    /// The process id of the `baton serve` that started this worker
    #[arg(long, hide = true)]
    pub parent: Option<i32>,
}

pub async fn run(command: WorkerCommand, stop: CancellationToken) -> Result<()> {
    let WorkerCommand { mut worker, etcd, security, parent, telemetry } = command;
    let format = telemetry.log_format.to_possible_value().context("--log-format")?;
    worker.rank_flags =
        vec![format!("--log-level={}", telemetry.log_level), format!("--log-format={}", format.get_name())];
    if let Some(parent) = parent {
        child::end_with(parent)?;
    }
    let etcd = Etcd::new(&etcd)?;
    ensure!(
        etcd.is_some() || parent.is_some() || worker.group_index > 0,
        "a worker needs --etcd URL; `baton serve` runs without etcd"
    );
    let secret = security.cluster_secret.clone().unwrap_or_default();
    let membership = ClusterAccess { security: Security::load(&security)?, secret, etcd };

    let Some(folders) = stop.run_until_cancelled(hub::folders(&worker.model, &worker.engine)).await else {
        return Ok(());
    };
    let on_ready = |address, probes| {
        if parent.is_some() {
            child::report_ready(address);
            tokio::spawn(child::report_health(probes));
        }
    };
    baton_worker::run(worker, folders?, membership, on_ready, stop).await
}
