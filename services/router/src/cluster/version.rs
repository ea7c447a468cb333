//! One version of a model: its weights, with the tokenizer, template and generation settings that go with them.

use std::sync::Arc;

use baton_protocol::{Adapter, AdapterRegistry, Load, Role, ServedWeights};
use baton_routing::VersionKey;

use super::model_settings::{ModelSettings, SettingsKey, version_id};
use super::worker::RemoteWorker;

/// A version as the workers of one set have it.
pub struct ModelVersion {
    /// Every router gives a version the same id.
    pub id: String,
    /// This is its label, or else its id.
    pub name: Arc<str>,
    pub weights: ServedWeights,
    pub settings: Arc<ModelSettings>,
    /// This counts its workers that are not draining.
    pub accepting: usize,
    /// All of those workers are paused.
    pub is_paused: bool,
    /// All of them have yet to do what a trainer has asked.
    pub is_behind: bool,
    pub max_length: u32,
    /// They are in the order of their names.
    pub adapters: Vec<Adapter>,
}

fn version_name(weights: &ServedWeights, settings: &SettingsKey) -> Arc<str> {
    if weights.label.is_empty() { version_id(&weights.digest, settings).into() } else { weights.label.as_str().into() }
}

impl ModelVersion {
    /// Gives the versions that these workers have, in the order of their ids.
    pub fn all_of(workers: &[(&RemoteWorker, &Load)], registry: &AdapterRegistry) -> Vec<Arc<Self>> {
        let mut workers = workers.to_vec();
        workers.sort_by_cached_key(|(worker, load)| worker.version_id(load));
        let groups = workers.chunk_by(|(one, load), (other, other_load)| {
            one.settings.key == other.settings.key && one.digest(load) == other.digest(other_load)
        });
        groups.filter_map(|group| Self::of(group, registry)).map(Arc::new).collect()
    }

    fn of(workers: &[(&RemoteWorker, &Load)], registry: &AdapterRegistry) -> Option<Self> {
        let accepting = || workers.iter().filter(|(_, load)| !load.draining);
        // Workers may differ in their label and their source, and routers must agree in whatever order they met them.
        let (speaker, load) = workers.iter().max_by_key(|(worker, load)| {
            (!load.draining, load.weights.epoch, &load.weights.label, &worker.info.model.source)
        })?;
        // The largest worker sets the limit. One that drains, or only prefills, counts only if there is no other.
        let (largest, _) = workers
            .iter()
            .max_by_key(|(worker, load)| (!load.draining, load.role != Role::Prefill, worker.info.max_length()))?;
        let weights = ServedWeights { digest: speaker.digest(load).to_owned(), ..load.weights.clone() };
        Some(Self {
            id: speaker.version_id(load),
            name: version_name(&weights, &speaker.settings.key),
            weights,
            settings: speaker.settings.clone(),
            accepting: accepting().count(),
            is_paused: accepting().all(|(_, load)| load.pause.is_some()),
            is_behind: accepting().all(|(_, load)| load.training.behind.is_some()),
            max_length: largest.info.max_length(),
            adapters: served_adapters(workers, registry),
        })
    }

    pub fn key(&self) -> VersionKey {
        VersionKey { weights: self.weights.digest.as_str().into(), settings: Some(self.settings.key) }
    }

    pub fn is_run_by(&self, worker: &RemoteWorker, load: &Load) -> bool {
        worker.settings.key == self.settings.key && worker.digest(load) == self.weights.digest
    }

    pub fn adapter(&self, name: &str) -> Option<&Adapter> {
        let position = self.adapters.binary_search_by(|adapter| adapter.name.as_str().cmp(name));
        position.ok().map(|position| &self.adapters[position])
    }

    /// Names the version of a job that was prepared for this one, and has run on `weights`.
    pub fn name_on(&self, weights: &ServedWeights) -> Arc<str> {
        let is_unchanged = weights.digest == self.weights.digest && weights.epoch <= self.weights.epoch;
        if is_unchanged { self.name.clone() } else { version_name(weights, &self.settings.key) }
    }
}

/// A worker may still have an adapter that a call has since replaced or unloaded. That one is left out.
pub fn served_adapters(workers: &[(&RemoteWorker, &Load)], registry: &AdapterRegistry) -> Vec<Adapter> {
    let accepting = workers.iter().filter(|(_, load)| !load.draining);
    let mut adapters: Vec<_> = accepting.flat_map(|(_, load)| &load.adapters).collect();
    adapters.retain(|adapter| registry.allows(adapter));
    adapters.sort_by_key(|adapter| (&adapter.name, &adapter.digest));
    adapters.dedup_by(|one, other| one.name == other.name);
    adapters.into_iter().cloned().collect()
}
