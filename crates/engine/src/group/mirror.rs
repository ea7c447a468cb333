//! The leader's copy of the group's pages, in the whole model's layout, which transports and storage use.

use std::sync::Arc;

use baton_kv::{KvMemory, PageAccessError, PageId, PagePart};
use parking_lot::Mutex;

use super::protocol::split_payload;

/// Enough that the threads of a large group seldom wait for each other.
const LOCKS: usize = 64;

pub struct PageMirror {
    arena: Arc<KvMemory>,
    /// Ranks return different parts of one page at the same moment, and a guard covers a whole page. The leader's
    /// threads therefore take turns at a page, under the lock that its number picks.
    locks: [Mutex<()>; LOCKS],
}

impl PageMirror {
    pub fn new(arena: Arc<KvMemory>) -> Self {
        Self { arena, locks: std::array::from_fn(|_| Mutex::new(())) }
    }

    /// Copies out one rank's part of `pages`, and returns the pages that it copied with their bytes.
    ///
    /// A step holds no lease on the pages that it lists as arrived, so one may have been freed and be the target of
    /// another transfer by now. Such a page is left out: it will be listed again when that transfer ends.
    pub fn gather(&self, pages: &[PageId], plan: &PagePart) -> Result<(Vec<PageId>, Vec<u8>), PageAccessError> {
        let (mut copied, mut bytes) = (Vec::new(), Vec::with_capacity(pages.len() * plan.bytes()));
        for &page in pages {
            let _turn = self.locks[page.index() % LOCKS].lock();
            match self.arena.read(page) {
                Ok(guard) => {
                    plan.runs().for_each(|run| bytes.extend(&guard.host().expect("the mirror is the host's")[run]))
                }
                Err(PageAccessError::Busy(_)) => continue,
                Err(error) => return Err(error),
            }
            copied.push(page);
        }
        Ok((copied, bytes))
    }

    /// Copies in one rank's part of `pages`.
    pub fn scatter(&self, pages: &[PageId], plan: &PagePart, bytes: &[u8]) -> Result<(), String> {
        for (page, part) in split_payload(pages, bytes, plan.bytes())? {
            let _turn = self.locks[page.index() % LOCKS].lock();
            let mut guard = self.arena.write(page).map_err(|error| error.to_string())?;
            for (run, bytes) in plan.runs().zip(part.chunks(plan.run_bytes())) {
                guard.copy_from(run.start, bytes).map_err(|error| error.to_string())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use baton_kv::{KvType, PageLayout, PageSlice};

    use super::*;

    const LAYOUT: PageLayout =
        PageLayout { page_tokens: 16, layers: 2, kv_heads: 4, key_dim: 64, value_dim: 64, kv_type: KvType::Bf16 };

    fn part(layers: std::ops::Range<usize>, heads: std::ops::Range<usize>) -> PagePart {
        PageSlice::whole(&LAYOUT).part(&PageSlice { layers, heads }, LAYOUT.head_bytes()).unwrap()
    }

    #[test]
    fn ranks_return_their_parts_of_one_page_at_once() {
        let mirror = &PageMirror::new(Arc::new(KvMemory::host(LAYOUT, 1).unwrap()));
        std::thread::scope(|threads| {
            for head in 0..LAYOUT.kv_heads {
                threads.spawn(move || {
                    let plan = part(0..2, head..head + 1);
                    let part = vec![head as u8 + 1; plan.bytes()];
                    for _ in 0..2_000 {
                        mirror.scatter(&[PageId(0)], &plan, &part).unwrap();
                        assert!(mirror.gather(&[PageId(0)], &plan).unwrap().1 == part);
                    }
                });
            }
        });
    }

    #[test]
    fn an_arrived_page_that_another_transfer_is_filling_is_left_out() {
        let arena = Arc::new(KvMemory::host(LAYOUT, 3).unwrap());
        let (mirror, plan) = (PageMirror::new(arena.clone()), part(0..1, 0..1));
        let _transfer = arena.write(PageId(1)).unwrap();
        let (pages, bytes) = mirror.gather(&[0, 1, 2].map(PageId), &plan).unwrap();
        assert_eq!((pages, bytes.len()), (vec![PageId(0), PageId(2)], 2 * plan.bytes()));
        assert!(mirror.gather(&[PageId(3)], &plan).is_err());
    }
}
