//! Entries that hold every layer of a model still serve it now that its layers are in cache groups.

use std::sync::Arc;
use std::sync::mpsc::channel;

use baton_kv::{CacheGroups, CacheKind, KvMemory, KvType, PageId, PageLayout};
use baton_store::{GroupedLayers, Store, StoreConfig, StoreEvent};
use tempfile::TempDir;

use crate::client::{Client, LONG, PAGE_BYTES, contents, name};

#[test]
fn each_groups_page_is_cut_from_an_entry_of_the_whole_model() {
    let folder = TempDir::new().unwrap();
    let config = || StoreConfig::Folder { path: folder.path().into(), max_bytes: 1 << 20 };
    Client::open(config()).unwrap().save(1..3);

    // That page is taken for four layers, of which the first and the third have a window.
    let groups = CacheGroups::new(&[CacheKind::Full, CacheKind::Window(40)], 1).unwrap();
    let key_dim = PAGE_BYTES / 8;
    let layout = PageLayout { page_tokens: 1, layers: 2, kv_heads: 1, key_dim, value_dim: 0, kv_type: KvType::Bf16 };
    let layers = GroupedLayers { groups, layout, places: vec![(1, 0), (0, 0), (1, 1), (0, 1)] };
    let (memory, (announce, events)) = (Arc::new(KvMemory::host(layout, 8).unwrap()), channel());
    let on_event = move |event| announce.send(event).unwrap_or_default();
    let store = Store::open(config(), Arc::new(memory.clone()), Some(layers), on_event).unwrap();

    // One page of its own stands between those that must be cut.
    let key = |(page, group)| groups.key(&name(page), group);
    let keys = [(1, 0), (9, 1), (1, 1), (2, 1), (3, 0)].map(key);
    store.save(1, vec![(keys[1], PageId(7))]);
    assert_eq!(events.recv_timeout(LONG), Ok(StoreEvent::Saved { id: 1, pages: 1 }));
    store.find(2, keys.to_vec(), LONG);
    assert_eq!(
        events.recv_timeout(LONG),
        Ok(StoreEvent::Found { id: 2, present: vec![true, true, true, true, false] })
    );
    store.load(3, keys.into_iter().zip((0..).map(PageId)).collect(), LONG);
    assert_eq!(events.recv_timeout(LONG), Ok(StoreEvent::Loaded { id: 3, pages: 4 }));

    let cut = |page, layers: [usize; 2]| layers.map(|layer| contents(page)[layer * 16..][..16].to_vec()).concat();
    let loaded = [0, 2, 3].map(|page| memory.read(PageId(page)).unwrap().to_vec().unwrap());
    assert_eq!(loaded, [cut(1, [1, 3]), cut(1, [0, 2]), cut(2, [0, 2])]);
}
