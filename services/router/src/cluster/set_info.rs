//! What a request needs to know of a worker set before it is placed. It changes rarely, and is read without the lock.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_protocol::{Adapter, AdapterRegistry, Load};
use baton_routing::PageNamer;

use super::version::{ModelVersion, served_adapters};
use super::worker::RemoteWorker;

pub struct WorkerSetInfo {
    pub workers: usize,
    /// This counts the workers that are not draining.
    pub accepting: usize,
    pub cordoned: usize,
    pub versions: Vec<Arc<ModelVersion>>,
    /// These are the adapters of all its versions.
    pub adapters: Vec<Adapter>,
    /// Every worker's aliases count, so that a rolling restart can add one.
    pub aliases: BTreeSet<String>,
    pub page_namer: PageNamer,
}

impl WorkerSetInfo {
    pub fn new(workers: &[(&RemoteWorker, &Load)], registry: &AdapterRegistry, page_namer: &PageNamer) -> Self {
        Self {
            workers: workers.len(),
            accepting: workers.iter().filter(|(_, load)| !load.draining).count(),
            cordoned: workers.iter().filter(|(_, load)| load.cordoned).count(),
            versions: ModelVersion::all_of(workers, registry),
            adapters: served_adapters(workers, registry),
            aliases: workers.iter().flat_map(|(worker, _)| worker.info.model.aliases.iter().cloned()).collect(),
            page_namer: page_namer.clone(),
        }
    }

    pub fn adapter(&self, name: &str) -> Option<&Adapter> {
        self.adapters.iter().find(|adapter| adapter.name == name)
    }

    /// Whether a worker's new load calls for a new info.
    pub fn is_changed_by(old: &Load, new: &Load) -> bool {
        let state = |load: &Load| {
            (load.role, load.draining, load.cordoned, load.pause.is_some(), load.training.behind.is_some())
        };
        // The core may have filled in a digest that a worker leaves empty.
        let has_other_weights = !new.weights.digest.is_empty() && old.weights != new.weights;
        state(old) != state(new) || has_other_weights || old.adapters != new.adapters
    }
}
