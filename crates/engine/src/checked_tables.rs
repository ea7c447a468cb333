//! Checks that a step's block tables lie in the pool, with no work for each page of a table that the last step had too.

use std::sync::Arc;

use baton_kv::PageId;
use baton_model::{Result, ensure};
use baton_protocol::Step;
use rustc_hash::FxHashMap;

/// Lists of pages by their address. Holding a list keeps another from taking that address.
type HeldLists = FxHashMap<usize, Arc<[PageId]>>;

#[derive(Default)]
pub struct CheckedTables {
    last: HeldLists,
    /// This is empty between steps, and only keeps its memory.
    next: HeldLists,
}

impl CheckedTables {
    pub fn check(&mut self, step: &Step, pool_pages: usize) -> Result<()> {
        let checked = step.chunks.iter().flat_map(|chunk| &chunk.tables).try_for_each(|table| {
            let address = table.pages.as_ptr().addr();
            let list = match self.last.remove(&address) {
                Some(list) => list,
                None => {
                    let highest = table.pages.iter().fold(0, |highest, page| page.0.max(highest));
                    ensure!(
                        (highest as usize) < pool_pages,
                        BadStep,
                        "page {highest} is outside the pool of {pool_pages}"
                    );
                    table.pages.clone()
                }
            };
            self.next.insert(address, list);
            Ok(())
        });
        self.last.clear();
        std::mem::swap(&mut self.last, &mut self.next);
        checked
    }
}
