//! Copy plans between random slicings, carried out through the guards on parts of pages.

use std::ops::Range;
use std::sync::Arc;

use baton_kv::{KvMemory, KvType, PageId, PageLayout, PagePart, PageSlice, PartReader, PartWriter, copy_plan};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const PAGES: u32 = 3;

fn cuts(count: usize, random: &mut StdRng) -> Vec<Range<usize>> {
    let ends: Vec<usize> = (0..=count).filter(|&end| end % count == 0 || random.random_bool(0.4)).collect();
    ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Stages and teams of any sizes. The ranks of a team hold the same heads.
fn slicing(whole: &PageLayout, random: &mut StdRng) -> Vec<PageSlice> {
    let mut ranks = Vec::new();
    for heads in cuts(whole.kv_heads, random) {
        ranks.extend(vec![heads; if random.random_bool(0.3) { random.random_range(2..4) } else { 1 }]);
    }
    let stage = |layers: Range<usize>| {
        ranks.iter().map(move |heads| PageSlice { layers: layers.clone(), heads: heads.clone() })
    };
    cuts(whole.layers, random).into_iter().flat_map(stage).collect()
}

/// Picks a slice out of a whole page, head by head.
fn bytes_of(slice: &PageSlice, whole: &PageLayout, page: &[u8]) -> Vec<u8> {
    let cells = slice.layers.clone().flat_map(|layer| slice.heads.clone().map(move |head| (layer, head)));
    cells.flat_map(|(layer, head)| &page[whole.head_range(layer, head)]).copied().collect()
}

fn memory_for(slice: &PageSlice, whole: PageLayout) -> Arc<KvMemory> {
    let layout = PageLayout { layers: slice.layers.len(), kv_heads: slice.heads.len(), ..whole };
    Arc::new(KvMemory::host(layout, PAGES as usize).unwrap())
}

#[test]
fn a_copy_plan_gives_every_rank_its_bytes_once_with_checksums_that_ignore_the_slicing() {
    let ids: Vec<PageId> = (0..PAGES).map(PageId).collect();
    for seed in 0..300 {
        let random = &mut StdRng::seed_from_u64(seed);
        let (layers, kv_heads, value_dim) = (random.random_range(1..6), random.random_range(1..6), seed as usize % 3);
        let whole = PageLayout { page_tokens: 2, layers, kv_heads, key_dim: 5, value_dim, kv_type: KvType::Bf16 };
        let pages: Vec<Vec<u8>> =
            ids.iter().map(|_| (0..whole.page_bytes()).map(|_| random.random()).collect()).collect();
        let (from, to) = (slicing(&whole, random), slicing(&whole, random));
        let plan = copy_plan(&from, &to).unwrap();

        for (rank, wanted) in to.iter().enumerate() {
            let copies: Vec<_> = plan.iter().filter(|copy| copy.to == rank).collect();
            let parts: Vec<_> =
                copies.iter().map(|copy| wanted.part(&copy.slice, whole.head_bytes()).unwrap()).collect();
            let target = memory_for(wanted, whole);
            assert_eq!(parts.iter().map(PagePart::bytes).sum::<usize>(), target.layout().page_bytes(), "seed {seed}");
            for (copy, mut writer) in copies.iter().zip(PartWriter::split(&target, &ids, &parts).unwrap()) {
                let (held, source) = (&from[copy.from], memory_for(&from[copy.from], whole));
                let mut reader = PartReader::new(&source, held.part(&copy.slice, whole.head_bytes()).unwrap());
                for (&id, page) in ids.iter().zip(&pages) {
                    source.write(id).unwrap().copy_from(0, &bytes_of(held, &whole, page)).unwrap();
                    reader.push(id).unwrap();
                }
                for piece in cuts(pages.len() * reader.part().bytes(), random) {
                    let mut bytes = vec![0; piece.len()];
                    reader.copy_to(piece.start, &mut bytes).unwrap();
                    writer.copy_from(piece.start, &bytes).unwrap();
                }
                let expected = pages.iter().map(|page| crc_fast::crc64_nvme(&bytes_of(&copy.slice, &whole, page)));
                let found = [reader.checksums(0..pages.len()), writer.checksums(0..pages.len())].map(Result::unwrap);
                assert_eq!(found.to_vec(), vec![expected.collect::<Vec<_>>(); 2], "seed {seed}");
                assert!(target.read(ids[0]).is_err(), "the guards last until the last part is written");
            }
            for (&id, page) in ids.iter().zip(&pages) {
                assert_eq!(target.read(id).unwrap().to_vec().unwrap(), bytes_of(wanted, &whole, page), "seed {seed}");
            }
        }
    }
}

#[test]
fn ranks_that_hold_the_same_head_share_the_sending() {
    let ranks = |count| vec![PageSlice { layers: 0..2, heads: 0..1 }; count];
    let senders: Vec<_> = copy_plan(&ranks(2), &ranks(4)).unwrap().iter().map(|copy| copy.from).collect();
    assert_eq!(senders, [0, 1, 0, 1]);
}

#[test]
fn a_slicing_with_a_gap_or_a_partial_overlap_has_no_plan() {
    let heads = |heads| PageSlice { layers: 0..2, heads };
    assert_eq!(copy_plan(&[heads(0..1), heads(2..4)], &[heads(0..4)]), None);
    assert_eq!(copy_plan(&[heads(0..2), heads(1..3)], &[heads(0..4)]), None);
    assert_eq!(heads(0..2).part(&heads(1..3), 8), None);
}
