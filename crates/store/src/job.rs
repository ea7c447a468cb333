//! One save, touch, search or load.
//!
//! Back ends read and write buffers of their own, never the pages. A job can thus end at its deadline while a call
//! hangs.

use std::io;
use std::time::Instant;

use baton_kv::{PageId, PageName, WholePages};
use parking_lot::Mutex;

use crate::{StoreEvent, entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreTask {
    Save,
    Touch,
    Find,
    Load,
}

impl StoreTask {
    /// Touches share the thread of saves, which keeps the two in order.
    pub fn thread(self) -> StoreThread {
        if matches!(self, Self::Find | Self::Load) { StoreThread::Reader } else { StoreThread::Writer }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreThread {
    Writer,
    Reader,
}

pub struct StoreJob {
    pub id: u64,
    pub task: StoreTask,
    pub names: Vec<PageName>,
    /// The page that goes with each name. A touch has none.
    pages: Vec<PageId>,
    pub deadline: Instant,
    /// This is `None` once the job has ended. Its lock holds the event back while a page is being copied.
    progress: Mutex<Option<JobProgress>>,
}

#[derive(Default)]
struct JobProgress {
    /// How many leading pages have been loaded or stored.
    done: usize,
    /// Whether each entry is present, as far as a touch or a search has got.
    present: Vec<bool>,
}

/// Each method that returns a `bool` or an `Option` gives false or `None` once the job has ended.
impl StoreJob {
    pub fn new(id: u64, task: StoreTask, names: Vec<PageName>, pages: Vec<PageId>, deadline: Instant) -> Self {
        Self { id, task, names, pages, deadline, progress: Mutex::new(Some(JobProgress::default())) }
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

    /// Notes whether storage has each of the next entries.
    pub fn note_present(&self, present: Vec<bool>) -> bool {
        let Some(progress) = &mut *self.progress.lock() else { return false };
        progress.present.extend(present);
        true
    }

    /// Encodes the entry for the `index`th page of a save.
    pub fn entry(&self, index: usize, pages: &dyn WholePages) -> Option<io::Result<Vec<u8>>> {
        let progress = self.progress.lock();
        let read = |place: &mut [u8]| pages.read_page(self.pages[index], place);
        progress.is_some().then(|| entry::encode(&self.names[index], pages.page_bytes(), read))
    }

    /// Fills the next page of a load.
    pub fn fill_next(&self, contents: &[u8], pages: &dyn WholePages) -> io::Result<bool> {
        let Some(progress) = &mut *self.progress.lock() else { return Ok(false) };
        pages.write_page(self.pages[progress.done], contents)?;
        progress.done += 1;
        Ok(true)
    }

    /// Waits for the page that is being copied, and returns the job's event.
    pub fn end(&self) -> Option<StoreEvent> {
        let JobProgress { done, present } = self.progress.lock().take()?;
        Some(match self.task {
            StoreTask::Save => StoreEvent::Saved { id: self.id, pages: done },
            StoreTask::Touch => {
                let absent = self.names.iter().zip(present).filter(|(_, is_present)| !is_present);
                StoreEvent::Touched { id: self.id, missing: absent.map(|(name, _)| *name).collect() }
            }
            StoreTask::Find => StoreEvent::Found { id: self.id, present },
            StoreTask::Load => StoreEvent::Loaded { id: self.id, pages: done },
        })
    }
}
