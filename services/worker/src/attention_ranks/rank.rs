//! A rank's process: a worker with the flags of the one that started it, and ports of its own.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use baton_engine::{LeaderEvent, LockstepMember, RankConfig, RankStatus};
use baton_wire::Probes;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::args::{ModelFolders, WorkerArgs};
use crate::serving::{ClusterAccess, serve};
use crate::status::WorkerStatus;
use crate::{group, machine};

/// Returns when the whole group has stopped or failed. End the process then.
pub async fn run_attention_rank(args: WorkerArgs, access: ClusterAccess, stop: CancellationToken) -> Result<()> {
    let config = RankConfig::read(std::io::stdin()).context("only a worker can start a rank")?;
    let reports = config.reports;
    // The leader's word to drain must not count as a first signal, after which a real one would end the process.
    group::exit_unless_reporting(reports, run(args, config, access, stop.child_token()).await)
}

async fn run(mut args: WorkerArgs, config: RankConfig, access: ClusterAccess, stop: CancellationToken) -> Result<()> {
    let (folders, index) = (ModelFolders::of_rank(&config), config.member % group::local_ranks(&args)?);
    let (status, address) = (Arc::new(WorkerStatus::default()), Arc::new(OnceLock::new()));
    let (shown, served, draining) = (status.clone(), address.clone(), stop.clone());
    let describe = move || RankStatus {
        address: served.get().copied(),
        is_stuck: !shown.healthy(),
        is_ready: shown.ready(),
        metrics: Probes::metrics(shown.as_ref()),
    };
    let (ended, mut end) = mpsc::channel(1);
    let on_event = move |event| match event {
        LeaderEvent::Drain => draining.cancel(),
        LeaderEvent::End(outcome) => _ = ended.try_send(outcome),
    };
    let member = tokio::task::spawn_blocking(move || LockstepMember::join(config, describe, on_event)).await??;
    let leader = member.line();

    let on_ready = |addresses: &[SocketAddr], _| {
        address.get_or_init(|| addresses[0]);
        leader.report();
    };
    let work = async {
        take_own_address(&mut args, index as u16, member.ip())?;
        serve(args, folders, access, status, Some(member), on_ready, stop.clone()).await
    };
    let drain_all = async {
        stop.cancelled().await;
        leader.ask_to_drain();
    };
    let finish = async { leader.finish(work.await.map_err(|error| format!("{error:#}"))) };
    // The leader has the last word, so that the cause of a failure is given once.
    let serving = async {
        tokio::join!(drain_all, finish);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = end.recv() => outcome,
        never = serving => never,
    };
    Ok(outcome.context("the group has ended")??)
}

/// `index` counts this host's ranks, and `facing` is the address from which they reach the leader.
fn take_own_address(args: &mut WorkerArgs, index: u16, facing: IpAddr) -> Result<()> {
    let own = |port: u16| match port {
        0 => Ok(0),
        first => first.checked_add(index).with_context(|| format!("there is no port for each rank from {first} on")),
    };
    args.port = own(args.port)?;
    if args.group_index > 0 {
        // `--advertise` names the leader's host, and other hosts could not reach a loopback address.
        if args.host.is_loopback() {
            args.host = facing;
        }
        args.advertise = args.host.is_unspecified().then(|| facing.to_string());
    } else if let Some(given) = &args.advertise {
        let first = machine::advertised(Some(given), (args.host, 0).into(), None::<&str>)?;
        if first.port() != 0 {
            args.advertise = Some(SocketAddr::new(first.ip(), own(first.port())?).to_string());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct RankFlags {
        #[command(flatten)]
        worker: WorkerArgs,
    }

    #[test]
    fn each_rank_takes_the_next_port_and_an_address_of_its_own_host() {
        let third = |flags: &str| {
            let mut args = RankFlags::parse_from(["worker", "model"].into_iter().chain(flags.split(' '))).worker;
            take_own_address(&mut args, 2, [192, 0, 2, 9].into()).ok()?;
            Some(format!("{}:{} {}", args.host, args.port, args.advertise.unwrap_or_default()))
        };
        for (flags, expected) in [
            ("--port 0", "127.0.0.1:0 "),
            ("--port 700 --host 0.0.0.0 --advertise 192.0.2.1", "0.0.0.0:702 192.0.2.1"),
            ("--port 700 --host 0.0.0.0 --advertise 192.0.2.1:800", "0.0.0.0:702 192.0.2.1:802"),
            ("--port 700 --host 0.0.0.0 --advertise 192.0.2.1:800 --group-index 1", "0.0.0.0:702 192.0.2.9"),
            ("--host 192.0.2.5 --advertise 192.0.2.1 --group-index 1", "192.0.2.5:0 "),
            ("--group-index 1", "192.0.2.9:0 "),
        ] {
            assert_eq!(third(flags).as_deref(), Some(expected), "{flags}");
        }
        assert_eq!(third("--port 65534"), None);
    }
}
