//! Gets a checked copy of a checkpoint into the spool: from a peer if one has it, and otherwise from storage.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use baton_engine::Checkpoint;
use baton_wire::Security;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::fetch::fetch;
use super::folder::{SpoolFolder, copy_files};
use super::segments::SegmentMover;
use crate::args::{ModelFolders, WorkerArgs};
use crate::status::WorkerStatus;
use crate::training::folder::WeightsFolder;

/// This many peers are tried for one copy.
const MAX_PEERS: usize = 8;

pub struct WeightsSpool {
    pub(super) folder: SpoolFolder,
    pub(super) mover: SegmentMover,
    storage: WeightsFolder,
    folders: ModelFolders,
    security: Security,
    status: Arc<WorkerStatus>,
    runtime: Handle,
    peers: Mutex<Vec<String>>,
    /// Its holder may change the folder.
    state: Mutex<SpoolState>,
}

#[derive(Default)]
struct SpoolState {
    /// The digest of the copy that was last checked.
    checked: String,
    /// The path and the digest of the last fill, until the checkpoint is prepared.
    filled: Option<(String, String)>,
}

/// The spool does not change while this lives.
pub struct SpooledCopy<'a> {
    pub folder: PathBuf,
    _state: MutexGuard<'a, SpoolState>,
}

impl WeightsSpool {
    /// Gives `None` without `--weights-spool`.
    pub fn start(
        args: &WorkerArgs,
        advertise: IpAddr,
        storage: &WeightsFolder,
        folders: &ModelFolders,
        security: &Security,
        status: &Arc<WorkerStatus>,
    ) -> Result<Option<Arc<Self>>> {
        let Some(root) = &args.engine.weights_spool else { return Ok(None) };
        let unusable = || format!("cannot use --weights-spool {}", root.display());
        Ok(Some(Arc::new(Self {
            folder: SpoolFolder::claim(root).with_context(unusable)?,
            mover: SegmentMover::start(args.transport_config(advertise)).with_context(unusable)?,
            storage: storage.clone(),
            folders: folders.clone(),
            security: security.clone(),
            status: status.clone(),
            runtime: Handle::current(),
            peers: Mutex::default(),
            state: Mutex::default(),
        })))
    }

    pub(super) fn note_peers(&self, mut peers: Vec<String>) {
        peers.truncate(MAX_PEERS);
        if !peers.is_empty() {
            *self.peers.lock() = peers;
        }
    }

    /// Makes the copy that an update is about to prepare, and gives its digest. It blocks. It gives `None` if no digest
    /// is wanted and this worker cannot see the folder, so that another can be asked.
    pub(super) fn fill(&self, path: &str, wanted: Option<&str>) -> Result<Option<String>> {
        let mut state = self.state.lock();
        state.filled = None;
        if wanted.is_none() && self.storage.locate(path).is_err() {
            return Ok(None);
        }
        let digest = self.obtain(&mut state, path, wanted)?;
        state.filled = Some((path.into(), digest.clone()));
        Ok(Some(digest))
    }

    /// Gives the copy to prepare from. Without a `wanted` digest, it is the one just filled from `path`. It blocks.
    pub fn provide(&self, path: &str, wanted: Option<&str>) -> Result<SpooledCopy<'_>> {
        let mut state = self.state.lock();
        let filled = state.filled.take_if(|(filled, _)| wanted.is_none() && filled == path).map(|(_, digest)| digest);
        let digest = self.obtain(&mut state, path, wanted.or(filled.as_deref()))?;
        Ok(SpooledCopy { folder: self.folder.copy(&digest)?, _state: state })
    }

    fn obtain(&self, state: &mut SpoolState, path: &str, wanted: Option<&str>) -> Result<String> {
        state.checked = match wanted {
            Some(digest) if self.has(digest, &state.checked) => digest.into(),
            Some(digest) => self.copy_from_peers(digest).or_else(|peers| {
                self.copy_from_storage(path, wanted).with_context(|| format!("{peers:#}; and from storage"))
            })?,
            None => self.copy_from_storage(path, None)?,
        };
        Ok(state.checked.clone())
    }

    /// A copy that an earlier process left may have been damaged by a crash.
    fn has(&self, digest: &str, checked: &str) -> bool {
        let is_sound = |copy: &Path| digest == checked || self.digest_of(copy).is_ok_and(|found| found == digest);
        self.folder.copy(digest).is_ok_and(|copy| copy.exists() && is_sound(&copy))
    }

    fn copy_from_peers(&self, digest: &str) -> Result<String> {
        let (peers, mut failures) = (self.peers.lock().clone(), Vec::new());
        for peer in peers {
            let (began, mut transport) = (Instant::now(), Arc::default());
            let copied = self.add_copy(Some(digest), |to| {
                transport = self.runtime.block_on(fetch(&self.mover, self.security.connect(&peer)?, digest, to))?;
                Ok(())
            });
            match copied {
                Ok(digest) => {
                    let (transport, seconds) = (&*transport, began.elapsed().as_secs_f32());
                    tracing::info!(digest, peer, transport, seconds, "copied weights from a peer");
                    return Ok(digest);
                }
                Err(error) => {
                    tracing::warn!(digest, peer, "cannot copy weights from a peer: {error:#}");
                    failures.push(format!("{peer}: {error:#}"));
                }
            }
        }
        bail!("no peer gave the weights [{}]", failures.join("; "))
    }

    fn copy_from_storage(&self, path: &str, wanted: Option<&str>) -> Result<String> {
        let (stored, began) = (self.storage.locate(path).map_err(anyhow::Error::msg)?, Instant::now());
        // This reads only the headers, and refuses a truncated checkpoint in the caller's own words for its files.
        Checkpoint::open(&stored)?;
        let digest = self.add_copy(wanted, |to| copy_files(&stored, to))?;
        tracing::info!(digest, path, seconds = began.elapsed().as_secs_f32(), "copied weights from storage");
        Ok(digest)
    }

    /// Has `write` fill a new folder, and keeps that if it has the `wanted` digest. The running weights' copy stays.
    fn add_copy(&self, wanted: Option<&str>, write: impl FnOnce(&Path) -> Result<()>) -> Result<String> {
        let incoming = self.folder.make_room(&self.status.load().weights.digest)?;
        let added = write(&incoming).and_then(|()| {
            let digest = self.digest_of(&incoming)?;
            ensure!(wanted.is_none_or(|wanted| wanted == digest), "the files there hold other weights, {digest}");
            self.folder.publish(&digest)?;
            Ok(digest)
        });
        added.inspect_err(|_| self.folder.abandon())
    }

    fn digest_of(&self, copy: &Path) -> Result<String> {
        let mut folders = self.folders.clone();
        folders.model = copy.into();
        Ok(folders.checkpoint()?.fingerprint().into())
    }
}
