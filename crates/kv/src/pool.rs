//! Who holds each page. Free + cached + in use + quarantined = total, always.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use crate::lease::Lease;
use crate::tree::{CacheChanges, PrefixTree};
use crate::{PageId, PageName};

/// How many pages are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    pub total: usize,
    pub free: usize,
    /// Named, held by no one, and evicted when the free pages run out.
    pub cached: usize,
    pub in_use: usize,
    /// The target of an abandoned transfer that has not been fenced yet.
    pub quarantined: usize,
}

#[derive(Clone, Copy, Default)]
struct PageState {
    holders: u32,
    quarantined: bool,
    /// Eviction order; lower goes first.
    last_use: u64,
}

/// The state that a pool and its leases share.
pub(crate) struct PoolState {
    pages: Vec<PageState>,
    free: Vec<PageId>,
    evictable: BTreeSet<(u64, PageId)>,
    quarantined: usize,
    clock: u64,
    evicted_unstored: u64,
    pub(crate) tree: PrefixTree,
}

impl PoolState {
    fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.evictable.len()
    }

    pub(crate) fn holders(&self, id: PageId) -> u32 {
        self.pages[id.index()].holders
    }

    pub(crate) fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if page.holders == 0 {
            self.evictable.remove(&(page.last_use, id));
        }
        page.holders += 1;
    }

    pub(crate) fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        page.holders -= 1;
        if page.holders > 0 {
            return;
        }
        self.quarantined -= usize::from(std::mem::take(&mut page.quarantined));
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
        self.quarantined += usize::from(!std::mem::replace(&mut self.pages[id.index()].quarantined, true));
    }

    fn take(&mut self) -> Option<PageId> {
        let id = self.free.pop().or_else(|| {
            let (_, id) = self.evictable.pop_first()?;
            self.evicted_unstored += u64::from(!self.tree.is_stored(id));
            self.tree.remove(id);
            Some(id)
        })?;
        self.pages[id.index()].holders = 1;
        Some(id)
    }
}

/// A worker's pages, and the prefix cache over those that have names. One thread owns it and its leases.
pub struct PagePool {
    state: Rc<RefCell<PoolState>>,
    capacity: usize,
}

impl PagePool {
    /// At most `capacity` of the `total` pages are held at once; the rest can only be cached.
    pub fn new(total: usize, capacity: usize) -> Self {
        let state = PoolState {
            pages: vec![PageState::default(); total],
            // Low pages first, so that a lightly used arena touches little memory.
            free: (0..total as u32).rev().map(PageId).collect(),
            evictable: BTreeSet::new(),
            quarantined: 0,
            clock: 0,
            evicted_unstored: 0,
            tree: PrefixTree::new(total),
        };
        Self { state: Rc::new(RefCell::new(state)), capacity: capacity.min(total) }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn counts(&self) -> PageCounts {
        let state = self.state.borrow();
        PageCounts {
            total: state.pages.len(),
            free: state.free.len(),
            cached: state.evictable.len(),
            in_use: state.held() - state.quarantined,
            quarantined: state.quarantined,
        }
    }

    /// Counts the pages one by one, for checking [`counts`](Self::counts).
    pub fn recount(&self) -> PageCounts {
        let state = self.state.borrow();
        let mut counts = PageCounts { total: state.pages.len(), ..PageCounts::default() };
        for (index, page) in state.pages.iter().enumerate() {
            *match page {
                PageState { quarantined: true, .. } => &mut counts.quarantined,
                PageState { holders: 1.., .. } => &mut counts.in_use,
                _ if state.tree.name_of(PageId(index as u32)).is_some() => &mut counts.cached,
                _ => &mut counts.free,
            } += 1;
        }
        counts
    }

    /// Leases the longest cached run at the start of `names`, as a sequence's page table.
    pub fn lookup(&self, names: &[PageName]) -> Lease {
        Lease::table(&self.state, self.find(names))
    }

    /// Like [`lookup`](Self::lookup), but does not count as a use, so eviction order stays as it is.
    pub fn pin(&self, names: &[PageName]) -> Lease {
        Lease::pin(&self.state, self.find(names))
    }

    fn find(&self, names: &[PageName]) -> Vec<PageId> {
        let state = self.state.borrow();
        names.iter().map_while(|name| state.tree.find(name)).collect()
    }

    /// Lengthens `lease` to `pages` pages, evicting as needed, if `spare` more would still be available.
    /// Otherwise changes nothing and returns false.
    #[must_use]
    pub fn grow(&self, lease: &mut Lease, pages: usize, spare: usize) -> bool {
        let missing = pages.saturating_sub(lease.len());
        let mut state = self.state.borrow_mut();
        if state.held() + missing + spare > self.capacity {
            return false;
        }
        lease.append((0..missing).map_while(|_| state.take()));
        true
    }

    /// How many pages must be let go before `pages` more can be held.
    pub fn shortfall(&self, pages: usize) -> usize {
        (self.state.borrow().held() + pages).saturating_sub(self.capacity)
    }

    /// The names of the next `count` pages to be taken, leaving out the free ones that go first.
    pub fn next_evictions(&self, count: usize) -> Vec<PageName> {
        let state = self.state.borrow();
        let oldest = state.evictable.iter().take(count.saturating_sub(state.free.len()));
        oldest.filter_map(|&(_, id)| state.tree.name_of(id)).collect()
    }

    /// Marks a cached page as being in storage, or on its way there. Returns false if it was already, or is not cached.
    pub fn mark_stored(&self, name: &PageName) -> bool {
        self.state.borrow_mut().tree.set_stored(name, true)
    }

    /// Takes that mark off. Returns whether there was one.
    pub fn unmark_stored(&self, name: &PageName) -> bool {
        self.state.borrow_mut().tree.set_stored(name, false)
    }

    /// How many pages have been evicted without that mark.
    pub fn evicted_unstored(&self) -> u64 {
        self.state.borrow().evicted_unstored
    }

    /// Forgets every name. Pages in use stay with their holders.
    pub fn flush(&self) {
        let state = &mut *self.state.borrow_mut();
        state.tree.clear();
        state.free.extend(std::mem::take(&mut state.evictable).into_iter().map(|(_, id)| id));
    }

    /// The name of every page that a lookup would find.
    pub fn names(&self) -> Vec<PageName> {
        self.state.borrow().tree.names().collect()
    }

    /// The names that came and went since the last call.
    pub fn take_changes(&self) -> CacheChanges {
        self.state.borrow_mut().tree.take_changes()
    }
}
