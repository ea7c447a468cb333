//! A worker around the production scheduler. Like the real one, it takes inputs only between steps.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use baton_kv::{CacheChanges, PageId, PageName, PagePool};
use baton_protocol::{self as protocol, AssignmentId as LegId, Load, PageCounts, Role, StepCost};
use baton_sched::{Action, Chunk, JobId, JobSpec, Outcome, Route, Scheduler, Source, Step, TransferId};
use rand::RngExt;

use super::router::{LegEvent, Report};
use super::{Bug, Cluster, Event, NodeSpec, TRANSFER_BYTE};
use crate::model::{self, Memory, State};

const DRAIN_TIME: Duration = Duration::from_secs(25);
const LINGER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Start {
    pub request: usize,
    pub spec: JobSpec,
    /// The exporter of an import, and otherwise the donor.
    pub source: Option<usize>,
}

#[derive(Clone)]
pub enum Order {
    Start(Box<Start>),
    Cancel(Option<u32>),
}

pub enum Input {
    Opened(usize),
    Order(usize, LegId, Order),
    Closed(usize),
    Offered {
        pipe: usize,
        duplicate: bool,
    },
    Withdrawn(usize),
    PeerFailed(TransferId),
    Received(TransferId, Result<usize, String>),
    Sent(TransferId, Result<(), String>),
    /// Storage gets round to a read or a write.
    Load(TransferId, Vec<(PageName, PageId)>),
    Save(TransferId, Vec<(PageName, PageId)>),
    Touch(TransferId, Vec<PageName>),
    SetRole(Role, Option<u64>),
    Flush,
    Drain,
}

struct Leg {
    link: usize,
    id: LegId,
    request: usize,
    source: Option<usize>,
    rows: Vec<State>,
}

#[derive(Default)]
struct Session {
    events: Vec<(LegId, LegEvent)>,
    jobs: BTreeMap<LegId, JobId>,
    greeted: bool,
}

pub struct Node {
    pub spec: NodeSpec,
    pub scheduler: Scheduler,
    pub memory: Memory,
    pub role: Role,
    pub alive: bool,
    pub frozen_until: Duration,
    /// The pipe of each transfer with a peer.
    pub pipes: BTreeMap<TransferId, usize>,
    role_epoch: u64,
    /// What it tells routers: like a real worker, it learns one cost from the steps that it happens to run.
    learned: StepCost,
    inbox: VecDeque<Input>,
    sessions: BTreeMap<usize, Session>,
    legs: BTreeMap<JobId, Leg>,
    last_job: u64,
    /// Each step in flight, with its chunks' requests and when it is done.
    steps: VecDeque<(Step, Vec<usize>, Duration)>,
    next_turn: Option<Duration>,
    /// While draining: when the worker stops at the latest, and when it was last busy.
    drain: Option<(Duration, Duration)>,
}

impl Node {
    pub fn new(spec: &NodeSpec, keep_contents: bool) -> Self {
        Self {
            scheduler: Scheduler::new(spec.limits, PagePool::new(spec.pages, spec.resident_pages)),
            memory: Memory::new(if keep_contents { spec.pages } else { 0 }, spec.limits.page_tokens),
            role: spec.role,
            spec: spec.clone(),
            alive: true,
            frozen_until: Duration::ZERO,
            pipes: BTreeMap::new(),
            role_epoch: 0,
            learned: spec.cost,
            inbox: VecDeque::new(),
            sessions: BTreeMap::new(),
            legs: BTreeMap::new(),
            last_job: 0,
            steps: VecDeque::new(),
            next_turn: None,
            drain: None,
        }
    }

    fn tell(&mut self, job: JobId, event: LegEvent) {
        let leg = &self.legs[&job];
        if let Some(session) = self.sessions.get_mut(&leg.link) {
            if matches!(event, LegEvent::Ended(_)) {
                session.jobs.remove(&leg.id);
            }
            session.events.push((leg.id, event));
        }
    }

    fn status(&self) -> Load {
        let running = self.scheduler.running();
        Load {
            role: self.role,
            role_epoch: self.role_epoch,
            draining: self.scheduler.is_draining(),
            running: running as u32,
            waiting: (self.scheduler.jobs() - running) as u32,
            queued: self.scheduler.queued() as u32,
            prefill_backlog: self.scheduler.prefill_backlog() as u64,
            pages: PageCounts {
                total: self.spec.pages as u32,
                in_use: self.scheduler.pool().counts().in_use as u32,
                ..PageCounts::default()
            },
            cost: self.learned,
            transfer_byte: Some(TRANSFER_BYTE),
            adapters: Vec::new(),
            tenants: self.scheduler.tenant_loads(),
            ..Load::default()
        }
    }
}

impl Cluster {
    pub(super) fn deliver(&mut self, index: usize, input: Input) {
        self.nodes[index].inbox.push_back(input);
        self.turn(index);
    }

    /// The worker's loop, up to where it would block.
    pub(super) fn turn(&mut self, index: usize) {
        let (node, now) = (&mut self.nodes[index], self.timeline.now());
        node.next_turn.take_if(|time| *time <= now);
        let blocked_until = node.steps.front().map_or(Duration::ZERO, |(.., done)| *done).max(node.frozen_until);
        if !node.alive {
            return;
        } else if blocked_until > now {
            return self.wake_at(index, blocked_until);
        }
        if let Some((step, requests, _)) = node.steps.pop_front() {
            self.complete(index, &step, &requests);
        }
        while let Some(input) = self.nodes[index].inbox.pop_front() {
            self.handle(index, input);
            self.act(index);
        }
        self.nodes[index].scheduler.expire(now);
        while self.choose(index) {}
        self.follow_drain(index);
        self.report(index);

        let node = &self.nodes[index];
        if self.config.check {
            assert_eq!(node.scheduler.pool().counts(), node.scheduler.pool().recount(), "node {index}'s pages");
        }
        let poll = node.drain.map(|_| now + LINGER / 4);
        let deadline = node.scheduler.next_deadline().into_iter().chain(poll).min();
        if let Some(time) = node.steps.front().map(|(.., done)| *done).or(deadline) {
            self.wake_at(index, time);
        }
    }

    fn wake_at(&mut self, index: usize, time: Duration) {
        if self.nodes[index].next_turn.is_none_or(|next| time < next) {
            self.nodes[index].next_turn = Some(time);
            self.timeline.at(time, Event::Turn(index));
        }
    }

    fn follow_drain(&mut self, index: usize) {
        let (node, now) = (&mut self.nodes[index], self.timeline.now());
        let Some((deadline, busy)) = &mut node.drain else { return };
        if node.scheduler.jobs() > 0 {
            *busy = now;
        }
        if now >= (*busy + LINGER).min(*deadline) {
            node.scheduler.stop();
            self.act(index);
            if self.nodes[index].scheduler.is_idle() {
                self.report(index);
                self.stop_node(index, LINGER);
            }
        }
    }

    fn handle(&mut self, index: usize, input: Input) {
        let (node, now) = (&mut self.nodes[index], self.timeline.now());
        match input {
            Input::Opened(link) => _ = node.sessions.insert(link, Session::default()),
            Input::Order(link, leg, order) => self.obey(index, link, leg, order),
            Input::Closed(link) => {
                let jobs = node.sessions.remove(&link).unwrap_or_default().jobs;
                jobs.into_values().for_each(|job| node.scheduler.end(job, Outcome::Cancelled));
            }
            Input::Offered { pipe, duplicate } => self.take_offer(index, pipe, duplicate),
            Input::Withdrawn(pipe) => {
                self.pipes[pipe]
                    .sending
                    .into_iter()
                    .for_each(|transfer| node.scheduler.withdraw(transfer, "withdrawn"));
            }
            Input::PeerFailed(transfer) => node.scheduler.fail_import(transfer, "the peer failed".into()),
            Input::Received(transfer, result) => {
                node.pipes.remove(&transfer);
                node.scheduler.received(transfer, result, now);
            }
            Input::Sent(transfer, result) => {
                node.pipes.remove(&transfer);
                node.scheduler.sent(transfer, result, now);
            }
            Input::Load(transfer, pages) => {
                let mut found = 0;
                while !self.happens(self.config.hazards.loss)
                    && let Some((name, page)) = pages.get(found)
                    && let Some(contents) = self.storage.get(name)
                {
                    self.nodes[index].memory.write(*page, contents);
                    found += 1;
                }
                self.nodes[index].scheduler.received(transfer, Ok(found), now);
            }
            Input::Save(transfer, pages) => {
                self.storage.extend(pages.iter().map(|&(name, page)| (name, node.memory.read(page))));
                node.scheduler.saved(transfer, pages.len());
            }
            Input::Touch(transfer, mut names) => {
                names.retain(|name| !self.storage.contains_key(name));
                node.scheduler.touched(transfer, names);
            }
            Input::SetRole(_, Some(epoch)) if epoch != node.role_epoch => {}
            Input::SetRole(role, _) => {
                (node.role, node.role_epoch) = (role, node.role_epoch + 1);
                self.role_changes += 1;
            }
            Input::Flush => node.scheduler.pool().flush(),
            Input::Drain => {
                node.scheduler.drain();
                node.drain.get_or_insert((now + DRAIN_TIME, now));
            }
        }
    }

    fn obey(&mut self, index: usize, link: usize, id: LegId, order: Order) {
        let (node, now) = (&mut self.nodes[index], self.timeline.now());
        let Some(session) = node.sessions.get_mut(&link) else { return };
        match (order, session.jobs.get(&id).copied()) {
            (Order::Start(start), None) => {
                let Start { request, spec, source } = *start;
                node.last_job += 1;
                let (job, route) = (JobId(node.last_job), spec.route);
                session.jobs.insert(id, job);
                node.legs.insert(job, Leg { link, id, request, source, rows: Vec::new() });
                node.scheduler.submit(job, spec, now);
                if let (Route::Export(room), Some(Bug::ExporterFirst)) = (route, self.config.bug) {
                    self.presume_offer(index, room);
                }
            }
            (Order::Cancel(None), Some(job)) => node.scheduler.end(job, Outcome::Cancelled),
            (Order::Cancel(Some(choice)), Some(job)) => node.scheduler.cancel_choice(job, choice),
            (Order::Start(_), Some(_)) | (Order::Cancel(_), None) => {}
        }
    }

    /// Starts a step if there is one to start.
    fn choose(&mut self, index: usize) -> bool {
        self.act(index);
        if self.nodes[index].spec.speculates {
            self.guess(index);
        }
        let (node, now) = (&mut self.nodes[index], self.timeline.now());
        let Some(step) = node.scheduler.plan(now) else {
            self.act(index);
            return false;
        };
        let tokens: usize = step.chunks.iter().map(|chunk| chunk.tokens.len()).sum();
        assert!(tokens <= node.spec.limits.step_tokens(), "a step of {tokens} tokens is over the limit");
        let time = |chunk: &Chunk| {
            let cost = if chunk.tokens.len() == 1 { node.spec.decode_cost } else { node.spec.cost };
            cost.prefill(chunk.start as u32, (chunk.start + chunk.tokens.len()) as u32)
        };
        let seconds = node.spec.cost.step + step.chunks.iter().map(time).sum::<f64>();
        node.learned
            .observe(StepCost::work(step.chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len()))), seconds);
        let done = node.steps.back().map_or(now, |(.., done)| now.max(*done)) + Duration::from_secs_f64(seconds);
        let requests = step.chunks.iter().map(|chunk| node.legs[&chunk.job].request).collect();
        node.steps.push_back((step, requests, done));
        self.act(index);
        true
    }

    fn guess(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let decoding: Vec<_> = node.scheduler.decoding().map(|it| (it.job, it.choice, it.tokens.len())).collect();
        for (job, choice, length) in decoding {
            let ask = &self.asks[node.legs[&job].request];
            let truth = model::answer(ask, choice).into_iter().skip(length - ask.prompt.len()).chain([0, 0]);
            let guesses = truth.take(self.rng.random_range(0..8)).map(|id| id ^ u32::from(self.rng.random_bool(0.2)));
            node.scheduler.propose(job, choice, guesses.collect());
        }
    }

    fn complete(&mut self, index: usize, step: &Step, requests: &[usize]) {
        let node = &mut self.nodes[index];
        step.copies.iter().for_each(|&(from, to)| node.memory.write(to, &node.memory.read(from)));
        let mut drawn = Vec::new();
        for (chunk, &request) in step.chunks.iter().zip(requests) {
            let ask = &self.asks[request];
            let states = node.memory.forward(ask, chunk);
            if let Some(leg) = node.legs.get_mut(&chunk.job) {
                leg.rows.extend(chunk.rows.clone().map(|position| states[position - chunk.start]));
            }
            let draws = &states[states.len() - chunk.draws..];
            drawn.push(draws.iter().map(|state| state.draw(ask, chunk.choice.unwrap_or(0))).collect());
        }
        self.progressed = self.timeline.now();
        node.scheduler.record(&drawn, self.progressed);
        self.act(index);
    }

    fn act(&mut self, index: usize) {
        while let Some(action) = self.nodes[index].scheduler.next_action() {
            let node = &mut self.nodes[index];
            match action {
                Action::Receive { transfer, pages, source: Source::Storage { names }, .. } => {
                    self.post(index, Input::Load(transfer, names.into_iter().zip(pages).collect()));
                }
                Action::Receive { transfer, job, pages, source } => {
                    let sender = node.legs[&job].source.expect("a job that fetches has a source");
                    self.offer(index, transfer, pages, source, sender);
                }
                Action::Send { transfer, pages } => self.send_pages(index, transfer, pages),
                Action::Commit { transfer } => self.commit(index, transfer),
                Action::Cancel { transfer, .. } => self.cancel_transfer(index, transfer),
                Action::Save { transfer, pages } => self.post(index, Input::Save(transfer, pages)),
                Action::Touch { transfer, names } => self.post(index, Input::Touch(transfer, names)),
                Action::Prefilled { job, report } => {
                    let rows = node.legs.get_mut(&job).map(|leg| std::mem::take(&mut leg.rows)).unwrap_or_default();
                    node.tell(job, LegEvent::Prefilled { cached_tokens: report.cached_tokens, rows });
                }
                Action::Token { job, choice, id, finish, .. } => {
                    node.tell(job, LegEvent::Token { choice, id, last: finish.is_some() });
                }
                Action::Ended { job, outcome, .. } => {
                    node.tell(job, LegEvent::Ended(reported(&outcome)));
                    node.legs.remove(&job);
                }
            }
        }
    }

    fn report(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let (status, changes) = (node.status(), node.scheduler.pool().take_changes());
        let mut reports = Vec::new();
        for (&link, session) in &mut node.sessions {
            let cache = if std::mem::replace(&mut session.greeted, true) {
                changes.clone()
            } else {
                CacheChanges {
                    added: node.scheduler.pool().names().iter().map(PageName::short).collect(),
                    removed: vec![],
                }
            };
            reports.push((link, Report { events: std::mem::take(&mut session.events), status: status.clone(), cache }));
        }
        reports.into_iter().for_each(|(link, report)| self.send_report(link, report));
    }
}

fn reported(outcome: &Outcome) -> protocol::Outcome {
    match outcome {
        Outcome::Done => protocol::Outcome::Done,
        Outcome::Cancelled => protocol::Outcome::Cancelled,
        Outcome::Invalid(reason) => panic!("the router sent an invalid job: {reason}"),
        Outcome::Overloaded(reason) => protocol::Outcome::Overloaded(reason.to_string()),
        Outcome::Displaced => protocol::Outcome::Displaced,
        Outcome::Draining => protocol::Outcome::Draining,
        Outcome::RoomFailed(reason) => protocol::Outcome::RoomFailed(reason.to_string()),
        Outcome::Failed(reason) => protocol::Outcome::Failed(reason.to_string()),
    }
}
