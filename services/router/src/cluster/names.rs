//! What else requests may call a model: the later names of `--served-model-name`, and SGLang's `MODEL:ADAPTER`.

use std::collections::BTreeSet;

use super::{Cluster, Refusal, ServedModel};

impl ServedModel {
    /// Empty for an adapter.
    pub fn aliases(&self) -> BTreeSet<String> {
        if self.adapter.is_some() { BTreeSet::new() } else { self.offer.aliases.clone() }
    }

    /// The base model's served name and aliases.
    pub fn base_names(&self) -> impl Iterator<Item = &String> {
        [&self.info().served_name].into_iter().chain(&self.offer.aliases)
    }
}

impl Cluster {
    /// `None` if `name` is not such a name either.
    pub(super) fn resolve_other_name(&self, name: &str) -> Option<Result<ServedModel, Refusal>> {
        let pools = self.shared.pools.read().clone();
        if let Some(pool) = pools.iter().find(|pool| pool.offer().aliases.contains(name)) {
            return Some(self.resolve_own_name(Some(&pool.name)));
        }
        let is_named = |model: &ServedModel| {
            let base = model.adapter().and_then(|adapter| name.strip_suffix(&adapter.name)?.strip_suffix(':'));
            base.is_some_and(|base| base == model.info().served_name || model.offer.aliases.contains(base))
        };
        self.models().into_iter().find(is_named).map(Ok)
    }
}
