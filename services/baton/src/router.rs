//! Runs `baton router`, a router that finds its workers in etcd.

use anyhow::{Context, Result};
use baton_router::{Discovery, RouterArgs};
use baton_wire::{Etcd, EtcdArgs, Security, SecurityArgs, TelemetryArgs};
use clap::Args;
use tokio_util::sync::CancellationToken;

#[derive(Args)]
pub struct RouterCommand {
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    router: RouterArgs,
    #[command(flatten)]
    security: SecurityArgs,
    #[command(flatten)]
    pub telemetry: TelemetryArgs,
}

pub async fn run(command: RouterCommand, stop: CancellationToken) -> Result<()> {
    let etcd = Etcd::new(&command.etcd)?.context("a router needs --etcd URL; `baton serve` runs without etcd")?;
    let security = Security::load(&command.security)?;
    let on_listening = |http, grpc| tracing::info!(%http, %grpc, "listening");
    baton_router::run(command.router, security, Discovery::Etcd(Box::new(etcd)), on_listening, stop).await?;
    Ok(())
}
