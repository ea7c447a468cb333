//! The simulated cluster: its shape, its events, and what happens to it.

mod node;
mod pipe;
mod router;
mod spec;

use std::collections::BTreeMap;
use std::time::Duration;

use baton_kv::PageName;
use baton_routing::limits::TICK;
use baton_sched::Counters;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub use spec::{Ask, Bug, Config, End, Fault, Hazards, NodeSpec, Record};

use crate::timeline::Timeline;
use node::{Input, Node};
use pipe::{Pipe, PipeEvent};
use router::{Link, Report, Router};

/// How long routers and peers take to give up on a silent worker.
const SILENCE: Duration = Duration::from_secs(3);
/// Seconds that a byte of pages takes on the wire.
const TRANSFER_BYTE: f64 = 1e-9;

enum Event {
    Arrive(usize),
    HangUp {
        request: usize,
        choice: Option<u32>,
    },
    Tick,
    Input(usize, Input),
    /// A node's oldest step is done, or one of its deadlines has come.
    Turn(usize),
    Report(usize, Report),
    Connect {
        router: usize,
        node: usize,
    },
    Break(usize),
    Pipe(usize, PipeEvent),
    Fault(Fault),
    Restart(usize),
}

pub struct Cluster {
    config: Config,
    timeline: Timeline<Event>,
    rng: SmallRng,
    /// A restarted worker is a new node.
    nodes: Vec<Node>,
    /// The node that now has each place of [`Config::nodes`].
    places: Vec<usize>,
    routers: Vec<Router>,
    /// Every session that there has been.
    links: Vec<Link>,
    pipes: Vec<Pipe>,
    storage: BTreeMap<PageName, Vec<u64>>,
    asks: Vec<Ask>,
    records: Vec<Record>,
    /// Requests that have ended and not been taken yet.
    ended: Vec<usize>,
    open_requests: usize,
    /// When a step or a transfer last finished, or work came to an idle cluster.
    progressed: Duration,
    role_changes: usize,
}

impl Cluster {
    pub fn new(config: Config, seed: u64) -> Self {
        let mut cluster = Self {
            routers: (0..config.routers).map(|router| Router::new(&config, seed << 8 | router as u64)).collect(),
            places: vec![0; config.nodes.len()],
            config,
            timeline: Timeline::new(),
            rng: SmallRng::seed_from_u64(seed),
            nodes: Vec::new(),
            links: Vec::new(),
            pipes: Vec::new(),
            storage: BTreeMap::new(),
            asks: Vec::new(),
            records: Vec::new(),
            ended: Vec::new(),
            open_requests: 0,
            progressed: Duration::ZERO,
            role_changes: 0,
        };
        (0..cluster.places.len()).for_each(|place| cluster.start_node(place));
        while cluster.routers.iter().any(|router| router.workers() < cluster.places.len()) && cluster.step() {}
        cluster.timeline.after(TICK, Event::Tick);
        cluster
    }

    pub fn now(&self) -> Duration {
        self.timeline.now()
    }

    /// A client will send `ask` at `time`. Returns its place in [`records`](Self::records).
    pub fn ask(&mut self, time: Duration, ask: Ask) -> usize {
        self.records.push(Record::new(time.max(self.now()), &ask));
        self.asks.push(ask);
        self.timeline.at(time, Event::Arrive(self.asks.len() - 1));
        self.asks.len() - 1
    }

    /// The client will hang up at `time`, or a stop string will end one of its choices.
    pub fn hang_up(&mut self, time: Duration, request: usize, choice: Option<u32>) {
        self.timeline.at(time, Event::HangUp { request, choice });
    }

    pub fn inject(&mut self, time: Duration, fault: Fault) {
        self.timeline.at(time, Event::Fault(fault));
    }

    pub fn asks(&self) -> &[Ask] {
        &self.asks
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The requests that have ended since the last call, for clients that then send their next.
    pub fn take_ended(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.ended)
    }

    /// Requests that have arrived and not ended.
    pub fn open_requests(&self) -> usize {
        self.open_requests
    }

    /// How long open requests have gone with no step or transfer finishing anywhere.
    pub fn stalled_for(&self) -> Duration {
        if self.open_requests == 0 { Duration::ZERO } else { self.now() - self.progressed }
    }

    pub fn role_changes(&self) -> usize {
        self.role_changes
    }

    /// Those of every worker that there has been.
    pub fn counters(&self) -> impl Iterator<Item = Counters> {
        self.nodes.iter().map(|node| node.scheduler.counters())
    }

    /// What is still held, if anything: a job, a page, a transfer or a booking.
    pub fn leftovers(&self) -> Option<String> {
        let held = self.nodes.iter().enumerate().filter(|(_, node)| node.alive).find_map(|(index, node)| {
            let counts = node.scheduler.pool().counts();
            let clean = node.scheduler.is_idle() && counts.in_use + counts.quarantined == 0;
            (!clean).then(|| format!("node {index} has {} jobs and {counts:?}", node.scheduler.jobs()))
        });
        held.or_else(|| self.routers.iter().any(Router::has_bookings).then(|| "a router has load booked".into()))
    }

    /// Handles the next event. Returns false if there is none.
    ///
    /// # Panics
    ///
    /// When an invariant is broken.
    pub fn step(&mut self) -> bool {
        let Some(event) = self.timeline.advance() else { return false };
        match event {
            Event::Arrive(request) => self.arrive(request),
            Event::HangUp { request, choice } => self.cancel(request, choice),
            Event::Tick => {
                (0..self.routers.len()).for_each(|router| self.tick(router));
                self.timeline.after(TICK, Event::Tick);
            }
            Event::Input(node, input) => self.deliver(node, input),
            Event::Turn(node) => self.turn(node),
            Event::Report(link, report) => self.apply(link, report),
            Event::Connect { router, node } => self.connect(router, node),
            Event::Break(link) => self.break_link(link),
            Event::Pipe(pipe, event) => self.pipe_event(pipe, event),
            Event::Fault(fault) => self.strike(fault),
            Event::Restart(place) => self.start_node(place),
        }
        true
    }

    fn start_node(&mut self, place: usize) {
        let node = self.nodes.len();
        self.nodes.push(Node::new(&self.config.nodes[place], self.config.check));
        self.places[place] = node;
        (0..self.routers.len()).for_each(|router| self.connect(router, node));
    }

    fn strike(&mut self, fault: Fault) {
        match fault {
            Fault::Kill(place) => {
                let delay = self.delay();
                self.stop_node(self.places[place], delay);
            }
            Fault::Freeze(place, time) => {
                let (node, until) = (self.places[place], self.now() + time);
                self.nodes[node].frozen_until = self.nodes[node].frozen_until.max(until);
                if time > SILENCE {
                    self.isolate(node, SILENCE);
                }
            }
            Fault::Cut(place) => {
                let delay = self.delay();
                self.isolate(self.places[place], delay);
            }
            Fault::Drain(place) => self.deliver(self.places[place], Input::Drain),
            Fault::SetRole(place, role) => self.deliver(self.places[place], Input::SetRole(role, None)),
            Fault::Flush(place) => self.deliver(self.places[place], Input::Flush),
        }
    }

    /// The others notice after `delay`.
    fn stop_node(&mut self, node: usize, delay: Duration) {
        if std::mem::take(&mut self.nodes[node].alive) {
            self.isolate(node, delay);
            let place = self.places.iter().position(|&current| current == node);
            place.into_iter().for_each(|place| self.timeline.after(self.config.restart_time, Event::Restart(place)));
        }
    }

    /// After `delay`, every connection to the node is found to be broken. Its pages on the wire still land.
    fn isolate(&mut self, node: usize, delay: Duration) {
        for link in (0..self.links.len()).filter(|&link| self.links[link].node == node) {
            self.timeline.after(delay, Event::Break(link));
        }
        self.break_calls(node, delay);
    }

    /// One message's time on the network.
    fn delay(&mut self) -> Duration {
        let slow = if self.happens(self.config.hazards.slow) { 200.0 } else { 1.0 };
        self.config.latency + self.config.hazards.jitter.mul_f64(slow * self.rng.random::<f64>())
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.random_bool(chance)
    }

    /// Sends an input that may overtake others.
    fn post(&mut self, node: usize, input: Input) {
        let delay = self.delay();
        self.timeline.after(delay, Event::Input(node, input));
    }
}
