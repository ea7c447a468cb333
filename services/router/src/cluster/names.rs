//! What else requests may call a model: the later names of `--served-model-name`, and SGLang's `MODEL:ADAPTER`.

use std::collections::BTreeSet;

use super::{Cluster, Pool, Refusal, ServedModel};

/// Each worker's names count, so that a rolling restart can add one.
fn aliases(pool: &Pool) -> BTreeSet<String> {
    let members = pool.members();
    let models = members.iter().filter_map(|(member, _)| member.card.model.as_ref());
    let unserved = members.is_empty().then_some(&pool.model);
    models.chain(unserved).flat_map(|model| model.aliases.iter().cloned()).collect()
}

impl ServedModel {
    /// Empty for an adapter.
    pub fn aliases(&self) -> BTreeSet<String> {
        if self.adapter.is_some() { BTreeSet::new() } else { aliases(&self.pool) }
    }
}

impl Cluster {
    /// `None` if `name` is not such a name either.
    pub fn resolve_other_name(&self, name: &str) -> Option<Result<ServedModel, Refusal>> {
        let pools = self.shared.pools.read().clone();
        if let Some(pool) = pools.iter().find(|pool| aliases(pool).contains(name)) {
            return Some(self.resolve(Some(&pool.model.served_name)));
        }
        let is_named = |model: &ServedModel| {
            let base = model.adapter().and_then(|adapter| name.strip_suffix(&adapter.name)?.strip_suffix(':'));
            base.is_some_and(|base| base == model.info().served_name || aliases(&model.pool).contains(base))
        };
        self.models().into_iter().find(is_named).map(Ok)
    }
}
