//! What admin calls have said of a model's adapters.
//!
//! Every router and worker holds a copy, and they pass on what the other lacks. For each name the latest record wins,
//! so copies agree in whatever order records arrive, and a call holds for as long as one process that knows of it
//! lives.

use std::collections::BTreeMap;

use crate::job::Adapter;

/// This many unloaded names are remembered, so that a copy which missed the call cannot bring the adapter back.
const MAX_UNLOADED: usize = 1024;

/// A worker holds at most this many adapters.
pub const MAX_ADAPTERS: usize = 256;

/// What the last admin call said of one adapter's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AdapterRecord {
    pub name: String,
    /// Of two records of one name, the higher version wins.
    pub version: u64,
    /// The path is relative to the worker's adapter folder. It is `None` if the call unloaded the adapter.
    pub path: Option<String>,
    /// A worker refuses other contents. The first worker is sent an empty digest, and finds it out.
    pub digest: Vec<u8>,
    /// A request loaded the adapter, and no admin call, so it may be evicted.
    pub on_demand: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AdapterRegistry(BTreeMap<String, AdapterRecord>);

impl AdapterRegistry {
    pub fn records(&self) -> impl Iterator<Item = &AdapterRecord> {
        self.0.values()
    }

    pub fn is_loaded(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|record| record.path.is_some())
    }

    /// This is false if a call has unloaded that name, or has given it other contents.
    pub fn allows(&self, adapter: &Adapter) -> bool {
        self.0.get(&adapter.name).is_none_or(|record| record.path.is_some() && record.digest == adapter.digest)
    }

    /// Whether `record` is later than what is known of its name.
    pub fn is_news(&self, record: &AdapterRecord) -> bool {
        self.0.get(&record.name).is_none_or(|known| (known.version, &known.digest) < (record.version, &record.digest))
    }

    /// Gives the records that `other` needs in order to catch up. Those that unload come first, to free their places.
    pub fn missing_from(&self, other: &Self) -> Vec<AdapterRecord> {
        let mut missing: Vec<_> = self.records().filter(|record| other.is_news(record)).cloned().collect();
        missing.sort_by_key(|record| record.path.is_some());
        missing
    }

    /// Takes `record` if it is news, and says whether it was.
    pub fn insert(&mut self, record: AdapterRecord) -> bool {
        if !self.is_news(&record) {
            return false;
        }
        self.0.insert(record.name.clone(), record);
        let unloaded = || self.records().filter(|record| record.path.is_none());
        if self.0.len() > MAX_UNLOADED
            && unloaded().count() > MAX_UNLOADED
            && let Some(oldest) = unloaded().min_by_key(|record| record.version).map(|record| record.name.clone())
        {
            self.0.remove(&oldest);
        }
        true
    }

    /// Gives a version above all that are known. `clock` orders it among calls that this copy has not heard of yet.
    pub fn next_version(&self, clock: u64) -> u64 {
        self.records().map(|record| record.version.saturating_add(1)).fold(clock, u64::max)
    }
}

impl FromIterator<AdapterRecord> for AdapterRegistry {
    fn from_iter<T: IntoIterator<Item = AdapterRecord>>(records: T) -> Self {
        let mut registry = Self::default();
        for record in records {
            registry.insert(record);
        }
        registry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unloaded(name: &str, version: u64) -> AdapterRecord {
        AdapterRecord { name: name.into(), version, ..AdapterRecord::default() }
    }

    fn loaded(name: &str, version: u64, path: &str) -> AdapterRecord {
        AdapterRecord { path: Some(path.into()), digest: path.into(), ..unloaded(name, version) }
    }

    #[test]
    fn copies_agree_whatever_the_order() {
        let records =
            [loaded("a", 1, "x"), unloaded("a", 2), unloaded("b", 1), loaded("b", 2, "x"), loaded("b", 2, "y")];
        let forwards: AdapterRegistry = records.iter().cloned().collect();
        assert_eq!(forwards, records.iter().rev().cloned().collect());
        assert_eq!(forwards.records().collect::<Vec<_>>(), [&records[1], &records[4]]);
    }

    #[test]
    fn a_slow_clock_does_not_lose_a_call() {
        let registry = AdapterRegistry::from_iter([loaded("a", 50, "x")]);
        assert_eq!([10, 90].map(|clock| registry.next_version(clock)), [51, 90]);
    }

    #[test]
    fn only_the_oldest_unloaded_name_is_forgotten() {
        let churn = (1..=MAX_UNLOADED as u64 + 1).map(|version| unloaded(&version.to_string(), version));
        let registry: AdapterRegistry = [loaded("kept", 0, "x")].into_iter().chain(churn).collect();
        assert!(registry.is_loaded("kept"));
        assert_eq!(["1", "2"].map(|name| registry.is_news(&loaded(name, 0, "x"))), [true, false]);
    }
}
