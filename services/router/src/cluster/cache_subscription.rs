//! One subscriber's view of a worker set's caches: a snapshot of each worker, the changes after it, and any gaps.
//!
//! Snapshots are taken one at a time, and only when no change waits, so a subscriber holds one worker's names at most.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_routing::WorkerId;
use rustc_hash::FxHashMap;
use tokio::sync::broadcast;

use super::cache_feed::{FeedMessage, PageChanges};
use super::worker_set::WorkerSet;
use super::worker_sets::WorkerSets;

#[derive(Debug, PartialEq, Eq)]
pub enum CacheEvent {
    Pages(PageChanges),
    /// Every worker's snapshot has been given.
    Synced,
    /// Changes were dropped, so all that was known is void. New snapshots follow.
    Gap,
}

pub struct CacheSubscription {
    sets: Arc<WorkerSets>,
    set: Arc<WorkerSet>,
    feed: broadcast::Receiver<FeedMessage>,
    /// The workers whose snapshots are still to be taken. It is `None` once `Synced` has been given.
    unseen: Option<Vec<WorkerId>>,
    /// A worker's messages before this position are in its snapshot. One that joined later starts with its own.
    snapshot_positions: FxHashMap<WorkerId, u64>,
    snapshot: VecDeque<PageChanges>,
}

impl CacheSubscription {
    pub(super) fn new(sets: Arc<WorkerSets>, set: Arc<WorkerSet>) -> Self {
        let (feed, workers) = set.subscribe_to_cache();
        let snapshot_positions = workers.iter().map(|&worker| (worker, u64::MAX)).collect();
        Self { sets, set, feed, unseen: Some(workers), snapshot_positions, snapshot: VecDeque::new() }
    }

    /// Tells whether workers that cannot pair with these now serve the model.
    pub fn is_superseded(&self) -> bool {
        self.sets.serving().iter().any(|set| set.name == self.set.name && !Arc::ptr_eq(set, &self.set))
    }

    /// The most memory that the snapshot of one of the present workers takes.
    pub fn snapshot_bytes(&self) -> usize {
        let pages = self.set.read(|dispatcher| dispatcher.fleet().workers().iter().map(|it| it.cache().pages()).max());
        // The names are copied once more when they are cut into messages.
        2 * size_of::<u64>() * pages.unwrap_or(0)
    }

    /// Dropping the future loses no event.
    pub async fn next_event(&mut self) -> CacheEvent {
        loop {
            if let Some(changes) = self.snapshot.pop_front() {
                return CacheEvent::Pages(changes);
            }
            if self.feed.is_empty()
                && let Some(unseen) = &mut self.unseen
            {
                let Some(worker) = unseen.pop() else {
                    self.unseen = None;
                    return CacheEvent::Synced;
                };
                if let Some((position, snapshot)) = self.set.cache_snapshot(worker) {
                    self.snapshot_positions.insert(worker, position);
                    self.snapshot = snapshot.into();
                }
                continue;
            }
            // The set keeps the feed open, so the only error is that of having fallen behind.
            let Ok(message) = self.feed.recv().await else {
                *self = Self::new(self.sets.clone(), self.set.clone());
                return CacheEvent::Gap;
            };
            if self.snapshot_positions.get(&message.worker).is_none_or(|&position| message.position >= position) {
                return CacheEvent::Pages(Arc::unwrap_or_clone(message.changes));
            }
        }
    }
}
