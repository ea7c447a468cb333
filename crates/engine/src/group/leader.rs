//! The group as its worker sees it: one engine, which fails as a whole when any rank does.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_kv::{KvMemory, KvType, PageSlice, WholePages};
use baton_model::{Checkpoint, Error, Result, Shard, ensure};
use baton_protocol::{AdapterId, AdapterInfo, MemoryParts, RowOutput, Step, TileRows, TileSlice};
use baton_transport::{EventCallback, JoinedTransport, StartError, TransportConfig};

use super::delta::Packer;
use super::links::LeaderLinks;
use super::protocol::{self, JOIN_TIMEOUT, LeaderCommand, RankReply, SILENCE_TIMEOUT};
use super::storage::RankPages;
use super::weights::GroupUpdater;
use super::{GroupShape, JoinToken, LocalRanks, lost};
use crate::engine::{Engine, EngineInfo, WeightUpdater, check_idle, check_resident};
use crate::expert_meter::ExpertMeter;

type StepOutcome = std::result::Result<Vec<Vec<RowOutput>>, String>;

struct MemberReplies {
    /// This holds at most one reply for each step in flight, and one more.
    replies: mpsc::Receiver<RankReply>,
    /// Steps that were answered while the leader was waiting for something else.
    early: VecDeque<StepOutcome>,
}

pub struct Group {
    info: EngineInfo,
    slices: Vec<PageSlice>,
    pages: Arc<RankPages>,
    shared: Arc<LeaderLinks>,
    members: Vec<MemberReplies>,
    packer: Packer,
    /// Whether a rank keeps a step on its device until it is told to complete it.
    ranks_queue_steps: bool,
    steps_completed: u64,
    in_flight: usize,
    adapters_loaded: u32,
    updater: Arc<GroupUpdater>,
    /// A part counts as released while any rank has released it.
    released: MemoryParts,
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
        let slice = |member| checkpoint.slice(shape.shard(member), kv_type);
        let slices = (0..shape.members())
            .map(|member| slice(member).map(|it| PageSlice { layers: it.slots, heads: it.kv_heads }));
        let slices = slices.collect::<Result<Vec<_>>>()?;
        let (streams, token) =
            admit(shape, listener, token, &mut local).map_err(|error| lost("the group did not form", error))?;
        let shared = Arc::new(LeaderLinks::new(streams, Box::new(on_failure)));
        let listen = |member| {
            let (shared, (sender, replies)) = (shared.clone(), mpsc::channel());
            let (prepared, answers) = mpsc::channel();
            std::thread::spawn(move || shared.fail(shared.listen(member, &sender, &prepared)));
            (MemberReplies { replies, early: VecDeque::new() }, answers)
        };
        let (members, answers): (Vec<MemberReplies>, _) = (0..shape.members()).map(listen).unzip();
        let updater = Arc::new(GroupUpdater::new(shared.clone(), answers));
        let storage = admit_storage(shape, listener, token, &shared)
            .map_err(|error| shared.fail(format!("a rank did not connect for storage: {error}")))?;
        let pages = Arc::new(RankPages::new(shared.clone(), &whole, &slices, storage));
        let loaded = |member: &MemberReplies| match member.replies.recv() {
            Ok(RankReply::Loaded(info)) => Ok(*info),
            _ => Err(shared.fail("a rank spoke out of turn".into())),
        };
        let infos = members.iter().map(loaded).collect::<Result<Vec<_>>>()?;
        let info = combine(&infos, shape, kv_type).map_err(|reason| shared.fail(reason))?;
        let info = EngineInfo { layout: whole, ..info };
        // Exports have `max_running` places of their own, so twice as many sequences can run.
        let packer = Packer::new(2 * info.max_running);
        let ranks_queue_steps = infos.iter().any(|info| info.depth > 1);
        Ok(Self {
            info,
            slices,
            pages,
            shared,
            members,
            packer,
            ranks_queue_steps,
            steps_completed: 0,
            in_flight: 0,
            adapters_loaded: 0,
            updater,
            released: MemoryParts::NONE,
            _local: local,
        })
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

    /// Has every rank release or resume memory, and gives the first rank's error.
    fn change_memory(&mut self, command: &LeaderCommand) -> Result<()> {
        self.shared.broadcast(command)?;
        let (mut released, mut first_failure) = (MemoryParts::NONE, None);
        for member in 0..self.members.len() {
            let RankReply::Memory(parts, failure) = self.reply_past_steps(member)? else {
                return Err(self.out_of_turn());
            };
            released = released.with(parts);
            first_failure = first_failure.or(failure.map(|reason| Error::BadStep(format!("rank {member}: {reason}"))));
        }
        self.released = released;
        first_failure.map_or(Ok(()), Err)
    }

    /// Fails the group for an unexpected reply. If it has failed already, the error gives that earlier reason.
    fn out_of_turn(&self) -> Error {
        self.shared.fail("a rank spoke out of turn".into())
    }
}

/// Takes one connection for each member, and tells them all where the others are. Returns the connections, and the
/// token for further ones.
pub fn admit(
    shape: GroupShape,
    listener: &TcpListener,
    token: JoinToken,
    local: &mut LocalRanks,
) -> io::Result<(Vec<TcpStream>, JoinToken)> {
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
            _ => "its --tp, --pp or flags for experts differ",
        };
        let _ = protocol::send(&stream, &LeaderCommand::Refused(refusal.into()), &[]);
    }
    let (streams, addresses): (Vec<_>, _) = joined.into_iter().flatten().unzip();
    let token = JoinToken::random();
    let roster = LeaderCommand::Roster(addresses, token);
    streams.iter().try_for_each(|stream| protocol::send(stream, &roster, &[]))?;
    Ok((streams, token))
}

/// Takes each member's second connection.
fn admit_storage(
    shape: GroupShape,
    listener: &TcpListener,
    token: JoinToken,
    links: &LeaderLinks,
) -> io::Result<Vec<TcpStream>> {
    let (mut streams, deadline) = (BTreeMap::new(), Instant::now() + 3 * SILENCE_TIMEOUT);
    let running = || if links.has_failed() { Err(io::Error::other("the group has failed")) } else { Ok(()) };
    while (0..shape.members()).any(|member| !streams.contains_key(&member)) {
        let (stream, greeting) = protocol::accept(listener, token, deadline, running)?;
        stream.set_write_timeout(Some(SILENCE_TIMEOUT))?;
        streams.insert(greeting.member, stream);
    }
    Ok(streams.into_values().collect())
}

/// Describes the group from its ranks. They must agree, and the group has as many pages as the rank with the fewest.
pub fn combine(infos: &[EngineInfo], shape: GroupShape, kv_type: KvType) -> std::result::Result<EngineInfo, String> {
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
        all.pages = all.pages.min(info.pages);
    }
    all.device += &shape.suffix();
    // With one step more than there are stages, the first stage never waits for the leader. A drafter's next step
    // depends on the drafts of the last.
    let depth = shape.stages + usize::from(all.drafter.is_none());
    Ok(EngineInfo { depth, stages: shape.stages, ..all })
}

impl Engine for Group {
    fn info(&self) -> &EngineInfo {
        &self.info
    }

    fn memory(&self) -> Option<Arc<KvMemory>> {
        None
    }

    fn whole_pages(&self) -> Arc<dyn WholePages> {
        self.pages.clone()
    }

    /// The ranks have started their transports already, each as its own host's flags say.
    fn start_transport(
        &self,
        config: TransportConfig,
        on_event: EventCallback,
    ) -> std::result::Result<JoinedTransport, StartError> {
        JoinedTransport::over(&self.info.layout, self.slices.clone(), config.kind, on_event, |on_report| {
            Ok(Box::new(self.shared.agents(on_report).map_err(StartError::System)?))
        })
    }

    fn progress(&self) -> Arc<AtomicU64> {
        self.shared.progress.clone()
    }

    fn expert_meter(&self) -> ExpertMeter {
        self.shared.expert_meter.clone()
    }

    fn submit(&mut self, step: Step) -> Result<()> {
        let follows = step.chunks.iter().any(|chunk| chunk.follows.is_some());
        ensure!(!follows || self.info.stages == 1, BadStep, "a pipeline's first stage does not know the last token");
        // A rank that could run the step would wait for ever for one that cannot.
        check_resident(self.released)?;
        self.in_flight += 1;
        self.shared.broadcast(&LeaderCommand::Step(self.packer.pack(step)))
    }

    fn complete(&mut self) -> Result<Vec<Vec<RowOutput>>> {
        self.steps_completed += 1;
        self.in_flight = self.in_flight.saturating_sub(1);
        if self.ranks_queue_steps {
            self.shared.broadcast(&LeaderCommand::Complete(self.steps_completed))?;
        }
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

    fn encode(&mut self, slice: TileSlice) -> Result<Option<TileRows>> {
        check_resident(self.released)?;
        let first_stage = 0..self.members.len() / self.info.stages;
        self.shared.send(first_stage.clone(), &LeaderCommand::Encode(slice))?;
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

    fn weight_updater(&self) -> Arc<dyn WeightUpdater> {
        self.updater.clone()
    }

    fn commit_weights(&mut self, fingerprint: &str) -> Result<()> {
        check_idle(self.in_flight)?;
        self.updater.commit_with(fingerprint, || {
            self.shared.broadcast(&LeaderCommand::Commit(fingerprint.into()))?;
            (0..self.members.len()).try_for_each(|member| match self.next_reply(member)? {
                RankReply::Committed => Ok(()),
                _ => Err(self.out_of_turn()),
            })
        })?;
        self.info.weights = fingerprint.into();
        Ok(())
    }

    fn release_memory(&mut self, parts: MemoryParts) -> Result<()> {
        if parts == MemoryParts::NONE {
            return Ok(());
        }
        check_idle(self.in_flight)?;
        self.change_memory(&LeaderCommand::Release(parts))
    }

    fn resume_memory(&mut self, parts: MemoryParts) -> Result<()> {
        self.change_memory(&LeaderCommand::Resume(parts))
    }

    fn released(&self) -> MemoryParts {
        self.released
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.shared.stop();
    }
}
