//! A cache that drops what was used least recently.

use std::collections::BTreeMap;

/// An entry costs memory beyond its size, so none counts for less than this part of the capacity.
const MOST_ENTRIES: usize = 1 << 18;

struct LruEntry<V> {
    value: V,
    size: usize,
    last_use: u64,
}

pub struct LruCache<K, V> {
    entries: BTreeMap<K, LruEntry<V>>,
    by_last_use: BTreeMap<u64, K>,
    uses: u64,
    size: usize,
    capacity: usize,
}

impl<K: Ord + Clone, V: Clone> LruCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: BTreeMap::new(), by_last_use: BTreeMap::new(), uses: 0, size: 0, capacity }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        let entry = self.entries.get_mut(key)?;
        self.uses += 1;
        let key = self.by_last_use.remove(&std::mem::replace(&mut entry.last_use, self.uses))?;
        self.by_last_use.insert(self.uses, key);
        Some(entry.value.clone())
    }

    /// The newest entry stays even if it is larger than the capacity.
    pub fn insert(&mut self, key: K, value: V, size: usize) {
        let size = size.max(self.capacity / MOST_ENTRIES);
        self.remove(&key);
        while self.size + size > self.capacity
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.remove(&oldest);
        }
        (self.uses, self.size) = (self.uses + 1, self.size + size);
        self.by_last_use.insert(self.uses, key.clone());
        self.entries.insert(key, LruEntry { value, size, last_use: self.uses });
    }

    fn remove(&mut self, key: &K) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_last_use.remove(&entry.last_use);
            self.size -= entry.size;
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_leaves_a_full_cache() {
        let (mut cache, mut made) = (LruCache::new(10), Vec::new());
        for key in [1, 2, 1, 3, 1, 2] {
            if cache.get(&key).is_none() {
                cache.insert(key, (), 5);
                made.push(key);
            }
        }
        assert_eq!(made, [1, 2, 3, 2]);
    }

    #[test]
    fn an_entry_that_is_replaced_counts_once() {
        let mut cache = LruCache::new(10);
        [(1, 4), (2, 4), (2, 6)].into_iter().for_each(|(key, size)| cache.insert(key, size, size));
        assert_eq!((cache.size(), cache.get(&1), cache.get(&2)), (10, Some(4), Some(6)));
    }
}
