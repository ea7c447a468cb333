//! The pages that a router has announced in KV events, and which of them no worker holds any longer.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;

use super::cache_feed::FeedMessage;
use super::model::ServedModel;
use super::worker_set::WorkerSet;

/// The set's lock is given back after this many names.
const NAMES_PER_LOCK: usize = 1024;

/// It never has more names than the workers' caches do.
#[derive(Default)]
pub struct AnnouncedPages {
    sets: Vec<AnnouncedOfSet>,
}

struct AnnouncedOfSet {
    set: Arc<WorkerSet>,
    feed: Receiver<FeedMessage>,
    names: FxHashSet<u64>,
}

impl AnnouncedPages {
    pub fn is_empty(&self) -> bool {
        self.sets.iter().all(|of_set| of_set.names.is_empty())
    }

    /// Adds the leading pages of `chain` that some worker holds, and gives the places of those that are new.
    pub fn add(&mut self, model: &ServedModel, chain: &[u64]) -> Vec<usize> {
        let place = self.sets.iter().position(|of_set| Arc::ptr_eq(&of_set.set, &model.set)).unwrap_or_else(|| {
            let (set, (feed, _)) = (model.set.clone(), model.set.subscribe_to_cache());
            self.sets.push(AnnouncedOfSet { set, feed, names: FxHashSet::default() });
            self.sets.len() - 1
        });
        let AnnouncedOfSet { set, names, .. } = &mut self.sets[place];
        let held = are_held(set, chain).take_while(|&is_held| is_held).count();
        (0..held).filter(|&page| names.insert(chain[page])).collect()
    }

    pub fn take_removed(&mut self) -> Vec<u64> {
        let removed = self.sets.iter_mut().flat_map(AnnouncedOfSet::take_removed).collect();
        self.sets.retain(|of_set| !of_set.names.is_empty());
        removed
    }
}

impl AnnouncedOfSet {
    fn take_removed(&mut self) -> Vec<u64> {
        let (mut doubted, mut doubts_all) = (Vec::new(), false);
        loop {
            match self.feed.try_recv() {
                Ok(FeedMessage { changes, .. }) => {
                    doubted.extend(changes.removed.iter().copied().filter(|name| self.names.contains(name)));
                    doubts_all |= changes.reset;
                }
                Err(TryRecvError::Lagged(_)) => doubts_all = true,
                Err(_) => break,
            }
        }
        if doubts_all {
            doubted = self.names.iter().copied().collect();
        }
        let gone = doubted.iter().zip(are_held(&self.set, &doubted)).filter(|(_, is_held)| !is_held);
        gone.map(|(&name, _)| name).filter(|name| self.names.remove(name)).collect()
    }
}

fn are_held(set: &WorkerSet, names: &[u64]) -> impl Iterator<Item = bool> {
    names.chunks(NAMES_PER_LOCK).flat_map(move |names| {
        set.read(|dispatcher| {
            let workers = dispatcher.fleet().workers();
            Vec::from_iter(names.iter().map(|&name| workers.iter().any(|worker| worker.cache().contains(name))))
        })
    })
}
