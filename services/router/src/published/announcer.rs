//! Turns the changes to the workers' caches into vLLM's events. All workers count as one cache.
//!
//! Workers report only the names of pages, and an event needs their tokens. So a page is announced when a sequence that
//! covers it passes through this router, and withdrawn when the last worker drops it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_kv_events::{BlockEvent, BlockHash, EventBatch, EventPublisher, ExtraKey, RemovedBlocks, StoredBlocks};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::timeout;

use crate::cluster::{AnnouncedPages, ServedModel};

/// Removals are published at least this often.
const INTERVAL: Duration = Duration::from_millis(50);
/// Subscribers bound the size of a message.
const PAGES_PER_BATCH: usize = 4096;
/// vLLM calls its pool so on every device.
const MEDIUM: &str = "GPU";

/// Tokens whose pages a worker may have cached.
pub struct SeenSequence {
    pub model: ServedModel,
    pub prompt: Arc<[u32]>,
    pub generated: Vec<u32>,
    pub _queued_tokens: OwnedSemaphorePermit,
}

pub async fn announce(publisher: EventPublisher, mut sequences: mpsc::UnboundedReceiver<SeenSequence>) {
    let publish = |event| {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        publisher.publish(&EventBatch { time, events: vec![event], dp_rank: Some(0) });
    };
    // A subscriber may remember an earlier process at this address.
    publish(BlockEvent::AllBlocksCleared);
    let mut announced = AnnouncedPages::default();
    loop {
        let sequence = timeout(INTERVAL, sequences.recv()).await;
        let removed = announced.take_removed();
        if announced.is_empty() && !removed.is_empty() {
            publish(BlockEvent::AllBlocksCleared);
        } else {
            removed.chunks(PAGES_PER_BATCH).map(removed_event).for_each(publish);
        }
        match sequence {
            Ok(Some(sequence)) => stored_events(&sequence, &mut announced).into_iter().for_each(publish),
            Ok(None) => return,
            Err(_) => {}
        }
        tokio::task::yield_now().await;
    }
}

fn hashes(names: &[u64]) -> Vec<BlockHash> {
    names.iter().copied().map(BlockHash).collect()
}

fn removed_event(names: &[u64]) -> BlockEvent {
    let medium = Some(MEDIUM.into());
    BlockEvent::BlockRemoved(RemovedBlocks { block_hashes: hashes(names), medium, group_idx: Some(0) })
}

fn stored_events(sequence: &SeenSequence, announced: &mut AnnouncedPages) -> Vec<BlockEvent> {
    let (model, page_tokens) = (&sequence.model, sequence.model.page_tokens() as usize);
    // A prompt's last token is never named, since it is always run again. The zero takes that place.
    let tokens = [&sequence.prompt[..], &sequence.generated, &[0]].concat();
    let lora_name = model.adapter().map(|adapter| adapter.name.clone());
    let keys = lora_name.clone().map(|name| vec![ExtraKey::Text(name)]);
    let mut events = Vec::new();
    for chain in model.page_names(tokens.clone(), String::new()) {
        let new = announced.add(model, &chain);
        for run in new.chunk_by(|page, next| page + 1 == *next).flat_map(|run| run.chunks(PAGES_PER_BATCH)) {
            let (start, end) = (run[0], run[0] + run.len());
            events.push(BlockEvent::BlockStored(StoredBlocks {
                block_hashes: hashes(&chain[start..end]),
                parent_block_hash: start.checked_sub(1).map(|parent| BlockHash(chain[parent])),
                token_ids: tokens[start * page_tokens..end * page_tokens].to_vec(),
                block_size: page_tokens as u32,
                medium: Some(MEDIUM.into()),
                lora_name: lora_name.clone(),
                extra_keys: Some(vec![keys.clone(); run.len()]),
                group_idx: Some(0),
                kv_cache_spec_kind: Some("full_attention".into()),
                ..StoredBlocks::default()
            }));
        }
    }
    events
}
