//! Keeps one worker's training record in step with this router's.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::ensure;
use baton_protocol::{AdminCall, AwaitedPart, TrainingCall, TrainingRecord};
use tokio::sync::watch;
use tokio::time::sleep;

use super::records::TrainingRecords;
use crate::cluster::link::promptly;
use crate::cluster::worker::RemoteWorker;

const RETRY: Duration = Duration::from_secs(1);

/// A worker that is behind holds itself back from here on, so this must succeed before it gets a job.
pub async fn sync_before_joining(records: &TrainingRecords, worker: &RemoteWorker) -> anyhow::Result<()> {
    ensure!(promptly(records.loaded()).await.is_ok(), "etcd has not yet said which weights are current");
    sync_once(records, worker).await.map(drop)
}

/// Syncs whenever the model's record or the worker's `revision` changes. It ends if the worker must not be used.
pub async fn keep_record_in_sync(
    records: &TrainingRecords,
    worker: &RemoteWorker,
    mut revision: watch::Receiver<u64>,
) -> anyhow::Result<Infallible> {
    let (mut changes, model) = (records.subscribe(), &worker.info.model.served_name);
    loop {
        revision.mark_unchanged();
        let synced = match sync_once(records, worker).await {
            Ok(record) => record,
            // If the worker does not answer, its connection will notice and say so.
            Err(_) if worker.info.capabilities.training => {
                sleep(RETRY).await;
                continue;
            }
            Err(error) => return Err(error),
        };
        while records.get(model) == synced {
            tokio::select! {
                Ok(()) = changes.changed() => {}
                Ok(()) = revision.changed() => break,
            }
        }
    }
}

/// Gives the record that the worker is now known to obey.
async fn sync_once(records: &TrainingRecords, worker: &RemoteWorker) -> anyhow::Result<TrainingRecord> {
    let (model, weights) = (&worker.info.model.served_name, &worker.info.pairing.weights);
    let record = records.get(model);
    if !worker.info.capabilities.training {
        let is_behind = record.update.applies_to(weights, weights) && record.update.digest != *weights;
        ensure!(!is_behind, "the model's weights have been updated, and it cannot update its own");
        ensure!(record.suspension.mode().is_none(), "the model is paused, and it cannot pause");
        return Ok(record);
    }
    let call = TrainingCall::Sync { record: Box::new(record), awaited: AwaitedPart::Nothing };
    let theirs = worker.call(AdminCall::Training(call)).await?.training.record;
    records.merge(model, &theirs);
    Ok(theirs)
}
