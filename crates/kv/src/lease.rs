//! A hold on pages. Dropping it is the only way to give them back.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use crate::pool::Books;
use crate::{PageId, PageName};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// A sequence's pages from its first on. They become the most recently used when it lets go.
    Table,
    /// Pages that a step, a transfer or a write is touching.
    Pin,
}

/// Pages that cannot be reused while this lives. Not `Clone`: a second holder is made with [`share`](Self::share).
pub struct Lease {
    books: Rc<RefCell<Books>>,
    pages: Vec<PageId>,
    purpose: Purpose,
}

impl Lease {
    pub(crate) fn table(books: &Rc<RefCell<Books>>, pages: Vec<PageId>) -> Self {
        Self::new(books, pages, Purpose::Table)
    }

    pub(crate) fn pin(books: &Rc<RefCell<Books>>, pages: Vec<PageId>) -> Self {
        Self::new(books, pages, Purpose::Pin)
    }

    fn new(books: &Rc<RefCell<Books>>, pages: Vec<PageId>, purpose: Purpose) -> Self {
        let mut open = books.borrow_mut();
        pages.iter().for_each(|&page| open.hold(page));
        Self { books: Rc::clone(books), pages, purpose }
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
        let books = self.books.borrow();
        self.pages.iter().filter(|&&page| books.holders(page) == 1).count()
    }

    /// A second hold on some of these pages, for a step or a transfer.
    pub fn share(&self, range: Range<usize>) -> Self {
        Self::pin(&self.books, self.pages[range].to_vec())
    }

    /// A new page table that begins with this one's first `pages` pages.
    pub fn fork(&self, pages: usize) -> Self {
        Self::table(&self.books, self.pages[..pages].to_vec())
    }

    /// Swaps page `index` for the cached page called `name`, if there is one.
    pub fn adopt(&mut self, index: usize, name: &PageName) -> bool {
        let mut books = self.books.borrow_mut();
        let Some(cached) = books.tree.find(name) else { return false };
        books.hold(cached);
        books.release(std::mem::replace(&mut self.pages[index], cached));
        true
    }

    /// Enters the full page `index` in the prefix cache. If its twin got there first, this lease
    /// moves to the twin and the result is false.
    pub fn publish(&mut self, index: usize, name: &PageName) -> bool {
        if self.adopt(index, name) {
            return false;
        }
        self.books.borrow_mut().tree.insert(*name, self.pages[index]);
        true
    }

    /// Counts these pages as quarantined until their last holder lets go.
    pub fn quarantine(&self) {
        let mut books = self.books.borrow_mut();
        self.pages.iter().for_each(|&page| books.quarantine(page));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut books = self.books.borrow_mut();
        // Last page first, so that a leaf is evicted before its parent.
        for &page in self.pages.iter().rev() {
            if self.purpose == Purpose::Table {
                books.touch(page);
            }
            books.release(page);
        }
    }
}
