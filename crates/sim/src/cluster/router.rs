//! A router around the production dispatcher, and its sessions with workers.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_kv::{CacheChanges, Namespace, PageName};
use baton_routing::balance::Balancer;
use baton_routing::placement::{Demand, Profile, Status, WorkerId};
use baton_routing::recovery::{Action, Attempt, Cause, Dispatcher, End, JobId, LegId, Outcome};
use baton_sched::{ChoiceSpec, JobSpec, Room, RoomId, Route};
use rand::RngExt;

use super::node::{Input, Order, Start};
use super::{Ask, Cluster, Config, Event};
use crate::model::{self, State};

const RECONNECT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub enum LegEvent {
    Prefilled { cached_tokens: usize, rows: Vec<State> },
    Token { choice: u32, id: u32, last: bool },
    Ended(Outcome),
}

pub struct Report {
    pub events: Vec<(LegId, LegEvent)>,
    pub status: Status,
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

/// What has come for a job whose prompt results are not complete yet.
#[derive(Default)]
struct Held {
    exported_rows: Vec<State>,
    rows: Vec<State>,
    cached_tokens: usize,
    tokens: Vec<(u32, u32)>,
}

struct Flight {
    request: usize,
    /// `None` once the job is open.
    held: Option<Held>,
}

pub struct Router {
    dispatcher: Dispatcher,
    balancer: Option<Balancer>,
    links: BTreeMap<WorkerId, usize>,
    flights: BTreeMap<JobId, Flight>,
}

impl Router {
    pub fn new(config: &Config) -> Self {
        let (dispatcher, balancer) = (Dispatcher::new(config.settings), config.balance.then(Balancer::default));
        Self { dispatcher, balancer, links: BTreeMap::new(), flights: BTreeMap::new() }
    }

    pub fn workers(&self) -> usize {
        self.links.len()
    }

    pub fn has_bookings(&self) -> bool {
        self.dispatcher.open_jobs() > 0 || self.dispatcher.fleet.workers().iter().any(|worker| worker.has_bookings())
    }
}

fn root(ask: &Ask) -> PageName {
    Namespace { salt: &ask.salt.to_string(), ..Namespace::default() }.root()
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
            self.routers[router].dispatcher.lose_worker(worker, self.timeline.now());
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

    fn order(&mut self, router: usize, worker: WorkerId, leg: LegId, order: Order) {
        let Some(&link) = self.routers[router].links.get(&worker) else { return };
        if self.happens(self.config.hazards.duplicate) {
            self.send(link, Input::Order(link, leg, order.clone()));
        }
        self.send(link, Input::Order(link, leg, order));
    }

    pub(super) fn arrive(&mut self, request: usize) {
        let (ask, router, now) = (&self.asks[request], request % self.routers.len(), self.now());
        let reusable = ask.read_from.unwrap_or(usize::MAX).min(ask.prompt.len() - 1);
        let names = root(ask).chain(&ask.prompt[..reusable], self.config.settings.page_tokens as usize, &[]);
        let demand = Demand {
            prompt_tokens: ask.prompt.len() as u32,
            max_tokens: ask.max_tokens,
            choices: ask.choices,
            names: vec![names.iter().map(PageName::short).collect()],
            reads_prompt: ask.read_from.is_some(),
            tenant: ask.tenant,
            priority: ask.priority,
            patience: self.config.patience,
            ..Demand::default()
        };
        if self.open_requests == 0 {
            self.progressed = now;
        }
        self.open_requests += 1;
        match self.routers[router].dispatcher.submit(demand, &Vec::from_iter(0..ask.choices), now) {
            Ok(job) => _ = self.routers[router].flights.insert(job, Flight { request, held: Some(Held::default()) }),
            Err(unplaced) => self.finish(request, End::Unplaced(unplaced)),
        }
        self.dispatch(router);
    }

    pub(super) fn cancel(&mut self, request: usize, choice: Option<u32>) {
        let index = request % self.routers.len();
        let router = &mut self.routers[index];
        let Some((&job, flight)) = router.flights.iter().find(|(_, flight)| flight.request == request) else { return };
        match choice {
            // A stop string needs text, and there is none yet.
            Some(_) if flight.held.is_some() => return,
            Some(choice) => router.dispatcher.cancel_choice(job, choice),
            None => router.dispatcher.cancel(job),
        }
        self.records[request].stopped.extend(choice);
        self.dispatch(index);
    }

    pub(super) fn tick(&mut self, index: usize) {
        let (router, now) = (&mut self.routers[index], self.timeline.now());
        router.dispatcher.tick(now);
        let changes = router.balancer.as_mut().map(|balancer| balancer.observe(&router.dispatcher.fleet, now));
        for change in changes.unwrap_or_default() {
            let node = self.links[self.routers[index].links[&change.worker]].node;
            self.post(node, Input::SetRole(change.role, Some(change.if_epoch)));
        }
        self.dispatch(index);
    }

    pub(super) fn apply(&mut self, index: usize, Report { events, status, cache }: Report) {
        let link = &mut self.links[index];
        if link.broken {
            return;
        }
        let (number, router) = (link.router, &mut self.routers[link.router]);
        let id = *link.worker.get_or_insert_with(|| {
            let spec = &self.nodes[link.node].spec;
            let kv_tokens = spec.resident_pages * spec.limits.page_tokens;
            let profile = Profile {
                order: link.node as u64,
                arithmetic: 0,
                max_length: kv_tokens as u32,
                kv_tokens: kv_tokens as u64,
                max_running: spec.limits.max_running as u32,
                max_waiting: spec.limits.max_waiting as u32,
            };
            let id = router.dispatcher.fleet.add(profile, status.clone(), spec.pages);
            router.links.insert(id, index);
            id
        });
        if let Some(worker) = router.dispatcher.fleet.get_mut(id) {
            worker.cache.apply(false, &cache.removed, &cache.added);
        }
        for (leg, event) in events {
            self.take_event(number, leg, event);
            self.dispatch(number);
        }
        if let Some(worker) = self.routers[number].dispatcher.fleet.get_mut(id) {
            worker.report(status);
        }
    }

    fn take_event(&mut self, router: usize, leg: LegId, event: LegEvent) {
        let (Router { dispatcher, flights, .. }, now) = (&mut self.routers[router], self.timeline.now());
        let Some(flight) = flights.get_mut(&leg.job()).filter(|_| dispatcher.is_live(leg)) else { return };
        match (event, &mut flight.held) {
            (LegEvent::Token { choice, id, last }, _) if !dispatcher.token(leg, choice, id, last) => {}
            (LegEvent::Token { choice, id, .. }, Some(held)) => held.tokens.push((choice, id)),
            (LegEvent::Token { choice, id, .. }, None) => {
                self.records[flight.request].tokens[choice as usize].push((id, now))
            }
            (LegEvent::Prefilled { cached_tokens, rows }, held) => {
                if let Some(held) = held {
                    held.cached_tokens += cached_tokens;
                    *if leg.is_export() { &mut held.exported_rows } else { &mut held.rows } = rows;
                }
                dispatcher.prefilled(leg);
            }
            (LegEvent::Ended(outcome), _) => {
                self.records[flight.request].displaced += u32::from(outcome == Outcome::Displaced);
                dispatcher.ended(leg, outcome, now);
            }
        }
    }

    fn dispatch(&mut self, router: usize) {
        while let Some(action) = self.routers[router].dispatcher.next_action() {
            let flights = &mut self.routers[router].flights;
            match action {
                Action::Start(attempt) => self.start(router, attempt),
                Action::Cancel { worker, leg, choice } => self.order(router, worker, leg, Order::Cancel(choice)),
                Action::Open(job) => {
                    let flight = flights.get_mut(&job).expect("only a live job opens");
                    let (request, held) = (flight.request, flight.held.take().expect("a job opens once"));
                    self.open(request, held);
                }
                Action::Retry(job, cause, _) => {
                    let flight = flights.get_mut(&job).expect("only a live job is retried");
                    flight.held = flight.held.take().map(|_| Held::default());
                    self.records[flight.request].retries += 1;
                    self.records[flight.request].workers_lost += u32::from(cause == Cause::WorkerLost);
                }
                Action::End(job, end) => {
                    let flight = flights.remove(&job).expect("a job ends once");
                    self.finish(flight.request, end);
                }
            }
        }
    }

    fn open(&mut self, request: usize, held: Held) {
        let (ask, record, now) = (&self.asks[request], &mut self.records[request], self.timeline.now());
        if self.config.check {
            let wanted = &model::prompt_states(ask)[ask.read_from.unwrap_or(ask.prompt.len())..];
            assert!([held.exported_rows, held.rows].concat() == wanted, "request {request} got wrong prompt outputs");
            assert!(held.cached_tokens <= ask.prompt.len(), "request {request} has more cached tokens than tokens");
        }
        record.cached_tokens = held.cached_tokens;
        held.tokens.into_iter().for_each(|(choice, id)| record.tokens[choice as usize].push((id, now)));
    }

    fn finish(&mut self, request: usize, end: End) {
        let earlier = self.records[request].end.replace((end, self.timeline.now()));
        assert!(earlier.is_none(), "request {request} ended twice");
        self.open_requests -= 1;
        if !self.config.check {
            // A long trace's prompts would not all fit in memory.
            self.asks[request].prompt = Default::default();
        }
        self.ended.push(request);
    }

    fn start(&mut self, router: usize, attempt: Attempt) {
        let Attempt { leg, plan, room_tokens, choices, patience, resumed, decoded_tokens } = attempt;
        let request = self.routers[router].flights[&leg.job()].request;
        let ask = &self.asks[request];
        let node = |worker: WorkerId| self.routers[router].links.get(&worker).map(|&link| self.links[link].node);
        let (exporter, donor) = (plan.exporter.and_then(node), plan.donor.and_then(|donor| node(donor.worker)));
        let spec = JobSpec {
            prompt: ask.prompt.clone(),
            choices: choices.into_iter().map(|(index, generated)| ChoiceSpec { index, generated }).collect(),
            max_tokens: plan.max_tokens as usize,
            stop_ids: ask.stop_ids.clone(),
            tenant: ask.tenant,
            decoded_tokens: 0,
            priority: ask.priority - i32::from(resumed),
            root: root(ask),
            media: Vec::new(),
            rows: ask.read_from.filter(|_| !resumed).map_or(0..0, |from| from..ask.prompt.len()),
            route: Route::Local,
            donor_tokens: plan.donor.filter(|_| donor.is_some()).map_or(0, |donor| donor.tokens as usize),
            max_wait: patience,
        };
        let start = |spec, source| Order::Start(Box::new(Start { request, spec, source }));
        let Some(exporter_id) = plan.exporter else { return self.order(router, plan.main, leg, start(spec, donor)) };
        let room = Room { id: RoomId(self.rng.random()), tokens: room_tokens as usize };
        let import = JobSpec { route: Route::Import(room), donor_tokens: 0, ..spec.clone() };
        self.order(router, plan.main, leg, start(import, exporter));
        let export = JobSpec { route: Route::Export(room), decoded_tokens: decoded_tokens as usize, ..spec };
        self.order(router, exporter_id, leg.export(), start(export, donor));
    }
}
