//! The models that this router knows by name, whether or not they have a worker now.

use std::collections::BTreeMap;
use std::time::SystemTime;

use baton_wire::MODEL_MEMORY;
use parking_lot::Mutex;

use super::offer::Offer;
use super::{Pool, Shared};

struct Known {
    /// When it last had a worker.
    seen: SystemTime,
    /// The aliases and adapters that it had then.
    other_names: Vec<String>,
}

#[derive(Default)]
pub(super) struct Catalog(Mutex<BTreeMap<String, Known>>);

impl Catalog {
    pub fn names(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

impl Shared {
    pub(super) fn remember(&self, name: &str, seen: SystemTime) {
        let mut catalog = self.catalog.0.lock();
        if let Some(known) = catalog.get_mut(name) {
            known.seen = known.seen.max(seen);
        } else {
            self.metrics.for_model(name);
            catalog.insert(name.to_owned(), Known { seen, other_names: Vec::new() });
        }
    }

    /// Notes what is served now, and forgets what has not been for long.
    pub(super) fn update_catalog(&self) {
        let now = SystemTime::now();
        for pool in self.serving_pools() {
            self.remember(&pool.name, now);
            let Offer { accepting: 1.., adapters, aliases, .. } = &*pool.offer() else { continue };
            let names = || adapters.iter().map(|adapter| &adapter.name).chain(aliases);
            if let Some(known) = self.catalog.0.lock().get_mut(&pool.name).filter(|it| !names().eq(&it.other_names)) {
                known.other_names = names().cloned().collect();
            }
        }
        let stays = |name: &String, known: &mut Known| now < known.seen + MODEL_MEMORY || self.is_declared(name);
        self.catalog.0.lock().retain(stays);
    }

    pub(super) fn is_declared(&self, name: &String) -> bool {
        self.args.known_models.contains(name)
    }

    pub(super) fn has_worker(&self, base: &str) -> bool {
        self.pools.read().iter().any(|pool| pool.name == base && pool.offer().accepting > 0)
    }

    /// The base model that a request for `name` needs workers of, if that is known.
    pub(super) fn base_of(&self, name: Option<&str>) -> Option<String> {
        let Some(name) = name else {
            let names = if self.args.known_models.is_empty() { &self.catalog.names() } else { &self.args.known_models };
            return names.first().filter(|_| names.len() == 1).cloned();
        };
        self.owner_of(name).or_else(|| {
            let (base, adapter) = name.rsplit_once(':')?;
            self.owner_of(base).filter(|base| self.owner_of(adapter).as_ref() == Some(base) && adapter != base)
        })
    }

    fn owner_of(&self, name: &str) -> Option<String> {
        if self.catalog.0.lock().contains_key(name) {
            return Some(name.to_owned());
        }
        let owns = |pool: &Pool| pool.offer().aliases.contains(name) || pool.ledger.borrow().is_loaded(name);
        if let Some(pool) = self.pools.read().iter().find(|pool| owns(pool)) {
            return Some(pool.name.clone());
        }
        let catalog = self.catalog.0.lock();
        let mut owners = catalog.iter().filter(|(_, known)| known.other_names.iter().any(|other| other == name));
        owners.find(|(base, _)| !self.has_worker(base)).map(|(base, _)| base.clone())
    }
}
