//! A router around the production dispatcher, and its sessions with workers.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_kv::{CacheChanges, Namespace};
use baton_protocol::{
    self as protocol, Assignment, AssignmentId, Finish, Job, JobChoice, Load, ModelInfo, Outcome, Peer, Prefilled,
    PromptOutputs, Tenant, Token, WorkerInfo,
};
use baton_routing::{
    Balancer, Dispatcher, Ending, FailoverCause, JobId, JobTerms, PromptResult, Refusal, RoutedJob, RouterAction,
    WorkerId, WorkerState,
};
use baton_sched::{ChoiceSpec, JobSpec, Room, RoomId, Route};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::node::{Input, Order, Start};
use super::{Cluster, Config, End, Event};
use crate::model::{self, State};

const RECONNECT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub enum LegEvent {
    Prefilled { cached_tokens: usize, rows: Vec<State> },
    Token { choice: u32, id: u32, last: bool },
    Ended(Outcome),
}

pub struct Report {
    pub events: Vec<(AssignmentId, LegEvent)>,
    pub status: Load,
    pub cache: CacheChanges,
}

/// A session. Each direction keeps its order.
pub struct Link {
    router: usize,
    pub node: usize,
    /// Set by the first report.
    worker: Option<WorkerId>,
    broken: bool,
    last_order: Duration,
    last_report: Duration,
}

pub struct Router {
    dispatcher: Dispatcher,
    links: BTreeMap<WorkerId, usize>,
    /// Each job's request, and whether its client has the prompt's result.
    requests: BTreeMap<JobId, (usize, bool)>,
}

impl Router {
    pub fn new(config: &Config, seed: u64) -> Self {
        let dispatcher =
            Dispatcher::new(config.settings, config.balance.then(Balancer::default), StdRng::seed_from_u64(seed));
        Self { dispatcher, links: BTreeMap::new(), requests: BTreeMap::new() }
    }

    pub fn workers(&self) -> usize {
        self.links.len()
    }

    pub fn has_bookings(&self) -> bool {
        self.dispatcher.open_jobs() > 0 || self.dispatcher.fleet().workers().iter().any(WorkerState::has_reservations)
    }
}

/// Carries a row through the router's core as a hidden state.
fn as_floats(state: &State) -> Vec<f32> {
    state.0.to_le_bytes().map(f32::from).into()
}

impl Cluster {
    pub(super) fn connect(&mut self, router: usize, node: usize) {
        if self.nodes[node].alive {
            let (last_order, last_report) = Default::default();
            self.links.push(Link { router, node, worker: None, broken: false, last_order, last_report });
            self.send(self.links.len() - 1, Input::Opened(self.links.len() - 1));
        }
    }

    pub(super) fn break_link(&mut self, index: usize) {
        let link = &mut self.links[index];
        if std::mem::replace(&mut link.broken, true) {
            return;
        }
        let (router, node) = (link.router, link.node);
        if let Some(worker) = link.worker {
            self.routers[router].links.remove(&worker);
            self.routers[router].dispatcher.remove_worker(worker, self.timeline.now());
            self.dispatch(router);
        }
        self.send(index, Input::Closed(index));
        self.timeline.after(RECONNECT, Event::Connect { router, node });
    }

    fn send(&mut self, link: usize, input: Input) {
        let time = self.now() + self.delay();
        let link = &mut self.links[link];
        link.last_order = link.last_order.max(time);
        self.timeline.at(link.last_order, Event::Input(link.node, input));
    }

    pub(super) fn send_report(&mut self, index: usize, report: Report) {
        let time = self.now() + self.delay();
        let link = &mut self.links[index];
        link.last_report = link.last_report.max(time);
        self.timeline.at(link.last_report, Event::Report(index, report));
    }

    fn order(&mut self, router: usize, worker: WorkerId, leg: AssignmentId, order: Order) {
        let Some(&link) = self.routers[router].links.get(&worker) else { return };
        if self.happens(self.config.hazards.duplicate) {
            self.send(link, Input::Order(link, leg, order.clone()));
        }
        self.send(link, Input::Order(link, leg, order));
    }

    pub(super) fn arrive(&mut self, request: usize) {
        let (ask, index, now) = (&self.asks[request], request % self.routers.len(), self.now());
        let job = Job {
            prompt: ask.prompt.clone(),
            choices: (0..ask.choices).map(|index| JobChoice { index, generated: Vec::new() }).collect(),
            max_tokens: ask.max_tokens,
            prompt_logprobs: ask.read_from.map(|_| Default::default()),
            prompt_logprobs_from: ask.read_from.map_or(0, |from| from as u32 + 1),
            priority: ask.priority,
            cache_salt: ask.salt.to_string(),
            ..Job::default()
        };
        let tenant = Tenant { name: ask.tenant.id.0.to_string().into(), weight: ask.tenant.weight() as f32 };
        let terms = JobTerms { tenant, arrived: now, queue_timeout: self.config.patience, ..JobTerms::default() };
        if self.open_requests == 0 {
            self.progressed = now;
        }
        self.open_requests += 1;
        let router = &mut self.routers[index];
        let id = router.dispatcher.submit(RoutedJob::new(job, terms, router.dispatcher.page_namer()), now);
        router.requests.insert(id, (request, false));
        self.dispatch(index);
    }

    pub(super) fn cancel(&mut self, request: usize, choice: Option<u32>) {
        let (index, now) = (request % self.routers.len(), self.now());
        let router = &mut self.routers[index];
        let Some((&job, &(_, is_open))) = router.requests.iter().find(|(_, (other, _))| *other == request) else {
            return;
        };
        match choice {
            // A stop string needs text, and there is none yet.
            Some(_) if !is_open => return,
            Some(choice) => router.dispatcher.cancel_choice(job, choice, now),
            None => router.dispatcher.cancel(job, now),
        }
        self.records[request].stopped.extend(choice);
        self.dispatch(index);
    }

    pub(super) fn tick(&mut self, index: usize) {
        self.routers[index].dispatcher.tick(self.timeline.now());
        self.dispatch(index);
    }

    pub(super) fn apply(&mut self, index: usize, Report { events, status, cache }: Report) {
        let link = &mut self.links[index];
        if link.broken {
            return;
        }
        let (number, router) = (link.router, &mut self.routers[link.router]);
        let worker = *link.worker.get_or_insert_with(|| {
            let spec = &self.nodes[link.node].spec;
            let info = WorkerInfo {
                id: format!("{:08}", link.node),
                model: ModelInfo { max_length: u32::MAX, ..ModelInfo::default() },
                kv_tokens: (spec.resident_pages * spec.limits.page_tokens) as u64,
                max_running: spec.limits.max_running as u32,
                max_waiting: spec.limits.max_waiting as u32,
                ..WorkerInfo::default()
            };
            let id = router.dispatcher.add_worker(&info, status.clone());
            router.links.insert(id, index);
            id
        });
        let convert = |(id, event)| {
            let event = match event {
                LegEvent::Prefilled { cached_tokens, rows } => protocol::Event::Prefilled(Box::new(Prefilled {
                    cached_tokens: cached_tokens as u32,
                    outputs: PromptOutputs {
                        hidden_states: rows.iter().map(as_floats).collect(),
                        ..Default::default()
                    },
                    ..Prefilled::default()
                })),
                LegEvent::Token { choice, id, last } => protocol::Event::Token(Token {
                    choice,
                    id,
                    finish: last.then_some(Finish::Stop),
                    ..Token::default()
                }),
                LegEvent::Ended(outcome) => {
                    if let (Outcome::Displaced, Some(&(request, _))) = (&outcome, router.requests.get(&JobId::of(id))) {
                        self.records[request].displaced += 1;
                    }
                    protocol::Event::Ended(outcome, Default::default())
                }
            };
            (id, event)
        };
        let events = events.into_iter().map(convert).collect();
        let cache = protocol::CacheChanges { added: cache.added, removed: cache.removed, ..Default::default() };
        let report = protocol::Report { events, load: Some(status), cache: Some(cache) };
        router.dispatcher.report(worker, report, self.timeline.now());
        self.dispatch(number);
    }

    fn dispatch(&mut self, router: usize) {
        while let Some(action) = self.routers[router].dispatcher.next_action() {
            let (requests, now) = (&mut self.routers[router].requests, self.timeline.now());
            match action {
                RouterAction::Order { worker, assignment, order } => {
                    let order = match order {
                        protocol::Order::Start(start) => {
                            let request = requests[&JobId::of(assignment)].0;
                            Order::Start(Box::new(self.start(request, *start)))
                        }
                        protocol::Order::Cancel { choice } => Order::Cancel(choice),
                    };
                    self.order(router, worker, assignment, order);
                }
                RouterAction::SetRole(change) => {
                    let node = self.links[self.routers[router].links[&change.worker]].node;
                    self.post(node, Input::SetRole(change.role, Some(change.if_epoch)));
                }
                RouterAction::Prompt(job, prompt) => {
                    let (request, is_open) = requests.get_mut(&job).expect("only a live job opens");
                    assert!(!std::mem::replace(is_open, true), "request {request} opened twice");
                    let request = *request;
                    self.open(request, &prompt);
                }
                RouterAction::Token { job, token, .. } => {
                    self.records[requests[&job].0].tokens[token.choice as usize].push((token.id, now));
                }
                RouterAction::Failover { job, failover, .. } => {
                    let record = &mut self.records[requests[&job].0];
                    record.retries += 1;
                    record.workers_lost += u32::from(failover.cause == FailoverCause::WorkerLost);
                }
                RouterAction::End(job, ending, _) => {
                    let (request, _) = requests.remove(&job).expect("a job ends once");
                    self.finish(request, ending);
                }
            }
        }
    }

    fn open(&mut self, request: usize, prompt: &PromptResult) {
        let (ask, cached_tokens) = (&self.asks[request], prompt.cached_tokens as usize);
        if self.config.check {
            let wanted = &model::prompt_states(ask)[ask.read_from.unwrap_or(ask.prompt.len())..];
            let is_right = prompt.hidden_states.iter().cloned().eq(wanted.iter().map(as_floats));
            assert!(is_right, "request {request} got wrong prompt outputs");
            assert!(cached_tokens <= ask.prompt.len(), "request {request} has more cached tokens than tokens");
        }
        self.records[request].cached_tokens = cached_tokens;
    }

    fn finish(&mut self, request: usize, ending: Ending) {
        let end = match ending {
            Ending::Done => End::Done,
            Ending::Cancelled | Ending::Aborted => End::Cancelled,
            Ending::Failed(Refusal::Failed(_)) => End::GaveUp,
            Ending::Failed(_) => End::Refused,
        };
        let earlier = self.records[request].end.replace((end, self.timeline.now()));
        assert!(earlier.is_none(), "request {request} ended twice");
        self.open_requests -= 1;
        if !self.config.check {
            // A long trace's prompts would not all fit in memory.
            self.asks[request].prompt = Default::default();
        }
        self.ended.push(request);
    }

    fn start(&self, request: usize, assignment: Assignment) -> Start {
        let Assignment { job, prefix_source, .. } = assignment;
        let node = |peer: &Peer| peer.id.parse().ok();
        let room = |room: protocol::Room| Room { id: RoomId(room.id.0), tokens: room.tokens };
        let fetch_from = prefix_source.as_ref().and_then(|source| node(&source.peer));
        let (route, source) = match assignment.route {
            protocol::Route::Local => (Route::Local, fetch_from),
            protocol::Route::Export(export, _) => (Route::Export(room(export)), fetch_from),
            protocol::Route::Import(import, peer) => (Route::Import(room(import)), node(&peer)),
        };
        let choice = |JobChoice { index, generated }| ChoiceSpec { index, generated };
        let spec = JobSpec {
            rows: job.prompt_logprobs.map_or(0..0, |_| job.prompt_logprobs_from as usize - 1..job.prompt.len()),
            prompt: job.prompt,
            choices: job.choices.into_iter().map(choice).collect(),
            max_tokens: job.max_tokens as usize,
            stop_ids: self.asks[request].stop_ids.clone(),
            tenant: assignment.tenant.weighted(),
            decoded_tokens: assignment.decoded_tokens as usize,
            priority: job.priority,
            root: Namespace { salt: &job.cache_salt, ..Namespace::default() }.root(),
            media: Vec::new(),
            route,
            donor_tokens: prefix_source.map_or(0, |source| source.tokens as usize),
            max_wait: assignment.queue_timeout,
        };
        Start { request, spec, source }
    }
}
