//! The simulated cluster: it hands each event to the part that it is for, and starts and stops workers.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_protocol::{Job, Tenant};
use baton_routing::limits::TICK;
use baton_sched::{WorkerCounters, WorkerInput};
use rand::RngExt;

use crate::clients::ClientRecord;
use crate::config::{Fault, SimConfig, TrainerRound};
use crate::host::SimHost;
use crate::links::SimLinks;
use crate::model;
use crate::network::{NodeMessage, SimEvent, SimNetwork};
use crate::router::SimRouter;
use crate::trainer::{SimTrainer, TRAINER_POLL};
use crate::transport::SimTransport;
use crate::worker::{ShellCounters, SimWorker, Surroundings};

/// How long routers and peers take to give up on a silent worker.
const SILENCE: Duration = Duration::from_secs(3);
const RECONNECT: Duration = Duration::from_millis(200);
/// How long a worker's connections outlast its clean stop, for its last reports.
const LAST_REPORTS: Duration = Duration::from_secs(1);

pub struct SimCluster {
    config: SimConfig,
    world: Surroundings,
    routers: Vec<SimRouter>,
    /// Every life of every worker.
    nodes: Vec<SimWorker>,
    /// For each worker of the configuration, its latest node.
    current: Vec<usize>,
    records: Vec<ClientRecord>,
    /// The requests that have ended and have not been taken yet.
    ended: Vec<usize>,
    open_requests: usize,
}

impl SimCluster {
    /// Every router knows every worker when this returns.
    pub fn new(config: SimConfig, seed: u64) -> Self {
        let mut network = SimNetwork::new(config.latency, config.hazards, seed);
        let mut cluster = Self {
            routers: (0..config.routers).map(|_| SimRouter::new(&config, network.rng.random())).collect(),
            world: Surroundings {
                network,
                links: SimLinks::default(),
                transport: SimTransport::new(config.routing.page_bytes),
                hosts: Vec::new(),
                storage: BTreeMap::new(),
                trainer: SimTrainer::new(),
                locksteps: BTreeMap::new(),
            },
            nodes: Vec::new(),
            current: vec![0; config.workers.len()],
            records: Vec::new(),
            ended: Vec::new(),
            open_requests: 0,
            config,
        };
        (0..cluster.current.len()).for_each(|worker| cluster.start_node(worker));
        while cluster.routers.iter().any(|router| router.worker_count() < cluster.current.len()) && cluster.step() {}
        cluster.world.network.timeline.after(TICK, SimEvent::Tick);
        cluster
    }

    pub fn now(&self) -> Duration {
        self.world.network.now()
    }

    /// A client will send `job` at `time`. Returns its place in [`records`](Self::records).
    pub fn send(&mut self, time: Duration, job: Job, tenant: Tenant) -> usize {
        let request = self.records.len();
        self.records.push(ClientRecord::new(job, tenant, time.max(self.now())));
        self.world.network.timeline.at(time, SimEvent::Arrive { request });
        request
    }

    /// The client will hang up at `time`, or a stop string will end one of its choices.
    pub fn hang_up(&mut self, time: Duration, request: usize, choice: Option<u32>) {
        self.world.network.timeline.at(time, SimEvent::HangUp { request, choice });
    }

    pub fn inject(&mut self, time: Duration, worker: usize, fault: Fault) {
        self.world.network.timeline.at(time, SimEvent::Fault { worker, fault });
    }

    /// The trainer begins this round at `time`, or once it has finished the earlier ones.
    pub fn train(&mut self, time: Duration, round: TrainerRound) {
        self.world.network.timeline.at(time, SimEvent::Train(round));
    }

    /// Whether the trainer has asked for the streams of the weights numbered `from` to go on, update by update, to `to`.
    pub fn continues(&self, from: u8, to: u8) -> bool {
        from <= to && (from..to).all(|old| self.world.trainer.continued().contains(&(old, old + 1)))
    }

    /// The number of the trainer's latest weights.
    pub fn trained_weights(&self) -> u8 {
        model::weights_number(&self.world.trainer.wish().weights)
    }

    pub fn records(&self) -> &[ClientRecord] {
        &self.records
    }

    /// The requests that have ended since the last call, for clients that then send their next.
    pub fn take_ended(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.ended)
    }

    /// How many requests have arrived and not ended.
    pub fn open_requests(&self) -> usize {
        self.open_requests
    }

    /// How long open requests have gone with no step or transfer finishing anywhere.
    pub fn stalled_for(&self) -> Duration {
        if self.open_requests == 0 { Duration::ZERO } else { self.now() - self.world.network.progressed_at }
    }

    /// The counters of every worker that there has been.
    pub fn counters(&self) -> impl Iterator<Item = (WorkerCounters, ShellCounters)> {
        self.nodes.iter().map(|node| (node.core().counters(), node.counters()))
    }

    /// What is still held, if anything: a job, a page, a transfer, an adapter or a reservation.
    pub fn leftovers(&self) -> Option<String> {
        if self.world.trainer.is_busy() {
            return Some("the trainer still waits for a worker".into());
        }
        if self.routers.iter().any(SimRouter::has_leftovers) {
            return Some("a router has a job or a reservation".into());
        }
        self.nodes
            .iter()
            .zip(&self.world.hosts)
            .filter(|(_, host)| host.is_alive)
            .find_map(|(node, _)| node.leftovers())
    }

    /// Handles the next event, and returns false if there is none. It panics when an invariant is broken.
    pub fn step(&mut self) -> bool {
        let Some(event) = self.world.network.timeline.advance() else { return false };
        let (now, Surroundings { network, links, transport, hosts, .. }) = (self.now(), &mut self.world);
        match event {
            SimEvent::Arrive { request } => {
                if self.open_requests == 0 {
                    network.note_progress();
                }
                self.open_requests += 1;
                self.on_router(request % self.routers.len(), |router, records| {
                    router.submit(request, &records[request], now)
                });
            }
            SimEvent::HangUp { request, choice } => {
                self.on_router(request % self.routers.len(), |router, records| {
                    router.cancel(request, choice, &mut records[request], now)
                });
            }
            SimEvent::Tick => {
                network.timeline.after(TICK, SimEvent::Tick);
                (0..self.routers.len()).for_each(|router| self.on_router(router, |router, _| router.tick(now)));
            }
            SimEvent::Connect { router, node } if hosts[node].is_alive => links.connect(router, node, network),
            SimEvent::Break { link } if !links[link].is_broken => {
                let (router, node) = (links[link].router, links[link].node);
                links.sever(link, network);
                network.timeline.after(RECONNECT, SimEvent::Connect { router, node });
                self.on_router(router, |router, _| router.lose_link(link, now));
            }
            SimEvent::Report { link, report } if !links[link].is_broken => {
                let (router, node) = (links[link].router, &self.nodes[links[link].node]);
                self.routers[router].take_report(link, *report, || node.info(), now);
                self.on_router(router, |_, _| {});
            }
            SimEvent::Connect { .. } | SimEvent::Break { .. } | SimEvent::Report { .. } => {}
            SimEvent::Message { node, message } => self.deliver(node, message),
            SimEvent::Turn { node } => self.turn(node),
            SimEvent::Pipe { pipe, event } => transport.handle(pipe, event, hosts, network),
            SimEvent::Fault { worker, fault } => self.suffer(worker, fault),
            SimEvent::Restart { worker } => self.start_node(worker),
            SimEvent::Train(round) => {
                if !self.world.trainer.is_busy() {
                    self.world.network.timeline.at(now, SimEvent::PollWorkers);
                }
                self.world.trainer.add(round);
            }
            SimEvent::PollWorkers => self.poll_workers(),
        }
        true
    }

    fn poll_workers(&mut self) {
        let alive = Vec::from_iter(self.current.iter().copied().filter(|&node| self.world.hosts[node].is_alive));
        let now = self.now();
        if alive.iter().all(|&node| self.nodes[node].has_obeyed(&self.world)) && self.world.trainer.advance(now) {
            self.world.network.note_progress();
            alive.into_iter().for_each(|node| self.world.network.post(node, NodeMessage::Trainer));
        }
        if self.world.trainer.is_busy() {
            self.world.network.timeline.after(TRAINER_POLL, SimEvent::PollWorkers);
        }
    }

    /// Gives a router an input, and carries out what follows from it.
    fn on_router(&mut self, router: usize, input: impl FnOnce(&mut SimRouter, &mut [ClientRecord])) {
        input(&mut self.routers[router], &mut self.records);
        for request in self.routers[router].act(&mut self.records, &mut self.world.links, &mut self.world.network) {
            self.open_requests -= 1;
            self.ended.push(request);
            if !self.config.check {
                self.records[request].job.prompt = Default::default();
            }
        }
    }

    fn deliver(&mut self, node: usize, message: NodeMessage) {
        self.nodes[node].deliver(message);
        self.turn(node);
    }

    fn turn(&mut self, node: usize) {
        if self.world.hosts[node].is_alive {
            self.nodes[node].turn(&mut self.world);
            if self.nodes[node].core().has_stopped() {
                self.stop_node(node, LAST_REPORTS);
            }
        }
    }

    fn suffer(&mut self, worker: usize, fault: Fault) {
        let (node, delay) = (self.current[worker], self.world.network.delay());
        match fault {
            Fault::Kill => self.stop_node(node, delay),
            Fault::Freeze(time) => {
                let (until, host) = (self.now() + time, &mut self.world.hosts[node]);
                host.frozen_until = host.frozen_until.max(until);
                if time > SILENCE {
                    self.isolate(node, SILENCE);
                }
            }
            Fault::Cut => self.isolate(node, delay),
            Fault::Drain => self.deliver(node, NodeMessage::Input(WorkerInput::Drain)),
            Fault::Replace(weights) => {
                self.config.workers[worker].release = Some(weights);
                self.deliver(node, NodeMessage::Input(WorkerInput::Drain));
            }
            Fault::SetRole(role) => self.deliver(node, NodeMessage::SetRole { role, if_epoch: None }),
            Fault::FlushCache => self.deliver(node, NodeMessage::FlushCache),
            Fault::LoadAdapter(number) => self.deliver(node, NodeMessage::SetAdapter { number, is_loaded: true }),
            Fault::UnloadAdapter(number) => self.deliver(node, NodeMessage::SetAdapter { number, is_loaded: false }),
        }
    }

    fn start_node(&mut self, worker: usize) {
        let (node, spec) = (self.nodes.len(), &self.config.workers[worker]);
        let pages = if self.config.check { spec.pages + spec.limits.host_pages } else { 0 };
        self.world.hosts.push(SimHost::new(pages, spec.limits.page_tokens(), spec.arithmetic));
        self.nodes.push(SimWorker::new(node, spec, self.config.check, self.world.trainer.wish()));
        self.current[worker] = node;
        for router in 0..self.routers.len() {
            self.world.links.connect(router, node, &mut self.world.network);
        }
    }

    /// The others notice after `delay`.
    fn stop_node(&mut self, node: usize, delay: Duration) {
        if std::mem::take(&mut self.world.hosts[node].is_alive)
            && let Some(worker) = self.current.iter().position(|&current| current == node)
        {
            self.isolate(node, delay);
            self.world.network.timeline.after(self.config.restart_time, SimEvent::Restart { worker });
        }
    }

    /// After `delay`, every connection to the node is found to be broken.
    fn isolate(&mut self, node: usize, delay: Duration) {
        let Surroundings { network, links, transport, .. } = &mut self.world;
        for link in links.of_node(node) {
            network.timeline.after(delay, SimEvent::Break { link });
        }
        transport.isolate(node, delay, network);
    }
}
