//! The interface to a place that holds entries. Every thread has a back end of its own, and calls may block.

use std::io;

use baton_kv::PageName;

pub trait StoreBackend: Send {
    /// Says which of these names have an entry of the right length. Asking counts as using them.
    fn has(&mut self, names: &[PageName]) -> io::Result<Vec<bool>>;

    /// Shows entries to `take` in order, until one is absent or `take` returns false. Of an entry that is too long, only
    /// enough is read to show that.
    fn get(&mut self, names: &[PageName], take: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()>;

    /// Each entry becomes visible whole, or not at all.
    fn set(&mut self, entries: &[(PageName, Vec<u8>)]) -> io::Result<()>;

    fn remove(&mut self, name: &PageName) -> io::Result<()>;
}
