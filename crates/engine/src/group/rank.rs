//! One rank's process: it loads its slice of the model, and runs the leader's steps.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use baton_kv::CopyPlan;
use baton_model::{AdapterId, Checkpoint, Engine, Error, Result, Shard, Step};
use baton_transport::exchange::RankPaths;
use baton_transport::slices::{gather, scatter};
use parking_lot::Mutex;

use super::collective::Links;
use super::delta::Unpacker;
use super::protocol::{self, Command, Greeting, JOIN_TIMEOUT, PAGE_BATCH_BYTES, PULSE, Reply, SILENCE};
use super::{JoinToken, RankConfig, lost};

/// Commands read ahead of the one being run. Past it, the leader's writes wait.
const READ_AHEAD: usize = 64;

/// The connection to the leader, for the threads that write to it.
struct Replies(Mutex<TcpStream>);

impl Replies {
    fn send(&self, reply: &Reply, payload: &[u8]) -> Result<()> {
        protocol::send(&self.0.lock(), reply, payload).map_err(leader_lost)
    }
}

fn leader_lost(error: io::Error) -> Error {
    lost("lost the group's leader", error)
}

/// Returns when the leader stops or is lost, even if a step is still stuck on another rank. End the process then.
pub fn run_rank(assignment: RankConfig) -> Result<()> {
    let Seat { leader, greeting, listener, roster, pass } = join(&assignment)?;
    let replies = Arc::new(Replies(Mutex::new(leader.try_clone().map_err(leader_lost)?)));
    let progress = Arc::new(OnceLock::<Arc<AtomicU64>>::new());
    let (commands, queue) = mpsc::sync_channel(READ_AHEAD);
    let (finish, finished) = mpsc::channel();

    let (their_replies, their_progress) = (replies.clone(), progress.clone());
    std::thread::spawn(move || {
        let work = std::panic::AssertUnwindSafe(|| {
            let paths = RankPaths::new(&assignment.transport).map_err(|error| Error::Peer(error.to_string()))?;
            let links = Links::connect(&Greeting { pass, ..greeting }, &listener, &roster, &paths);
            let links = links.map_err(|error| lost("cannot reach the other ranks", error))?;
            let shard = assignment.shape.shard(assignment.member);
            let checkpoint = Checkpoint::open(&assignment.model)?;
            let engine = baton_model::load_shard(&checkpoint, &assignment.options, shard, Box::new(links))?;
            their_progress.get_or_init(|| engine.progress());
            their_replies.send(&Reply::Loaded(Box::new(engine.info().clone())), &[])?;
            let kv_heads = |rank| checkpoint.slice(Shard { rank, ..shard }).map(|slice| slice.kv_heads);
            let returns_pages = shard.rank == 0 || kv_heads(shard.rank - 1)? != kv_heads(shard.rank)?;
            let (adapters, unpacker) = (HashMap::new(), Unpacker::default());
            let mut rank = Rank { engine, shard, returns_pages, adapters, unpacker, replies: &their_replies };
            queue.iter().try_for_each(|(command, payload): (Command, Vec<u8>)| rank.obey(command, &payload))
        });
        let outcome = std::panic::catch_unwind(work).unwrap_or_else(|_| Err(Error::Peer("it panicked".into())));
        if let Err(error) = outcome {
            // The leader says why, once, and then stops every rank.
            let _ = their_replies.send(&Reply::Failed(error.to_string()), &[]);
        }
    });
    std::thread::spawn(move || {
        let outcome = loop {
            match protocol::receive(&leader) {
                Ok((Command::Stop, _)) => break Ok(()),
                Ok((Command::Failed(reason), _)) => break Err(lost("the group has failed", reason)),
                Ok(command) => _ = commands.send(command),
                Err(error) => break Err(leader_lost(error)),
            }
        };
        finish.send(outcome)
    });
    loop {
        let pulse = replies.send(&Reply::Pulse(progress.get().map_or(0, |count| count.load(Ordering::Relaxed))), &[]);
        // A leader that has said stop no longer listens.
        if let Ok(outcome) = finished.recv_timeout(PULSE) {
            return outcome;
        }
        pulse?;
    }
}

/// A place in a group that has formed.
struct Seat {
    leader: TcpStream,
    greeting: Greeting,
    listener: TcpListener,
    roster: Vec<SocketAddr>,
    pass: JoinToken,
}

/// Asks until a leader admits this rank. One that refuses it may be about to be replaced: an upgrade goes host by
/// host, and moves on only while the new ones stay up.
fn join(assignment: &RankConfig) -> Result<Seat> {
    let (deadline, mut said) = (Instant::now() + JOIN_TIMEOUT, String::new());
    loop {
        let error = match TcpStream::connect(&assignment.leader) {
            Ok(leader) => match ask(assignment, leader) {
                Ok(seat) => return Ok(seat),
                Err(error) => {
                    if assignment.reports && said != error.to_string() {
                        said = error.to_string();
                        tracing::warn!("{said}; trying again");
                    }
                    error
                }
            },
            // The leader's host may start later, and its name may not resolve until then.
            Err(error) => {
                let is_hopeless = error.kind() == io::ErrorKind::InvalidInput;
                let error = lost(format_args!("cannot reach {}", assignment.leader), error);
                if is_hopeless {
                    return Err(error);
                }
                error
            }
        };
        if Instant::now() >= deadline {
            return Err(error);
        }
        std::thread::sleep(PULSE);
    }
}

fn ask(assignment: &RankConfig, leader: TcpStream) -> Result<Seat> {
    let (greeting, listener) = greet(assignment, &leader).map_err(leader_lost)?;
    match protocol::receive(&leader).map_err(leader_lost)?.0 {
        Command::Roster(roster, pass) => Ok(Seat { leader, greeting, listener, roster, pass }),
        Command::Refused(reason) => Err(lost("the group's leader refused this rank", reason)),
        _ => Err(lost("the leader", "it spoke out of turn")),
    }
}

fn greet(assignment: &RankConfig, leader: &TcpStream) -> io::Result<(Greeting, TcpListener)> {
    leader.set_nodelay(true)?;
    // Unanswered pulses then show that the leader's host is gone.
    socket2::SockRef::from(leader).set_tcp_user_timeout(Some(3 * SILENCE))?;
    let listener = TcpListener::bind((leader.local_addr()?.ip(), 0))?;
    let RankConfig { pass, shape, member, .. } = *assignment;
    let greeting =
        Greeting { version: env!("CARGO_PKG_VERSION").into(), pass, shape, member, address: listener.local_addr()? };
    protocol::send(leader, &greeting, &[])?;
    Ok((greeting, listener))
}

struct Rank<'a> {
    engine: Box<dyn Engine>,
    shard: Shard,
    /// Ranks that share a KV head fill the same bytes, so only the first of them sends those to the leader.
    returns_pages: bool,
    /// The leader's ids, and this engine's.
    adapters: HashMap<AdapterId, AdapterId>,
    unpacker: Unpacker,
    replies: &'a Replies,
}

impl Rank<'_> {
    fn obey(&mut self, command: Command, payload: &[u8]) -> Result<()> {
        match command {
            Command::Pages(pages) => {
                let plan = CopyPlan::whole(&self.engine.info().layout);
                scatter(&self.engine.arena(), &pages, &plan, payload).map_err(|error| lost("bad pages", error))
            }
            Command::Step(packed) => {
                let step = self.unpacker.unpack(packed);
                self.step(step)
            }
            Command::Encode(slice) => {
                let embeddings = self.engine.encode(slice)?;
                self.replies.send(&Reply::Encoded(embeddings.filter(|_| self.shard.rank == 0)), &[])
            }
            Command::LoadAdapter(id, folder) => {
                let loaded = self.engine.load_adapter(&folder).inspect(|info| _ = self.adapters.insert(id, info.id));
                self.replies
                    .send(&Reply::Adapter(loaded.map(|info| info.digest).map_err(|error| error.to_string())), &[])
            }
            Command::UnloadAdapter(id) => {
                self.adapters.remove(&id).into_iter().for_each(|own| self.engine.unload_adapter(own));
                Ok(())
            }
            Command::Roster(..) | Command::Refused(_) | Command::Stop | Command::Failed(_) => {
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
            Err(error) if !error.is_fatal() => return self.replies.send(&Reply::Stepped(Err(error.to_string())), &[]),
            result => result?,
        }
        let readings = self.engine.complete()?;
        for pages in finished.chunks(PAGE_BATCH_BYTES.div_ceil(layout.page_bytes())) {
            let bytes = gather(&self.engine.arena(), pages, &CopyPlan::whole(&layout));
            self.replies.send(&Reply::Pages(pages.to_vec()), &bytes.map_err(|error| lost("bad pages", error))?)?;
        }
        let speaks = self.shard.is_last_stage() && self.shard.rank == 0;
        self.replies.send(&Reply::Stepped(Ok(if speaks { readings } else { Vec::new() })), &[])
    }
}
