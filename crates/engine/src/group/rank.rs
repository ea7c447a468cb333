//! One rank's process: it loads its slice of the model, and runs the leader's steps.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use baton_model::{Checkpoint, Error, Result, Shard};
use baton_protocol::{AdapterId, Step};
use baton_transport::exchange::RankPaths;
use parking_lot::Mutex;

use super::collective::RankLinks;
use super::delta::Unpacker;
use super::protocol::{
    self, Greeting, HEARTBEAT_INTERVAL, JOIN_TIMEOUT, LeaderCommand, PAGE_BATCH_BYTES, RankReply, SILENCE_TIMEOUT,
};
use super::{JoinToken, RankConfig, lost};
use crate::Engine;

/// How many commands are read ahead of the one being run. Beyond that, the leader's writes wait.
const READ_AHEAD: usize = 64;

/// The connection to the leader, for the threads that write to it.
struct Replies(Mutex<TcpStream>);

impl Replies {
    fn send(&self, reply: &RankReply, payload: &[u8]) -> Result<()> {
        protocol::send(&self.0.lock(), reply, payload).map_err(leader_lost)
    }
}

fn bad_pages(error: impl Display) -> Error {
    lost("bad pages", error)
}

fn leader_lost(error: io::Error) -> Error {
    lost("lost the group's leader", error)
}

/// Returns when the leader stops or is lost, even if a step is still stuck on another rank. End the process then.
pub fn run_rank(config: RankConfig) -> Result<()> {
    let JoinedGroup { leader, greeting, listener, roster, token } = join(&config)?;
    let replies = Arc::new(Replies(Mutex::new(leader.try_clone().map_err(leader_lost)?)));
    let progress = Arc::new(OnceLock::<Arc<AtomicU64>>::new());
    let (commands, queue) = mpsc::sync_channel(READ_AHEAD);
    let (finish, finished) = mpsc::channel();

    let (their_replies, their_progress) = (replies.clone(), progress.clone());
    std::thread::spawn(move || {
        let work = std::panic::AssertUnwindSafe(|| {
            let paths = RankPaths::new(&config.transport).map_err(|error| Error::Peer(error.to_string()))?;
            let links = RankLinks::connect(&Greeting { token, ..greeting }, &listener, &roster, &paths);
            let links = links.map_err(|error| lost("cannot reach the other ranks", error))?;
            let shard = config.shape.shard(config.member);
            let checkpoint = Checkpoint::open(&config.model)?.with_drafter(config.drafter.as_ref())?;
            let engine = crate::load_shard(&checkpoint, &config.options, shard, Box::new(links))?;
            their_progress.get_or_init(|| engine.progress());
            their_replies.send(&RankReply::Loaded(Box::new(engine.info().clone())), &[])?;
            let kv_heads =
                |rank| checkpoint.slice(Shard { rank, ..shard }, config.options.kv_type).map(|slice| slice.kv_heads);
            let returns_pages = shard.rank == 0 || kv_heads(shard.rank - 1)? != kv_heads(shard.rank)?;
            let (adapters, unpacker) = (HashMap::new(), Unpacker::default());
            let mut rank = RankRunner { engine, shard, returns_pages, adapters, unpacker, replies: &their_replies };
            queue.iter().try_for_each(|(command, payload): (LeaderCommand, Vec<u8>)| rank.handle(command, &payload))
        });
        let outcome = std::panic::catch_unwind(work).unwrap_or_else(|_| Err(Error::Peer("it panicked".into())));
        if let Err(error) = outcome {
            // The leader says why, once, and then stops every rank.
            let _ = their_replies.send(&RankReply::Failed(error.to_string()), &[]);
        }
    });
    std::thread::spawn(move || {
        let outcome = loop {
            match protocol::receive(&leader) {
                Ok((LeaderCommand::Stop, _)) => break Ok(()),
                Ok((LeaderCommand::Failed(reason), _)) => break Err(lost("the group has failed", reason)),
                Ok(command) => _ = commands.send(command),
                Err(error) => break Err(leader_lost(error)),
            }
        };
        finish.send(outcome)
    });
    loop {
        let heartbeat =
            replies.send(&RankReply::Heartbeat(progress.get().map_or(0, |count| count.load(Ordering::Relaxed))), &[]);
        // The outcome comes first, since a heartbeat fails once the leader has said to stop.
        if let Ok(outcome) = finished.recv_timeout(HEARTBEAT_INTERVAL) {
            return outcome;
        }
        heartbeat?;
    }
}

/// What a rank has once its group has formed.
struct JoinedGroup {
    leader: TcpStream,
    greeting: Greeting,
    listener: TcpListener,
    roster: Vec<SocketAddr>,
    token: JoinToken,
}

/// Asks until a leader admits this rank. One that refuses it may be about to be replaced: an upgrade goes host by
/// host, and moves on only while the new ones stay up.
fn join(config: &RankConfig) -> Result<JoinedGroup> {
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

fn ask(config: &RankConfig, leader: TcpStream) -> Result<JoinedGroup> {
    let (greeting, listener) = greet(config, &leader).map_err(leader_lost)?;
    match protocol::receive(&leader).map_err(leader_lost)?.0 {
        LeaderCommand::Roster(roster, token) => Ok(JoinedGroup { leader, greeting, listener, roster, token }),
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

struct RankRunner<'a> {
    engine: Box<dyn Engine>,
    shard: Shard,
    /// Ranks that share a KV head fill the same bytes, so only the first of them sends those to the leader.
    returns_pages: bool,
    /// This engine's id for each of the leader's adapter ids.
    adapters: HashMap<AdapterId, AdapterId>,
    unpacker: Unpacker,
    replies: &'a Replies,
}

impl RankRunner<'_> {
    fn handle(&mut self, command: LeaderCommand, payload: &[u8]) -> Result<()> {
        match command {
            LeaderCommand::Pages(pages) => {
                let memory = self.engine.memory();
                let parts = protocol::split_payload(&pages, payload, memory.layout().page_bytes());
                for (page, part) in parts.map_err(bad_pages)? {
                    memory.write(page).map_err(bad_pages)?.copy_from(0, part).map_err(bad_pages)?;
                }
                Ok(())
            }
            LeaderCommand::Step(packed) => {
                let step = self.unpacker.unpack(packed);
                self.step(step)
            }
            LeaderCommand::Encode(slice) => {
                let embeddings = self.engine.encode(slice)?;
                self.replies.send(&RankReply::Encoded(if self.shard.rank == 0 { embeddings } else { None }), &[])
            }
            LeaderCommand::LoadAdapter(id, folder) => {
                let loaded = self.engine.load_adapter(&folder).inspect(|info| _ = self.adapters.insert(id, info.id));
                self.replies
                    .send(&RankReply::Adapter(loaded.map(|info| info.digest).map_err(|error| error.to_string())), &[])
            }
            LeaderCommand::UnloadAdapter(id) => {
                if let Some(own) = self.adapters.remove(&id) {
                    self.engine.unload_adapter(own);
                }
                Ok(())
            }
            LeaderCommand::Roster(..) | LeaderCommand::Refused(_) | LeaderCommand::Stop | LeaderCommand::Failed(_) => {
                Err(lost("the leader", "it spoke out of turn"))
            }
        }
    }

    fn step(&mut self, mut step: Step) -> Result<()> {
        for id in step.chunks.iter_mut().filter_map(|chunk| chunk.adapter.as_mut()) {
            *id = *self.adapters.get(id).ok_or_else(|| lost("the leader", "it named an unknown adapter"))?;
        }
        let layout = self.engine.info().layout;
        let finished =
            if self.returns_pages { protocol::finished_pages(&step, layout.page_tokens) } else { Vec::new() };
        match self.engine.submit(step) {
            Err(error) if !error.is_fatal() => {
                return self.replies.send(&RankReply::Stepped(Err(error.to_string())), &[]);
            }
            result => result?,
        }
        let outputs = self.engine.complete()?;
        for pages in finished.chunks(PAGE_BATCH_BYTES.div_ceil(layout.page_bytes())) {
            let (memory, mut bytes) = (self.engine.memory(), Vec::with_capacity(pages.len() * layout.page_bytes()));
            for &page in pages {
                bytes.extend(memory.read(page).map_err(bad_pages)?.to_vec().map_err(bad_pages)?);
            }
            self.replies.send(&RankReply::Pages(pages.to_vec()), &bytes)?;
        }
        let gives_outputs = self.shard.is_last_stage() && self.shard.rank == 0;
        self.replies.send(&RankReply::Stepped(Ok(if gives_outputs { outputs } else { Vec::new() })), &[])
    }
}
