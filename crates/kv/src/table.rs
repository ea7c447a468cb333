//! The block table that a step is given for one sequence and one cache group.

use std::ops::Range;
use std::sync::Arc;

use crate::PageId;

/// A sequence's pages in one cache group. It never changes, and a clone shares its list.
///
/// The scheduler gives out clones until the sequence's pages change, so whoever keeps the last one can tell with
/// [`is_same`](Self::is_same) that there is nothing to do.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct BlockTable {
    /// The number of the first page within the sequence. Earlier pages have left the window, and must not be read.
    pub first: usize,
    pub pages: Arc<[PageId]>,
}

impl BlockTable {
    /// The numbers of the pages that it has.
    pub fn range(&self) -> Range<usize> {
        self.first..self.first.saturating_add(self.pages.len())
    }

    /// The sequence's page with this number, which must be in [`range`](Self::range).
    pub fn page(&self, number: usize) -> PageId {
        self.pages[number - self.first]
    }

    /// Whether one is a clone of the other. It takes no time, and may say no for equal tables.
    pub fn is_same(&self, other: &Self) -> bool {
        self.first == other.first && Arc::ptr_eq(&self.pages, &other.pages)
    }
}

/// Makes a table that starts at position 0.
impl FromIterator<PageId> for BlockTable {
    fn from_iter<T: IntoIterator<Item = PageId>>(pages: T) -> Self {
        Self { first: 0, pages: pages.into_iter().collect() }
    }
}

impl From<&[PageId]> for BlockTable {
    fn from(pages: &[PageId]) -> Self {
        Self { first: 0, pages: pages.into() }
    }
}
