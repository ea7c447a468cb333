//! The simulated shell around a worker's core. Like the real one, it takes messages only between steps.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use baton_kv::{PageName, PagePool};
use baton_protocol::{
    Chunk, Load, ModelInfo, Order, Outcome, Pairing, PauseMode, Route, ServedWeights, Step, WorkerInfo,
};
use baton_sched::{
    Address, ConnectionId, JobSpec, MaskBatch, MaskRequest, Transferred, Wanted, WorkerAction, WorkerCore, WorkerInput,
    WorkerJobId, WorkerModel,
};
use rand::RngExt;

use crate::config::SimWorkerSpec;
use crate::engine::{ChunkOwner, ToyEngine, ToyMatcher};
use crate::host::{SimHost, ToyKv};
use crate::links::SimLinks;
use crate::lockstep::SimLockstep;
use crate::model::{self, BROKEN_GRAMMAR, VOCABULARY};
use crate::network::{NodeMessage, SimEvent, SimNetwork};
use crate::page_users::PageUsers;
use crate::trainer::{SimTrainer, TrainerWish};
use crate::transport::{PipeEnd, SECONDS_PER_BYTE, SimTransport};

/// All that a node can reach.
pub struct Surroundings {
    pub network: SimNetwork,
    pub links: SimLinks,
    pub transport: SimTransport,
    /// One for each node.
    pub hosts: Vec<SimHost>,
    pub storage: BTreeMap<PageName, Vec<ToyKv>>,
    pub trainer: SimTrainer,
    pub locksteps: BTreeMap<usize, SimLockstep>,
}

/// How often things happened that the core does not count.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShellCounters {
    pub role_changes: u64,
    /// Imports that gave their pages to another tenant.
    pub displaced: u64,
    pub failed_steps: u64,
    pub foreign_imports: u64,
    pub adapter_chunks: u64,
    /// Adapters that were unloaded after they had lost their names.
    pub adapter_unloads: u64,
    /// Jobs that ended while their grammars were being compiled.
    pub ended_compiling: u64,
    /// Steps that started while a job waited for its masks.
    pub steps_past_maskless: u64,
    /// Pages that came back from the host tier.
    pub restored_pages: u64,
    /// Chunks that took their token from the step before.
    pub following_chunks: u64,
    /// Chunks whose sequences had let go of a window's first pages.
    pub chunks_past_window: u64,
    /// States saved for snapshots and for drafts.
    pub extra_state_saves: u64,
    /// Jobs that a pause sent back to their routers, and those of them that had a part in a handoff.
    pub retracted: u64,
    pub retracted_handoffs: u64,
    /// Jobs that kept their pages through an update.
    pub kept: u64,
    pub page_releases: u64,
    /// Resumed streams that came while the worker was draining.
    pub taken_while_draining: u64,
}

/// What the shell keeps for a job.
struct ShellJob {
    spec: Arc<JobSpec>,
    matchers: BTreeMap<u32, ToyMatcher>,
    masks_ordered: usize,
    masks_made: usize,
    was_kept: bool,
}

struct RunningStep {
    step: Step,
    submitted: Duration,
    done_at: Duration,
}

pub struct SimWorker {
    node: usize,
    spec: SimWorkerSpec,
    model: WorkerModel,
    core: WorkerCore,
    engine: ToyEngine,
    /// What it last heard from the trainer.
    wish: TrainerWish,
    inbox: VecDeque<NodeMessage>,
    jobs: BTreeMap<WorkerJobId, ShellJob>,
    steps: VecDeque<RunningStep>,
    /// This is `None` when answers are not checked.
    page_users: Option<PageUsers>,
    next_turn: Option<Duration>,
    counters: ShellCounters,
}

impl SimWorker {
    pub fn new(node: usize, spec: &SimWorkerSpec, check: bool, wish: &TrainerWish) -> Self {
        let weights = spec.release.map_or_else(|| wish.weights.clone(), model::weights);
        let model = WorkerModel {
            vocab_size: usize::MAX,
            max_length: usize::MAX,
            kv_tokens: spec.limits.groups.longest(spec.pages),
            has_head: true,
            weights: weights.digest.clone(),
            arithmetic: spec.arithmetic.to_string(),
            ..WorkerModel::default()
        };
        let mut worker = Self {
            node,
            spec: spec.clone(),
            model,
            core: WorkerCore::new(spec.limits, PagePool::new(spec.pages), spec.role, spec.cost),
            engine: ToyEngine::new(spec.limits.groups),
            wish: wish.clone(),
            inbox: VecDeque::new(),
            jobs: BTreeMap::new(),
            steps: VecDeque::new(),
            page_users: check.then(PageUsers::default),
            next_turn: None,
            counters: ShellCounters::default(),
        };
        worker.set_weights(weights);
        worker.core.set_pause(wish.pause);
        spec.adapters.iter().for_each(|&number| worker.set_adapter(number, true));
        worker
    }

    pub fn info(&self) -> WorkerInfo {
        WorkerInfo {
            id: format!("{:08}", self.node),
            arithmetic: self.model.arithmetic.clone(),
            model: ModelInfo { max_length: u32::MAX, ..ModelInfo::default() },
            pairing: Pairing {
                weights: self.model.weights.clone(),
                groups: self.spec.limits.groups,
                ..Pairing::default()
            },
            kv_tokens: self.spec.kv_tokens() as u64,
            max_running: self.spec.limits.max_running as u32,
            max_waiting: self.spec.limits.max_waiting as u32,
            ..WorkerInfo::default()
        }
    }

    pub fn core(&self) -> &WorkerCore {
        &self.core
    }

    pub fn counters(&self) -> ShellCounters {
        self.counters
    }

    /// What it still holds, if anything.
    pub fn leftovers(&self) -> Option<String> {
        let (pages, spare_adapters) =
            (self.core.pool().counts(), self.engine.adapter_count() - self.core.load().adapters.len());
        let is_clean =
            self.core.is_idle() && pages.in_use + pages.quarantined == 0 && self.jobs.len() + spare_adapters == 0;
        (!is_clean).then(|| {
            format!("node {} has {} jobs, {spare_adapters} spare adapters and {pages:?}", self.node, self.jobs.len())
        })
    }

    /// Whether it is as the trainer wants it now.
    pub fn has_obeyed(&self, world: &Surroundings) -> bool {
        self.wish == *world.trainer.wish()
            && self.core.pause().is_none_or(|pause| pause.is_quiet)
            && !self.lacks_update()
            && world.hosts[self.node].is_released() == self.wish.releases_pages
    }

    fn lacks_update(&self) -> bool {
        self.spec.release.is_none() && *self.core.weights() != self.wish.weights
    }

    /// Does as much of the trainer's wish as has to wait until the worker is quiet.
    fn obey(&mut self, world: &mut Surroundings) {
        if self.lacks_update() && self.core.pause().is_some_and(|pause| pause.is_quiet) {
            self.set_weights(self.wish.weights.clone());
            self.act(world);
            for job in self.jobs.values_mut() {
                job.was_kept = self.wish.pause == Some(PauseMode::Keep);
                self.counters.kept += 1;
            }
        }
        let host = &mut world.hosts[self.node];
        if self.wish.releases_pages && !host.is_released() && self.core.drop_pages() {
            host.set_released(true);
            self.counters.page_releases += 1;
        }
    }

    fn set_weights(&mut self, weights: ServedWeights) {
        self.engine.weights = model::weights_number(&weights);
        self.core.set_weights(weights);
    }

    pub fn deliver(&mut self, message: NodeMessage) {
        self.inbox.push_back(message);
    }

    /// Runs the worker's loop up to where it would block.
    pub fn turn(&mut self, world: &mut Surroundings) {
        let now = world.network.now();
        self.next_turn.take_if(|time| *time <= now);
        let step_end = self.steps.front().map_or(Duration::ZERO, |step| step.done_at);
        let group_end = self.lockstep(world).map_or(now, |group| group.busy_until(now));
        let blocked_until = step_end.max(group_end).max(world.hosts[self.node].frozen_until);
        if blocked_until > now {
            return self.wake_at(blocked_until, &mut world.network);
        }
        self.complete_step(world);
        while let Some(message) = self.inbox.pop_front() {
            self.handle(message, world);
            self.act(world);
        }
        self.core.expire(now);
        self.obey(world);
        if let Some(group) = self.lockstep(world) {
            let others = group.meet(self.node, &self.core);
            self.core.set_other_ranks(others);
        }
        while self.start_step(world) {}
        self.act(world);
        let load = Load { transfer_byte: Some(SECONDS_PER_BYTE), ..self.core.load() };
        for (connection, report) in self.core.reports(load) {
            world.links.report(connection.0 as usize, report, &mut world.network);
        }
        if world.hosts[self.node].has_memory() {
            assert_eq!(self.core.pool().counts(), self.core.pool().recount(), "node {}'s pages", self.node);
        }
        let deadline = || self.core.awaited_until(now).into_iter().chain(self.core.next_deadline(now)).min();
        if let Some(time) = self.steps.front().map(|step| step.done_at).or_else(deadline) {
            self.wake_at(time, &mut world.network);
        }
    }

    fn lockstep<'w>(&self, world: &'w mut Surroundings) -> Option<&'w mut SimLockstep> {
        Some(world.locksteps.entry(self.spec.lockstep?).or_default())
    }

    fn wake_at(&mut self, time: Duration, network: &mut SimNetwork) {
        if self.next_turn.is_none_or(|next| time < next) {
            self.next_turn = Some(time);
            network.timeline.at(time, SimEvent::Turn { node: self.node });
        }
    }

    /// Returns whether there was a step to start.
    fn start_step(&mut self, world: &mut Surroundings) -> bool {
        let now = world.network.now();
        self.act(world);
        if self.core.can_start_step() {
            if self.spec.speculates && self.spec.has_drafter {
                self.core.draft_in_engine(world.network.rng.random_range(0..8));
            } else if self.spec.speculates {
                self.propose_drafts(&mut world.network);
            }
            self.core.order_masks(now);
            if self.steps.is_empty() && self.core.awaited_until(now).is_some() {
                return false;
            }
        }
        let Some(step) = self.core.plan(now) else { return false };
        let (tokens, limits): (usize, _) = (step.chunks.iter().map(|chunk| chunk.tokens.len()).sum(), self.spec.limits);
        assert!(tokens <= limits.max_running + limits.prefill_tokens, "a step of {tokens} tokens is over the limit");
        if let Some(users) = &mut self.page_users {
            users.begin_step(&step, limits.page_tokens());
        }
        self.counters.adapter_chunks += step.chunks.iter().filter(|chunk| chunk.adapter.is_some()).count() as u64;
        for chunk in &step.chunks {
            self.counters.following_chunks += u64::from(chunk.follows.is_some());
            self.counters.chunks_past_window += u64::from(chunk.tables.iter().any(|table| table.first > 0));
            self.counters.extra_state_saves += chunk.state.saves.len().saturating_sub(1) as u64;
        }
        self.counters.steps_past_maskless +=
            u64::from(self.jobs.values().any(|job| (1..job.masks_ordered).contains(&job.masks_made)));

        let seconds = |chunk: &Chunk| {
            let cost = if chunk.tokens.len() == 1 { self.spec.decode_cost } else { self.spec.cost };
            cost.prefill(chunk.start as u32, (chunk.start + chunk.tokens.len()) as u32)
        };
        let time = Duration::from_secs_f64(self.spec.cost.step + step.chunks.iter().map(seconds).sum::<f64>());
        let done_at = self.steps.back().map_or(now, |last| last.done_at.max(now)) + time;
        if let Some(group) = self.lockstep(world) {
            group.join_step(now, done_at);
        }
        self.steps.push_back(RunningStep { step, submitted: now, done_at });
        true
    }

    fn propose_drafts(&mut self, network: &mut SimNetwork) {
        let takers = self.core.decoding().filter(|sequence| sequence.max_draft > 0);
        for (id, choice, length) in
            Vec::from_iter(takers.map(|sequence| (sequence.job, sequence.choice, sequence.tokens.len())))
        {
            let job = self.jobs[&id].spec.job();
            let right = model::answer(job, choice, |_| self.engine.weights)
                .into_iter()
                .skip(length - job.prompt.len())
                .chain([0, 0]);
            let count = network.rng.random_range(0..8);
            let draft = right.take(count).map(|token| (token + u32::from(network.happens(0.2))) % VOCABULARY);
            self.core.propose(id, choice, draft.collect());
        }
    }

    fn complete_step(&mut self, world: &mut Surroundings) {
        let Some(RunningStep { step, submitted, .. }) = self.steps.pop_front() else { return };
        world.network.note_progress();
        if let Some(users) = &mut self.page_users {
            users.end_step();
        }
        if world.network.happens(world.network.hazards.failed_step) || self.engine.lacks_tokens(&step) {
            self.engine.fail_step();
            self.counters.failed_steps += 1;
            self.core.fail_step("the engine failed");
        } else {
            let owner = |chunk: &Chunk| {
                let job = self.jobs.get(&WorkerJobId(chunk.sequence.0))?;
                Some(ChunkOwner { spec: &job.spec, was_kept: job.was_kept })
            };
            let outputs =
                self.engine.run(&step, &Vec::from_iter(step.chunks.iter().map(owner)), &mut world.hosts[self.node]);
            self.core.record(outputs, submitted, world.network.now());
        }
        self.act(world);
    }

    fn handle(&mut self, message: NodeMessage, world: &mut Surroundings) {
        let (now, host) = (world.network.now(), &mut world.hosts[self.node]);
        let input = match message {
            NodeMessage::Input(input) => input,
            NodeMessage::Order { link, assignment, order } => {
                let address = Address { connection: ConnectionId(link as u64), assignment };
                match order {
                    Order::Start(assignment) => {
                        let spec = JobSpec::check(*assignment, &self.model).expect("the router sent an invalid job");
                        WorkerInput::Start { address, spec: Ok(Arc::new(spec)), received: now }
                    }
                    Order::Cancel { choice } => WorkerInput::Cancel { address, choice },
                }
            }
            NodeMessage::Offered { pipe, is_duplicate } => return self.take_offer(pipe, is_duplicate, world),
            NodeMessage::Withdrawn { pipe } => {
                let Some(transfer) = world.transport.sending(pipe) else { return };
                WorkerInput::Withdrawn(transfer)
            }
            NodeMessage::Copy(transfer, pages) => {
                let arrived = pages.iter().take_while(|_| !world.network.happens(world.network.hazards.loss)).count();
                for &(from, to) in &pages[..arrived] {
                    host.write(to, &host.read(from));
                    self.counters.restored_pages += u64::from(to < from);
                }
                WorkerInput::Copied(transfer, arrived)
            }
            NodeMessage::Load(transfer, pages) => {
                let mut found = 0;
                while !world.network.happens(world.network.hazards.loss)
                    && let Some((name, page)) = pages.get(found)
                    && let Some(contents) = world.storage.get(name)
                {
                    host.write(*page, contents);
                    found += 1;
                }
                WorkerInput::Received(transfer, Ok(Transferred { pages: found, bytes: 0 }))
            }
            NodeMessage::Save(transfer, pages) => {
                world.storage.extend(pages.iter().map(|&(name, page)| (name, host.read(page))));
                WorkerInput::Saved(transfer, pages.len())
            }
            NodeMessage::Find(transfer, names) => {
                WorkerInput::Found(transfer, names.iter().map(|name| world.storage.contains_key(name)).collect())
            }
            NodeMessage::Touch(transfer, mut names) => {
                names.retain(|name| !world.storage.contains_key(name));
                WorkerInput::Touched(transfer, names)
            }
            NodeMessage::SetRole { role, if_epoch } => {
                self.counters.role_changes += u64::from(self.core.set_role(role, if_epoch));
                return;
            }
            NodeMessage::FlushCache => return self.core.flush_cache(),
            NodeMessage::Trainer => {
                self.wish = world.trainer.wish().clone();
                if !self.wish.releases_pages {
                    host.set_released(false);
                }
                return self.core.set_pause(self.wish.pause);
            }
            NodeMessage::SetAdapter { number, is_loaded } => return self.set_adapter(number, is_loaded),
        };
        if let WorkerInput::Masks(job, _) = &input
            && let Some(job) = self.jobs.get_mut(job)
        {
            job.masks_made += 1;
        }
        if let Some(users) = &mut self.page_users {
            users.note_input(&input);
        }
        self.core.handle(input, now);
    }

    fn set_adapter(&mut self, number: u8, is_loaded: bool) {
        let info = is_loaded.then(|| self.engine.load_adapter(number));
        self.core.adapters().set(&model::adapter(number).name, info);
    }

    fn take_offer(&mut self, pipe: usize, is_duplicate: bool, world: &mut Surroundings) {
        let Surroundings { network, transport, hosts, .. } = world;
        let offer = transport.offer(pipe).clone();
        let is_room = matches!(offer.wanted, Wanted::Room(_));
        match self.core.take_offer(offer, network.now()) {
            taken if is_duplicate => assert!(taken.is_err(), "a room took a second offer"),
            Err(_) => transport.refuse(pipe, network),
            Ok(transfer) => {
                transport.open(pipe, transfer, hosts, network);
                if is_room && network.happens(network.hazards.duplicate) {
                    network.post(self.node, NodeMessage::Offered { pipe, is_duplicate: true });
                }
            }
        }
    }

    fn act(&mut self, world: &mut Surroundings) {
        let (Surroundings { network, transport, hosts, .. }, node) = (world, self.node);
        while let Some(action) = self.core.next_action() {
            if let Some(users) = &mut self.page_users {
                users.note_action(&action);
            }
            match action {
                WorkerAction::Started { job, spec, .. } => {
                    self.counters.taken_while_draining +=
                        u64::from(spec.assignment.is_resumed && self.core.load().draining);
                    let matchers = BTreeMap::new();
                    self.jobs
                        .insert(job, ShellJob { spec, matchers, masks_ordered: 0, masks_made: 0, was_kept: false });
                }
                WorkerAction::Prefilled { .. } => {}
                WorkerAction::Ended { job, outcome, .. } => {
                    self.counters.displaced += u64::from(outcome == Outcome::Displaced);
                    let job = self.jobs.remove(&job).expect("a job ended twice");
                    if outcome == Outcome::Retracted {
                        self.counters.retracted += 1;
                        self.counters.retracted_handoffs += u64::from(*job.spec.route() != Route::Local);
                    }
                    self.counters.ended_compiling += u64::from(job.masks_ordered > 0 && job.masks_made == 0);
                }
                WorkerAction::MakeMasks(job, requests) => self.make_masks(job, &requests, network),
                WorkerAction::UnloadAdapter(adapter) => {
                    self.counters.adapter_unloads += 1;
                    self.engine.unload_adapter(adapter);
                }
                WorkerAction::Receive { transfer, pages, peer, offer } => {
                    let sender: usize = peer.id.parse().expect("a node's id is its number");
                    if hosts[sender].arithmetic != hosts[node].arithmetic {
                        self.counters.foreign_imports += 1;
                        self.core.handle(WorkerInput::Foreign(transfer), network.now());
                    }
                    transport.receive(PipeEnd { node, transfer }, pages, sender, offer, hosts, network);
                }
                WorkerAction::Send { transfer, pages } => transport.send(PipeEnd { node, transfer }, pages, network),
                WorkerAction::Commit { transfer } => transport.commit(PipeEnd { node, transfer }, hosts, network),
                WorkerAction::Cancel { transfer, .. } => transport.cancel(PipeEnd { node, transfer }, network),
                WorkerAction::Copy { transfer, pages } => network.post(node, NodeMessage::Copy(transfer, pages)),
                WorkerAction::Load { transfer, pages, .. } => network.post(node, NodeMessage::Load(transfer, pages)),
                WorkerAction::Save { transfer, pages } => network.post(node, NodeMessage::Save(transfer, pages)),
                WorkerAction::Find { transfer, names, .. } => network.post(node, NodeMessage::Find(transfer, names)),
                WorkerAction::Touch { transfer, names } => network.post(node, NodeMessage::Touch(transfer, names)),
            }
        }
    }

    /// Masks take as long as a message does, and the first ones, which include the grammar's build, ten times as long.
    fn make_masks(&mut self, id: WorkerJobId, requests: &[MaskRequest], network: &mut SimNetwork) {
        let job = self.jobs.get_mut(&id).expect("masks were ordered for a job that has ended");
        let grammar = job.spec.job().grammar.as_deref().expect("masks were ordered for a job with no grammar");
        assert_eq!(job.masks_ordered, job.masks_made, "masks were ordered twice");
        let processor_time = network.delay() * if job.masks_ordered == 0 { 10 } else { 1 };
        job.masks_ordered += 1;
        let advance = |request: &MaskRequest| {
            (request.choice, Arc::new(job.matchers.entry(request.choice).or_default().advance(grammar, request)))
        };
        let batch = MaskBatch { choices: requests.iter().map(advance).collect(), processor_time };
        let masks = if grammar == BROKEN_GRAMMAR { Err("the grammar is broken".into()) } else { Ok(batch) };
        let message = NodeMessage::Input(WorkerInput::Masks(id, masks));
        network.timeline.after(processor_time, SimEvent::Message { node: self.node, message });
    }
}
