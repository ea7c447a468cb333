//! The storage tier keeps pages by name, in a folder or in Redis. No call but `close` blocks, and any doubt is a miss.

mod backend;
mod config;
mod entry;
mod event;
mod folder;
mod job;
mod queue;
mod redis_backend;
mod runner;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use baton_kv::{Arena, PageAccessError, PageId, PageName};

use backend::StoreBackend;
pub use config::{RedisUrl, StoreConfig};
pub use event::{StoreCounters, StoreEvent};
use folder::FolderBackend;
use job::{JobPages, StoreJob, StoreThread};
use queue::{READERS, StoreQueue};
use redis_backend::RedisBackend;
pub use redis_backend::{RedisMemory, check_redis};
use runner::JobRunner;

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

    /// Writes those of the pages that the store lacks. It holds read guards on them until the event.
    pub fn save(&self, id: u64, pages: Vec<(PageName, PageId)>) {
        let (names, guards) = self.guard(pages, Arena::read);
        self.queue.push(StoreJob::new(id, names, JobPages::Save(guards), Instant::now() + SAVE_DEADLINE));
    }

    /// Marks entries as used, in order, after the saves asked for so far.
    pub fn touch(&self, id: u64, names: Vec<PageName>) {
        self.queue.push(StoreJob::new(id, names, JobPages::Touch, Instant::now() + SAVE_DEADLINE));
    }

    /// Ends a job now, if it has not ended.
    pub fn cancel(&self, id: u64) {
        self.queue.cancel(id);
    }

    /// Reads pages in order up to the first miss. It takes write guards on them now, and holds those until the event,
    /// which comes by the deadline even if storage hangs.
    pub fn load(&self, id: u64, pages: Vec<(PageName, PageId)>, deadline: Duration) {
        let (names, guards) = self.guard(pages, Arena::write);
        self.queue.push(StoreJob::new(id, names, JobPages::Load(guards), Instant::now() + deadline.min(LONGEST_LOAD)));
    }

    /// Takes a guard on each page. A page that is refused counts as an error, and the job stops before it.
    fn guard<Guard>(
        &self,
        pages: Vec<(PageName, PageId)>,
        take: fn(&Arc<Arena>, PageId) -> Result<Guard, PageAccessError>,
    ) -> (Vec<PageName>, Vec<Guard>) {
        let (mut names, mut guards) = (Vec::new(), Vec::new());
        for (name, page) in pages {
            match take(&self.arena, page) {
                Ok(guard) => guards.push(guard),
                Err(error) => {
                    tracing::warn!("the page store was given a page that it cannot use: {error}");
                    self.queue.counters.lock().errors += 1;
                    break;
                }
            }
            names.push(name);
        }
        (names, guards)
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
