//! Turns an engine's KV events, which speak of its blocks and hashes, into changes to Baton's pages and names.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use baton_kv::PageName;
use baton_kv_events::{BlockHash, ExtraKey, RemovedBlocks, StoredBlocks};
use baton_protocol::WorkerKind;
use rustc_hash::FxHashMap;

use crate::names::{PAGE_TOKENS, root, root_of_engine_salt};

/// Events that list more than this many times the pool have left out removals.
const MAX_POOLS: u64 = 4;

/// The start of one page. The blocks that end in it share this.
struct PageStart {
    parent: PageName,
    tokens: Vec<u32>,
}

struct KnownBlock {
    /// The page in which the next block starts, and how many of its tokens come before that.
    page: Arc<PageStart>,
    filled: u32,
    /// vLLM may hold a block twice, and announces each copy.
    copies: u32,
    /// The pages whose last token is in this block.
    completes: Box<[u64]>,
}

pub struct BlockIndex {
    kind: WorkerKind,
    kv_tokens: u64,
    /// The key starts with the block's cache group.
    blocks: FxHashMap<(u32, BlockHash), KnownBlock>,
}

impl BlockIndex {
    pub fn new(kind: WorkerKind, kv_tokens: u64) -> Self {
        Self { kind, kv_tokens, blocks: FxHashMap::default() }
    }

    pub fn clear(&mut self) {
        self.blocks = FxHashMap::default();
    }

    pub fn names(&self) -> impl Iterator<Item = u64> {
        self.blocks.values().flat_map(|block| block.completes.iter().copied())
    }

    /// Gives the pages that are new, or says why the index no longer shows the cache.
    pub fn store(&mut self, stored: &StoredBlocks) -> Result<Vec<u64>, &'static str> {
        // Windows and recurrent states repeat the tokens of the full layers, with holes.
        let is_full = stored.kv_cache_spec_kind.as_deref().is_none_or(|it| !it.contains("window") && it != "mamba");
        if !is_full || !is_on_device(stored.medium.as_deref()) {
            return Ok(Vec::new());
        }
        let (group, size) = (stored.group_idx.unwrap_or(0), stored.block_size as usize);
        if size == 0 || stored.block_hashes.len().checked_mul(size) != Some(stored.token_ids.len()) {
            return Err("an event's tokens do not fill its blocks");
        }
        if (self.blocks.len() * size) as u64 > MAX_POOLS.saturating_mul(self.kv_tokens) {
            return Err("its events list more blocks than it can hold");
        }
        let (parent, before) = match stored.parent_block_hash {
            None => (self.root(stored), &[][..]),
            Some(hash) => {
                let block = self.blocks.get(&(group, hash)).ok_or("it holds blocks that were never announced")?;
                (block.page.parent, &block.page.tokens[..block.filled as usize])
            }
        };
        let (mut end, tokens) = (before.len(), [before, &stored.token_ids].concat());
        let names = parent.chain(&tokens, PAGE_TOKENS, &[]);
        let page_start = |number: usize| {
            let (parent, rest) =
                (if number == 0 { parent } else { names[number - 1] }, &tokens[number * PAGE_TOKENS..]);
            Arc::new(PageStart { parent, tokens: rest[..rest.len().min(PAGE_TOKENS)].to_vec() })
        };
        let (mut page, mut added) = (page_start(0), Vec::new());
        for &hash in &stored.block_hashes {
            let completed = end / PAGE_TOKENS..(end + size) / PAGE_TOKENS;
            end += size;
            if !completed.is_empty() {
                page = page_start(completed.end);
            }
            let block = self.blocks.entry((group, hash)).or_insert_with(|| {
                let completes: Box<[u64]> = names[completed].iter().map(PageName::short).collect();
                added.extend_from_slice(&completes);
                KnownBlock { page: page.clone(), filled: (end % PAGE_TOKENS) as u32, copies: 0, completes }
            });
            block.copies = block.copies.saturating_add(1);
        }
        Ok(added)
    }

    /// Gives the pages that are gone.
    pub fn remove(&mut self, removed: &RemovedBlocks) -> Vec<u64> {
        let mut gone = Vec::new();
        for &hash in removed.block_hashes.iter().filter(|_| is_on_device(removed.medium.as_deref())) {
            if let Entry::Occupied(mut entry) = self.blocks.entry((removed.group_idx.unwrap_or(0), hash)) {
                entry.get_mut().copies -= 1;
                if entry.get().copies == 0 {
                    gone.extend_from_slice(&entry.remove().completes);
                }
            }
        }
        gone
    }

    fn root(&self, stored: &StoredBlocks) -> PageName {
        // The router asks for no adapter, so the blocks of other clients' adapters get names that no prompt has.
        if let Some(adapter) = &stored.lora_name {
            return root(self.kind, &format!("\0{adapter}"));
        }
        let mut keys = stored.extra_keys.iter().flat_map(|blocks| blocks.first()).flatten().flatten();
        let among_keys = keys.find_map(|key| if let ExtraKey::Text(text) = key { Some(text) } else { None });
        root_of_engine_salt(self.kind, stored.cache_salt.as_ref().or(among_keys).map_or("", String::as_str))
    }
}

/// Both engines say `GPU` even on a CPU. Their other tiers have events of their own.
fn is_on_device(medium: Option<&str>) -> bool {
    medium.is_none_or(|medium| medium == "GPU")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::names::{engine_salt, prompt_names};

    const KIND: WorkerKind = WorkerKind::Vllm;

    /// Blocks `from..to` of the prompt that counts up from 0. A block's hash is its number.
    fn stored(size: u32, from: u32, to: u32) -> StoredBlocks {
        StoredBlocks {
            block_hashes: (from..to).map(|number| BlockHash(number.into())).collect(),
            parent_block_hash: from.checked_sub(1).map(|number| BlockHash(number.into())),
            token_ids: (from * size..to * size).collect(),
            block_size: size,
            ..StoredBlocks::default()
        }
    }

    #[test]
    fn pages_get_the_routers_names_whatever_the_size_of_blocks_and_events() {
        for (size, step) in [(1, 1), (1, 100), (16, 3), (48, 1), (64, 2), (528, 1)] {
            let (mut index, mut added) = (BlockIndex::new(KIND, 4096), Vec::new());
            let events = 1200 / size / step;
            for event in 0..events {
                let salt = ExtraKey::Text(engine_salt(KIND, "a/b").unwrap());
                let extra_keys = (event == 0).then(|| vec![Some(vec![salt])]);
                let stored = StoredBlocks { extra_keys, ..stored(size, event * step, (event + 1) * step) };
                added.extend(index.store(&stored).unwrap());
            }
            assert_eq!(added, prompt_names(KIND, "a/b", &Vec::from_iter(0..events * step * size)));
            let block_hashes = stored(size, 0, events * step).block_hashes;
            assert_eq!(index.remove(&RemovedBlocks { block_hashes, ..RemovedBlocks::default() }), added);
        }
    }

    #[test]
    fn a_block_goes_with_its_last_copy_and_what_cannot_be_named_is_an_error() {
        let mut index = BlockIndex::new(KIND, 4096);
        assert_eq!([0, 1].map(|_| index.store(&stored(64, 0, 1)).unwrap().len()), [1, 0]);
        let removed = RemovedBlocks { block_hashes: vec![BlockHash(0)], ..RemovedBlocks::default() };
        assert_eq!([0, 1, 2].map(|_| index.remove(&removed).len()), [0, 1, 0]);
        assert!(index.store(&stored(64, 1, 2)).is_err());
        assert!(index.store(&StoredBlocks { block_size: 65, ..stored(64, 0, 1) }).is_err());
    }
}
