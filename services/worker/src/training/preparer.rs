//! Has the engine read a checkpoint beside its steps, so that only the exchange of the weights needs a pause.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use baton_engine::WeightUpdater;
use baton_text::TextFiles;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::folder::WeightsFolder;
use super::spool::WeightsSpool;
use super::tokenizer::check_tokenizer;
use crate::inbox::{EngineInbox, EngineMessage, PreparedWeights};

#[derive(Clone, PartialEq)]
pub struct WantedCheckpoint {
    pub path: String,
    /// An empty digest allows any contents.
    pub digest: String,
}

pub enum CheckpointState {
    Idle,
    Reading,
    Ready(PreparedWeights),
    Failed { reason: String, at: Duration },
}

/// The engine thread's handle. Each order takes the place of the one before.
pub struct WeightsPreparer {
    /// The latest order and its number. Without a checkpoint, it is to drop what has been prepared.
    orders: watch::Sender<(u64, Option<WantedCheckpoint>)>,
    state: CheckpointState,
    _task: AbortOnDropHandle<()>,
}

impl WeightsPreparer {
    pub fn start(reader: CheckpointReader, inbox: EngineInbox) -> Self {
        let (orders, mut latest) = watch::channel((0, None::<WantedCheckpoint>));
        let task = tokio::spawn(async move {
            while latest.changed().await.is_ok() {
                let (order, wanted) = latest.borrow_and_update().clone();
                match wanted {
                    Some(wanted) => inbox.send(EngineMessage::Prepared(order, reader.read(wanted).await)),
                    None => reader.discard().await,
                }
            }
        });
        Self { orders, state: CheckpointState::Idle, _task: AbortOnDropHandle::new(task) }
    }

    pub fn state(&self) -> &CheckpointState {
        &self.state
    }

    pub fn ready(&self) -> Option<&PreparedWeights> {
        if let CheckpointState::Ready(prepared) = &self.state { Some(prepared) } else { None }
    }

    pub fn was_asked_for(&self, wanted: &WantedCheckpoint) -> bool {
        self.orders.borrow().1.as_ref() == Some(wanted)
    }

    pub fn prepare(&mut self, wanted: WantedCheckpoint) {
        self.orders.send_modify(|order| *order = (order.0 + 1, Some(wanted)));
        self.state = CheckpointState::Reading;
    }

    pub fn discard(&mut self) {
        if !matches!(self.state, CheckpointState::Idle) {
            self.orders.send_modify(|order| *order = (order.0 + 1, None));
            self.state = CheckpointState::Idle;
        }
    }

    /// Takes the outcome of an order, unless a later one has been given.
    pub fn finish(&mut self, order: u64, outcome: Result<PreparedWeights, String>, now: Duration) {
        if order == self.orders.borrow().0 {
            self.state =
                outcome.map_or_else(|reason| CheckpointState::Failed { reason, at: now }, CheckpointState::Ready);
        }
    }

    pub fn fail(&mut self, reason: String, now: Duration) {
        self.state = CheckpointState::Failed { reason, at: now };
    }
}

/// The work itself, which may take minutes.
pub struct CheckpointReader {
    pub folder: WeightsFolder,
    pub spool: Option<Arc<WeightsSpool>>,
    pub files: TextFiles,
    pub updater: Arc<dyn WeightUpdater>,
}

impl CheckpointReader {
    async fn read(&self, wanted: WantedCheckpoint) -> Result<PreparedWeights, String> {
        let (files, updater) = (self.files.clone(), self.updater.clone());
        let prepare = move |folder: &Path| -> Result<PreparedWeights, String> {
            let warnings = check_tokenizer(&files, folder)?;
            Ok(PreparedWeights { digest: updater.prepare(folder).map_err(|error| error.to_string())?, warnings })
        };
        let (folder, spool, WantedCheckpoint { path, digest }) =
            (self.folder.clone(), self.spool.clone(), wanted.clone());
        let prepared = spawn_blocking(move || {
            let Some(spool) = spool else { return prepare(&folder.locate(&path)?) };
            let copy = spool.provide(&path, Some(&*digest).filter(|digest| !digest.is_empty()));
            let copy = copy.map_err(|error| format!("{error:#}"))?;
            prepare(&copy.folder)
        });
        let prepared = prepared.await.map_err(|_| "the worker failed on this checkpoint")??;
        if !wanted.digest.is_empty() && prepared.digest != wanted.digest {
            self.discard().await;
            return Err(format!("the files in {:?} have changed since the update", wanted.path));
        }
        Ok(prepared)
    }

    async fn discard(&self) {
        let updater = self.updater.clone();
        let _ = spawn_blocking(move || updater.discard()).await;
    }
}
