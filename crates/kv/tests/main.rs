use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use baton_kv::PageAccessError::{Busy, Missing, NotLeased};
use baton_kv::{KvMemory, KvType, Lease, MediaSpan, Namespace, PageCounts, PageId, PageLayout, PageName, PagePool};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

fn names(tokens: &[u32]) -> Vec<PageName> {
    Namespace::default().root().chain(tokens, 1, &[])
}

fn compute(pool: &PagePool, tokens: &[u32]) -> Option<Lease> {
    let names = names(tokens);
    let mut lease = pool.lookup(&names);
    let hit = lease.len();
    pool.grow(&mut lease, names.len(), 0).then_some(())?;
    (hit..names.len()).for_each(|page| _ = lease.publish(page, &names[page]));
    Some(lease)
}

fn cached(pool: &PagePool, tokens: &[u32]) -> usize {
    pool.pin(&names(tokens)).len()
}

#[test]
fn only_a_leased_page_can_be_guarded() {
    let layout = PageLayout { page_tokens: 1, layers: 1, kv_heads: 1, key_dim: 2, value_dim: 0, kv_type: KvType::Bf16 };
    let (pool, memory, page) = (PagePool::new(1), Arc::new(KvMemory::host(layout, 1).unwrap()), PageId(0));
    memory.require_leases(&pool);
    assert_eq!(memory.write(page).err(), Some(NotLeased(page)));
    let table = compute(&pool, &[1]);
    assert!(memory.write(page).is_ok());
    drop(table);
    assert_eq!(memory.read(page).err(), Some(NotLeased(page)));
    let _pin = pool.pin(&names(&[1]));
    assert!(memory.read(page).is_ok());
}

#[test]
fn eviction_takes_the_least_recent_leaf() {
    let pool = PagePool::new(5);
    compute(&pool, &[1, 2, 3]);
    compute(&pool, &[7, 8]);
    compute(&pool, &[1, 2]);
    compute(&pool, &[9, 9]);
    assert_eq!([cached(&pool, &[1, 2, 3]), cached(&pool, &[7, 8]), cached(&pool, &[9, 9])], [2, 1, 2]);
}

#[test]
fn growth_is_all_or_nothing() {
    let pool = PagePool::new(4);
    let mut lease = pool.lookup(&[]);
    assert!(!pool.grow(&mut lease, 5, 0) && !pool.grow(&mut lease, 3, 2));
    assert_eq!(pool.counts().free, 4);
    assert!(pool.grow(&mut lease, 3, 1));
    assert_eq!(pool.counts().free, 1);
}

#[test]
fn quarantined_pages_are_not_reused_until_their_transfer_lets_go() {
    let pool = PagePool::new(3);
    let mut table = pool.lookup(&[]);
    assert!(pool.grow(&mut table, 3, 0));
    let transfer = table.share(1..3);
    transfer.quarantine();
    drop(table);
    assert_eq!(pool.counts(), PageCounts { total: 3, free: 1, cached: 0, in_use: 0, quarantined: 2 });
    assert!(compute(&pool, &[1, 2]).is_none());
    drop(transfer);
    assert_eq!(pool.counts(), PageCounts { total: 3, free: 3, ..PageCounts::default() });
}

/// Two tokens force shared prefixes. A name must always lead to the page that was written for it.
#[test]
fn random_use_keeps_the_counts_and_the_change_feed_exact() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let (pool, mut held) = (PagePool::new(20), Vec::new());
    let (mut contents, mut reported) = (HashMap::new(), BTreeSet::new());
    for _ in 0..20_000 {
        let tokens: Vec<u32> = (0..rng.random_range(1..8)).map(|_| rng.random_range(0..2)).collect();
        let hit = cached(&pool, &tokens);
        if let Some(lease) = compute(&pool, &tokens) {
            for (index, (page, name)) in lease.pages().iter().zip(names(&tokens)).enumerate() {
                let before = contents.insert(*page, name);
                assert!(index >= hit || before == Some(name));
            }
            held.push(lease);
        }
        held.retain(|_| rng.random_bool(0.75));
        if rng.random_bool(0.01) {
            pool.flush();
        }
        assert_eq!(pool.counts(), pool.recount());
        if rng.random_bool(0.3) {
            let changes = pool.take_changes();
            assert!(changes.removed.iter().all(|name| reported.remove(name)));
            assert!(changes.added.iter().all(|&name| reported.insert(name)));
            assert_eq!(reported, pool.names().iter().map(PageName::short).collect());
        }
    }
}

#[test]
fn every_input_changes_a_page_name() {
    let base = Namespace { weights: "w", kv_type: "bf16", arithmetic: "a", adapter: b"", salt: "" };
    let spaces = [
        base,
        Namespace { weights: "x", ..base },
        Namespace { kv_type: "f16", ..base },
        Namespace { arithmetic: "b", ..base },
        Namespace { adapter: b"n", ..base },
        Namespace { salt: "n", ..base },
        Namespace { weights: "wb", kv_type: "f16", ..base },
    ];
    let last = |space: &Namespace, tokens: &[u32], media: &[MediaSpan]| space.root().chain(tokens, 2, media)[1];
    let mut all: Vec<PageName> = spaces.iter().map(|space| last(space, &[1, 2, 3, 4], &[])).collect();
    all.extend([[0, 2, 3, 4], [1, 2, 3, 0]].map(|tokens| last(&base, &tokens, &[])));
    let images = [MediaSpan::new(1, 2, b"cat"), MediaSpan::new(1, 2, b"dog"), MediaSpan::new(0, 2, b"cat")];
    all.extend(images.map(|image| last(&base, &[1, 2, 3, 4], &[image])));
    assert_eq!(BTreeSet::from_iter(&all).len(), all.len());
}

/// Storage finds pages by name, so a name must stay the same in every release.
#[test]
fn page_names_never_change() {
    let space = Namespace { weights: "w", kv_type: "bf16", arithmetic: "a", adapter: b"lora", salt: "s" };
    let name = space.root().chain(&[1, 2, 3, 4], 2, &[MediaSpan::new(1, 2, b"cat")])[1];
    assert_eq!(name.to_string(), "ab82be514bfa6ec458c42e0b1c3e099bf36f657da3c39d025cf3e313f1902184");
}

fn memory(pages: usize) -> Arc<KvMemory> {
    let layout =
        PageLayout { page_tokens: 16, layers: 1, kv_heads: 1, key_dim: 8, value_dim: 8, kv_type: KvType::Bf16 };
    Arc::new(KvMemory::host(layout, pages).unwrap())
}

#[test]
fn a_page_has_many_readers_or_one_writer() {
    let (memory, [page, neighbour, outside]) = (memory(2), [0, 1, 2].map(PageId));
    let mut writer = memory.write(page).unwrap();
    writer.host_mut().unwrap().fill(7);
    assert_eq!([memory.read(page).err(), memory.write(page).err()], [Some(Busy(page)); 2]);
    assert!(memory.write(neighbour).unwrap().host_mut().unwrap().iter().all(|&byte| byte == 0));
    drop(writer);

    let [first, second] = [(); 2].map(|()| memory.read(page).unwrap());
    drop(first);
    assert_eq!(memory.write(page).err(), Some(Busy(page)));
    assert_eq!(second.to_vec().unwrap(), [7; 512]);
    drop(second);
    assert!(memory.write(page).is_ok());
    assert_eq!([memory.read(outside).err(), memory.write(outside).err()], [Some(Missing(outside)); 2]);
}

#[test]
fn threads_that_race_for_a_page_never_see_it_half_written() {
    let memory = &memory(1);
    std::thread::scope(|threads| {
        for mark in 1..=3 {
            threads.spawn(move || {
                for _ in 0..20_000 {
                    if let Ok(mut page) = memory.write(PageId(0)) {
                        page.host_mut().unwrap().fill(mark);
                    }
                    if let Ok(page) = memory.read(PageId(0)) {
                        let page = page.host().unwrap();
                        assert!(page.iter().all(|&byte| byte == page[0]));
                    }
                }
            });
        }
    });
    assert!(memory.write(PageId(0)).is_ok());
}
