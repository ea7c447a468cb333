//! A store with its memory and its events.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use baton_kv::{KvMemory, KvType, PageId, PageLayout, PageName};
use baton_store::{OpenError, Store, StoreConfig, StoreEvent};

/// Only a failing test waits this long.
pub const LONG: Duration = Duration::from_secs(60);
pub const PAGE_BYTES: usize = 64;
pub const ENTRY_BYTES: u64 = PAGE_BYTES as u64 + 56;

pub fn name(page: u8) -> PageName {
    PageName([page; 32])
}

/// Page `n` always goes by `name(n)`.
pub fn named(pages: Range<u8>) -> Vec<(PageName, PageId)> {
    pages.map(|page| (name(page), PageId(page.into()))).collect()
}

/// The page named `0xab` counts up from 0, as in the checked-in entry.
pub fn contents(page: u8) -> Vec<u8> {
    (0..PAGE_BYTES as u8).map(|byte| byte ^ page ^ 0xab).collect()
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < LONG, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Pages(pub Arc<KvMemory>);

impl Pages {
    pub fn fill(&self, pages: Range<u8>) {
        pages.for_each(|page| self.set(page, &contents(page)));
    }

    pub fn page(&self, page: u8) -> Vec<u8> {
        self.0.read(PageId(page.into())).unwrap().to_vec().unwrap()
    }

    fn set(&self, page: u8, bytes: &[u8]) {
        self.0.write(PageId(page.into())).unwrap().copy_from(0, bytes).unwrap();
    }
}

pub struct Client {
    pub store: Store,
    pub events: Receiver<StoreEvent>,
    pub memory: Pages,
}

impl Client {
    /// With zeroed pages.
    pub fn open(config: StoreConfig) -> Result<Self, OpenError> {
        let key_dim = PAGE_BYTES / 2;
        let layout =
            PageLayout { page_tokens: 1, layers: 1, kv_heads: 1, key_dim, value_dim: 0, kv_type: KvType::Bf16 };
        let memory = Arc::new(KvMemory::host(layout, 256).unwrap());
        let (announce, events) = channel();
        let store =
            Store::open(config, Arc::new(memory.clone()), None, move |event| announce.send(event).unwrap_or_default())?;
        Ok(Self { store, events, memory: Pages(memory) })
    }

    pub fn save(&self, pages: Range<u8>) {
        self.memory.fill(pages.clone());
        self.store.save(1, named(pages));
        assert!(matches!(self.events.recv_timeout(LONG), Ok(StoreEvent::Saved { id: 1, .. })));
    }

    /// Gives those that are missing.
    pub fn touch(&self, pages: impl Iterator<Item = u8>) -> Vec<u8> {
        self.store.touch(3, pages.map(name).collect());
        let Ok(StoreEvent::Touched { id: 3, missing }) = self.events.recv_timeout(LONG) else { panic!("no event") };
        missing.iter().map(|name| name.0[0]).collect()
    }

    /// How many leading pages loaded. They are checked, and so is that the rest were left alone.
    #[track_caller]
    pub fn load(&self, pages: Range<u8>) -> usize {
        self.load_within(pages, LONG)
    }

    #[track_caller]
    pub fn load_within(&self, pages: Range<u8>, deadline: Duration) -> usize {
        pages.clone().for_each(|page| self.memory.set(page, &[0; PAGE_BYTES]));
        self.store.load(2, named(pages.clone()), deadline);
        let Ok(StoreEvent::Loaded { id: 2, pages: loaded }) = self.events.recv_timeout(2 * LONG) else {
            panic!("no event")
        };
        for (index, page) in pages.enumerate() {
            assert_eq!(
                self.memory.page(page),
                if index < loaded { contents(page) } else { vec![0; PAGE_BYTES] },
                "{page}"
            );
        }
        loaded
    }
}
