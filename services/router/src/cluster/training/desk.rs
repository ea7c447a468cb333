//! What a trainer can ask of a model: to pause it, to change its weights, and to have it give memory back.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::{
    AwaitedPart, MemoryParts, PauseMode, Sleep, Suspension, TrainingCall, WeightsUpdate, check_weights_label,
};
use baton_routing::Refusal;
use tokio::sync::{Semaphore, oneshot};

use super::calls::{ask_all, is_leaving, sync_all, workers_of};
use super::lock::UpdateLock;
use super::metrics::TrainingMetrics;
use super::records::TrainingRecords;
use super::update::{UpdateOutcome, UpdateRequest, update};
use crate::cluster::catalog::Catalog;
use crate::cluster::link::promptly;
use crate::cluster::metrics::RouterMetrics;
use crate::cluster::worker_sets::WorkerSets;

/// How many updates may run or wait on one router.
const OPEN_UPDATES: usize = 16;
const MAX_PATH_BYTES: usize = 4096;

/// What all models' calls share.
pub struct TrainingDesk {
    sets: Arc<WorkerSets>,
    catalog: Arc<Catalog>,
    records: Arc<TrainingRecords>,
    metrics: TrainingMetrics,
    updates: Arc<Semaphore>,
}

impl TrainingDesk {
    pub fn new(
        sets: Arc<WorkerSets>,
        catalog: Arc<Catalog>,
        records: Arc<TrainingRecords>,
        metrics: &RouterMetrics,
    ) -> Arc<Self> {
        let (metrics, updates) = (TrainingMetrics::new(metrics), Arc::new(Semaphore::new(OPEN_UPDATES)));
        Arc::new(Self { sets, catalog, records, metrics, updates })
    }

    /// A model needs no worker for this, so that its pause can be ended and its update forgotten while it has none.
    pub fn model(self: &Arc<Self>, name: Option<&str>) -> Result<TrainedModel, Refusal> {
        Ok(TrainedModel { desk: self.clone(), name: self.catalog.base_model(name)? })
    }
}

/// One model, as the target of a trainer's calls.
#[derive(Clone)]
pub struct TrainedModel {
    desk: Arc<TrainingDesk>,
    name: String,
}

impl TrainedModel {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Asks the workers, so that the answer includes what other routers have just done.
    pub async fn suspension(&self) -> Result<Suspension, Refusal> {
        let mut members = self.desk.sets.members();
        members.retain(|member| member.set.name == self.name && member.worker.info.capabilities.training);
        sync_all(&self.desk.records, &self.name, &members, AwaitedPart::Nothing).await?;
        Ok(self.desk.records.get(&self.name).suspension)
    }

    /// Whether it is paused or asleep, as this router last heard.
    pub fn is_suspended(&self) -> bool {
        self.desk.records.get(&self.name).suspension.mode().is_some()
    }

    /// Gives the version that a new request gets, as this router last saw it.
    pub fn version(&self) -> Result<String, Refusal> {
        Ok(self.desk.catalog.resolve(Some(&self.name))?.version_name().to_string())
    }

    pub async fn pause(&self, mode: PauseMode) -> Result<(), Refusal> {
        self.suspend(|suspension| {
            // Retracted streams cannot be waited for, and only their own mode lets them cross an update.
            if (suspension.pause, mode) != (Some(PauseMode::Retract), PauseMode::Wait) {
                suspension.pause = Some(mode);
            }
        })
        .await
    }

    pub async fn resume(&self) -> Result<(), Refusal> {
        self.suspend(|suspension| suspension.pause = None).await
    }

    /// Without a `mode`, running requests fare as the pause says, or else finish first.
    pub async fn release_memory(&self, parts: MemoryParts, mode: Option<PauseMode>) -> Result<(), Refusal> {
        self.suspend(|suspension| {
            let mode = mode.or(suspension.mode()).unwrap_or(PauseMode::Wait);
            suspension.sleep = Some(Sleep { mode, released: suspension.released().with(parts) });
        })
        .await
    }

    pub async fn resume_memory(&self, parts: MemoryParts) -> Result<(), Refusal> {
        self.suspend(|suspension| {
            let sleep = suspension.sleep.map(|sleep| Sleep { released: sleep.released.without(parts), ..sleep });
            suspension.sleep = sleep.filter(|sleep| sleep.released != MemoryParts::NONE);
        })
        .await
    }

    async fn suspend(&self, change: impl FnOnce(&mut Suspension)) -> Result<(), Refusal> {
        let (records, model) = (&self.desk.records, &self.name);
        let members = workers_of(&self.desk.sets, model)?;
        sync_all(records, model, &members, AwaitedPart::Nothing).await?;
        let [before, after] = records.change_suspension(model, change);
        tracing::info!(model, pause = ?after.mode(), released = ?after.released(), "the pause has changed");
        let outcome = sync_all(records, model, &members, AwaitedPart::Suspension).await.map(drop);
        // Memory is given back on all workers or on none.
        if outcome.is_err() && after.released().without(before.released()) != MemoryParts::NONE {
            records.change_suspension(model, |suspension| {
                if *suspension == after {
                    *suspension = before;
                }
            });
            let _ = sync_all(records, model, &members, AwaitedPart::Suspension).await;
        }
        outcome
    }

    pub async fn update(&self, request: UpdateRequest) -> Result<UpdateOutcome, Refusal> {
        let invalid = |field, message| Refusal::Invalid { field: Some(field), message };
        request.label.as_deref().map_or(Ok(()), check_weights_label).map_err(|why| invalid("weight_version", why))?;
        if request.path.as_ref().is_some_and(|path| !(1..=MAX_PATH_BYTES).contains(&path.len())) {
            return Err(invalid("path", format!("a path has 1 to {MAX_PATH_BYTES} bytes")));
        }
        self.with_lock(|this, lock| async move {
            let (desk, model, has_weights) = (&this.desk, &this.name, request.path.is_some());
            let mut result = update(&desk.records, &desk.sets.releases, model, &lock, request).await;
            lock.release().await;
            if has_weights {
                desk.metrics.count_update(model, &result);
            }
            match &mut result {
                Ok(outcome) => {
                    // A worker that has joined meanwhile must hold itself back before the caller's next request.
                    let _ = this.suspension().await;
                    outcome.warnings.extend(this.store().await.err().map(|refusal| refusal.to_string()));
                    let (update, warnings) = (desk.records.get(model).update, &outcome.warnings);
                    tracing::info!(model, update.digest, update.label, outcome.workers, ?warnings, "weights updated");
                }
                Err(refusal) => tracing::warn!(model, cause = ?refusal.to_string(), "an update of the weights failed"),
            }
            result
        })
        .await
    }

    /// Has every running request give up its pages, and compute them again.
    pub async fn retract_requests(&self) -> Result<(), Refusal> {
        self.with_lock(|_, lock| async move {
            let call = TrainingCall::Quiet { holder: lock.holder, mode: PauseMode::Retract };
            let outcome = ask_all(&lock.members, call).await.map(drop);
            lock.release().await;
            outcome
        })
        .await
    }

    /// Workers keep the weights that they have, and later ones those that they start with.
    pub async fn forget_update(&self) -> Result<(), Refusal> {
        let unknown = |_| Refusal::Unavailable("etcd has not yet said which weights are current".into());
        promptly(self.desk.records.loaded()).await.map_err(unknown)?;
        // No update can be under way without workers that could take it, and there would be none to hold the lock.
        if workers_of(&self.desk.sets, &self.name).is_ok_and(|members| !members.iter().all(is_leaving)) {
            return self.with_lock(|this, lock| this.forget_and_release(lock)).await;
        }
        self.forget().await
    }

    async fn forget_and_release(self, lock: UpdateLock) -> Result<(), Refusal> {
        let outcome = self.forget().await;
        lock.release().await;
        outcome
    }

    async fn forget(&self) -> Result<(), Refusal> {
        self.suspension().await?;
        self.desk.records.enter_update(&self.name, WeightsUpdate::default());
        tracing::info!(model = self.name, "the last update of the weights is forgotten");
        self.suspension().await?;
        self.store().await
    }

    async fn store(&self) -> Result<(), Refusal> {
        self.desk.records.store(&self.name).await.map_err(|error| {
            Refusal::Unavailable(format!("etcd lacks the change, so a restart of everything would undo it: {error}"))
        })
    }

    /// The work has a task of its own, so once it has the lock it goes on if its caller hangs up.
    async fn with_lock<T: Send + 'static, F: Future<Output = Result<T, Refusal>> + Send>(
        &self,
        work: impl FnOnce(Self, UpdateLock) -> F + Send + 'static,
    ) -> Result<T, Refusal> {
        let permit = self.desk.updates.clone().try_acquire_owned().map_err(|_| Refusal::Overloaded {
            message: format!("this router has {OPEN_UPDATES} updates of weights open, which is the limit"),
            retry_after: Duration::from_secs(1),
        })?;
        let (this, (reply, result)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            let result = match UpdateLock::take(&this.desk.sets, &this.name, || !reply.is_closed()).await {
                Ok(lock) => work(this, lock).await,
                Err(refusal) => Err(refusal),
            };
            drop(permit);
            let _ = reply.send(result);
        });
        result.await.map_err(|_| Refusal::Unavailable("the router is stopping".into()))?
    }
}
