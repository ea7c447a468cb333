//! A lease keeps pages from being reused. Dropping it is the only way to give them back.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use crate::state::PoolState;
use crate::{PageId, PageName};

#[derive(Clone, Copy, PartialEq, Eq)]
enum LeaseKind {
    /// A sequence's block table. Its pages become the most recently used when the lease is dropped.
    Table,
    /// Pages that a step, a transfer or a save is using. This does not change the order of eviction.
    Pin,
}

/// Pages that cannot be reused while this lives. It is not `Clone`: [`share`](Self::share) makes a second holder.
pub struct Lease {
    state: Rc<RefCell<PoolState>>,
    pages: Vec<PageId>,
    kind: LeaseKind,
}

impl Lease {
    pub(crate) fn table(state: &Rc<RefCell<PoolState>>, pages: Vec<PageId>) -> Self {
        Self::new(state, pages, LeaseKind::Table)
    }

    pub(crate) fn pin(state: &Rc<RefCell<PoolState>>, pages: Vec<PageId>) -> Self {
        Self::new(state, pages, LeaseKind::Pin)
    }

    fn new(state: &Rc<RefCell<PoolState>>, pages: Vec<PageId>, kind: LeaseKind) -> Self {
        let mut pool = state.borrow_mut();
        for &page in &pages {
            pool.hold(page);
        }
        Self { state: Rc::clone(state), pages, kind }
    }

    /// Adds pages that the pool has just taken for this lease.
    pub(crate) fn append(&mut self, pages: impl Iterator<Item = PageId>) {
        self.pages.extend(pages);
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// How many of these pages have no other holder.
    pub fn unshared(&self) -> usize {
        let state = self.state.borrow();
        self.pages.iter().filter(|&&page| state.holders(page) == 1).count()
    }

    /// A second hold on some of these pages, for a step or a transfer.
    pub fn share(&self, range: Range<usize>) -> Self {
        Self::pin(&self.state, self.pages[range].to_vec())
    }

    /// A new block table that has some of this one's pages.
    pub fn fork(&self, range: Range<usize>) -> Self {
        Self::table(&self.state, self.pages[range].to_vec())
    }

    /// Takes over the pages of another lease from the same pool, after its own.
    pub fn join(&mut self, mut other: Self) {
        self.pages.append(&mut other.pages);
    }

    /// Moves its first `count` pages to a lease of their own.
    pub fn take_front(&mut self, count: usize) -> Self {
        Self { state: Rc::clone(&self.state), pages: self.pages.drain(..count).collect(), kind: self.kind }
    }

    /// Swaps page `index` for the cached page called `name`, if there is one.
    pub fn adopt(&mut self, index: usize, name: &PageName) -> bool {
        let mut state = self.state.borrow_mut();
        let Some(cached) = state.tree.find(name) else { return false };
        state.hold(cached);
        state.release(std::mem::replace(&mut self.pages[index], cached));
        true
    }

    /// Enters the full page `index` in the prefix cache. If another page has that name already, this lease moves to
    /// that page and returns false.
    pub fn publish(&mut self, index: usize, name: &PageName) -> bool {
        if self.adopt(index, name) {
            return false;
        }
        self.state.borrow_mut().tree.insert(*name, self.pages[index]);
        true
    }

    /// Counts these pages as quarantined until their last holder lets go.
    pub fn quarantine(&self) {
        let mut state = self.state.borrow_mut();
        for &page in &self.pages {
            state.quarantine(page);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        // The last page goes first, so that a leaf is evicted before its parent.
        for &page in self.pages.iter().rev() {
            if self.kind == LeaseKind::Table {
                state.touch(page);
            }
            state.release(page);
        }
    }
}
