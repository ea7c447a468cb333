//! The storage tier keeps pages by name, in a folder or in Redis. No call but `close` blocks, and any doubt is a miss.
//!
//! The [`HostTier`] lies between storage and the pool.

mod backend;
mod config;
mod entry;
mod event;
mod folder;
mod host;
mod job;
mod queue;
mod redis_backend;
mod runner;
mod ungrouped;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use baton_kv::{PageId, PageName, WholePages};

use backend::StoreBackend;
pub use config::{RedisUrl, StoreConfig};
pub use event::{StoreCounters, StoreEvent};
use folder::FolderBackend;
pub use host::HostTier;
use job::{StoreJob, StoreTask, StoreThread};
use queue::{READERS, StoreQueue};
use redis_backend::RedisBackend;
pub use redis_backend::{RedisMemory, check_redis};
use runner::JobRunner;
pub use ungrouped::GroupedLayers;
use ungrouped::WithUngrouped;

/// A save gives its pages back after this long, even if the disk hangs.
const SAVE_DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_LOAD: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
#[error("cannot use the page store {place}: {cause}")]
pub struct OpenError {
    place: String,
    cause: io::Error,
}

/// Dropping it ends every save and load at once.
pub struct Store {
    queue: Arc<StoreQueue>,
}

impl Store {
    /// `on_event` must not block. It runs on the store's threads, or within a call that refuses or cancels a job.
    ///
    /// With `layers`, it also reads the entries that were stored before the model's layers were put in groups.
    pub fn open(
        config: StoreConfig,
        pages: Arc<dyn WholePages>,
        layers: Option<GroupedLayers>,
        on_event: impl Fn(StoreEvent) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        let store = Self { queue: Arc::new(StoreQueue::new(Box::new(on_event))) };
        store.start_threads(&config, &pages, layers).map_err(|cause| OpenError { place: config.to_string(), cause })?;
        Ok(store)
    }

    fn start_threads(
        &self,
        config: &StoreConfig,
        pages: &Arc<dyn WholePages>,
        layers: Option<GroupedLayers>,
    ) -> io::Result<()> {
        let page_bytes = pages.page_bytes();
        let open = |page_bytes: usize| -> io::Result<Box<dyn StoreBackend>> {
            Ok(match config {
                StoreConfig::Folder { path, max_bytes } => {
                    Box::new(FolderBackend::open(path, *max_bytes, entry::length(page_bytes))?)
                }
                StoreConfig::Redis(url) => Box::new(RedisBackend::new(url.clone(), entry::length(page_bytes))),
            })
        };
        for kind in [StoreThread::Writer].into_iter().chain([StoreThread::Reader; READERS]) {
            let mut backend = open(page_bytes)?;
            if let Some(layers) = layers.clone() {
                let ungrouped = open(layers.whole_page_bytes())?;
                backend = Box::new(WithUngrouped { grouped: backend, ungrouped, layers });
            }
            let runner =
                JobRunner { queue: self.queue.clone(), backend, pages: pages.clone(), place: config.to_string() };
            thread::Builder::new().name("store".into()).spawn(move || runner.run(kind))?;
        }
        let queue = self.queue.clone();
        thread::Builder::new().name("store-deadlines".into()).spawn(move || queue.watch()).map(drop)
    }

    /// Writes those of the pages that the store lacks. They must not change until the event.
    pub fn save(&self, id: u64, pages: Vec<(PageName, PageId)>) {
        let (names, pages) = pages.into_iter().unzip();
        self.queue.push(StoreJob::new(id, StoreTask::Save, names, pages, Instant::now() + SAVE_DEADLINE));
    }

    /// Marks entries as used, in order, after the saves asked for so far.
    pub fn touch(&self, id: u64, names: Vec<PageName>) {
        self.queue.push(StoreJob::new(id, StoreTask::Touch, names, Vec::new(), Instant::now() + SAVE_DEADLINE));
    }

    /// Asks which entries are present. Like a load, it does not wait behind writes, and ends by the deadline.
    pub fn find(&self, id: u64, names: Vec<PageName>, deadline: Duration) {
        self.queue.push(StoreJob::new(
            id,
            StoreTask::Find,
            names,
            Vec::new(),
            Instant::now() + deadline.min(LONGEST_LOAD),
        ));
    }

    /// Ends a job now, if it has not ended.
    pub fn cancel(&self, id: u64) {
        self.queue.cancel(id);
    }

    /// Reads pages in order up to the first miss. Nothing else may use them until the event, which comes by the
    /// deadline even if storage hangs.
    pub fn load(&self, id: u64, pages: Vec<(PageName, PageId)>, deadline: Duration) {
        let (names, pages) = pages.into_iter().unzip();
        self.queue.push(StoreJob::new(id, StoreTask::Load, names, pages, Instant::now() + deadline.min(LONGEST_LOAD)));
    }

    pub fn counters(&self) -> StoreCounters {
        *self.queue.counters.lock()
    }

    /// Waits up to `timeout` for queued writes, and says whether they all finished.
    pub fn close(self, timeout: Duration) -> bool {
        self.queue.await_saves(timeout)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.queue.close();
    }
}
