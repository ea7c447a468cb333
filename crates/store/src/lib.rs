//! The storage tier: pages kept by name in a folder or in Redis. No call but `close` blocks, and any doubt is a miss.

mod backend;
mod config;
mod entry;
mod folder;
mod job;
mod queue;
mod redis_backend;
mod runner;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use baton_kv::{Arena, PageId, PageName};

use backend::StoreBackend;
pub use config::{RedisUrl, StoreConfig};
use folder::FolderBackend;
use job::{StoreJob, StoreTask, StoreThread};
use queue::StoreQueue;
use redis_backend::RedisBackend;
pub use redis_backend::{RedisMemory, check_redis};
use runner::JobRunner;

/// Loads have threads of their own, so that they never wait behind the one that writes.
const READERS: usize = 2;
/// A save gives its pages back after this long, even if the disk hangs.
const SAVE_DEADLINE: Duration = Duration::from_secs(30);
const LONGEST_LOAD: Duration = Duration::from_secs(3600);

/// Every `save`, `touch` and `load` ends in exactly one event, after which its pages are neither read nor written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreEvent {
    /// The store has this many leading pages.
    Saved { id: u64, pages: usize },
    /// The entries that were found to be absent, in the order given. A failure leaves the list short.
    Touched { id: u64, missing: Vec<PageName> },
    /// This many leading pages are in place. The others are unchanged.
    Loaded { id: u64, pages: usize },
}

/// Totals since the start, in pages unless named otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreCounters {
    pub hits: u64,
    pub misses: u64,
    pub written: u64,
    /// Entries that were truncated, altered or under another's name.
    pub damaged: u64,
    /// Operations that failed: a full disk, a dead redis_backend.
    pub errors: u64,
    /// Pages of saves and loads that found their queue full, and of loads that came while storage hung.
    pub refused: u64,
    /// Loads that their deadline cut short.
    pub late: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the page store {place}: {cause}")]
pub struct OpenError {
    place: String,
    cause: io::Error,
}

/// Dropping it ends every save and load at once.
pub struct Store {
    queue: Arc<StoreQueue>,
    arena: Arc<Arena>,
}

impl Store {
    /// `on_event` must not block. It runs on the store's threads, or within a call that refuses or cancels a job.
    pub fn open(
        config: StoreConfig,
        arena: Arc<Arena>,
        on_event: impl Fn(StoreEvent) + Send + Sync + 'static,
    ) -> Result<Self, OpenError> {
        let store = Self { queue: Arc::new(StoreQueue::new(Box::new(on_event))), arena };
        store.start_threads(&config).map_err(|cause| OpenError { place: config.to_string(), cause })?;
        Ok(store)
    }

    fn start_threads(&self, config: &StoreConfig) -> io::Result<()> {
        let page_bytes = self.arena.layout().page_bytes();
        for kind in [StoreThread::Writer].into_iter().chain([StoreThread::Reader; READERS]) {
            let backend: Box<dyn StoreBackend> = match config {
                StoreConfig::Folder { path, max_bytes } => {
                    Box::new(FolderBackend::open(path, *max_bytes, entry::length(page_bytes))?)
                }
                StoreConfig::Redis(url) => Box::new(RedisBackend::new(url.clone(), entry::length(page_bytes))),
            };
            let runner = JobRunner { queue: self.queue.clone(), backend, page_bytes, place: config.to_string() };
            thread::Builder::new().name("store".into()).spawn(move || runner.run(kind))?;
        }
        let queue = self.queue.clone();
        thread::Builder::new().name("store-deadlines".into()).spawn(move || queue.watch()).map(drop)
    }

    /// Writes those of the pages that the store lacks. They must not change until the event.
    pub fn save(&self, id: u64, pages: Vec<(PageName, PageId)>) {
        self.queue.push(StoreJob::new(id, StoreTask::Save, pages, Instant::now() + SAVE_DEADLINE, self.arena.clone()));
    }

    /// Marks entries as used, in order, after the saves asked for so far.
    pub fn touch(&self, id: u64, names: Vec<PageName>) {
        self.queue.push(StoreJob::touch(id, names, Instant::now() + SAVE_DEADLINE, self.arena.clone()));
    }

    /// Ends a job now, if it has not ended.
    pub fn cancel(&self, id: u64) {
        self.queue.cancel(id);
    }

    /// Reads pages in order up to the first miss. The event comes by the deadline even if storage hangs.
    pub fn load(&self, id: u64, pages: Vec<(PageName, PageId)>, deadline: Duration) {
        let deadline = Instant::now() + deadline.min(LONGEST_LOAD);
        self.queue.push(StoreJob::new(id, StoreTask::Load, pages, deadline, self.arena.clone()));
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
