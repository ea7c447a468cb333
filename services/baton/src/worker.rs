//! Runs `baton worker`, on its own or as a child of `baton serve`.

use std::ffi::OsString;
use std::net::SocketAddr;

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
    /// The process id of the worker that started this one, as a rank of --dp-attention
    #[arg(long, hide = true)]
    pub rank_of: Option<i32>,
}

pub async fn run(command: WorkerCommand, stop: CancellationToken) -> Result<()> {
    let WorkerCommand { mut worker, etcd, security, parent, rank_of, telemetry } = command;
    worker.rank_command = rank_command(worker.engine.dp_attention, &telemetry)?;
    if let Some(starter) = rank_of.or(parent) {
        child::end_with(starter)?;
    }
    let etcd = Etcd::new(&etcd)?;
    let registers = worker.group_index == 0 || worker.engine.dp_attention;
    ensure!(
        etcd.is_some() || parent.is_some() || !registers,
        "a worker needs --etcd URL; `baton serve` runs without etcd"
    );
    let secret = security.cluster_secret.clone().unwrap_or_default();
    let membership = ClusterAccess { security: Security::load(&security)?, secret, etcd };
    if rank_of.is_some() {
        return baton_worker::run_attention_rank(worker, membership, stop).await;
    }

    let Some(folders) = stop.run_until_cancelled(hub::folders(&worker.model, &worker.engine)).await else {
        return Ok(());
    };
    let on_ready = |addresses: &[SocketAddr], probes| {
        if parent.is_some() {
            child::report_ready(addresses);
            tokio::spawn(child::report_health(probes));
        }
    };
    baton_worker::run(worker, folders?, membership, on_ready, stop).await
}

/// A rank that is a worker gets all of this command's flags. Any other only has to log alike.
fn rank_command(is_worker: bool, telemetry: &TelemetryArgs) -> Result<Vec<OsString>> {
    let pid = std::process::id();
    if is_worker {
        let own = ["worker".into(), format!("--rank-of={pid}").into()];
        return Ok(own.into_iter().chain(std::env::args_os().skip(2)).collect());
    }
    let format = telemetry.log_format.to_possible_value().context("--log-format")?;
    let (level, format) = (&telemetry.log_level, format.get_name());
    let words =
        ["rank".into(), format!("--parent={pid}"), format!("--log-level={level}"), format!("--log-format={format}")];
    Ok(words.map(OsString::from).into())
}
