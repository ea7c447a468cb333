//! The prefix tree. A name hashes its parent's, so the tree is a map, and a walk from the root is a
//! lookup for each page.

use rustc_hash::FxHashMap;

use crate::{PageId, PageName};

/// The short names that entered and left the cache. No name is in both lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameChanges {
    pub added: Vec<u64>,
    pub removed: Vec<u64>,
}

#[derive(Clone, Copy)]
struct NamedPage {
    name: PageName,
    stored: bool,
    offloaded: bool,
}

pub(crate) struct PrefixTree {
    pages: FxHashMap<PageName, PageId>,
    nodes: Vec<Option<NamedPage>>,
    /// For each name whose presence has changed since the last report, whether it is present now. There are at most two
    /// for each page.
    unreported: FxHashMap<u64, bool>,
}

impl PrefixTree {
    pub(crate) fn new(pages: usize) -> Self {
        Self { pages: FxHashMap::default(), nodes: vec![None; pages], unreported: FxHashMap::default() }
    }

    pub(crate) fn find(&self, name: &PageName) -> Option<PageId> {
        self.pages.get(name).copied()
    }

    pub(crate) fn name_of(&self, page: PageId) -> Option<PageName> {
        self.nodes[page.index()].map(|node| node.name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = PageName> {
        self.pages.keys().copied()
    }

    /// Neither the name nor the page may be in the tree.
    pub(crate) fn insert(&mut self, name: PageName, page: PageId) {
        debug_assert!(self.find(&name).is_none() && self.name_of(page).is_none());
        self.pages.insert(name, page);
        self.nodes[page.index()] = Some(NamedPage { name, stored: false, offloaded: false });
        self.note(name, true);
    }

    pub(crate) fn remove(&mut self, page: PageId) {
        if let Some(node) = self.nodes[page.index()].take() {
            self.pages.remove(&node.name);
            self.note(node.name, false);
        }
    }

    pub(crate) fn clear(&mut self) {
        for index in 0..self.nodes.len() as u32 {
            self.remove(PageId(index));
        }
    }

    /// Sets whether a cached page is in storage, and returns whether that changed anything.
    pub(crate) fn set_stored(&mut self, name: &PageName, stored: bool) -> bool {
        let node = self.find(name).and_then(|page| self.nodes[page.index()].as_mut());
        node.is_some_and(|node| std::mem::replace(&mut node.stored, stored) != stored)
    }

    pub(crate) fn is_stored(&self, page: PageId) -> bool {
        self.nodes[page.index()].is_some_and(|node| node.stored)
    }

    pub(crate) fn set_offloaded(&mut self, name: &PageName, offloaded: bool) {
        if let Some(node) = self.find(name).and_then(|page| self.nodes[page.index()].as_mut()) {
            node.offloaded = offloaded;
        }
    }

    /// Whether evicting the page would leave no copy of it.
    pub(crate) fn is_only_copy(&self, page: PageId) -> bool {
        self.nodes[page.index()].is_some_and(|node| !node.stored && !node.offloaded)
    }

    fn note(&mut self, name: PageName, present: bool) {
        // A name alternates between present and absent, so a second change undoes the first.
        if self.unreported.remove(&name.short()).is_none() {
            self.unreported.insert(name.short(), present);
        }
    }

    pub(crate) fn take_changes(&mut self) -> NameChanges {
        let mut changes = NameChanges::default();
        for (name, present) in std::mem::take(&mut self.unreported) {
            if present {
                changes.added.push(name);
            } else {
                changes.removed.push(name);
            }
        }
        changes
    }
}
