//! What the model name in a request means, whether or not that model has a worker now.
//!
//! A name is a served name, an adapter's name, a later name of `--served-model-name`, or SGLang's `MODEL:ADAPTER`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use baton_request::SubmitOptions;
use baton_routing::{Refusal, Standing};
use baton_wire::MODEL_MEMORY;
use parking_lot::Mutex;

use super::metrics::RouterMetrics;
use super::model::ServedModel;
use super::worker_sets::WorkerSets;

struct CatalogEntry {
    /// When the model last had a worker.
    seen: SystemTime,
    /// The aliases and adapters that it had then.
    other_names: Vec<String>,
}

pub struct Catalog {
    sets: Arc<WorkerSets>,
    metrics: Arc<RouterMetrics>,
    /// The names of `--known-models`, which are never forgotten.
    declared: Vec<String>,
    entries: Mutex<BTreeMap<String, CatalogEntry>>,
}

impl Catalog {
    pub fn new(sets: Arc<WorkerSets>, metrics: Arc<RouterMetrics>, declared: Vec<String>) -> Self {
        let catalog = Self { sets, metrics, declared, entries: Mutex::default() };
        for name in &catalog.declared {
            catalog.remember(name, SystemTime::UNIX_EPOCH);
        }
        catalog
    }

    /// Lists the served names of all known models.
    pub fn names(&self) -> Vec<String> {
        self.entries.lock().keys().cloned().collect()
    }

    pub fn declared_but_absent(&self) -> Vec<String> {
        let (serving, mut names) = (self.sets.serving(), self.names());
        names.retain(|name| self.declared.contains(name) && serving.iter().all(|set| set.name != *name));
        names
    }

    pub fn has_worker(&self, base: &str) -> bool {
        self.sets.has_worker(base)
    }

    /// Whether the model has workers that take requests, and all of them run versions that were rolled back.
    pub fn is_rolled_back(&self, base: &str) -> bool {
        let lineup = self.sets.lineup(base);
        let mut accepting = lineup.versions.iter().filter(|model| model.version.accepting > 0).peekable();
        accepting.peek().is_some()
            && accepting.all(|model| lineup.release.standing(&model.version.id) == Standing::RolledBack)
    }

    pub fn remember(&self, name: &str, seen: SystemTime) {
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.get_mut(name) {
            entry.seen = entry.seen.max(seen);
        } else {
            // This makes the model's series, so that they show as zeros before its first request.
            self.metrics.for_model(name);
            entries.insert(name.to_owned(), CatalogEntry { seen, other_names: Vec::new() });
        }
    }

    /// Notes what is served now, and forgets what has not been served for long.
    pub fn update(&self) {
        let now = SystemTime::now();
        for set in self.sets.serving() {
            self.remember(&set.name, now);
            let info = set.info();
            let names = || info.adapters.iter().map(|adapter| &adapter.name).chain(&info.aliases);
            if info.accepting > 0
                && let Some(entry) = self.entries.lock().get_mut(&set.name)
                && !names().eq(&entry.other_names)
            {
                entry.other_names = names().cloned().collect();
            }
        }
        self.entries.lock().retain(|name, entry| now < entry.seen + MODEL_MEMORY || self.declared.contains(name));
    }

    /// The name may be left out, or empty, while one base model is served.
    pub fn resolve(&self, name: Option<&str>) -> Result<ServedModel, Refusal> {
        let refusal = match self.resolve_own_name(name) {
            Ok(model) => return Ok(model),
            Err(refusal) => refusal,
        };
        let Some(name) = name else { return Err(refusal) };
        if let Some(set) = self.sets.all().iter().find(|set| set.info().aliases.contains(name)) {
            return self.resolve_own_name(Some(&set.name));
        }
        let is_named = |model: &ServedModel| {
            let base = model.adapter().and_then(|adapter| name.strip_suffix(&adapter.name)?.strip_suffix(':'));
            model.base_names().any(|other| base == Some(other))
        };
        self.sets.models().into_iter().find(is_named).ok_or(refusal)
    }

    /// Resolves the name, in the version that this request gets. It is `None` while no version could take it.
    pub fn choose(&self, name: Option<&str>, options: &SubmitOptions) -> Option<Result<ServedModel, Refusal>> {
        let leading = match self.resolve(name) {
            Ok(model) => model,
            Err(Refusal::Unavailable(_)) => return None,
            Err(refusal) => return Some(Err(refusal)),
        };
        let (lineup, adapter) = (self.sets.lineup(&leading.set.name), leading.adapter().map(|it| it.name.as_str()));
        let pinned = options.pin.first().and_then(|id| {
            let member = self.sets.members().into_iter().find(|member| member.worker.info.id == *id)?;
            lineup.of_member(&member)?.with_adapter(adapter)
        });
        match (options.version.as_deref().map(|version| lineup.named(version, adapter)), pinned) {
            (Some(Ok(named)), Some(pinned)) if named.version.id != pinned.version.id => {
                let message = format!("it serves the version `{}`, and not the one asked for", pinned.version.name);
                Some(Err(Refusal::Invalid { field: Some("worker"), message }))
            }
            (Some(named), _) => Some(named),
            (None, pinned) => pinned.or_else(|| lineup.choose(adapter, options.affinity.unwrap_or_default())).map(Ok),
        }
    }

    /// Resolves the name for a call that reaches no worker. Unless `options` ask for a version, it gets the leading one.
    pub fn resolve_version(&self, name: Option<&str>, options: &SubmitOptions) -> Result<ServedModel, Refusal> {
        if options.version.is_none() && options.pin.is_empty() && options.affinity.is_none() {
            return self.resolve(name);
        }
        let is_unknown = |id: &&String| self.sets.members().iter().all(|member| member.worker.info.id != **id);
        if let Some(id) = options.pin.iter().find(is_unknown) {
            return Err(Refusal::Invalid { field: Some("worker"), message: format!("no worker has the id `{id}`") });
        }
        self.choose(name, options).unwrap_or_else(|| self.resolve(name))
    }

    /// Gives the served name of the model that an admin call is about, which need not have a worker.
    pub fn base_model(&self, name: Option<&str>) -> Result<String, Refusal> {
        let name = name.filter(|name| !name.is_empty());
        match self.resolve(name) {
            Ok(model) if model.adapter().is_some() => {
                let message = format!("`{}` is an adapter; name its base model", model.name());
                Err(Refusal::Invalid { field: Some("model"), message })
            }
            Ok(model) => Ok(model.set.name.clone()),
            Err(refusal @ Refusal::Unavailable(_)) => self.base_of(name).ok_or(refusal),
            Err(refusal) => Err(refusal),
        }
    }

    /// Gives the base model that a request for `name` needs workers of, if that is known.
    pub fn base_of(&self, name: Option<&str>) -> Option<String> {
        let Some(name) = name else {
            let names = if self.declared.is_empty() { &self.names() } else { &self.declared };
            return if let [only] = &names[..] { Some(only.clone()) } else { None };
        };
        self.owner_of(name).or_else(|| {
            let (base, adapter) = name.rsplit_once(':')?;
            self.owner_of(base).filter(|base| self.owner_of(adapter).as_ref() == Some(base) && adapter != base)
        })
    }

    fn resolve_own_name(&self, name: Option<&str>) -> Result<ServedModel, Refusal> {
        let mut models = self.sets.models();
        // A base model's name always means the base model.
        models.sort_by_key(|model| model.adapter.is_some());
        let list = |models: &[ServedModel]| models.iter().map(ServedModel::name).collect::<Vec<_>>().join(", ");
        let Some(name) = name.filter(|name| !name.is_empty()) else {
            if models.get(1).is_some_and(|second| second.adapter.is_none()) {
                let message = format!("several models are served, so name one of: {}", list(&models));
                return Err(Refusal::Invalid { field: Some("model"), message });
            }
            return models.into_iter().next().ok_or_else(Refusal::no_worker);
        };
        if let Some(position) = models.iter().position(|model| model.name() == name) {
            return Ok(models.swap_remove(position));
        }
        // A router that has no model yet cannot tell a wrong name, unless it was given the right ones.
        if (models.is_empty() && self.declared.is_empty()) || self.base_of(Some(name)).is_some() {
            return Err(Refusal::no_worker());
        }
        let served = list(&models);
        Err(Refusal::NotFound(format!("the model `{name:.200}` does not exist; this cluster serves: {served}")))
    }

    /// Gives the base model that has this served name, alias or adapter, or that had it when its last worker left.
    fn owner_of(&self, name: &str) -> Option<String> {
        if self.entries.lock().contains_key(name) {
            return Some(name.to_owned());
        }
        for set in self.sets.all() {
            if set.info().aliases.contains(name) || set.registry.borrow().is_loaded(name) {
                return Some(set.name.clone());
            }
        }
        let entries = self.entries.lock();
        let mut owners = entries.iter().filter(|(_, entry)| entry.other_names.iter().any(|other| other == name));
        owners.find(|(base, _)| !self.has_worker(base)).map(|(base, _)| base.clone())
    }
}
