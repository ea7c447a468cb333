//! The host tier's copies.

use std::sync::{Arc, mpsc};

use baton_kv::{KvMemory, KvType, PageId, PageLayout, WholePages};
use baton_store::HostTier;

const LAYOUT: PageLayout =
    PageLayout { page_tokens: 16, layers: 2, kv_heads: 1, key_dim: 2, value_dim: 2, kv_type: KvType::Bf16 };

#[test]
fn pages_go_out_and_come_back_until_one_is_refused() {
    let (pool, (sender, answers)) = (Arc::new(KvMemory::host(LAYOUT, 4).unwrap()), mpsc::channel());
    let on_copied = move |id, pages| sender.send((id, pages)).unwrap();
    let tier = HostTier::open(Arc::new(pool.clone()), LAYOUT, [4, 2], on_copied).unwrap();
    let copy = |id: u64, pairs: &[(u32, u32)]| {
        tier.copy(id, pairs.iter().map(|&(from, to)| (PageId(from), PageId(to))).collect());
        answers.recv().unwrap()
    };
    let contents = |page: u32| {
        let mut bytes = vec![0; LAYOUT.page_bytes()];
        tier.pages().read_page(PageId(page), &mut bytes).unwrap();
        bytes
    };
    let filled = |seed: u8| Vec::from_iter((0..LAYOUT.page_bytes()).map(|index| index as u8 ^ seed));
    (0..2).for_each(|page| pool.write_page(PageId(page), &filled(page as u8 + 1)).unwrap());

    assert_eq!(copy(1, &[(0, 5), (1, 4)]), (1, 2));
    assert_eq!(copy(2, &[(4, 2), (5, 3)]), (2, 2));
    assert_eq!([2, 3, 4, 5].map(contents), [2, 1, 2, 1].map(filled));

    let _in_use = pool.read(PageId(1)).unwrap();
    assert_eq!(copy(3, &[(4, 0), (5, 1), (5, 2)]), (3, 1));
    assert_eq!([0, 1, 2].map(contents), [2, 2, 2].map(filled));
    assert_eq!([copy(4, &[(0, 6)]), copy(5, &[(0, 2)])], [(4, 0), (5, 0)]);
}

#[test]
fn a_tier_with_too_many_pages_is_refused() {
    let pool = Arc::new(Arc::new(KvMemory::host(LAYOUT, 1).unwrap()));
    let error = HostTier::open(pool, LAYOUT, [1, 1 << 32], |_, _| {}).err().unwrap();
    assert!(error.to_string().contains("too many pages"), "{error}");
}
