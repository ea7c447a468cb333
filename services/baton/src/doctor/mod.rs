//! `baton doctor`: whether this machine is fit to run a worker, and what to do if it is not.

mod cluster;
mod cuda;
mod machine;
mod storage;

use std::fmt::Display;
use std::io::{Write, stdout};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use baton_store::RedisUrl;
use baton_transport::{PortRange, TransportKind};
use baton_wire::{Etcd, EtcdArgs, Security, SecurityArgs};
use clap::Args;

use crate::client::printable;

/// The flags are a worker's, so that in a worker's environment the doctor sees what the worker does.
#[derive(Args)]
pub struct DoctorArgs {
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

#[derive(Args)]
#[command(next_help_heading = "Transfer")]
struct TransferArgs {
    /// The address to take test transfers on [default: the one that faces each worker]
    #[arg(long)]
    host: Option<IpAddr>,
    /// The address at which workers reach this machine, if it is not that one
    #[arg(long, value_name = "ADDR")]
    advertise: Option<String>,
    /// How pages travel: auto, rdma, ucx or tcp
    #[arg(long, default_value = "auto")]
    transport: TransportKind,
    /// The RDMA devices to use, such as mlx5_0:1, separated by commas [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    rdma_devices: Vec<String>,
    /// The ports to take test transfers on, such as 7000-7015; one must be free [default: any]
    #[arg(long, value_name = "RANGE")]
    transfer_ports: Option<PortRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Severity {
    Good,
    /// Baton works, but could be faster.
    Note,
    Problem,
}

struct CheckResult {
    severity: Severity,
    seen: String,
    advice: Option<String>,
}

impl CheckResult {
    fn good(seen: impl Display) -> Self {
        Self { severity: Severity::Good, seen: seen.to_string(), advice: None }
    }

    fn new(severity: Severity, seen: impl Display, advice: impl Display) -> Self {
        Self { severity, seen: seen.to_string(), advice: Some(advice.to_string()) }
    }
}

/// Prints findings as they come, since a dead worker takes seconds to give up on.
#[derive(Default)]
struct DoctorReport {
    problems: usize,
}

impl DoctorReport {
    fn add(&mut self, subject: &str, CheckResult { severity, seen, advice }: CheckResult) -> Result<()> {
        let mark = match severity {
            Severity::Good => "ok",
            Severity::Note => "note",
            Severity::Problem => "PROBLEM",
        };
        self.problems += usize::from(severity == Severity::Problem);
        writeln!(stdout(), "{mark:8} {subject:14} {}", printable(&seen).replace('\n', " "))?;
        Ok(advice.map_or(Ok(()), |advice| writeln!(stdout(), "{:23} -> {}", "", printable(&advice)))?)
    }
}

pub async fn run(DoctorArgs { transfer, etcd, security, cache_redis }: DoctorArgs) -> Result<()> {
    let (etcd, security) = (Etcd::new(&etcd)?, Security::load(&security)?);
    let mut report = DoctorReport::default();
    let has_rdma = machine::examine(&transfer, &mut report)?;
    cuda::examine(&mut report)?;
    if let Some(url) = cache_redis {
        report.add("redis", storage::examine(url))?;
    }
    cluster::examine(etcd, &security, &transfer, has_rdma, &mut report).await?;
    ensure!(report.problems == 0, "problems found: {}", report.problems);
    Ok(())
}
