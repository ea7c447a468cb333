//! Where the routers keep each model's [`Release`].
//!
//! A record is never deleted, so one that vanishes was lost with etcd's data. Routers then go on with their own copy,
//! and write it back. Otherwise a version that was rolled back would serve again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use baton_routing::Release;
use baton_wire::{Etcd, ModelRecord, ModelRecords, Revised};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

const RESTORE_RETRY: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoredRelease(pub Arc<Release>);

impl ModelRecord for StoredRelease {
    const FOLDER: &'static str = "releases";
    const VERSION: u32 = 1;
}

pub struct Releases {
    pub records: ModelRecords<StoredRelease>,
    last_seen: Mutex<BTreeMap<String, Revised<StoredRelease>>>,
}

impl Releases {
    pub fn new(etcd: Option<&Etcd>) -> Self {
        Self { records: ModelRecords::new(etcd), last_seen: Mutex::default() }
    }

    /// Gives the model's release with its revision, which is 0 before the first step.
    pub fn get(&self, model: &str) -> (Arc<Release>, i64) {
        let stored = self.records.view().records.get(model).cloned();
        let known = stored.or_else(|| self.last_seen.lock().get(model).cloned());
        known.map(|known| (known.record.0, known.revision)).unwrap_or_default()
    }

    /// Waits until etcd has first answered.
    pub async fn loaded(&self) {
        let _ = self.records.subscribe().wait_for(|view| view.is_loaded).await;
    }

    pub async fn keep_stored(&self) -> Infallible {
        let mut view = self.records.subscribe();
        loop {
            let stored = view.borrow_and_update().records.clone();
            let mut lost = self.last_seen.lock().clone();
            lost.retain(|model, _| !stored.contains_key(model));
            self.last_seen.lock().extend(stored);
            for (model, Revised { record, .. }) in lost {
                match self.records.swap(&model, None, Some(&record)).await {
                    Ok(_) => tracing::warn!(model, "etcd had lost the model's rollout, which is now restored"),
                    Err(error) => tracing::debug!(model, "cannot restore the model's rollout: {error}"),
                }
            }
            tokio::select! {
                Ok(()) = view.changed() => {}
                () = sleep(RESTORE_RETRY) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_routing::Standing;

    use super::*;
    use crate::cluster::model_settings::{settings_key, version_id};

    #[test]
    fn a_stored_record_keeps_its_meaning() {
        let StoredRelease(release) = serde_json::from_str(include_str!("../../tests/release-v1.json")).unwrap();
        assert_eq!(version_id("weights", &settings_key("text", b"settings")), "a9404af5b4b0");
        let standings = ["a9404af5b4b0", "b", "c", "d", "e"].map(|id| release.standing(id));
        assert_eq!(
            standings,
            [Standing::Stable, Standing::Canary, Standing::Retired, Standing::RolledBack, Standing::Held]
        );
        assert_eq!(release.canary.as_ref().unwrap().percent, 2.5);
    }
}
