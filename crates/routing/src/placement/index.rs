//! The pages that one worker has cached.

use baton_kv::{CacheGroups, PagePlace};
use baton_protocol::CacheChanges;
use rustc_hash::FxHashSet;

/// A search gives the exact overlap of this many of the best holders.
const EXACT_HOLDERS: usize = 16;

/// It holds at most `capacity` short page names. A slot takes 9 bytes, and the table is at worst 7/32 full, so a page
/// costs between 10 and 42 bytes.
#[derive(Debug)]
pub struct CacheIndex {
    groups: CacheGroups,
    names: FxHashSet<u64>,
    capacity: usize,
}

impl CacheIndex {
    pub fn new(groups: CacheGroups, capacity: usize) -> Self {
        Self { groups, names: FxHashSet::default(), capacity }
    }

    pub fn groups(&self) -> CacheGroups {
        self.groups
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

    pub fn contains(&self, name: u64) -> bool {
        self.names.contains(&name)
    }

    pub fn names(&self) -> impl Iterator<Item = u64> {
        self.names.iter().copied()
    }

    /// How many leading pages of `chain` the first full group has. A worker evicts such a page only after its descendants,
    /// so the answer can be bisected.
    pub fn overlap(&self, chain: &[u64]) -> usize {
        if self.holds(chain, 1) { chain.partition_point(|name| self.names.contains(name)) } else { 0 }
    }

    /// The last of these pages at which the worker's windows and snapshots let it resume. They break the order in which
    /// pages are evicted, so this searches as the worker itself does.
    fn resume_point(&self, chain: &[u64]) -> usize {
        let has = |place: PagePlace| self.names.contains(&CacheGroups::short_key(chain[place.number], place.part));
        self.groups.resume_point(0, chain.len(), has)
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
    /// How many pages of `chain` the worker can skip. The result is never too high, and is exact for the [`EXACT_HOLDERS`]
    /// that have the most of its full pages.
    pub fn overlap(&mut self, index: &CacheIndex, chain: &[u64]) -> usize {
        let prefix = if index.groups.has_full() { self.full_prefix(index, chain) } else { chain.len() };
        index.resume_point(&chain[..prefix])
    }

    fn full_prefix(&mut self, index: &CacheIndex, chain: &[u64]) -> usize {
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
            let mut index = CacheIndex::new(CacheGroups::default(), 128);
            index.apply(&changes(&[], &chain[..held]));
            assert_eq!(index.overlap(&chain), held);
            let found = search.overlap(&index, &chain);
            assert!(if held + EXACT_HOLDERS > 100 { found == held } else { found <= held }, "{found} of {held}");
        }
    }

    #[test]
    fn a_worker_is_credited_only_with_a_position_at_which_every_group_can_resume() {
        use baton_kv::CacheKind::{Full, State, Window};
        let chain: Vec<u64> = (1000..1020).collect();
        let overlap = |kinds: &[_], parts: &[&[usize]]| {
            let mut index = CacheIndex::new(CacheGroups::new(kinds, 16).unwrap(), 128);
            for (part, numbers) in parts.iter().enumerate() {
                let keys = numbers.iter().map(|&number| CacheGroups::short_key(chain[number], part));
                index.apply(&changes(&[], &Vec::from_iter(keys)));
            }
            OverlapSearch::default().overlap(&index, &chain)
        };
        let full = Vec::from_iter(0..15);
        assert_eq!(overlap(&[Window(40)], &[&[5, 6, 7, 8, 17, 18]]), 9);
        assert_eq!(overlap(&[Full, Window(40)], &[&full, &[5, 6, 7, 16, 17, 18]]), 8);
        assert_eq!(overlap(&[Full, State { pages: 1 }], &[&full, &[3, 11, 17]]), 12);
        assert_eq!(overlap(&[Full, State { pages: 2 }], &[&full, &[11], &[]]), 0);
    }

    #[test]
    fn changes_apply_in_order_and_within_the_bound() {
        let mut index = CacheIndex::new(CacheGroups::default(), 3);
        index.apply(&changes(&[], &[1, 2, 3, 4]));
        assert_eq!(index.overlap(&[1, 2, 3, 4]), 3);
        index.apply(&changes(&[2, 3], &[2]));
        assert_eq!(index.overlap(&[1, 2, 3, 4]), 2);
        index.apply(&CacheChanges { reset: true, ..changes(&[], &[9]) });
        assert_eq!(index.pages(), 1);
    }
}
