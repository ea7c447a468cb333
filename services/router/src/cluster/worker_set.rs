//! The workers of one model that could pair if their weights were equal: a [`Dispatcher`], and the I/O that it asks for.
//!
//! One lock guards it all. It is taken once for each report, which holds a whole step's tokens. Nothing waits under it,
//! and prompts are hashed before it is taken and encoded after it is released.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use baton_protocol::{AdapterRecord, AdapterRegistry, AssignmentId, Load, Order, Pairing, Report};
use baton_routing::{
    Balancer, Dispatcher, Fleet, JobId, Presence, RoleChange, RoutedJob, RouterAction, RoutingSettings, WorkerId,
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::{broadcast, mpsc, watch};

use super::cache_feed::{CacheFeed, FeedMessage, PageChanges};
use super::mailbox::Mailbox;
use super::metrics::ModelMetrics;
use super::set_info::WorkerSetInfo;
use super::version::ModelVersion;
use super::worker::RemoteWorker;
use crate::args::RoutingArgs;

/// This router's copy of a model's adapter records. Clones share it, and receivers learn of each change.
pub type SharedRegistry = watch::Sender<AdapterRegistry>;
pub type OrderSender = mpsc::UnboundedSender<(AssignmentId, Order)>;

pub struct WorkerSet {
    /// The model's served name.
    pub name: String,
    /// The first worker's pairing without its weights, which the others must match.
    pub pairing: Pairing,
    pub metrics: ModelMetrics,
    pub registry: SharedRegistry,
    /// The dispatcher's times count from here. It is the same for all sets, since jobs can move between them.
    epoch: Instant,
    info: RwLock<Arc<WorkerSetInfo>>,
    state: Mutex<WorkerSetState>,
}

struct WorkerSetState {
    dispatcher: Dispatcher,
    workers: FxHashMap<WorkerId, (Arc<RemoteWorker>, OrderSender)>,
    mailboxes: FxHashMap<JobId, Arc<Mailbox>>,
    /// The balancer's changes wait here for [`WorkerSet::tick`] to return them.
    role_changes: Vec<RoleChange>,
    cache_feed: CacheFeed,
}

/// One worker of a set, as it was at some moment.
#[derive(Clone)]
pub struct SetMember {
    pub set: Arc<WorkerSet>,
    pub id: WorkerId,
    pub worker: Arc<RemoteWorker>,
    pub load: Load,
    pub presence: Presence,
}

impl WorkerSet {
    /// Makes an empty set for workers that pair with `first`.
    pub fn new(
        first: &RemoteWorker,
        args: &RoutingArgs,
        metrics: ModelMetrics,
        registry: SharedRegistry,
        epoch: Instant,
    ) -> Self {
        let pairing = Self::pairing_of(first);
        let settings = RoutingSettings {
            policy: args.policy,
            disaggregate: args.disaggregate,
            first_token_target: args.first_token_target_ms,
            token_gap_target: args.token_gap_target_ms,
            groups: pairing.groups,
            page_bytes: pairing.page_bytes,
        };
        let dispatcher = Dispatcher::new(settings, args.balance.then(Balancer::default), rand::make_rng());
        let info = WorkerSetInfo::new(&[], &AdapterRegistry::default(), dispatcher.page_namer());
        let state = WorkerSetState {
            dispatcher,
            workers: FxHashMap::default(),
            mailboxes: FxHashMap::default(),
            role_changes: Vec::new(),
            cache_feed: CacheFeed::default(),
        };
        let name = first.info.model.served_name.clone();
        Self { name, pairing, metrics, registry, epoch, info: RwLock::new(Arc::new(info)), state: Mutex::new(state) }
    }

    /// A worker's weights can change while it lives, so they do not decide its set.
    pub fn pairing_of(worker: &RemoteWorker) -> Pairing {
        Pairing { weights: String::new(), ..worker.info.pairing.clone() }
    }

    pub fn info(&self) -> Arc<WorkerSetInfo> {
        self.info.read().clone()
    }

    /// Gives a moment on the dispatcher's clock.
    pub fn time(&self, moment: Instant) -> Duration {
        moment.saturating_duration_since(self.epoch)
    }

    /// Looks at the dispatcher, under the lock.
    pub fn read<T>(&self, read: impl FnOnce(&Dispatcher) -> T) -> T {
        read(&self.state.lock().dispatcher)
    }

    /// Whether a new job of this version would have to wait for pages or a slot.
    pub fn is_full(&self, version: &ModelVersion) -> bool {
        let state = self.state.lock();
        let mut accepting = state.dispatcher.fleet().workers().iter().filter(|worker| !worker.is_draining());
        accepting.all(|worker| worker.is_full() || !version.is_run_by(&state.workers[&worker.id()].0, worker.load()))
    }

    /// Lists the workers in the order in which they joined, and then the encoders.
    pub fn members(self: &Arc<Self>) -> Vec<SetMember> {
        let state = self.state.lock();
        let fleet = state.dispatcher.fleet();
        let members = fleet.workers().iter().chain(fleet.encoders()).map(|worker| SetMember {
            set: self.clone(),
            id: worker.id(),
            worker: state.workers[&worker.id()].0.clone(),
            load: worker.load().clone(),
            presence: worker.presence(),
        });
        members.collect()
    }

    pub fn join(&self, worker: Arc<RemoteWorker>, load: Load, orders: OrderSender) -> anyhow::Result<WorkerId> {
        let mut state = self.state.lock();
        let is_new = state.dispatcher.fleet().find(&worker.info.id).is_none();
        ensure!(is_new, "it is already connected under another address");
        let id = state.dispatcher.add_worker(&worker.info, load, worker.settings.key);
        state.workers.insert(id, (worker, orders));
        self.publish_info(&state);
        Ok(id)
    }

    pub fn leave(&self, worker: WorkerId) {
        self.update(|state, now| {
            if let Some((remote, _)) = state.workers.remove(&worker) {
                state.cache_feed.publish(worker, || PageChanges::pieces(&remote.info.id, true, &[], &[]));
            }
            state.dispatcher.remove_worker(worker, now);
            self.publish_info(state);
        });
    }

    pub fn set_presence(&self, worker: WorkerId, presence: Presence) {
        self.update(|state, _| state.dispatcher.set_presence(worker, presence));
    }

    pub fn report(&self, worker: WorkerId, report: Report) {
        self.update(|state, now| {
            if let (Some(cache), Some((remote, _))) = (&report.cache, state.workers.get(&worker)) {
                let pieces = || PageChanges::pieces(&remote.info.id, cache.reset, &cache.removed, &cache.added);
                state.cache_feed.publish(worker, pieces);
            }
            let changes_info = changes_info(state.dispatcher.fleet(), worker, &report);
            self.metrics.generated_tokens.inc_by(state.dispatcher.report(worker, report, now));
            if changes_info {
                self.publish_info(state);
            }
        });
    }

    /// Gives the changes to the caches from now on, and the workers that are here now.
    pub fn subscribe_to_cache(&self) -> (broadcast::Receiver<FeedMessage>, Vec<WorkerId>) {
        let state = self.state.lock();
        (state.cache_feed.subscribe(), state.workers.keys().copied().collect())
    }

    /// Gives a worker's pages, and the position in the feed that they stand for. It is `None` if the worker has left.
    pub fn cache_snapshot(&self, worker: WorkerId) -> Option<(u64, Vec<PageChanges>)> {
        let state = self.state.lock();
        let names = Vec::from_iter(state.dispatcher.fleet().get(worker)?.cache().names());
        let (position, remote) = (state.cache_feed.position(), state.workers[&worker].0.clone());
        drop(state);
        Some((position, PageChanges::pieces(&remote.info.id, true, &[], &names)))
    }

    /// Enters adapter calls in the registry. From then on the set serves only the adapters that the registry allows.
    pub fn record_adapters<'a>(&self, records: impl IntoIterator<Item = &'a AdapterRecord>) {
        for record in records {
            self.registry.send_if_modified(|registry| registry.insert(record.clone()));
        }
        self.publish_info(&self.state.lock());
    }

    /// Gives `None` if the job was refused at once. Its mailbox then has the reason.
    pub fn submit(&self, job: Box<RoutedJob>, mailbox: Arc<Mailbox>) -> Option<JobId> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let id = state.dispatcher.submit(job, self.time(now));
        state.mailboxes.insert(id, mailbox);
        self.act(&mut state, now);
        state.mailboxes.contains_key(&id).then_some(id)
    }

    pub fn cancel(&self, job: JobId) {
        self.update(|state, now| state.dispatcher.cancel(job, now));
    }

    pub fn cancel_choice(&self, job: JobId, choice: u32) {
        self.update(|state, now| state.dispatcher.cancel_choice(job, choice, now));
    }

    pub fn abort(&self, matches: impl FnMut(&RoutedJob) -> bool) -> usize {
        self.update(|state, now| state.dispatcher.abort(matches, now))
    }

    pub fn abort_one(&self, job: JobId) {
        self.update(|state, now| state.dispatcher.abort_one(job, now));
    }

    /// Sends the matching jobs that found no worker back to their clients' tasks, which submit them anew.
    pub fn withdraw(&self, matches: impl Fn(&RoutedJob) -> bool) {
        let mut state = self.state.lock();
        for (id, job) in state.dispatcher.withdraw(matches) {
            if let Some(mailbox) = state.mailboxes.remove(&id) {
                mailbox.post_withdrawn(job);
            }
        }
    }

    /// Acts on the retries and timeouts that are due, and gives the role changes that the balancer wants.
    pub fn tick(&self) -> Vec<RoleChange> {
        self.update(|state, now| state.dispatcher.tick(now));
        std::mem::take(&mut self.state.lock().role_changes)
    }

    /// Gives the dispatcher an input with the time, and carries out what it decides.
    fn update<T>(&self, input: impl FnOnce(&mut WorkerSetState, Duration) -> T) -> T {
        // The clock is read under the lock, so that the dispatcher never sees time run backwards.
        let (mut state, now) = (self.state.lock(), Instant::now());
        let result = input(&mut state, self.time(now));
        self.act(&mut state, now);
        result
    }

    fn act(&self, state: &mut WorkerSetState, now: Instant) {
        while let Some(action) = state.dispatcher.next_action() {
            match action {
                RouterAction::Order { worker, assignment, order } => {
                    if let Order::Start(assignment) = &order {
                        self.metrics.count_assignment(assignment);
                    }
                    // If the queue is closed, the worker's connection is about to say so.
                    let _ = state.workers[&worker].1.send((assignment, order));
                }
                RouterAction::SetRole(change) => state.role_changes.push(change),
                RouterAction::Prompt(job, prompt) => state.mailboxes[&job].post_prompt(prompt, now),
                RouterAction::Weights(job, weights) => state.mailboxes[&job].post_weights(weights),
                RouterAction::Token { job, token, gap } => {
                    if let Some(gap) = gap {
                        self.metrics.token_gap.observe(gap.as_secs_f64());
                    }
                    if !state.mailboxes[&job].post_token(token, now) {
                        state.dispatcher.cancel(job, self.time(now));
                    }
                }
                RouterAction::Failover { job, request_id, failover, detail } => {
                    let (span, worker, cause) = (&state.mailboxes[&job].span, failover.worker, failover.cause.label());
                    self.metrics.count_failover(cause);
                    tracing::info!(parent: span, request_id, worker, cause, detail, "failover");
                }
                RouterAction::End(job, ending, record) => {
                    if let Some(mailbox) = state.mailboxes.remove(&job) {
                        mailbox.post_end(ending, record, now);
                    }
                }
            }
        }
    }

    fn publish_info(&self, state: &WorkerSetState) {
        let dispatcher = &state.dispatcher;
        let workers =
            dispatcher.fleet().workers().iter().map(|worker| (&*state.workers[&worker.id()].0, worker.load()));
        let info = WorkerSetInfo::new(&Vec::from_iter(workers), &self.registry.borrow(), dispatcher.page_namer());
        *self.info.write() = Arc::new(info);
    }
}

fn changes_info(fleet: &Fleet, worker: WorkerId, report: &Report) -> bool {
    match (fleet.get(worker), &report.load) {
        (Some(worker), Some(load)) => WorkerSetInfo::is_changed_by(worker.load(), load),
        _ => false,
    }
}
