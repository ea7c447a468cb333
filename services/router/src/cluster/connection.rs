//! The long-lived connection to the worker at one address, which is opened again whenever it breaks.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use baton_protocol::Report;
use baton_routing::{Presence, WorkerId, WorkerState};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::abort::Aborter;
use super::adapters;
use super::catalog::Catalog;
use super::link::{AbortHandler, Heartbeat, OpenLink, ReportStream, promptly};
use super::model_settings::{SettingsLoader, version_id};
use super::reachability::Reachability;
use super::training::{
    TrainingRecords, introduce_peers, keep_introducing_peers, keep_record_in_sync, sync_before_joining,
};
use super::worker::RemoteWorker;
use super::worker_set::WorkerSet;
use super::worker_sets::WorkerSets;

const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Silence is counted in ticks, not by the clock, so that a router that was itself stalled blames no worker.
const SILENT_TICKS: u32 = 12;
/// An idle worker is kept this long after its address has left discovery, unless etcd has ever listed its id.
const UNLISTED_GRACE: Duration = Duration::from_secs(10);
/// A new worker is held back this long to load the model's adapters. Any that take longer follow while it serves.
const ADAPTER_WAIT: Duration = Duration::from_secs(2);

/// What all connections share.
pub struct Connector {
    pub open_link: OpenLink,
    pub sets: Arc<WorkerSets>,
    pub catalog: Arc<Catalog>,
    pub aborter: Arc<Aborter>,
    pub reachability: Arc<Reachability>,
    pub training: Arc<TrainingRecords>,
    pub settings: SettingsLoader,
    pub worker_timeout: Duration,
    /// `became_ready` is cancelled once this many workers are usable.
    pub expected_workers: usize,
    pub became_ready: CancellationToken,
}

impl Connector {
    /// Keeps a connection to `address`, until it has none and the address is no longer `listed`.
    pub async fn keep_connected(self: Arc<Self>, address: String, listed: watch::Receiver<bool>) {
        let mut pause = FIRST_RETRY;
        loop {
            match self.open(&address).await {
                Ok(connection) => {
                    self.reachability.clear_error(&address);
                    if self.sets.usable_workers() >= self.expected_workers {
                        self.became_ready.cancel();
                    }
                    let began = Instant::now();
                    connection.run(&self, &listed).await;
                    if began.elapsed() > SLOWEST_RETRY {
                        pause = FIRST_RETRY;
                    }
                }
                Err(error) if *listed.borrow() => self.reachability.set_error(&address, format!("{error:#}")),
                Err(_) => {}
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
            if !*listed.borrow() {
                return self.reachability.clear_error(&address);
            }
        }
    }

    async fn open(&self, address: &str) -> anyhow::Result<WorkerConnection> {
        let link = (self.open_link)(address)?;
        let mut description = promptly(link.describe()).await??;
        ensure!(description.info.pairing.page_tokens > 0, "it does not give its page size");
        if description.info.address.is_empty() {
            address.clone_into(&mut description.info.address);
        }
        let settings = self.settings.load(&description, &*link).await?;
        let worker = Arc::new(RemoteWorker { info: description.info, settings, link });
        self.catalog.remember(&worker.info.model.served_name, SystemTime::now());
        ensure!(promptly(self.sets.releases.loaded()).await.is_ok(), "etcd has not yet said which versions may serve");
        let version = version_id(&worker.info.pairing.weights, &worker.settings.key);
        self.sets.let_main_version_join_first(&worker.info.model.served_name, &version).await;
        let set = self.sets.set_for(&worker);
        introduce_peers(&set, &worker).await;
        sync_before_joining(&self.training, &worker).await?;
        let _ = timeout(ADAPTER_WAIT, adapters::sync_once(&set, &worker)).await;

        // This comes before the worker joins, which ends the wait of held requests. An older worker refuses it.
        let aborter = self.aborter.clone();
        let handler: AbortHandler = Box::new(move |id, scope| aborter.take_relayed(id, &scope));
        let listening = promptly(worker.link.listen_for_aborts(handler)).await?.ok();
        let _aborts = listening.map(|listening| AbortOnDropHandle::new(tokio::spawn(listening)));

        // Admission bounds the assignments, and each has one start and at most one cancel for each choice and itself.
        let (orders, queue) = mpsc::unbounded_channel();
        let heartbeat = Heartbeat::default();
        let mut reports = promptly(worker.link.connect(queue, heartbeat.clone())).await??;
        let mut first = promptly(reports.next()).await?.context("it closed the connection")??;
        let load = first.load.take().context("its first report has no load")?;
        ensure!(promptly(worker.link.describe()).await??.info.id == worker.info.id, "it restarted");

        let (role, version_id) = (load.role.name(), worker.version_id(&load));
        let label = load.weights.label.clone();
        let id = set.join(worker.clone(), load, orders)?;
        tracing::info!(worker = worker.info.id, address, role, model = set.name, version_id, label, "worker joined");
        let (adapter_epoch, training_revision) = Default::default();
        let mut connection = WorkerConnection {
            set,
            id,
            worker,
            reports,
            heartbeat,
            cache_sequence: None,
            adapter_epoch,
            training_revision,
            _aborts,
        };
        connection.take_report(first)?;
        Ok(connection)
    }
}

/// A worker's place in its set. Dropping it resumes the worker's jobs elsewhere.
struct WorkerConnection {
    set: Arc<WorkerSet>,
    id: WorkerId,
    worker: Arc<RemoteWorker>,
    reports: ReportStream,
    heartbeat: Heartbeat,
    cache_sequence: Option<u64>,
    adapter_epoch: watch::Sender<u64>,
    training_revision: watch::Sender<u64>,
    /// The task that takes the aborts which this worker relays.
    _aborts: Option<AbortOnDropHandle<()>>,
}

impl WorkerConnection {
    async fn run(mut self, connector: &Connector, listed: &watch::Receiver<bool>) {
        let (set, worker) = (self.set.clone(), self.worker.clone());
        let (id, epoch, revision) = (self.id, self.adapter_epoch.subscribe(), self.training_revision.subscribe());
        // This set polls them only when they are woken, and not for each report, which may hold a single token.
        let mut chores = FuturesUnordered::new();
        chores.push(async {
            tokio::select! {
                never = adapters::keep_in_sync(&set, &worker, epoch) => Ok(never),
                never = keep_introducing_peers(&set, id, &worker) => Ok(never),
                ended = keep_record_in_sync(&connector.training, &worker, revision) => ended,
            }
        });
        let Err(error) = tokio::select! {
            Some(ended) = chores.next() => ended,
            ended = self.listen(connector, listed) => ended,
        };
        drop(chores);
        let (worker, address) = (&worker.info.id, &worker.info.address);
        if self.is(|state| state.load().draining && !state.load().cordoned) {
            tracing::info!(worker, address, "worker left");
        } else {
            tracing::warn!(worker, address, "worker lost: {error}");
        }
    }

    async fn listen(&mut self, connector: &Connector, listed: &watch::Receiver<bool>) -> anyhow::Result<Infallible> {
        let mut ticks = interval(connector.worker_timeout / SILENT_TICKS);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silent_ticks, mut presence, mut last_listed) = (0, Presence::Present, Instant::now());
        // A worker that registered and still reports has only lost etcd. Any other may have taken over an old address.
        let (mut has_registered, can_register) = (false, !self.worker.info.model.is_foreign);
        loop {
            has_registered =
                has_registered || (can_register && connector.reachability.is_registered(&self.worker.info.id));
            tokio::select! {
                report = self.reports.next() => {
                    self.take_report(report.context("it closed the connection")??)?;
                    self.heartbeat.take();
                    silent_ticks = 0;
                }
                now = ticks.tick() => {
                    silent_ticks = if self.heartbeat.take() { 0 } else { silent_ticks + 1 };
                    ensure!(silent_ticks <= SILENT_TICKS, "it was silent for {:?}", connector.worker_timeout);
                    if has_registered || *listed.borrow() {
                        last_listed = now;
                    } else if now > last_listed + UNLISTED_GRACE && !self.is(WorkerState::has_reservations) {
                        bail!("discovery no longer lists it");
                    }
                }
            }
            let current = match *listed.borrow() {
                _ if silent_ticks > SILENT_TICKS / 2 => Presence::Quiet,
                true => Presence::Present,
                false => Presence::Unlisted,
            };
            if current != presence {
                presence = current;
                self.set.set_presence(self.id, presence);
            }
        }
    }

    fn take_report(&mut self, report: Report) -> anyhow::Result<()> {
        if let Some(changes) = &report.cache {
            let last = self.cache_sequence.replace(changes.sequence);
            // Breaking the connection mends a gap, because a new one starts with a snapshot.
            let follows = last.is_none_or(|last| last.wrapping_add(1) == changes.sequence);
            ensure!(follows || changes.reset, "a report of its cache is missing");
        }
        if let Some(load) = &report.load {
            self.adapter_epoch.send_if_modified(|epoch| std::mem::replace(epoch, load.adapter_epoch) != *epoch);
            self.training_revision.send_if_modified(|seen| std::mem::replace(seen, load.training.revision) != *seen);
        }
        self.set.report(self.id, report);
        Ok(())
    }

    fn is(&self, condition: impl FnOnce(&WorkerState) -> bool) -> bool {
        self.set.read(|dispatcher| dispatcher.fleet().get(self.id).is_some_and(condition))
    }
}

impl Drop for WorkerConnection {
    fn drop(&mut self) {
        self.set.leave(self.id);
    }
}
