//! One save or load, and the only code that touches its pages.
//!
//! Storage is read and written through buffers of our own. A job can thus end at its deadline while a call hangs.

use std::sync::Arc;
use std::time::Instant;

use baton_kv::{Arena, PageId, PageName};
use baton_transport::Pages;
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
    /// `None` once the pages are the caller's again. The lock holds the event back during a copy.
    loan: Mutex<Option<Loan>>,
}

struct Loan {
    memory: Pages,
    /// The leading pages that are in place.
    loaded: usize,
}

impl Job {
    /// The list is cut at a page that the arena lacks.
    pub fn new(id: u64, task: Task, pages: Vec<(PageName, PageId)>, deadline: Instant, arena: Arc<Arena>) -> Self {
        let (names, pages) = pages.into_iter().take_while(|(_, page)| page.index() < arena.pages()).unzip();
        let loan = Loan { memory: Pages::new(arena, usize::MAX), loaded: 0 };
        Self { id, task, names, deadline, pages, loan: Mutex::new(Some(loan)) }
    }

    /// The entry for the `index`th page, unless the job has ended.
    pub fn entry(&self, index: usize) -> Option<Vec<u8>> {
        let loan = self.loan.lock();
        Some(entry::encode(&self.names[index], loan.as_ref()?.memory.read(self.pages[index])))
    }

    /// Fills the next page, unless the job has ended.
    pub fn fill_next(&self, contents: &[u8]) -> Option<()> {
        let mut loan = self.loan.lock();
        let Loan { memory, loaded } = loan.as_mut()?;
        memory.write(*self.pages.get(*loaded)?).copy_from_slice(contents);
        *loaded += 1;
        Some(())
    }

    /// Gives the pages back. Only the first call returns the event.
    pub fn end(&self) -> Option<Event> {
        let pages = self.loan.lock().take()?.loaded;
        Some(match self.task {
            Task::Save => Event::Saved { id: self.id },
            Task::Load => Event::Loaded { id: self.id, pages },
        })
    }
}
