//! A prefix cache that evicts the least recently used leaf, and tells of its changes as the engines do.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use baton_kv_events::{BlockEvent, BlockHash, RemovedBlocks, StoredBlocks};
use rustc_hash::{FxBuildHasher, FxHashMap};

#[derive(Default)]
pub struct BlockCache {
    last_use: FxHashMap<u64, u64>,
    by_use: BTreeMap<u64, u64>,
    clock: u64,
}

impl BlockCache {
    /// Stores the prompt's full blocks of `size` tokens. Gives how many tokens were there, and the events.
    pub fn store(
        &mut self,
        prompt: &[u32],
        salt: Option<&str>,
        size: usize,
        capacity: usize,
    ) -> (usize, Vec<BlockEvent>) {
        let link = |hash: &mut u64, block: &[u32]| {
            *hash = FxBuildHasher.hash_one((*hash, block));
            Some(*hash)
        };
        let hashes: Vec<u64> = prompt.chunks_exact(size).scan(FxBuildHasher.hash_one(salt), link).collect();
        let held = hashes.iter().take_while(|hash| self.last_use.contains_key(hash)).count();
        for &hash in hashes.iter().rev() {
            self.clock += 1;
            self.by_use.insert(self.clock, hash);
            if let Some(earlier) = self.last_use.insert(hash, self.clock) {
                self.by_use.remove(&earlier);
            }
        }
        let (mut events, medium) = (Vec::new(), Some("GPU".to_owned()));
        if held < hashes.len() {
            events.push(BlockEvent::BlockStored(StoredBlocks {
                block_hashes: hashes[held..].iter().copied().map(BlockHash).collect(),
                parent_block_hash: held.checked_sub(1).map(|parent| BlockHash(hashes[parent])),
                token_ids: prompt[held * size..hashes.len() * size].to_vec(),
                block_size: size as u32,
                medium: medium.clone(),
                cache_salt: salt.map(String::from),
                ..StoredBlocks::default()
            }));
        }
        let mut block_hashes = Vec::new();
        while self.by_use.len() > capacity
            && let Some((_, hash)) = self.by_use.pop_first()
        {
            self.last_use.remove(&hash);
            block_hashes.push(BlockHash(hash));
        }
        if !block_hashes.is_empty() {
            // An engine makes room first, but a prompt that is larger than the pool evicts its own end.
            let place = if hashes.len() <= capacity { 0 } else { events.len() };
            events.insert(place, BlockEvent::BlockRemoved(RemovedBlocks { block_hashes, medium, group_idx: None }));
        }
        // The last token is always computed.
        (held.min((prompt.len() - 1) / size) * size, events)
    }
}
