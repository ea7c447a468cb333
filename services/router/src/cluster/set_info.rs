//! What a request needs to know of a worker set before it is placed. It changes rarely, and is read without the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use baton_protocol::{Adapter, AdapterRegistry, Load, Role};
use baton_routing::PageNamer;

use super::model_settings::ModelSettings;
use super::worker::RemoteWorker;

pub struct WorkerSetInfo {
    pub workers: usize,
    /// This counts the workers that are not draining.
    pub accepting: usize,
    pub cordoned: usize,
    pub max_length: u32,
    pub adapters: Vec<Adapter>,
    /// Every worker's aliases count, so that a rolling restart can add one.
    pub aliases: BTreeSet<String>,
    /// These are the settings that most workers have.
    pub settings: Arc<ModelSettings>,
    pub page_namer: PageNamer,
}

impl WorkerSetInfo {
    /// The settings stay `last_settings` while no worker accepts jobs.
    pub fn new(
        workers: &[(&RemoteWorker, &Load)],
        registry: &AdapterRegistry,
        page_namer: &PageNamer,
        last_settings: &Arc<ModelSettings>,
    ) -> Self {
        let accepting = || workers.iter().filter(|(_, load)| !load.draining);
        // A worker may still have what a call has since replaced or unloaded.
        let mut adapters: Vec<_> = accepting().flat_map(|(_, load)| &load.adapters).collect();
        adapters.retain(|adapter| registry.allows(adapter));
        adapters.sort_by_key(|adapter| (&adapter.name, &adapter.digest));
        adapters.dedup_by(|one, other| one.name == other.name);

        let mut votes = BTreeMap::new();
        for (worker, _) in accepting() {
            votes.entry(worker.settings.key).or_insert((0, &worker.settings)).0 += 1;
        }
        // The key breaks a tie, so that routers agree in whatever order they met the workers.
        let elected = votes.into_values().max_by_key(|(count, settings)| (*count, settings.key));
        let settings = elected.map_or(last_settings, |(_, settings)| settings);
        let models = workers.iter().map(|(worker, _)| &worker.info.model).chain([&settings.model]);

        // The largest worker sets the limit. One that drains, or only prefills, counts only if there is no other.
        let largest = workers
            .iter()
            .max_by_key(|(worker, load)| (!load.draining, load.role != Role::Prefill, worker.info.max_length()));
        Self {
            workers: workers.len(),
            accepting: accepting().count(),
            cordoned: workers.iter().filter(|(_, load)| load.cordoned).count(),
            max_length: largest.map_or(settings.model.max_length, |(worker, _)| worker.info.max_length()),
            adapters: adapters.into_iter().cloned().collect(),
            aliases: models.flat_map(|model| model.aliases.iter().cloned()).collect(),
            settings: settings.clone(),
            page_namer: page_namer.clone(),
        }
    }

    pub fn adapter(&self, name: &str) -> Option<&Adapter> {
        self.adapters.iter().find(|adapter| adapter.name == name)
    }

    /// Whether a worker's new load calls for a new info.
    pub fn is_changed_by(old: &Load, new: &Load) -> bool {
        (old.role, old.draining, old.cordoned, &old.adapters) != (new.role, new.draining, new.cordoned, &new.adapters)
    }
}
