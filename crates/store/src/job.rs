//! One save or load, and the only code that touches its pages.
//!
//! Storage is read and written through buffers of our own. A job can thus end at its deadline while a call hangs.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use baton_kv::{Arena, PageId, PageName};
use parking_lot::Mutex;

use crate::{Event, entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Save,
    Load,
}

pub struct Job {
    id: u64,
    pub task: Task,
    pub names: Vec<PageName>,
    pub deadline: Instant,
    pages: Vec<PageId>,
    arena: Arc<Arena>,
    /// The leading pages loaded, or `None` once the pages are the caller's again. Held across every access to them.
    loaded: Mutex<Option<usize>>,
}

impl Job {
    /// The list is cut at a page that the arena lacks.
    pub fn new(id: u64, task: Task, pages: Vec<(PageName, PageId)>, deadline: Instant, arena: Arc<Arena>) -> Self {
        let (names, pages) = pages.into_iter().take_while(|(_, page)| page.index() < arena.pages()).unzip();
        Self { id, task, names, deadline, pages, arena, loaded: Mutex::new(Some(0)) }
    }

    /// The entry for the `index`th page, unless the job has ended.
    pub fn entry(&self, index: usize) -> Option<Vec<u8>> {
        let loaded = self.loaded.lock();
        let start = loaded.and(self.arena.page(self.pages[index]))?;
        // SAFETY: the page lies in the arena, and nobody writes it before the event, which the lock holds back.
        let page = unsafe { std::slice::from_raw_parts(start, self.arena.layout().page_bytes()) };
        Some(entry::encode(&self.names[index], page))
    }

    /// Fills the next page, unless the job has ended.
    pub fn fill_next(&self, contents: &[u8]) -> Option<()> {
        let mut loaded = self.loaded.lock();
        let count = loaded.as_mut()?;
        let start = self.arena.page(*self.pages.get(*count)?)?;
        // SAFETY: the page lies in the arena, and nobody else touches it before the event, which the lock holds back.
        unsafe { std::slice::from_raw_parts_mut(start, self.arena.layout().page_bytes()) }.copy_from_slice(contents);
        *count += 1;
        Some(())
    }

    /// Gives the pages back. Only the first call returns the event.
    pub fn end(&self) -> Option<Event> {
        let pages = self.loaded.lock().take()?;
        Some(match self.task {
            Task::Save => Event::Saved { id: self.id },
            Task::Load => Event::Loaded { id: self.id, pages },
        })
    }
}
