//! Reads the entries that hold every layer of a model whose layers are now in several cache groups.
//!
//! Such an entry has the page's name as its key, and each group's page is cut from it. Nothing is written in this form.

use std::io;

use baton_kv::{CacheGroups, PageLayout, PageName};

use crate::backend::StoreBackend;
use crate::entry;

/// How a model's layers lie in its groups' pages.
#[derive(Clone, Debug)]
pub struct GroupedLayers {
    pub groups: CacheGroups,
    pub layout: PageLayout,
    /// Each layer's group and slot.
    pub places: Vec<(usize, usize)>,
}

impl GroupedLayers {
    pub(crate) fn whole_page_bytes(&self) -> usize {
        self.places.len() * self.layout.layer_bytes()
    }
}

/// Falls back to an ungrouped entry wherever a group's own is absent.
pub struct WithUngrouped {
    pub grouped: Box<dyn StoreBackend>,
    /// The same place, opened for entries of the whole model's length.
    pub ungrouped: Box<dyn StoreBackend>,
    pub layers: GroupedLayers,
}

impl WithUngrouped {
    /// A key does not show its group, so this gives the name that it would stand for in each. Only the right one exists.
    fn names(&self, key: &PageName) -> impl Iterator<Item = PageName> + use<> {
        let (groups, key) = (self.layers.groups, *key);
        (0..groups.attention()).map(move |group| groups.key(&key, group))
    }

    /// Makes the entry for `key` from an ungrouped one, if there is one that is intact.
    fn cut(&mut self, key: &PageName) -> io::Result<Option<Vec<u8>>> {
        let (whole_bytes, layer_bytes) = (self.layers.whole_page_bytes(), self.layers.layout.layer_bytes());
        for (group, name) in self.names(key).enumerate() {
            let (mut cut, mut is_damaged) = (None, false);
            self.ungrouped.get(&[name], &mut |entry| {
                let Some(whole) = entry::decode(entry, &name, whole_bytes) else {
                    is_damaged = true;
                    return false;
                };
                cut = Some(entry::encode(key, self.layers.layout.page_bytes(), |page| {
                    for (layer, &(owner, slot)) in whole.chunks_exact(layer_bytes).zip(&self.layers.places) {
                        if owner == group {
                            page[slot * layer_bytes..][..layer_bytes].copy_from_slice(layer);
                        }
                    }
                    Ok(())
                }));
                true
            })?;
            if is_damaged {
                // Otherwise a save would find the page present, and never mend it.
                self.ungrouped.remove(&name)?;
            }
            if cut.is_some() {
                return cut.transpose();
            }
        }
        Ok(None)
    }
}

impl StoreBackend for WithUngrouped {
    fn has(&mut self, keys: &[PageName]) -> io::Result<Vec<bool>> {
        let mut present = self.grouped.has(keys)?;
        let absent: Vec<usize> = (0..keys.len()).filter(|&index| !present[index]).collect();
        if !absent.is_empty() {
            let names: Vec<PageName> = absent.iter().flat_map(|&index| self.names(&keys[index])).collect();
            let found = self.ungrouped.has(&names)?;
            for (index, found) in absent.into_iter().zip(found.chunks(self.layers.groups.attention())) {
                present[index] = found.contains(&true);
            }
        }
        Ok(present)
    }

    fn get(&mut self, mut keys: &[PageName], take: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<()> {
        loop {
            let (mut taken, mut goes_on) = (0, true);
            self.grouped.get(keys, &mut |entry| {
                (taken, goes_on) = (taken + 1, take(entry));
                goes_on
            })?;
            let Some(absent) = keys.get(taken).filter(|_| goes_on) else { return Ok(()) };
            keys = &keys[taken + 1..];
            if !self.cut(absent)?.is_some_and(|entry| take(&entry)) || keys.is_empty() {
                return Ok(());
            }
        }
    }

    fn set(&mut self, entries: &[(PageName, Vec<u8>)]) -> io::Result<()> {
        self.grouped.set(entries)
    }

    fn remove(&mut self, key: &PageName) -> io::Result<()> {
        self.grouped.remove(key)
    }
}
