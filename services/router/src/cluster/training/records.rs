//! This router's copy of each model's training record, and the copy of its update that etcd keeps.
//!
//! Records spread through the workers, so updates go on while etcd is down. Its copy serves a router that starts later.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use baton_protocol::{Suspension, TrainingRecord, WeightsUpdate};
use baton_wire::{Etcd, ModelRecord, ModelRecords, RecordError};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

const STORE_RETRY: Duration = Duration::from_secs(5);
/// Other routers store the same update, so a conflict is usual, and the next read shows it to be harmless.
const STORE_ATTEMPTS: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
struct StoredUpdate(WeightsUpdate);

impl ModelRecord for StoredUpdate {
    const FOLDER: &'static str = "updates";
    const VERSION: u32 = 1;
}

pub type RecordsByModel = BTreeMap<String, TrainingRecord>;

pub struct TrainingRecords {
    /// Only a model that an admin call has named has an entry.
    records: watch::Sender<RecordsByModel>,
    stored: ModelRecords<StoredUpdate>,
}

impl TrainingRecords {
    pub fn new(etcd: Option<&Etcd>) -> Self {
        Self { records: watch::Sender::default(), stored: ModelRecords::new(etcd) }
    }

    pub fn get(&self, model: &str) -> TrainingRecord {
        let mut record = self.records.borrow().get(model).cloned().unwrap_or_default();
        if let Some(stored) = self.stored.view().records.get(model) {
            record.update = record.update.max(stored.record.0.clone());
        }
        record
    }

    pub fn subscribe(&self) -> watch::Receiver<RecordsByModel> {
        self.records.subscribe()
    }

    /// Waits until etcd's copies are known.
    pub async fn loaded(&self) {
        let _ = self.stored.subscribe().wait_for(|view| view.is_loaded).await;
    }

    pub fn merge(&self, model: &str, record: &TrainingRecord) {
        if *record != TrainingRecord::default() {
            self.records.send_if_modified(|records| records.entry(model.to_owned()).or_default().merge(record));
        }
    }

    /// Makes this the model's latest update, whatever its own epoch says.
    pub fn enter_update(&self, model: &str, update: WeightsUpdate) {
        let update = WeightsUpdate { epoch: self.get(model).update.epoch.saturating_add(1), ..update };
        self.merge(model, &TrainingRecord { update, ..TrainingRecord::default() });
    }

    /// Gives the suspension before and after the change.
    pub fn change_suspension(&self, model: &str, change: impl FnOnce(&mut Suspension)) -> [Suspension; 2] {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let mut both = [Suspension::default(); 2];
        self.records.send_modify(|records| {
            let suspension = &mut records.entry(model.to_owned()).or_default().suspension;
            both[0] = *suspension;
            change(suspension);
            // The clock orders the calls of routers that share no worker at the time.
            suspension.version = clock.max(both[0].version.saturating_add(1));
            both[1] = *suspension;
        });
        both
    }

    /// Writes the model's update to etcd, unless that has it or a later one.
    pub async fn store(&self, model: &str) -> Result<(), RecordError> {
        for _ in 0..STORE_ATTEMPTS {
            let (stored, update) = (self.stored.read(model).await?, self.get(model).update);
            if stored.as_ref().is_some_and(|stored| stored.record.0 >= update) {
                return Ok(());
            }
            match self.stored.swap(model, stored.map(|stored| stored.revision), Some(&StoredUpdate(update))).await {
                Err(RecordError::Conflict) => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(RecordError::Conflict)
    }

    /// Takes in what etcd has, and gives it what it lacks, as after an outage or a wipe.
    pub async fn keep_stored(&self) -> Infallible {
        let mut view = self.stored.subscribe();
        loop {
            let stored = view.borrow_and_update().records.clone();
            for (model, stored) in &stored {
                self.merge(model, &TrainingRecord { update: stored.record.0.clone(), ..TrainingRecord::default() });
            }
            let records = self.records.borrow().clone();
            for (model, TrainingRecord { update, .. }) in records {
                if update.epoch > 0
                    && stored.get(&model).is_none_or(|stored| stored.record.0 < update)
                    && let Err(error) = self.store(&model).await
                {
                    tracing::debug!(model, "cannot store the last update of the weights: {error}");
                }
            }
            tokio::select! {
                Ok(()) = view.changed() => {}
                () = sleep(STORE_RETRY) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_as_version_1_stores_it_is_read() {
        let text = r#"{"version": 1, "epoch": 3, "digest": "c", "label": "100", "path": "step-100", "origins": ["a"],
                       "continues": ["b"]}"#;
        let (digest, label, path) = ("c".into(), "100".into(), "step-100".into());
        let (origins, continues) = (vec!["a".into()], vec!["b".into()]);
        let expected = WeightsUpdate { epoch: 3, digest, label, path, origins, continues };
        assert_eq!(serde_json::from_str::<StoredUpdate>(text).unwrap().0, expected);
    }
}
