//! `baton doctor`: whether this machine and a model are fit for a worker, and what to do if they are not.

mod args;
mod cluster;
mod cuda;
mod ffmpeg;
mod machine;
mod model;
mod report;
mod storage;
mod versions;

use anyhow::{Result, ensure};
use baton_store::RedisUrl;
use baton_wire::{Etcd, EtcdArgs, Security, SecurityArgs};
use clap::Args;

use self::args::{ModelArgs, TransferArgs};
use self::report::DoctorReport;

/// The flags are a worker's, so that in a worker's environment the doctor sees what the worker does.
#[derive(Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    transfer: TransferArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    #[command(flatten)]
    security: SecurityArgs,
    /// A Redis or Valkey server to write and read one entry in
    #[arg(long, value_name = "URL", help_heading = "Cache tiers")]
    cache_redis: Option<RedisUrl>,
}

pub async fn run(DoctorArgs { model, transfer, etcd, security, cache_redis }: DoctorArgs) -> Result<()> {
    let (etcd, security) = (Etcd::new(&etcd)?, Security::load(&security)?);
    let mut report = DoctorReport::default();
    let has_rdma = machine::examine(&transfer, &mut report)?;
    cuda::examine(&mut report)?;
    report.add("ffmpeg", ffmpeg::examine())?;
    if let Some(url) = cache_redis {
        report.add("redis", storage::examine(url))?;
    }
    cluster::examine(etcd, &security, &transfer, has_rdma, &mut report).await?;
    model::examine(&model, &mut report).await?;
    ensure!(report.problems == 0, "problems found: {}", report.problems);
    Ok(())
}
