//! The group as its worker sees it: one engine, which fails as a whole when any rank does.

use std::collections::VecDeque;
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use baton_kv::{KvMemory, KvType, PagePart, PageSlice};
use baton_model::{Checkpoint, Error, Result, Shard};
use baton_protocol::{AdapterId, AdapterInfo, RowOutput, Step, TileSlice};
use parking_lot::Mutex;

use super::delta::Packer;
use super::mirror::PageMirror;
use super::protocol::{self, HEARTBEAT_INTERVAL, JOIN_TIMEOUT, LeaderCommand, PAGE_BATCH_BYTES, RankReply};
use super::{GroupShape, JoinToken, LocalRanks, lost};
use crate::{Engine, EngineInfo};

/// What the threads that read from ranks share with the engine's.
struct LeaderShared {
    streams: Vec<TcpStream>,
    /// This is held while a command is written, so that no other is written into the middle of it.
    writing: Mutex<()>,
    plans: Vec<PagePart>,
    /// This is set once the ranks have said how many pages they have.
    mirror: OnceLock<PageMirror>,
    progress: Arc<AtomicU64>,
    /// Only the first failure is kept, since the others follow from it.
    failure: OnceLock<String>,
    on_failure: Box<dyn Fn(&str) + Send + Sync>,
}

impl LeaderShared {
    fn fail(&self, reason: String) -> Error {
        if self.failure.set(reason).is_ok() {
            // A write that is stuck on a frozen rank ends only with the shutdown.
            if let Some(_turn) = self.writing.try_lock_for(HEARTBEAT_INTERVAL) {
                self.send_last(&LeaderCommand::Failed(self.failure.wait().clone()));
            }
            for stream in &self.streams {
                let _ = stream.shutdown(Shutdown::Both);
            }
            (self.on_failure)(self.failure.wait());
        }
        Error::Peer(self.failure.wait().clone())
    }

    /// Sends every rank its last command, without waiting long for one that is frozen.
    fn send_last(&self, command: &LeaderCommand) {
        for stream in &self.streams {
            let _ =
                stream.set_write_timeout(Some(HEARTBEAT_INTERVAL)).and_then(|()| protocol::send(stream, command, &[]));
        }
    }

    fn send(&self, members: Range<usize>, command: &LeaderCommand, payload: &[u8]) -> Result<()> {
        let frame = protocol::encode(command, payload);
        let frame = frame.map_err(|error| self.fail(format!("cannot encode a command: {error}")))?;
        for member in members {
            let turn = self.writing.lock();
            let sent = protocol::send_encoded(&self.streams[member], &frame, payload);
            drop(turn);
            sent.map_err(|error| self.fail(format!("lost rank {member}: {error}")))?;
        }
        Ok(())
    }

    fn broadcast(&self, command: &LeaderCommand) -> Result<()> {
        self.send(0..self.streams.len(), command, &[])
    }

    /// Reads one rank's replies until it fails, and returns the reason. It waits for nothing else, so ranks can always
    /// write.
    fn listen(&self, member: usize, replies: &mpsc::Sender<RankReply>) -> String {
        let mut progress = 0;
        loop {
            match protocol::receive(&self.streams[member]) {
                Ok((RankReply::Heartbeat(count), _)) => {
                    self.progress.fetch_add(count.saturating_sub(progress), Ordering::Relaxed);
                    progress = count;
                }
                Ok((RankReply::Pages(pages), bytes)) => {
                    let Some(mirror) = self.mirror.get() else { return format!("rank {member} spoke out of turn") };
                    if let Err(error) = mirror.scatter(&pages, &self.plans[member], &bytes) {
                        return format!("rank {member}: {error}");
                    }
                }
                Ok((RankReply::Failed(reason), _)) => return format!("rank {member}: {reason}"),
                Ok((reply, _)) => _ = replies.send(reply),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return format!("rank {member} fell silent"),
                Err(error) => return format!("lost rank {member}: {error}"),
            }
        }
    }
}

type StepOutcome = std::result::Result<Vec<Vec<RowOutput>>, String>;

struct MemberReplies {
    /// This holds at most one reply for each step in flight, and one more.
    replies: mpsc::Receiver<RankReply>,
    /// Steps that were answered while the leader was waiting for something else.
    early: VecDeque<StepOutcome>,
}

pub struct Group {
    info: EngineInfo,
    memory: Arc<KvMemory>,
    shared: Arc<LeaderShared>,
    members: Vec<MemberReplies>,
    packer: Packer,
    adapters_loaded: u32,
    _local: LocalRanks,
}

impl Group {
    /// Waits for every rank to join and load. `on_failure` is called once, from any thread, when the group dies.
    pub fn assemble(
        checkpoint: &Checkpoint,
        shape: GroupShape,
        kv_type: KvType,
        listener: &TcpListener,
        token: JoinToken,
        mut local: LocalRanks,
        on_failure: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self> {
        let whole = checkpoint.slice(Shard::WHOLE, kv_type)?.layout;
        let plan = |member| {
            checkpoint.slice(shape.shard(member), kv_type).map(|it| {
                PageSlice::whole(&whole)
                    .part(&PageSlice { layers: it.slots, heads: it.kv_heads }, whole.head_bytes())
                    .expect("a slice lies in the page")
            })
        };
        let shared = Arc::new(LeaderShared {
            plans: (0..shape.members()).map(plan).collect::<Result<_>>()?,
            streams: admit(shape, listener, token, &mut local)
                .map_err(|error| lost("the group did not form", error))?,
            writing: Mutex::default(),
            mirror: OnceLock::new(),
            progress: Arc::default(),
            failure: OnceLock::new(),
            on_failure: Box::new(on_failure),
        });
        let listen = |member| {
            let (shared, (sender, replies)) = (shared.clone(), mpsc::channel());
            std::thread::spawn(move || shared.fail(shared.listen(member, &sender)));
            MemberReplies { replies, early: VecDeque::new() }
        };
        let members: Vec<MemberReplies> = (0..shape.members()).map(listen).collect();
        let loaded = |member: &MemberReplies| match member.replies.recv() {
            Ok(RankReply::Loaded(info)) => Ok(*info),
            _ => Err(shared.fail("a rank spoke out of turn".into())),
        };
        let infos = members.iter().map(loaded).collect::<Result<Vec<_>>>()?;
        let info = combine(&infos, shape, kv_type).map_err(|reason| shared.fail(reason))?;
        let info = EngineInfo { layout: whole, ..info };
        let memory =
            KvMemory::host(whole, info.pages).map_err(|error| shared.fail(format!("no memory for KV: {error}")))?;
        let memory = Arc::new(memory);
        shared.mirror.get_or_init(|| PageMirror::new(memory.clone()));
        // Exports have `max_running` places of their own, so twice as many sequences can run.
        let packer = Packer::new(2 * info.max_running);
        Ok(Self { info, memory, shared, members, packer, adapters_loaded: 0, _local: local })
    }

    fn next_reply(&self, member: usize) -> Result<RankReply> {
        self.members[member].replies.recv().map_err(|_| self.out_of_turn())
    }

    /// Waits for the reply to a command other than a step. The replies of steps in flight come first, and are kept.
    fn reply_past_steps(&mut self, member: usize) -> Result<RankReply> {
        loop {
            match self.next_reply(member)? {
                RankReply::Stepped(answer) => self.members[member].early.push_back(answer),
                reply => return Ok(reply),
            }
        }
    }

    /// Fails the group for an unexpected reply. If it has failed already, the error gives that earlier reason.
    fn out_of_turn(&self) -> Error {
        self.shared.fail("a rank spoke out of turn".into())
    }
}

/// Takes one connection for each member, and tells them all where the others are.
fn admit(
    shape: GroupShape,
    listener: &TcpListener,
    token: JoinToken,
    local: &mut LocalRanks,
) -> io::Result<Vec<TcpStream>> {
    let mut joined: Vec<_> = (0..shape.members()).map(|_| None).collect();
    let deadline = Instant::now() + JOIN_TIMEOUT;
    let mut running =
        || local.ended()?.map_or(Ok(()), |status| Err(io::Error::other(format!("a rank ended ({status})"))));
    while joined.iter().any(Option::is_none) {
        let (stream, greeting) = protocol::accept(listener, token, deadline, &mut running)?;
        let refusal = match joined.get_mut(greeting.member) {
            _ if greeting.version != env!("CARGO_PKG_VERSION") => "it runs another version of Baton",
            Some(place) if greeting.shape == shape => {
                // A host that started again takes the place of its earlier self.
                *place = Some((stream, greeting.address));
                continue;
            }
            _ => "its --tp and --pp differ",
        };
        let _ = protocol::send(&stream, &LeaderCommand::Refused(refusal.into()), &[]);
    }
    let (streams, addresses): (Vec<_>, _) = joined.into_iter().flatten().unzip();
    let roster = LeaderCommand::Roster(addresses, JoinToken::random());
    streams.iter().try_for_each(|stream| protocol::send(stream, &roster, &[]))?;
    Ok(streams)
}

/// Describes the group from its ranks. They must agree, and the group has as many pages as the rank with the fewest.
fn combine(infos: &[EngineInfo], shape: GroupShape, kv_type: KvType) -> std::result::Result<EngineInfo, String> {
    let mut all = infos[0].clone();
    for (member, info) in infos.iter().enumerate() {
        for (field, ours, theirs) in
            [("weights", &all.weights, &info.weights), ("arithmetic", &all.arithmetic, &info.arithmetic)]
        {
            if ours != theirs {
                return Err(format!("rank {member} has other {field}: {theirs} instead of {ours}"));
            }
        }
        if info.layout.kv_type != kv_type {
            let theirs = info.layout.kv_type.name();
            return Err(format!("rank {member} has another --kv-type: {theirs} instead of {}", kv_type.name()));
        }
        if info.drafter != all.drafter {
            return Err(format!("rank {member} has another drafter; see --speculate"));
        }
        let limits = |info: &EngineInfo| (info.max_length, info.max_running, info.max_prefill_tokens);
        if limits(info) != limits(&all) {
            return Err(format!(
                "rank {member} has another --max-model-len, --max-running or --max-prefill-tokens; \
                 on GPUs of different sizes, set the last two"
            ));
        }
        (all.pages, all.resident_pages) = (all.pages.min(info.pages), all.resident_pages.min(info.resident_pages));
    }
    let degrees = [("tp", shape.ranks), ("pp", shape.stages)].into_iter().filter(|&(_, count)| count > 1);
    all.device.extend(degrees.map(|(name, count)| format!("/{name}{count}")));
    Ok(EngineInfo { depth: shape.stages, stages: shape.stages, ..all })
}

impl Engine for Group {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn memory(&self) -> Arc<KvMemory> {
        self.memory.clone()
    }

    fn progress(&self) -> Arc<AtomicU64> {
        self.shared.progress.clone()
    }

    fn submit(&mut self, step: Step) -> Result<()> {
        for (member, plan) in self.shared.plans.iter().enumerate() {
            for pages in step.arrived.chunks(PAGE_BATCH_BYTES.div_ceil(plan.bytes())) {
                let gathered = self.shared.mirror.wait().gather(pages, plan);
                let (pages, bytes) = gathered.map_err(|error| Error::BadStep(error.to_string()))?;
                self.shared.send(member..member + 1, &LeaderCommand::Pages(pages), &bytes)?;
            }
        }
        self.shared.broadcast(&LeaderCommand::Step(self.packer.pack(step)))
    }

    fn complete(&mut self) -> Result<Vec<Vec<RowOutput>>> {
        let mut answers = Vec::new();
        for member in 0..self.members.len() {
            let answer = match self.members[member].early.pop_front() {
                Some(answer) => answer,
                None => match self.next_reply(member)? {
                    RankReply::Stepped(answer) => answer,
                    _ => return Err(self.out_of_turn()),
                },
            };
            answers.push(answer);
        }
        let outputs: std::result::Result<Vec<_>, _> = answers.into_iter().collect();
        Ok(outputs.map_err(Error::BadStep)?.concat())
    }

    fn encode(&mut self, slice: TileSlice) -> Result<Option<Vec<f32>>> {
        let first_stage = 0..self.members.len() / self.info.stages;
        self.shared.send(first_stage.clone(), &LeaderCommand::Encode(slice), &[])?;
        let mut embeddings = None;
        for member in first_stage {
            let RankReply::Encoded(given) = self.reply_past_steps(member)? else { return Err(self.out_of_turn()) };
            embeddings = embeddings.or(given);
        }
        Ok(embeddings)
    }

    fn load_adapter(&mut self, folder: &Path) -> Result<AdapterInfo> {
        let id = AdapterId(self.adapters_loaded);
        self.adapters_loaded += 1;
        self.shared.broadcast(&LeaderCommand::LoadAdapter(id, folder.to_owned()))?;
        let mut digests = Vec::new();
        for member in 0..self.members.len() {
            let RankReply::Adapter(digest) = self.reply_past_steps(member)? else { return Err(self.out_of_turn()) };
            digests.push(digest);
        }
        let agreed = digests.into_iter().collect::<std::result::Result<Vec<_>, _>>().and_then(|digests| {
            let same = digests.iter().all(|digest| *digest == digests[0]);
            if same { Ok(digests[0]) } else { Err("the adapter's files differ between the group's hosts".into()) }
        });
        agreed.map(|digest| AdapterInfo { id, digest }).map_err(|reason| {
            self.unload_adapter(id);
            Error::Malformed(reason)
        })
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        // A failure has been reported through `on_failure`.
        let _ = self.shared.broadcast(&LeaderCommand::UnloadAdapter(id));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // From here on, a rank that leaves is no failure.
        if self.shared.failure.set("the group has stopped".into()).is_ok() {
            self.shared.send_last(&LeaderCommand::Stop);
        }
    }
}
