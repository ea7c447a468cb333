//! The LoRA adapters that the engine has loaded, by name.

use std::collections::BTreeMap;
use std::rc::Rc;

use baton_protocol::{Adapter, AdapterId, AdapterInfo};

use crate::planted::WorkerBug;

/// Jobs and steps hold an `Rc` of their adapter, so one that loses its name stays loaded until they are over.
#[derive(Default)]
pub struct LoadedAdapters {
    named: BTreeMap<String, Rc<AdapterInfo>>,
    retired: Vec<Rc<AdapterInfo>>,
    epoch: u64,
}

impl LoadedAdapters {
    /// Gives a name to an adapter that the engine has loaded, or with `None` takes the name away.
    pub fn set(&mut self, name: &str, adapter: Option<AdapterInfo>) {
        if self.get(name) != adapter {
            self.retired.extend(self.named.remove(name));
            self.named.extend(adapter.map(|adapter| (name.to_owned(), Rc::new(adapter))));
        }
    }

    pub fn get(&self, name: &str) -> Option<AdapterInfo> {
        self.named.get(name).map(|adapter| **adapter)
    }

    pub fn count(&self) -> usize {
        self.named.len()
    }

    /// Tells routers that the worker has taken an admin call about an adapter, so that they ask which.
    pub fn raise_epoch(&mut self) {
        self.epoch += 1;
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The adapter that has both this name and these contents.
    pub(crate) fn find(&self, wanted: &Adapter) -> Option<Rc<AdapterInfo>> {
        self.named.get(&wanted.name).filter(|adapter| adapter.digest[..] == wanted.digest[..]).cloned()
    }

    pub(crate) fn list(&self) -> Vec<Adapter> {
        self.named
            .iter()
            .map(|(name, adapter)| Adapter { name: name.clone(), digest: adapter.digest.to_vec() })
            .collect()
    }

    /// Takes the adapters that have no name and no user left.
    pub(crate) fn take_unused(&mut self) -> impl Iterator<Item = AdapterId> {
        let is_unused =
            |adapter: &mut Rc<_>| Rc::strong_count(adapter) == 1 || WorkerBug::AdapterUnloadedEarly.is_planted();
        self.retired.extract_if(.., is_unused).map(|adapter| adapter.id)
    }
}
