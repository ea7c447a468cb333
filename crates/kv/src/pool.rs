//! The pool hands out leases on a worker's pages. Every page is free, cached, in use or quarantined.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::lease::Lease;
use crate::state::{PageCounts, PoolState};
use crate::tree::NameChanges;
use crate::{PageId, PageName};

/// A worker's pages, and the prefix cache over those that have names. One thread owns it and its leases.
pub struct PagePool {
    state: Rc<RefCell<PoolState>>,
    capacity: usize,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self { state: Rc::new(RefCell::new(PoolState::new(capacity))), capacity }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn counts(&self) -> PageCounts {
        self.state.borrow().counts()
    }

    pub(crate) fn leased(&self) -> Arc<[AtomicBool]> {
        self.state.borrow().leased.clone()
    }

    /// Counts the pages one by one, for checking [`counts`](Self::counts).
    pub fn recount(&self) -> PageCounts {
        self.state.borrow().recount()
    }

    /// Leases the longest cached run at the start of `names`, as a sequence's block table.
    pub fn lookup(&self, names: &[PageName]) -> Lease {
        Lease::table(&self.state, self.find(names))
    }

    /// A block table that has no pages yet.
    pub fn empty_table(&self) -> Lease {
        self.lookup(&[])
    }

    pub fn contains(&self, name: &PageName) -> bool {
        self.state.borrow().tree.find(name).is_some()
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

    /// Leases this many fresh pages, if `spare` more would still be available.
    pub fn take(&self, pages: usize, spare: usize) -> Option<Lease> {
        let mut lease = self.empty_table();
        self.grow(&mut lease, pages, spare).then_some(lease)
    }

    /// How many more pages can be held.
    pub fn available(&self) -> usize {
        self.capacity - self.state.borrow().held()
    }

    /// How many pages must be let go before `pages` more can be held.
    pub fn shortfall(&self, pages: usize) -> usize {
        (self.state.borrow().held() + pages).saturating_sub(self.capacity)
    }

    /// The names of the next `count` pages to be taken, leaving out the free ones that go first.
    pub fn next_evictions(&self, count: usize) -> Vec<PageName> {
        self.state.borrow().next_evictions(count)
    }

    /// Marks a cached page as being in storage, or on its way there. Returns false if it was already, or is not cached.
    pub fn mark_stored(&self, name: &PageName) -> bool {
        self.state.borrow_mut().tree.set_stored(name, true)
    }

    /// Undoes [`mark_stored`](Self::mark_stored), and returns whether the page was marked.
    pub fn unmark_stored(&self, name: &PageName) -> bool {
        self.state.borrow_mut().tree.set_stored(name, false)
    }

    pub fn is_stored(&self, name: &PageName) -> bool {
        let tree = &self.state.borrow().tree;
        tree.find(name).is_some_and(|page| tree.is_stored(page))
    }

    /// Sets whether the host tier has a copy of a cached page.
    pub fn set_offloaded(&self, name: &PageName, offloaded: bool) {
        self.state.borrow_mut().tree.set_offloaded(name, offloaded);
    }

    /// How many pages have been evicted without being marked as stored or as offloaded.
    pub fn evicted_unstored(&self) -> u64 {
        self.state.borrow().evicted_unstored()
    }

    /// Frees the page of this name, unless it is in use.
    pub fn forget(&self, name: &PageName) {
        self.state.borrow_mut().forget(name);
    }

    /// Forgets every name. Pages in use stay with their holders.
    pub fn flush(&self) {
        self.state.borrow_mut().flush();
    }

    /// The name of every page that a lookup would find.
    pub fn names(&self) -> Vec<PageName> {
        self.state.borrow().tree.names().collect()
    }

    /// The names that came and went since the last call.
    pub fn take_changes(&self) -> NameChanges {
        self.state.borrow_mut().tree.take_changes()
    }
}
