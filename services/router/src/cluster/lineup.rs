//! A model's versions at one moment, over all its worker sets, and which of them a request gets.

use std::cmp::Reverse;
use std::sync::Arc;

use baton_protocol::{Adapter, Mismatch};
use baton_routing::{
    LiveVersion, Refusal, Release, Standing, VersionKey, choose_version, find_version, version_shares,
};

use super::model::ServedModel;
use super::version::ModelVersion;
use super::worker_set::{SetMember, WorkerSet};

pub struct Lineup {
    pub release: Arc<Release>,
    /// This is 0 while the model has no record.
    pub revision: i64,
    /// Each is the base model in one version. They are in the order of their ids.
    pub versions: Vec<ServedModel>,
}

/// Why a worker gets no requests, although it would take them.
pub enum Exclusion {
    /// It cannot pair with the workers that serve its version.
    Refused(Mismatch),
    Standby(Standing),
}

impl Lineup {
    pub fn new<'a>(sets: impl Iterator<Item = &'a Arc<WorkerSet>>, release: Arc<Release>, revision: i64) -> Self {
        let mut versions = Vec::new();
        for set in sets {
            let set_info = set.info();
            versions.extend(set_info.versions.iter().map(|version| ServedModel {
                set: set.clone(),
                set_info: set_info.clone(),
                version: version.clone(),
                adapter: None,
            }));
        }
        // Workers of one version that cannot pair may well give other answers, so only its largest set serves.
        fn rank(model: &ServedModel) -> impl Ord + '_ {
            let pairing = &model.set.pairing;
            let layout = (&pairing.kv_type, pairing.page_tokens, pairing.page_bytes, pairing.protocol.newest);
            (&model.version.id, Reverse(model.version.accepting), layout)
        }
        versions.sort_by(|one, other| rank(one).cmp(&rank(other)));
        versions.dedup_by(|one, other| one.version.id == other.version.id);
        Self { release, revision, versions }
    }

    pub fn live(&self) -> Vec<LiveVersion<'_>> {
        self.live_for(None)
    }

    /// A version that lacks the adapter counts as having no worker. So does one whose workers started after an update that
    /// others have taken, or its requests would wait for them.
    fn live_for(&self, adapter: Option<&str>) -> Vec<LiveVersion<'_>> {
        let accepting = self.versions.iter().filter(|model| model.version.accepting > 0);
        let latest = accepting.map(|model| model.version.weights.epoch).max().unwrap_or(0);
        let counts = |version: &ModelVersion| {
            let is_overtaken = version.is_behind && version.weights.epoch < latest;
            !is_overtaken && adapter.is_none_or(|name| version.adapter(name).is_some())
        };
        let live = self.versions.iter().map(|ServedModel { version, .. }| LiveVersion {
            id: &version.id,
            name: &version.name,
            accepting: if counts(version) { version.accepting } else { 0 },
            is_paused: version.is_paused,
            is_full: false,
        });
        live.collect()
    }

    /// Gives each version's part of the requests, from 0 to 1.
    pub fn shares(&self) -> Vec<f64> {
        version_shares(&self.release, &self.live())
    }

    /// Whether some version would get a request for the base model, or for this adapter.
    pub fn serves(&self, adapter: Option<&str>) -> bool {
        version_shares(&self.release, &self.live_for(adapter)).iter().any(|&share| share > 0.0)
    }

    /// Gives the version that stands for the model where no request is at hand, as in `/v1/models` and `/tokenize`.
    pub fn leading(&self, adapter: Option<&str>) -> Option<ServedModel> {
        let shares = version_shares(&self.release, &self.live_for(adapter));
        let candidates =
            self.versions.iter().zip(shares).filter_map(|(model, share)| Some((model.with_adapter(adapter)?, share)));
        // Workers that have yet to take a trainer's update do not lead, however many they are.
        let rank = |(model, share): &(ServedModel, f64)| {
            (*share > 0.0, !model.version.is_paused, model.version.weights.epoch, share.to_bits())
        };
        candidates.max_by_key(rank).map(|(model, _)| model)
    }

    /// Lists the leading version of the model, followed by that of each adapter.
    pub fn models(&self) -> Vec<ServedModel> {
        let adapters = self.versions.iter().flat_map(|model| &model.version.adapters);
        let mut names: Vec<_> = adapters.map(|adapter| Some(adapter.name.as_str())).chain([None]).collect();
        names.sort_unstable();
        names.dedup();
        names.into_iter().filter_map(|name| self.leading(name)).collect()
    }

    pub fn choose(&self, adapter: Option<&str>, affinity: u64) -> Option<ServedModel> {
        let mut live = self.live_for(adapter);
        if live.len() > 1 {
            for (live, model) in live.iter_mut().zip(&self.versions) {
                live.is_full = model.set.is_full(&model.version);
            }
        }
        self.versions[choose_version(&self.release, &live, affinity)?].with_adapter(adapter)
    }

    /// Gives the version with this name or id, whatever its share.
    pub fn named(&self, name: &str, adapter: Option<&str>) -> Result<ServedModel, Refusal> {
        let invalid = |message| Refusal::Invalid { field: None, message };
        let position = find_version(name, &self.live()).map_err(|refusal| invalid(refusal.to_string()))?;
        let model = position.map(|position| &self.versions[position]).filter(|model| model.version.accepting > 0);
        let model = model.ok_or_else(|| Refusal::Unavailable(format!("no worker serves the version `{name}`")))?;
        model.with_adapter(adapter).ok_or_else(|| invalid(format!("the version `{name}` lacks that adapter")))
    }

    /// Gives the version that this worker serves.
    pub fn of_member(&self, member: &SetMember) -> Option<&ServedModel> {
        self.version_of(member).map(|position| &self.versions[position]).filter(|it| Arc::ptr_eq(&it.set, &member.set))
    }

    /// Whether workers of this set take jobs of this version and adapter.
    pub fn takes(&self, set: &Arc<WorkerSet>, key: &VersionKey, adapter: Option<&Adapter>) -> bool {
        self.versions.iter().any(|ServedModel { set: own, version, .. }| {
            Arc::ptr_eq(own, set)
                && version.accepting > 0
                && version.key() == *key
                && adapter.is_none_or(|adapter| version.adapters.contains(adapter))
        })
    }

    pub fn exclusion(&self, member: &SetMember) -> Option<Exclusion> {
        let position = self.version_of(member).filter(|_| !member.load.draining)?;
        let ServedModel { set, version, .. } = &self.versions[position];
        match set.pairing.check(&member.set.pairing) {
            Err(mismatch) => Some(Exclusion::Refused(mismatch)),
            Ok(()) => (self.shares()[position] == 0.0).then(|| Exclusion::Standby(self.release.standing(&version.id))),
        }
    }

    fn version_of(&self, member: &SetMember) -> Option<usize> {
        self.versions.iter().position(|model| model.version.is_run_by(&member.worker, &member.load))
    }
}
