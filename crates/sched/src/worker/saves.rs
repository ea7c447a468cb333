//! Which cached pages go to storage, and when. Only names wait here; a page is held just while it is written.

use std::collections::{BTreeMap, VecDeque};

use baton_kv::{Lease, PageName, Pool};

use super::{Action, Outbox, Scheduler, TransferId, WritePolicy};

const BATCH_PAGES: usize = 64;
const BATCHES_IN_FLIGHT: usize = 2;
/// How far ahead of eviction [`WritePolicy::Eviction`] writes, in pages.
const EVICTION_WINDOW: usize = 256;

pub(super) struct Saves {
    policy: Option<WritePolicy>,
    /// At most as many as the pool has pages.
    queue: VecDeque<PageName>,
    writing: BTreeMap<TransferId, Vec<Lease>>,
}

impl Saves {
    pub fn new(policy: Option<WritePolicy>) -> Self {
        Self { policy, queue: VecDeque::new(), writing: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.writing.is_empty() && self.queue.is_empty()
    }

    fn enqueue(&mut self, when: WritePolicy, names: &[PageName], pool: &Pool) {
        if self.policy == Some(when) {
            self.queue.extend(names);
            // The oldest are the likeliest to have been evicted already.
            self.queue.drain(..self.queue.len().saturating_sub(pool.census().total));
        }
    }

    pub fn published(&mut self, name: PageName, pool: &Pool) {
        self.enqueue(WritePolicy::Through, &[name], pool);
    }

    pub fn used_again(&mut self, names: &[PageName], pool: &Pool) {
        self.enqueue(WritePolicy::Hot, names, pool);
    }

    pub fn stopping(&mut self, pool: &Pool) {
        self.enqueue(WritePolicy::Eviction, &pool.names(), pool);
    }

    /// Starts writes, holding at most an eighth of the pool with each.
    pub fn pump(&mut self, pool: &Pool, outbox: &mut Outbox) {
        if self.policy == Some(WritePolicy::Eviction) && self.queue.is_empty() {
            self.queue.extend(pool.next_evictions(EVICTION_WINDOW.min(pool.capacity() / 2)));
        }
        let batch_pages = BATCH_PAGES.min(pool.capacity().div_ceil(8));
        while self.writing.len() < BATCHES_IN_FLIGHT && !self.queue.is_empty() {
            let unsaved = std::iter::from_fn(|| self.queue.pop_front()).filter(|name| pool.mark_stored(name));
            let held: Vec<(PageName, Lease)> =
                unsaved.take(batch_pages).map(|name| (name, pool.pin(&[name]))).collect();
            if !held.is_empty() {
                let transfer = outbox.new_transfer();
                let pages = held.iter().map(|(name, lease)| (*name, lease.pages()[0])).collect();
                outbox.push(Action::Save { transfer, pages });
                self.writing.insert(transfer, held.into_iter().map(|(_, lease)| lease).collect());
            }
        }
    }
}

impl Scheduler {
    /// A write is over, for better or worse, and its pages are no longer read.
    pub fn saved(&mut self, transfer: TransferId) {
        self.saves.writing.remove(&transfer);
        self.saves.pump(&self.pool, &mut self.outbox);
    }
}
