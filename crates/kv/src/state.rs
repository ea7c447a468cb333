//! The state that a pool shares with its leases: who holds each page, and which page is evicted next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::tree::PrefixTree;
use crate::{PageId, PageName};

/// How many pages are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    pub total: usize,
    pub free: usize,
    /// These have a name and no holder, and are evicted when the free pages run out.
    pub cached: usize,
    pub in_use: usize,
    /// These are the targets of abandoned transfers that have not been fenced yet.
    pub quarantined: usize,
}

#[derive(Clone, Copy, Default)]
struct PageState {
    holders: u32,
    quarantined: bool,
    /// The page with the lowest value is evicted first.
    last_use: u64,
}

pub(crate) struct PoolState {
    pages: Vec<PageState>,
    free: Vec<PageId>,
    evictable: BTreeSet<(u64, PageId)>,
    quarantined: usize,
    clock: u64,
    evicted_unstored: u64,
    pub(crate) tree: PrefixTree,
    /// Whether each page has a holder, for the threads that take guards.
    pub(crate) leased: Arc<[AtomicBool]>,
}

impl PoolState {
    pub(crate) fn new(total: usize) -> Self {
        Self {
            pages: vec![PageState::default(); total],
            // Low pages are taken first, so that a lightly used memory touches little memory.
            free: (0..total as u32).rev().map(PageId).collect(),
            evictable: BTreeSet::new(),
            quarantined: 0,
            clock: 0,
            leased: (0..total).map(|_| AtomicBool::new(false)).collect(),
            evicted_unstored: 0,
            tree: PrefixTree::new(total),
        }
    }

    pub(crate) fn counts(&self) -> PageCounts {
        PageCounts {
            total: self.pages.len(),
            free: self.free.len(),
            cached: self.evictable.len(),
            in_use: self.held() - self.quarantined,
            quarantined: self.quarantined,
        }
    }

    pub(crate) fn recount(&self) -> PageCounts {
        let mut counts = PageCounts { total: self.pages.len(), ..PageCounts::default() };
        for (index, page) in self.pages.iter().enumerate() {
            match page {
                PageState { quarantined: true, .. } => counts.quarantined += 1,
                PageState { holders: 1.., .. } => counts.in_use += 1,
                _ if self.tree.name_of(PageId(index as u32)).is_some() => counts.cached += 1,
                _ => counts.free += 1,
            }
        }
        counts
    }

    pub(crate) fn next_evictions(&self, count: usize) -> Vec<PageName> {
        let oldest = self.evictable.iter().take(count.saturating_sub(self.free.len()));
        oldest.filter_map(|&(_, id)| self.tree.name_of(id)).collect()
    }

    pub(crate) fn evicted_unstored(&self) -> u64 {
        self.evicted_unstored
    }

    pub(crate) fn flush(&mut self) {
        self.tree.clear();
        self.free.extend(std::mem::take(&mut self.evictable).into_iter().map(|(_, id)| id));
    }

    pub(crate) fn forget(&mut self, name: &PageName) {
        if let Some(id) = self.tree.find(name)
            && self.evictable.remove(&(self.pages[id.index()].last_use, id))
        {
            self.tree.remove(id);
            self.free.push(id);
        }
    }

    pub(crate) fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.evictable.len()
    }

    pub(crate) fn holders(&self, id: PageId) -> u32 {
        self.pages[id.index()].holders
    }

    pub(crate) fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if page.holders == 0 {
            self.evictable.remove(&(page.last_use, id));
            self.leased[id.index()].store(true, Ordering::Relaxed);
        }
        page.holders += 1;
    }

    pub(crate) fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        page.holders -= 1;
        if page.holders > 0 {
            return;
        }
        self.leased[id.index()].store(false, Ordering::Relaxed);
        if page.quarantined {
            page.quarantined = false;
            self.quarantined -= 1;
        }
        if self.tree.name_of(id).is_some() {
            self.evictable.insert((page.last_use, id));
        } else {
            self.free.push(id);
        }
    }

    /// Marks a held page as the most recently used.
    pub(crate) fn touch(&mut self, id: PageId) {
        self.clock += 1;
        self.pages[id.index()].last_use = self.clock;
    }

    pub(crate) fn quarantine(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if !page.quarantined {
            page.quarantined = true;
            self.quarantined += 1;
        }
    }

    /// Gives a page its first holder: a free page if there is one, and otherwise the least recently used.
    pub(crate) fn take(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| {
            let (_, id) = self.evictable.pop_first()?;
            self.evicted_unstored += u64::from(self.tree.is_only_copy(id));
            self.tree.remove(id);
            Some(id)
        })?;
        self.pages[id.index()].holders = 1;
        self.leased[id.index()].store(true, Ordering::Relaxed);
        Some(id)
    }
}
