//! Which cached pages go to storage, and when. Only names wait here; a page is held just while it is written.
//!
//! A page that has moved on to the host tier is written from there.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use baton_kv::{CacheGroups, Lease, PageName, PagePool};
use rustc_hash::FxHashSet;

use crate::action::{Outbox, WorkerAction};
use crate::host_cache::host_page;
use crate::ids::TransferId;
use crate::limits::WritePolicy;
use crate::sequence::ChoiceSequence;

const BATCH_PAGES: usize = 64;
/// Answers are taken only between steps, so these must hold the pages of a GPU's largest step.
const BATCHES_IN_FLIGHT: usize = 16;
const TOUCH_PAGES: usize = 4096;
/// How far ahead of eviction [`WritePolicy::Eviction`] writes, in pages.
const EVICTION_WINDOW: usize = 256;

struct WrittenPage {
    name: PageName,
    lease: Lease,
    is_in_pool: bool,
}

struct WriteBatch {
    pages: Vec<WrittenPage>,
    /// It was cancelled to free its pages, so what it leaves unwritten is queued again.
    cancelled: bool,
}

pub struct Saves {
    policy: Option<WritePolicy>,
    host: Rc<PagePool>,
    /// The pages to write. There are at most as many as the pool and the host tier have.
    queue: VecDeque<PageName>,
    /// How many names have ever joined the end of the queue.
    enqueued: usize,
    writing: BTreeMap<TransferId, WriteBatch>,
    /// The pages to touch, under the same bound. Each has the value of `enqueued` when it came, and waits for those writes.
    touches: VecDeque<(usize, PageName)>,
    to_touch: FxHashSet<PageName>,
    touching: Option<TransferId>,
    /// A sequence is waiting for pages that writes hold, so no write starts.
    giving_way: bool,
    dropped: u64,
}

impl Saves {
    pub fn new(policy: Option<WritePolicy>, host: Rc<PagePool>) -> Self {
        Self {
            policy,
            host,
            queue: VecDeque::new(),
            enqueued: 0,
            writing: BTreeMap::new(),
            touches: VecDeque::new(),
            to_touch: FxHashSet::default(),
            touching: None,
            giving_way: false,
            dropped: 0,
        }
    }

    fn cache_pages(&self, pool: &PagePool) -> usize {
        pool.capacity() + self.host.capacity()
    }

    pub fn is_empty(&self) -> bool {
        self.writing.is_empty() && self.queue.is_empty() && self.touches.is_empty() && self.touching.is_none()
    }

    /// Pages that the policy meant to write, and that were evicted first or could not be written.
    pub fn dropped(&self, pool: &PagePool) -> u64 {
        let evicted = pool.evicted_unstored() + self.host.evicted_unstored();
        self.dropped + if self.policy == Some(WritePolicy::Eviction) { evicted } else { 0 }
    }

    fn enqueue(&mut self, names: &[PageName], pool: &PagePool) {
        for name in names.iter().filter(|name| pool.mark_stored(name) | self.host.mark_stored(name)) {
            self.queue.push_back(*name);
            self.enqueued += 1;
        }
        // The oldest are the likeliest to have been evicted already.
        self.dropped += self.queue.drain(..self.queue.len().saturating_sub(self.cache_pages(pool))).len() as u64;
    }

    pub fn published(&mut self, names: &[PageName], pool: &PagePool) {
        if self.policy == Some(WritePolicy::Through) {
            self.enqueue(names, pool);
        }
    }

    pub fn used_again(&mut self, names: &[PageName], pool: &PagePool) {
        if self.policy == Some(WritePolicy::Hot) {
            self.enqueue(names, pool);
        }
    }

    /// Storage does not see hits in the pool, so it would evict the hottest prefix first. A sequence's pages are
    /// touched from the last to the first, because an entry is of no use without those before it.
    pub fn finished(&mut self, sequence: &ChoiceSequence, groups: CacheGroups, pool: &PagePool) {
        let (Some(kv), Some(_)) = (&sequence.kv, self.policy) else { return };
        let keys = |pages: usize| groups.keys(&sequence.names[..pages.min(kv.published)], 0);
        let mut needed = keys(usize::MAX);
        // The answer's last snapshot was not written while a later one could replace it.
        self.published(&needed[needed.len().saturating_sub(groups.state_pages())..], pool);
        if !groups.is_all_full() {
            // The same prompt resumes from other pages than the next turn does.
            needed.extend(keys(sequence.prompt_tokens.saturating_sub(1) / groups.page_tokens()));
        }
        for name in needed.iter().rev() {
            if self.to_touch.insert(*name) {
                self.touches.push_back((self.enqueued, *name));
            }
        }
        for (_, name) in self.touches.drain(..self.touches.len().saturating_sub(self.cache_pages(pool))) {
            self.to_touch.remove(&name);
        }
    }

    /// The cache has been emptied, so the writes that have yet to start are no loss.
    pub fn forget(&mut self) {
        self.queue.clear();
    }

    pub fn stopping(&mut self, pool: &PagePool) {
        self.resume();
        if self.policy == Some(WritePolicy::Eviction) {
            self.enqueue(&[pool.names(), self.host.names()].concat(), pool);
        }
    }

    /// Cancels the writes if that would free `shortfall` pages, and returns whether so. No more start until
    /// [`resume`](Self::resume).
    pub fn give_way(&mut self, shortfall: usize, outbox: &mut Outbox) -> bool {
        let held = self.writing.values().flat_map(|batch| &batch.pages).filter(|page| page.is_in_pool);
        if held.map(|page| page.lease.unshared()).sum::<usize>() < shortfall {
            return false;
        }
        for (&transfer, batch) in self.writing.iter_mut().filter(|(_, batch)| !batch.cancelled) {
            batch.cancelled = true;
            outbox.push(WorkerAction::Cancel { transfer, reason: "its pages are needed".into() });
        }
        self.giving_way = true;
        true
    }

    pub fn resume(&mut self) {
        self.giving_way = false;
    }

    pub fn start_work(&mut self, pool: &PagePool, outbox: &mut Outbox) {
        if self.policy == Some(WritePolicy::Eviction) && self.queue.is_empty() {
            // Pages leave through the host tier, so the window reaches into the pool only if that is short or absent.
            let window = EVICTION_WINDOW.min(self.cache_pages(pool) / 2);
            let in_pool = pool.next_evictions(window.saturating_sub(self.host.capacity()));
            self.enqueue(&[self.host.next_evictions(window), in_pool].concat(), pool);
        }
        self.start_writes(pool, outbox);
        self.start_touch(outbox);
    }

    /// Writes hold at most a quarter of the pool.
    fn start_writes(&mut self, pool: &PagePool, outbox: &mut Outbox) {
        let batch_pages = BATCH_PAGES.min(pool.capacity().div_ceil(8));
        let batches = (pool.capacity() / 4 / batch_pages).clamp(2, BATCHES_IN_FLIGHT);
        while !self.giving_way && self.writing.len() < batches && !self.queue.is_empty() {
            let mut held = Vec::new();
            while held.len() < batch_pages
                && let Some(name) = self.queue.pop_front()
            {
                let is_in_pool = pool.contains(&name);
                match if is_in_pool { pool } else { &self.host }.pin(&[name]) {
                    lease if lease.is_empty() => self.dropped += 1,
                    lease => held.push(WrittenPage { name, lease, is_in_pool }),
                }
            }
            if !held.is_empty() {
                let transfer = outbox.new_transfer();
                let place = |WrittenPage { name, lease, is_in_pool }: &WrittenPage| {
                    (*name, if *is_in_pool { lease.pages()[0] } else { host_page(lease.pages()[0], pool) })
                };
                let pages = held.iter().map(place).collect();
                outbox.push(WorkerAction::Save { transfer, pages });
                self.writing.insert(transfer, WriteBatch { pages: held, cancelled: false });
            }
        }
    }

    fn start_touch(&mut self, outbox: &mut Outbox) {
        if self.touching.is_some() {
            return;
        }
        let started = self.enqueued - self.queue.len();
        let due = self.touches.iter().take(TOUCH_PAGES).take_while(|(after, _)| *after <= started).count();
        if due > 0 {
            let names: Vec<PageName> = self.touches.drain(..due).map(|(_, name)| name).collect();
            for name in &names {
                self.to_touch.remove(name);
            }
            let transfer = *self.touching.insert(outbox.new_transfer());
            outbox.push(WorkerAction::Touch { transfer, names });
        }
    }

    /// A write is over, and its pages are no longer read. Storage has the first `stored` of them.
    pub fn saved(&mut self, transfer: TransferId, stored: usize, pool: &PagePool, outbox: &mut Outbox) {
        let Some(WriteBatch { pages, cancelled }) = self.writing.remove(&transfer) else { return };
        for WrittenPage { name, .. } in pages.into_iter().skip(stored).rev() {
            // After a failure the page is tried again when it is next used, since a retry now would fail too.
            if cancelled { self.queue.push_front(name) } else { self.dropped += 1 }
        }
        self.start_work(pool, outbox);
    }

    /// A touch is over. Storage lacks `missing`, perhaps because it evicted them or started again empty.
    pub fn touched(&mut self, transfer: TransferId, mut missing: Vec<PageName>, pool: &PagePool, outbox: &mut Outbox) {
        self.touching.take_if(|touching| *touching == transfer);
        missing.retain(|name| pool.unmark_stored(name) | self.host.unmark_stored(name));
        self.enqueue(&missing, pool);
        self.start_work(pool, outbox);
    }
}
