//! A small cache that drops what was used least recently.

use std::collections::VecDeque;

/// A search goes through all entries, so none counts for less than this part of the capacity.
const MOST_ENTRIES: usize = 1024;

pub struct LruCache<K, V> {
    /// Each has its size. The most recently used comes first.
    entries: VecDeque<(K, V, usize)>,
    capacity: usize,
}

impl<K: PartialEq, V: Clone> LruCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: VecDeque::new(), capacity }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        let entry = self.entries.remove(self.entries.iter().position(|entry| entry.0 == *key)?)?;
        let value = entry.1.clone();
        self.entries.push_front(entry);
        Some(value)
    }

    /// The newest entry stays even if it is larger than the capacity.
    pub fn insert(&mut self, key: K, value: V, size: usize) {
        let size = size.max(self.capacity / MOST_ENTRIES);
        let mut total = size;
        self.entries.retain(|entry| {
            total += entry.2;
            total <= self.capacity
        });
        self.entries.push_front((key, value, size));
    }

    pub fn clear(&mut self) {
        self.entries.clear();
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
}
