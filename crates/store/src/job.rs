//! One save, touch or load, with the guards on its pages.
//!
//! Back ends read and write buffers of their own, never the pages. A job can thus end at its deadline while a call
//! hangs.

use std::time::Instant;

use baton_kv::{PageName, PageReadGuard, PageWriteGuard};
use parking_lot::Mutex;

use crate::{StoreEvent, entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreTask {
    Save,
    Touch,
    Load,
}

impl StoreTask {
    /// Touches share the thread of saves, which keeps the two in order.
    pub fn thread(self) -> StoreThread {
        if self == Self::Load { StoreThread::Reader } else { StoreThread::Writer }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreThread {
    Writer,
    Reader,
}

/// What a job does, with a guard for each of its pages.
pub enum JobPages {
    Save(Vec<PageReadGuard>),
    Touch,
    Load(Vec<PageWriteGuard>),
}

pub struct StoreJob {
    pub id: u64,
    pub task: StoreTask,
    pub names: Vec<PageName>,
    pub deadline: Instant,
    /// This is `None` once the job has ended. Its lock holds the event back while a page is being copied.
    progress: Mutex<Option<JobProgress>>,
}

struct JobProgress {
    pages: JobPages,
    /// How many leading pages have been loaded or stored.
    done: usize,
    /// The entries that a touch did not find.
    missing: Vec<PageName>,
}

/// Each method that returns a `bool` or an `Option` gives false or `None` once the job has ended.
impl StoreJob {
    pub fn new(id: u64, names: Vec<PageName>, pages: JobPages, deadline: Instant) -> Self {
        let task = match pages {
            JobPages::Save(_) => StoreTask::Save,
            JobPages::Touch => StoreTask::Touch,
            JobPages::Load(_) => StoreTask::Load,
        };
        let progress = JobProgress { pages, done: 0, missing: Vec::new() };
        Self { id, task, names, deadline, progress: Mutex::new(Some(progress)) }
    }

    pub fn is_running(&self) -> bool {
        self.progress.lock().is_some()
    }

    /// Notes that storage has the next `pages` pages.
    pub fn note_stored(&self, pages: usize) -> bool {
        let Some(progress) = &mut *self.progress.lock() else { return false };
        progress.done += pages;
        true
    }

    /// Notes entries that storage lacks.
    pub fn note_missing(&self, names: impl Iterator<Item = PageName>) -> bool {
        let Some(progress) = &mut *self.progress.lock() else { return false };
        progress.missing.extend(names);
        true
    }

    /// Encodes the entry for the `index`th page of a save.
    pub fn entry(&self, index: usize) -> Option<Vec<u8>> {
        let Some(JobProgress { pages: JobPages::Save(pages), .. }) = &*self.progress.lock() else { return None };
        Some(entry::encode(&self.names[index], &pages[index]))
    }

    /// Fills the next page of a load.
    pub fn fill_next(&self, contents: &[u8]) -> bool {
        let Some(JobProgress { pages: JobPages::Load(pages), done, .. }) = &mut *self.progress.lock() else {
            return false;
        };
        pages[*done].copy_from_slice(contents);
        *done += 1;
        true
    }

    /// Drops the guards, and returns the job's event.
    pub fn end(&self) -> Option<StoreEvent> {
        // The lock is held until the guards are gone, so that nobody sees the job ended while it still has them.
        let mut progress = self.progress.lock();
        let JobProgress { pages, done, missing } = progress.take()?;
        drop(pages);
        Some(match self.task {
            StoreTask::Save => StoreEvent::Saved { id: self.id, pages: done },
            StoreTask::Touch => StoreEvent::Touched { id: self.id, missing },
            StoreTask::Load => StoreEvent::Loaded { id: self.id, pages: done },
        })
    }
}
