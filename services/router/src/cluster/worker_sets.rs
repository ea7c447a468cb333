//! All the worker sets of this router, and the versions of each model that they hold.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use baton_routing::Standing;
use parking_lot::{Mutex, RwLock};
use tokio::time::sleep;

use super::lineup::Lineup;
use super::metrics::RouterMetrics;
use super::model::ServedModel;
use super::releases::Releases;
use super::worker::RemoteWorker;
use super::worker_set::{SetMember, SharedRegistry, WorkerSet};
use crate::args::RoutingArgs;

/// Past this many registries, those of models that have no worker set are dropped.
const MAX_REGISTRIES: usize = 256;
/// A router that has just started waits this long for the workers of a model's main version, before it uses others.
const MAIN_VERSION_WAIT: Duration = Duration::from_secs(5);
const MAIN_VERSION_POLL: Duration = Duration::from_millis(20);

pub struct WorkerSets {
    pub releases: Releases,
    pub metrics: Arc<RouterMetrics>,
    args: RoutingArgs,
    epoch: Instant,
    /// When the first worker was about to join.
    first_join: OnceLock<Instant>,
    /// The oldest comes first. Several share a name when their workers cannot pair.
    sets: RwLock<Vec<Arc<WorkerSet>>>,
    /// They are kept by served name, and outlive the sets, since all workers may be replaced at once.
    registries: Mutex<BTreeMap<String, SharedRegistry>>,
}

impl WorkerSets {
    pub fn new(args: RoutingArgs, metrics: Arc<RouterMetrics>, releases: Releases) -> Self {
        Self {
            releases,
            args,
            metrics,
            epoch: Instant::now(),
            first_join: OnceLock::new(),
            sets: RwLock::default(),
            registries: Mutex::default(),
        }
    }

    pub fn all(&self) -> Vec<Arc<WorkerSet>> {
        self.sets.read().clone()
    }

    pub fn lineup(&self, base: &str) -> Lineup {
        let (release, revision) = self.releases.get(base);
        Lineup::new(self.sets.read().iter().filter(|set| set.name == base), release, revision)
    }

    /// Gives one for each model that has a worker, the oldest first.
    pub fn lineups(&self) -> Vec<Lineup> {
        let sets = self.all();
        let firsts = sets.iter().enumerate().filter(|(at, set)| sets[..*at].iter().all(|other| other.name != set.name));
        firsts.map(|(_, set)| self.lineup(&set.name)).filter(|lineup| !lineup.versions.is_empty()).collect()
    }

    /// Gives, for each model that has a worker, the set of its leading version.
    pub fn serving(&self) -> Vec<Arc<WorkerSet>> {
        self.lineups().iter().filter_map(|lineup| Some(lineup.leading(None)?.set)).collect()
    }

    /// Lists each model that has a worker, followed by its adapters, each in its leading version.
    pub fn models(&self) -> Vec<ServedModel> {
        self.lineups().iter().flat_map(Lineup::models).collect()
    }

    /// A new router meets the workers in any order. A canary that it happens to meet first must not get every request,
    /// so a worker of such a version waits here.
    pub async fn let_main_version_join_first(&self, base: &str, version_id: &str) {
        let deadline = *self.first_join.get_or_init(Instant::now) + MAIN_VERSION_WAIT;
        let may_join = || {
            let Lineup { release, versions, .. } = self.lineup(base);
            let is_main = |id: &str| matches!(release.standing(id), Standing::Stable | Standing::Open);
            is_main(version_id) || versions.iter().any(|model| is_main(&model.version.id))
        };
        while Instant::now() < deadline && !may_join() {
            sleep(MAIN_VERSION_POLL).await;
        }
    }

    pub fn members(&self) -> Vec<SetMember> {
        self.all().iter().flat_map(WorkerSet::members).collect()
    }

    pub fn has_worker(&self, base: &str) -> bool {
        self.lineup(base).serves(None)
    }

    /// Counts the workers that make the router ready. Cordoned ones count, or a load balancer would cut off the call
    /// that takes the last one back.
    pub fn usable_workers(&self) -> usize {
        self.sets.read().iter().map(|set| set.info()).map(|info| info.accepting + info.cordoned).sum()
    }

    /// Gives the set whose workers would pair with this one if they had its weights, which is made if there is none.
    pub fn set_for(&self, worker: &RemoteWorker) -> Arc<WorkerSet> {
        let (name, pairing) = (&worker.info.model.served_name, &WorkerSet::pairing_of(worker));
        let mut sets = self.sets.write();
        if let Some(set) = sets.iter().find(|set| set.name == *name && set.pairing.check(pairing).is_ok()) {
            return set.clone();
        }
        for set in sets.iter().filter(|set| set.name == *name && set.info().workers > 0) {
            if let Err(mismatch) = set.pairing.check(pairing) {
                tracing::warn!(worker = worker.info.id, "cannot pair with the other workers of {name}: {mismatch}");
            }
        }
        let (metrics, registry) = (self.metrics.for_model(name), self.registry(name));
        let set = Arc::new(WorkerSet::new(worker, &self.args, metrics, registry, self.epoch));
        // Every connection and every request holds its own set, and the catalog keeps the names of those that go.
        sets.retain(|set| Arc::strong_count(set) > 1);
        sets.push(set.clone());
        set
    }

    fn registry(&self, served_name: &str) -> SharedRegistry {
        let mut registries = self.registries.lock();
        if registries.len() >= MAX_REGISTRIES {
            registries.retain(|_, registry| registry.sender_count() > 1);
        }
        registries.entry(served_name.to_owned()).or_default().clone()
    }
}
