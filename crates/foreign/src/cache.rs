//! What the router believes one engine to have cached: what its events say, or failing that what it was last sent.

use std::collections::BTreeMap;
use std::convert::Infallible;

use baton_kv_events::{BlockEvent, EventSource, Followed, follow};
use baton_protocol::CacheChanges;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::blocks::BlockIndex;

#[derive(Default)]
pub struct CacheMirror {
    capacity: usize,
    /// Events are being followed, and none has been missed.
    is_exact: bool,
    pages: usize,
    /// Otherwise these are the pages of the latest prompts, by name and by last use.
    last_use: FxHashMap<u64, u64>,
    by_use: BTreeMap<u64, u64>,
    clock: u64,
    /// What the router has not been told yet: whether each of these pages is there now.
    pending: FxHashMap<u64, bool>,
    is_reset: bool,
    sequence: u64,
}

impl CacheMirror {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, is_reset: true, ..Self::default() }
    }

    pub fn is_exact(&self) -> bool {
        self.is_exact
    }

    pub fn pages(&self) -> usize {
        if self.is_exact { self.pages } else { self.last_use.len() }
    }

    pub fn take_changes(&mut self) -> Option<CacheChanges> {
        if self.pending.is_empty() && !self.is_reset {
            return None;
        }
        self.sequence += 1;
        let reset = std::mem::take(&mut self.is_reset);
        let mut changes = CacheChanges { sequence: self.sequence, reset, ..CacheChanges::default() };
        for (name, is_there) in std::mem::take(&mut self.pending) {
            if is_there { changes.added.push(name) } else { changes.removed.push(name) }
        }
        Some(changes)
    }

    /// Notes a prompt that the engine has computed. Its first pages count as the latest, so that they are kept longest.
    pub fn remember(&mut self, names: &[u64]) {
        if self.is_exact {
            return;
        }
        for &name in names.iter().rev() {
            self.clock += 1;
            self.by_use.insert(self.clock, name);
            if let Some(earlier) = self.last_use.insert(name, self.clock) {
                self.by_use.remove(&earlier);
            } else {
                self.pending.insert(name, true);
            }
        }
        while self.by_use.len() > self.capacity
            && let Some((_, name)) = self.by_use.pop_first()
        {
            self.last_use.remove(&name);
            self.pending.insert(name, false);
        }
    }

    /// The engine has flushed its cache. If events are followed, one of them says so.
    pub fn forget_history(&mut self) {
        if !self.is_exact {
            self.restart(false);
        }
    }

    fn restart(&mut self, is_exact: bool) {
        *self = Self { is_exact, sequence: self.sequence, ..Self::new(self.capacity) };
    }

    fn change(&mut self, names: Vec<u64>, is_there: bool) {
        self.pages = if is_there { self.pages + names.len() } else { self.pages.saturating_sub(names.len()) };
        self.pending.extend(names.into_iter().map(|name| (name, is_there)));
    }
}

/// Keeps `mirror` in step with the events, and calls `changed` after each batch. Names are hashed outside its lock.
pub async fn follow_events(
    source: &EventSource,
    mut blocks: BlockIndex,
    mirror: &Mutex<CacheMirror>,
    changed: impl Fn(),
) -> Infallible {
    let mut has_warned = false;
    follow(source, |followed| {
        let trouble = match followed {
            Followed::Connected => {
                has_warned = false;
                apply(&[BlockEvent::AllBlocksCleared], &mut blocks, mirror)
            }
            Followed::Batch(batch) => apply(&batch.events, &mut blocks, mirror),
            Followed::Lost(reason) | Followed::Disconnected(reason) => Some(reason),
        };
        if let Some(reason) = trouble {
            fall_back(&mut blocks, mirror);
            if !std::mem::replace(&mut has_warned, true) {
                let endpoint = &source.endpoint;
                tracing::warn!(%endpoint, "cannot follow these KV events, so routing goes by past prompts: {reason}");
            }
        }
        changed();
    })
    .await
}

/// Gives the reason if the mirror cannot stay exact.
fn apply(events: &[BlockEvent], blocks: &mut BlockIndex, mirror: &Mutex<CacheMirror>) -> Option<String> {
    for event in events {
        let is_exact = mirror.lock().is_exact;
        let (names, is_there) = match event {
            BlockEvent::AllBlocksCleared => {
                blocks.clear();
                mirror.lock().restart(true);
                continue;
            }
            BlockEvent::BlockStored(stored) if is_exact => match blocks.store(stored) {
                Ok(names) => (names, true),
                Err(reason) => return Some(reason.to_owned()),
            },
            BlockEvent::BlockRemoved(removed) if is_exact => (blocks.remove(removed), false),
            _ => continue,
        };
        mirror.lock().change(names, is_there);
    }
    None
}

/// What the events have shown so far becomes the start of the history.
fn fall_back(blocks: &mut BlockIndex, mirror: &Mutex<CacheMirror>) {
    let names = Vec::from_iter(blocks.names());
    blocks.clear();
    let mut mirror = mirror.lock();
    mirror.is_exact = false;
    mirror.remember(&names);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_drops_the_end_of_the_oldest_prompt_first() {
        let mut mirror = CacheMirror::new(4);
        mirror.remember(&[1, 2, 3]);
        assert_eq!(mirror.take_changes().map(|changes| (changes.reset, changes.added.len())), Some((true, 3)));
        mirror.remember(&[1, 7, 8]);
        let mut changes = mirror.take_changes().unwrap();
        changes.added.sort_unstable();
        assert_eq!(changes, CacheChanges { sequence: 2, reset: false, added: vec![7, 8], removed: vec![3] });
        assert_eq!(mirror.take_changes(), None);
    }
}
