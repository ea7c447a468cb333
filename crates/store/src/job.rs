//! One save, touch or load, and the only code that touches its pages.
//!
//! Storage is read and written through buffers of our own. A job can thus end at its deadline while a call hangs.

use std::sync::Arc;
use std::time::Instant;

use baton_kv::{Arena, PageId, PageName};
use baton_transport::Pages;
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

pub struct StoreJob {
    pub id: u64,
    pub task: StoreTask,
    pub names: Vec<PageName>,
    pub deadline: Instant,
    pages: Vec<PageId>,
    /// `None` once the pages are the caller's again. The lock holds the event back during a copy.
    progress: Mutex<Option<JobProgress>>,
}

struct JobProgress {
    memory: Pages,
    /// The leading pages that have been loaded or stored.
    done: usize,
    /// What a touch did not find.
    missing: Vec<PageName>,
}

impl StoreJob {
    /// The list is cut at a page that the arena lacks.
    pub fn new(id: u64, task: StoreTask, pages: Vec<(PageName, PageId)>, deadline: Instant, arena: Arc<Arena>) -> Self {
        let (names, pages) = pages.into_iter().take_while(|(_, page)| page.index() < arena.pages()).unzip();
        let progress = JobProgress { memory: Pages::new(arena, usize::MAX), done: 0, missing: Vec::new() };
        Self { id, task, names, deadline, pages, progress: Mutex::new(Some(progress)) }
    }

    pub fn touch(id: u64, names: Vec<PageName>, deadline: Instant, arena: Arc<Arena>) -> Self {
        Self { names, ..Self::new(id, StoreTask::Touch, Vec::new(), deadline, arena) }
    }

    pub fn has_ended(&self) -> bool {
        self.progress.lock().is_none()
    }

    /// Notes that storage has the next `pages` pages, unless the job has ended.
    pub fn note_stored(&self, pages: usize) -> Option<()> {
        self.progress.lock().as_mut().map(|progress| progress.done += pages)
    }

    /// Notes entries that storage lacks, unless the job has ended.
    pub fn note_missing(&self, names: impl Iterator<Item = PageName>) -> Option<()> {
        self.progress.lock().as_mut().map(|progress| progress.missing.extend(names))
    }

    /// The entry for the `index`th page, unless the job has ended.
    pub fn entry(&self, index: usize) -> Option<Vec<u8>> {
        let progress = self.progress.lock();
        Some(entry::encode(&self.names[index], progress.as_ref()?.memory.read(self.pages[index])))
    }

    /// Fills the next page, unless the job has ended.
    pub fn fill_next(&self, contents: &[u8]) -> Option<()> {
        let mut progress = self.progress.lock();
        let JobProgress { memory, done, .. } = progress.as_mut()?;
        memory.write(*self.pages.get(*done)?).copy_from_slice(contents);
        *done += 1;
        Some(())
    }

    /// Gives the pages back. Only the first call returns the event.
    pub fn end(&self) -> Option<StoreEvent> {
        let JobProgress { done: pages, missing, .. } = self.progress.lock().take()?;
        Some(match self.task {
            StoreTask::Save => StoreEvent::Saved { id: self.id, pages },
            StoreTask::Touch => StoreEvent::Touched { id: self.id, missing },
            StoreTask::Load => StoreEvent::Loaded { id: self.id, pages },
        })
    }
}
