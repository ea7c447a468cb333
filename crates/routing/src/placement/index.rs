//! The pages that one worker has cached.

use baton_protocol::CacheChanges;
use rustc_hash::FxHashSet;

/// A search gives the exact overlap of this many of the best holders.
const EXACT_HOLDERS: usize = 16;

/// It holds at most `capacity` short page names. A slot takes 9 bytes, and the table is at worst 7/32 full, so a page
/// costs between 10 and 42 bytes.
#[derive(Debug)]
pub struct CacheIndex {
    names: FxHashSet<u64>,
    capacity: usize,
}

impl CacheIndex {
    pub fn new(capacity: usize) -> Self {
        Self { names: FxHashSet::default(), capacity }
    }

    /// Applies one of the worker's messages. Names past the capacity are dropped, which only hides hits.
    pub fn apply(&mut self, changes: &CacheChanges) {
        if changes.reset {
            self.names.clear();
        }
        for name in &changes.removed {
            self.names.remove(name);
        }
        for &name in &changes.added {
            if self.names.len() < self.capacity {
                self.names.insert(name);
            }
        }
    }

    pub fn pages(&self) -> usize {
        self.names.len()
    }

    /// How many leading pages of `chain` are cached. A worker evicts a page only after its descendants, so the
    /// answer can be bisected.
    pub fn overlap(&self, chain: &[u64]) -> usize {
        if self.holds(chain, 1) { chain.partition_point(|name| self.names.contains(name)) } else { 0 }
    }

    fn holds(&self, chain: &[u64], pages: usize) -> bool {
        pages == 0 || chain.get(pages - 1).is_some_and(|name| self.names.contains(name))
    }
}

/// Looks one prompt up in many indexes. Each probe misses the processor's cache, so only a worker that may be among
/// the best holders is bisected. Any other is credited with the prefix that those seen so far share, if it has that.
#[derive(Default)]
pub(super) struct OverlapSearch {
    /// The longest overlaps so far, longest first.
    best: Vec<usize>,
    /// The shortest overlap so far that is not zero.
    shared: Option<usize>,
}

impl OverlapSearch {
    /// The result is never more than the true overlap, and is exact for the [`EXACT_HOLDERS`] longest.
    pub fn overlap(&mut self, index: &CacheIndex, chain: &[u64]) -> usize {
        let known = match self.best.get(EXACT_HOLDERS - 1) {
            None => 0,
            Some(&bar) if index.holds(chain, bar + 1) => bar + 1,
            Some(_) => return self.shared.filter(|&pages| index.holds(chain, pages)).unwrap_or(0),
        };
        let pages = known + index.overlap(&chain[known..]);
        self.best.insert(self.best.partition_point(|&other| other >= pages), pages);
        self.best.truncate(EXACT_HOLDERS);
        if pages > 0 {
            self.shared = Some(self.shared.map_or(pages, |shared| shared.min(pages)));
        }
        pages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(removed: &[u64], added: &[u64]) -> CacheChanges {
        CacheChanges { removed: removed.into(), added: added.into(), ..CacheChanges::default() }
    }

    #[test]
    fn a_search_is_exact_for_the_best_holders_and_never_too_high() {
        let chain: Vec<u64> = (1000..1100).collect();
        let mut search = OverlapSearch::default();
        for held in (0..=100).map(|worker| worker * 37 % 101) {
            let mut index = CacheIndex::new(128);
            index.apply(&changes(&[], &chain[..held]));
            assert_eq!(index.overlap(&chain), held);
            let found = search.overlap(&index, &chain);
            assert!(if held + EXACT_HOLDERS > 100 { found == held } else { found <= held }, "{found} of {held}");
        }
    }

    #[test]
    fn changes_apply_in_order_and_within_the_bound() {
        let mut index = CacheIndex::new(3);
        index.apply(&changes(&[], &[1, 2, 3, 4]));
        assert_eq!(index.overlap(&[1, 2, 3, 4]), 3);
        index.apply(&changes(&[2, 3], &[2]));
        assert_eq!(index.overlap(&[1, 2, 3, 4]), 2);
        index.apply(&CacheChanges { reset: true, ..changes(&[], &[9]) });
        assert_eq!(index.pages(), 1);
    }
}
