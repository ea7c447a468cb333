//! All the worker sets of this router, and which of them serves each model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};

use super::metrics::RouterMetrics;
use super::model::ServedModel;
use super::worker::RemoteWorker;
use super::worker_set::{SetMember, SharedRegistry, WorkerSet};
use crate::args::RoutingArgs;

/// Past this many registries, those of models that have no worker set are dropped.
const MAX_REGISTRIES: usize = 256;

pub struct WorkerSets {
    args: RoutingArgs,
    metrics: Arc<RouterMetrics>,
    epoch: Instant,
    /// The oldest comes first. Several share a name when their workers cannot pair.
    sets: RwLock<Vec<Arc<WorkerSet>>>,
    /// They are kept by served name and weights, and outlive the sets, since all workers may be replaced at once.
    registries: Mutex<BTreeMap<(String, String), SharedRegistry>>,
}

impl WorkerSets {
    pub fn new(args: RoutingArgs, metrics: Arc<RouterMetrics>) -> Self {
        Self { args, metrics, epoch: Instant::now(), sets: RwLock::default(), registries: Mutex::default() }
    }

    pub fn all(&self) -> Vec<Arc<WorkerSet>> {
        self.sets.read().clone()
    }

    /// Gives, for each name, the set with the most workers that take jobs. A rolling change of weights therefore
    /// switches over halfway.
    pub fn serving(&self) -> Vec<Arc<WorkerSet>> {
        let strength = |set: &WorkerSet| (set.info().accepting, set.info().workers);
        let mut serving: Vec<Arc<WorkerSet>> = Vec::new();
        for set in self.sets.read().iter().filter(|set| set.info().workers > 0) {
            match serving.iter_mut().find(|other| other.name == set.name) {
                Some(other) if strength(set) > strength(other) => *other = set.clone(),
                Some(_) => {}
                None => serving.push(set.clone()),
            }
        }
        serving
    }

    /// Lists each model that has a worker, followed by its adapters.
    pub fn models(&self) -> Vec<ServedModel> {
        let mut models = Vec::new();
        for set in self.serving() {
            let set_info = set.info();
            let adapters = [None].into_iter().chain(set_info.adapters.iter().cloned().map(Some));
            models.extend(adapters.map(|adapter| ServedModel {
                set: set.clone(),
                set_info: set_info.clone(),
                adapter,
            }));
        }
        models
    }

    pub fn members(&self) -> Vec<SetMember> {
        self.all().iter().flat_map(WorkerSet::members).collect()
    }

    pub fn has_worker(&self, base: &str) -> bool {
        self.sets.read().iter().any(|set| set.name == base && set.info().accepting > 0)
    }

    /// Counts the workers that make the router ready. Cordoned ones count, or a load balancer would cut off the call
    /// that takes the last one back.
    pub fn usable_workers(&self) -> usize {
        self.serving().iter().map(|set| set.info()).map(|info| info.accepting + info.cordoned).sum()
    }

    /// Gives the set whose workers pair with this one, which is made if there is none.
    pub fn set_for(&self, worker: &RemoteWorker) -> Arc<WorkerSet> {
        let (name, pairing) = (&worker.info.model.served_name, &worker.info.pairing);
        let mut sets = self.sets.write();
        if let Some(set) = sets.iter().find(|set| set.name == *name && set.pairing.check(pairing).is_ok()) {
            return set.clone();
        }
        for set in sets.iter().filter(|set| set.name == *name && set.info().workers > 0) {
            if let Err(mismatch) = set.pairing.check(pairing) {
                tracing::warn!(worker = worker.info.id, "cannot pair with the other workers of {name}: {mismatch}");
            }
        }
        let (metrics, registry) = (self.metrics.for_model(name), self.registry(name, &pairing.weights));
        let set = Arc::new(WorkerSet::new(worker, &self.args, metrics, registry, self.epoch));
        // Every connection and every request holds its own set, and the catalog keeps the names of those that go.
        sets.retain(|set| Arc::strong_count(set) > 1);
        sets.push(set.clone());
        set
    }

    fn registry(&self, served_name: &str, weights: &str) -> SharedRegistry {
        let mut registries = self.registries.lock();
        if registries.len() >= MAX_REGISTRIES {
            registries.retain(|_, registry| registry.sender_count() > 1);
        }
        registries.entry((served_name.to_owned(), weights.to_owned())).or_default().clone()
    }
}
