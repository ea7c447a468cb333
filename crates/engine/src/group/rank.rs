//! One rank's process: it loads its slice of the model, and runs the leader's steps.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use baton_model::{Checkpoint, Error, Result};
use baton_transport::TransferAgent;
use baton_transport::exchange::RankPaths;
use baton_transport::{StartError, TransportConfig};
use parking_lot::Mutex;

use super::collective::RankLinks;
use super::protocol::{self, Greeting, HEARTBEAT_INTERVAL, JOIN_TIMEOUT, LeaderCommand, RankReply, SILENCE_TIMEOUT};
use super::runner::RankRunner;
use super::storage::serve_slices;
use super::weights::serve_weights;
use super::{JoinToken, RankConfig, lost};
use crate::expert_meter::ExpertMeter;

/// How many commands are read ahead of the one being run. Beyond that, the leader's writes wait.
const READ_AHEAD: usize = 64;

/// What a rank's threads share.
struct RankShared {
    leader: Mutex<TcpStream>,
    /// These three are set once the model is loaded.
    progress: OnceLock<Arc<AtomicU64>>,
    expert_meter: OnceLock<ExpertMeter>,
    agent: OnceLock<TransferAgent>,
}

impl RankShared {
    fn reply(&self, reply: &RankReply) -> Result<()> {
        protocol::send(&self.leader.lock(), reply, &[]).map_err(leader_lost)
    }
}

pub fn leader_lost(error: io::Error) -> Error {
    lost("lost the group's leader", error)
}

/// Returns when the leader stops or is lost, even if a step is still stuck on another rank. End the process then.
pub fn run_rank(config: RankConfig) -> Result<()> {
    let (leader, group) = join(&config)?;
    let writer = Mutex::new(leader.try_clone().map_err(leader_lost)?);
    let (progress, expert_meter, agent) = Default::default();
    let shared = Arc::new(RankShared { leader: writer, progress, expert_meter, agent });
    let (commands, queue) = mpsc::sync_channel(READ_AHEAD);
    // The leader waits for the answer to each folder.
    let (to_prepare, folders) = mpsc::channel();
    let (finish, finished) = mpsc::channel();

    let theirs = shared.clone();
    std::thread::spawn(move || {
        let work = std::panic::AssertUnwindSafe(|| load_and_serve(&config, group, &theirs, &queue, folders));
        let outcome = std::panic::catch_unwind(work).unwrap_or_else(|_| Err(Error::Peer("it panicked".into())));
        if let Err(error) = outcome {
            // The leader says why, once, and then stops every rank.
            let _ = theirs.reply(&RankReply::Failed(error.to_string()));
        }
    });
    let theirs = shared.clone();
    std::thread::spawn(move || {
        let outcome = loop {
            match protocol::receive(&leader).map(|(command, _)| (command, theirs.agent.get())) {
                Ok((LeaderCommand::Stop, _)) => break Ok(()),
                Ok((LeaderCommand::Failed(reason), _)) => break Err(lost("the group has failed", reason)),
                Ok((LeaderCommand::Transfer(command), Some(agent))) => agent.carry_out(command),
                Ok((LeaderCommand::Prepare(folder), _)) => _ = to_prepare.send(folder),
                Ok((command, _)) => _ = commands.send(command),
                Err(error) => break Err(leader_lost(error)),
            }
        };
        finish.send(outcome)
    });
    loop {
        let progress = shared.progress.get().map_or(0, |count| count.load(Ordering::Relaxed));
        let experts = shared.expert_meter.get().and_then(|meter| meter.read().pop()).map(RankReply::Experts);
        let heartbeat = experts.iter().chain([&RankReply::Heartbeat(progress)]).try_for_each(|it| shared.reply(it));
        // The outcome comes first, since a heartbeat fails once the leader has said to stop.
        if let Ok(outcome) = finished.recv_timeout(HEARTBEAT_INTERVAL) {
            return outcome;
        }
        heartbeat?;
    }
}

/// Loads the rank's slice, opens its pages to transfers and storage, and then runs the leader's commands.
fn load_and_serve(
    config: &RankConfig,
    JoinedGroup { greeting, listener, roster, token }: JoinedGroup,
    shared: &Arc<RankShared>,
    queue: &mpsc::Receiver<LeaderCommand>,
    folders: mpsc::Receiver<Option<PathBuf>>,
) -> Result<()> {
    let greeting = Greeting { token, ..greeting };
    let leader = shared.leader.lock().peer_addr().map_err(leader_lost)?;
    let storage = TcpStream::connect_timeout(&leader, SILENCE_TIMEOUT).map_err(leader_lost)?;
    storage.set_nodelay(true).and_then(|()| protocol::send(&storage, &greeting, &[])).map_err(leader_lost)?;

    let mut transport = config.transport.clone();
    if transport.advertise.is_unspecified() {
        (transport.bind, transport.advertise) = (greeting.address.ip(), greeting.address.ip());
    }
    let paths = RankPaths::new(&transport).map_err(|error| Error::Peer(error.to_string()))?;
    let links = RankLinks::connect(&greeting, &listener, &roster, &paths);
    let links = links.map_err(|error| lost("cannot reach the other ranks", error))?;
    let shard = config.shape.shard(config.member);
    let checkpoint = Checkpoint::open(&config.model)?.with_context(config.options.max_length);
    let checkpoint = checkpoint.with_drafter(config.drafter.as_ref())?;
    let engine = crate::load_shard(&checkpoint, &config.options, shard, Box::new(links))?;
    shared.progress.get_or_init(|| engine.progress());
    shared.expert_meter.get_or_init(|| engine.expert_meter());

    let memory = engine.memory().expect("a rank has one device");
    // The transport's threads must not wait for the leader. A leg has two reports, and the scheduler bounds the legs.
    let (report, reports) = mpsc::channel();
    let start = |transport: TransportConfig| {
        let report = report.clone();
        TransferAgent::start(transport, memory.clone(), move |it| _ = report.send(RankReply::Transfer(it)))
    };
    let agent = match start(transport.clone()) {
        // A group once needed only one port, and a range that was sized for that must still start it.
        Err(error @ StartError::Listen { .. }) if transport.ports.is_some() => {
            tracing::warn!("{error}; this rank takes another port, since --transfer-ports lacks one for each rank");
            start(TransportConfig { ports: None, ..transport })
        }
        started => started,
    };
    let agent = agent.map_err(|error| Error::Peer(error.to_string()))?;
    shared.agent.get_or_init(|| agent);
    let theirs = shared.clone();
    std::thread::spawn(move || reports.iter().try_for_each(|report| theirs.reply(&report)));
    std::thread::spawn(move || serve_slices(&storage, &memory));
    let (updater, theirs) = (engine.weight_updater(), shared.clone());
    std::thread::spawn(move || serve_weights(updater.as_ref(), &folders, |reply| theirs.reply(reply)));

    shared.reply(&RankReply::Loaded(Box::new(engine.info().clone())))?;
    let reply = |reply: &RankReply| shared.reply(reply);
    let mut runner = RankRunner::new(engine, shard, &reply);
    queue.iter().try_for_each(|command| runner.handle(command))
}

/// What a rank has once its group has formed.
pub struct JoinedGroup {
    pub greeting: Greeting,
    pub listener: TcpListener,
    pub roster: Vec<SocketAddr>,
    pub token: JoinToken,
}

/// Asks until a leader admits this rank. One that refuses it may be about to be replaced: an upgrade goes host by
/// host, and moves on only while the new ones stay up.
pub fn join(config: &RankConfig) -> Result<(TcpStream, JoinedGroup)> {
    let (deadline, mut said) = (Instant::now() + JOIN_TIMEOUT, String::new());
    loop {
        let error = match TcpStream::connect(&config.leader) {
            Ok(leader) => match ask(config, leader) {
                Ok(place) => return Ok(place),
                Err(error) => {
                    if config.reports && said != error.to_string() {
                        said = error.to_string();
                        tracing::warn!("{said}; trying again");
                    }
                    error
                }
            },
            // The leader's host may start later, and its name may not resolve until then.
            Err(error) => {
                let is_hopeless = error.kind() == io::ErrorKind::InvalidInput;
                let error = lost(format_args!("cannot reach {}", config.leader), error);
                if is_hopeless {
                    return Err(error);
                }
                error
            }
        };
        if Instant::now() >= deadline {
            return Err(error);
        }
        std::thread::sleep(HEARTBEAT_INTERVAL);
    }
}

fn ask(config: &RankConfig, leader: TcpStream) -> Result<(TcpStream, JoinedGroup)> {
    let (greeting, listener) = greet(config, &leader).map_err(leader_lost)?;
    match protocol::receive(&leader).map_err(leader_lost)?.0 {
        LeaderCommand::Roster(roster, token) => Ok((leader, JoinedGroup { greeting, listener, roster, token })),
        LeaderCommand::Refused(reason) => Err(lost("the group's leader refused this rank", reason)),
        _ => Err(lost("the leader", "it spoke out of turn")),
    }
}

fn greet(config: &RankConfig, leader: &TcpStream) -> io::Result<(Greeting, TcpListener)> {
    leader.set_nodelay(true)?;
    // With this timeout, unacknowledged heartbeats show that the leader's host is gone.
    socket2::SockRef::from(leader).set_tcp_user_timeout(Some(3 * SILENCE_TIMEOUT))?;
    let listener = TcpListener::bind((leader.local_addr()?.ip(), 0))?;
    let RankConfig { token, shape, member, .. } = *config;
    let greeting =
        Greeting { version: env!("CARGO_PKG_VERSION").into(), token, shape, member, address: listener.local_addr()? };
    protocol::send(leader, &greeting, &[])?;
    Ok((greeting, listener))
}
