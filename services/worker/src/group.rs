//! `--tp` and `--pp`: starting this host's ranks, as the group's leader or as one of its other hosts.

use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_engine::{Checkpoint, Engine, EngineOptions, Shard};
use baton_engine::{Group, GroupShape, JoinToken, LocalRanks, RankConfig};
use baton_kv::KvType;
use tokio_util::sync::CancellationToken;

use crate::args::{ModelFolders, WorkerArgs};
use crate::inbox::{EngineInbox, EngineMessage};

/// How much longer than the leader's drain the other hosts wait for it, after their own SIGTERM.
const STOP_MARGIN: Duration = Duration::from_secs(5);

fn join_token(args: &WorkerArgs, secret: &str) -> JoinToken {
    JoinToken::new(secret, args.group_revision.as_deref())
}

pub fn is_group(args: &WorkerArgs) -> bool {
    args.engine.tp * args.engine.pp > 1
}

/// How many ranks each host runs.
pub fn local_ranks(args: &WorkerArgs) -> Result<usize> {
    let (members, hosts) = (args.engine.tp * args.engine.pp, args.group_hosts);
    ensure!(members % hosts == 0, "--tp times --pp is {members}, which --group-hosts {hosts} does not divide");
    ensure!(args.group_index < hosts, "--group-index {} is not below --group-hosts {hosts}", args.group_index);
    ensure!(hosts == 1 || args.group_leader.is_some(), "--group-hosts {hosts} needs --group-leader HOST:PORT");
    Ok(members / hosts)
}

/// How many times over a host holds the KV pool, at most.
pub fn host_pool_copies(args: &WorkerArgs, folders: &ModelFolders) -> Result<f64> {
    if is_group(args) { pool_copies(&folders.checkpoint()?, args.engine.shape()?, local_ranks(args)?) } else { Ok(1.0) }
}

/// Each rank holds its slice. Slices overlap when ranks outnumber KV heads.
fn pool_copies(checkpoint: &Checkpoint, shape: GroupShape, local_ranks: usize) -> Result<f64> {
    // The ratio is the same for every KV type.
    let page_bytes = |shard| checkpoint.slice(shard, KvType::Bf16).map(|slice| slice.layout.page_bytes());
    let slices = (0..shape.members()).map(|member| page_bytes(shape.shard(member))).collect::<Result<Vec<_>, _>>()?;
    let fullest_host: usize = slices.chunks(local_ranks).map(|host| host.iter().sum()).max().unwrap_or(0);
    Ok(fullest_host as f64 / page_bytes(Shard::WHOLE)? as f64)
}

fn start_ranks(
    args: &WorkerArgs,
    leader: String,
    token: JoinToken,
    advertise: IpAddr,
    folders: &ModelFolders,
    options: EngineOptions,
) -> Result<LocalRanks> {
    let (count, mut command) = (local_ranks(args)?, Command::new(std::env::current_exe()?));
    // Ctrl-C must reach only the worker, which stops its ranks after the last stream.
    command.args(&args.rank_command).process_group(0);
    let shape = args.engine.shape()?;
    let config = |index| RankConfig {
        leader: leader.clone(),
        token,
        shape,
        member: args.group_index * count + index,
        reports: args.group_index > 0 && index == 0,
        model: folders.model.clone(),
        drafter: folders.drafter.clone(),
        draft: folders.draft.clone(),
        options: EngineOptions { colocated_index: options.colocated_index + index, ..options.clone() },
        transport: args.transport_config(advertise),
    };
    LocalRanks::start(&mut command, (0..count).map(config)).context("cannot start a rank's process")
}

/// Opens the leader's port, and starts this host's ranks. Call it on a thread that lives as long as the group, since the
/// kernel ties the ranks' lives to it.
pub fn start_as_leader(
    args: &WorkerArgs,
    advertise: IpAddr,
    folders: &ModelFolders,
    options: EngineOptions,
    secret: &str,
) -> Result<(TcpListener, JoinToken, LocalRanks)> {
    // A shape that cannot work is refused before anything starts.
    folders.checkpoint()?.slice(args.engine.shape()?.shard(0), options.kv_type)?;
    let (ip, port, token) = match args.group_leader.as_ref().filter(|_| args.group_hosts > 1) {
        Some(leader) => {
            let port = leader.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
            (
                args.host,
                port.with_context(|| format!("--group-leader {leader:?} is not HOST:PORT"))?,
                join_token(args, secret),
            )
        }
        None => (IpAddr::from(Ipv4Addr::LOCALHOST), 0, JoinToken::random()),
    };
    let listener = TcpListener::bind((ip, port)).with_context(|| format!("cannot listen for ranks on port {port}"))?;
    // Ranks listen where they call from, and those of other hosts must reach that address.
    let leader = match &args.group_leader {
        Some(leader) if args.group_hosts > 1 => leader.clone(),
        _ => listener.local_addr()?.to_string(),
    };
    Ok((listener, token, start_ranks(args, leader, token, advertise, folders, options)?))
}

/// Loads the model over the whole group, on a thread that suits [`start_as_leader`].
pub fn lead(
    args: &WorkerArgs,
    advertise: IpAddr,
    folders: &ModelFolders,
    options: EngineOptions,
    secret: &str,
    inbox: EngineInbox,
) -> Result<Box<dyn Engine>> {
    let (listener, token, ranks) = start_as_leader(args, advertise, folders, options, secret)?;
    let (checkpoint, shape) = (folders.checkpoint()?, args.engine.shape()?);
    let on_failure = move |reason: &str| inbox.send(EngineMessage::EngineFailed(reason.into()));
    Ok(Box::new(Group::assemble(&checkpoint, shape, args.engine.kv_type, &listener, token, ranks, on_failure)?))
}

/// Runs this host's ranks until the leader stops them, or one of them fails.
pub fn follow(
    args: &WorkerArgs,
    folders: &ModelFolders,
    options: EngineOptions,
    secret: &str,
    stop: &CancellationToken,
) -> Result<()> {
    let leader = args.group_leader.clone().context("--group-index needs --group-leader HOST:PORT")?;
    tracing::info!(leader, index = args.group_index, "joining a group");
    // `--advertise` names the leader, and other hosts could not reach a loopback address.
    let advertise = if args.host.is_loopback() { Ipv4Addr::UNSPECIFIED.into() } else { args.host };
    let mut ranks = start_ranks(args, leader, join_token(args, secret), advertise, folders, options)?;
    let mut deadline = None;
    loop {
        if let Some(status) = ranks.ended()? {
            ensure!(status.success(), "the group has failed: a rank ended ({status})");
            return Ok(());
        }
        let drain = Duration::from_secs(args.engine.worker_drain_seconds.into());
        if stop.is_cancelled() && Instant::now() > *deadline.get_or_insert(Instant::now() + drain + STOP_MARGIN) {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// The body of `baton rank`.
pub fn run_rank() -> Result<()> {
    let config = RankConfig::read(std::io::stdin()).context("only a worker can start a rank")?;
    exit_unless_reporting(config.reports, baton_engine::run_rank(config).map_err(Into::into))
}

/// Only one process on each host says why the group has failed.
pub fn exit_unless_reporting(reports: bool, outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if !reports => {
            tracing::debug!("{error}");
            std::process::exit(1)
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn the_pool_is_counted_once_for_each_rank_that_holds_a_head() {
        let copies = |family: &str, ranks, stages, local_ranks| {
            let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/fixtures");
            let checkpoint = Checkpoint::open(fixtures.join(family)).unwrap();
            pool_copies(&checkpoint, GroupShape { ranks, stages, spread: Default::default() }, local_ranks).unwrap()
        };
        assert_eq!([copies("llama3", 2, 1, 2), copies("llama3", 2, 2, 4), copies("llama3", 4, 1, 4)], [1.0, 1.0, 2.0]);
        assert_eq!(copies("llama3", 2, 1, 1), 0.5);
        // Latent attention has one KV head, which every rank holds.
        assert_eq!([copies("deepseek_v3", 4, 1, 4), copies("deepseek_v3", 4, 1, 2)], [4.0, 2.0]);
    }
}
