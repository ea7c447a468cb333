//! The pages that one worker has cached.

use rustc_hash::FxHashSet;

/// Short page names, at most `capacity` of them. A slot takes 9 bytes, and the table is at worst 7/32 full, so a page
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
    pub fn apply(&mut self, reset: bool, removed: &[u64], added: &[u64]) {
        if reset {
            self.names.clear();
        }
        for name in removed {
            self.names.remove(name);
        }
        for &name in added {
            if self.names.len() < self.capacity {
                self.names.insert(name);
            }
        }
    }

    pub fn pages(&self) -> usize {
        self.names.len()
    }

    /// How many leading pages of `chain` are cached. A worker evicts a page only after its descendants, so the
    /// answer can be bisected. Most workers share the same short prefix, so `guess` is tried first.
    pub fn overlap(&self, chain: &[u64], guess: usize) -> usize {
        let held = |name: &u64| self.names.contains(name);
        let (known, rest) = chain.split_at(guess.min(chain.len()));
        if known.last().is_some_and(|name| !held(name)) {
            return known.partition_point(held);
        }
        known.len() + if rest.first().is_some_and(held) { rest.partition_point(held) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_is_exact_whatever_the_guess() {
        let chain: Vec<u64> = (100..120).collect();
        for held in 0..=chain.len() {
            let mut index = CacheIndex::new(64);
            index.apply(false, &[], &chain[..held]);
            for guess in 0..25 {
                assert_eq!(index.overlap(&chain, guess), held);
            }
        }
    }

    #[test]
    fn changes_apply_in_order_and_within_the_bound() {
        let mut index = CacheIndex::new(3);
        index.apply(false, &[], &[1, 2, 3, 4]);
        assert_eq!(index.overlap(&[1, 2, 3, 4], 0), 3);
        index.apply(false, &[2, 3], &[2]);
        assert_eq!(index.overlap(&[1, 2, 3, 4], 0), 2);
        index.apply(true, &[], &[9]);
        assert_eq!(index.pages(), 1);
    }
}
