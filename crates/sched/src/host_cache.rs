//! The host tier: cached pages that have left the pool, and the copies that take them there and back.
//!
//! A page is copied out shortly before the pool would evict it. A request whose pages are in the tier waits until they are
//! back in the pool's prefix cache, and then finds them like any others. Steps go on meanwhile.

use std::collections::BTreeMap;
use std::rc::Rc;

use baton_kv::{CacheGroups, Lease, NameChanges, PageCounts, PageId, PageName, PagePool};
use rustc_hash::FxHashMap;

use crate::action::{Outbox, WorkerAction};
use crate::ids::TransferId;

/// How far ahead of eviction pages are copied out. A request that takes under half as many does not wait for a copy.
const OFFLOAD_AHEAD_PAGES: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CopyDirection {
    Offload,
    Restore,
}

struct TierCopy {
    direction: CopyDirection,
    /// A flush empties this, so that the copy publishes nothing.
    keys: Vec<PageName>,
    sources: Lease,
    targets: Lease,
    /// A restore keeps the prefix's other pages in the pool meanwhile.
    kept: Option<Lease>,
}

/// How far the tier is with one request. It waits for at most one copy in each direction, so it cannot wait for ever.
#[derive(Default)]
pub struct HostWait {
    last: Option<(CopyDirection, TransferId)>,
    /// The tier keeps the request's own pages while others make room for them.
    _wanted: Option<Lease>,
}

pub struct HostCache {
    /// It has no pages on a worker without the tier.
    pages: Rc<PagePool>,
    copies: BTreeMap<TransferId, TierCopy>,
    /// The latest copy that no request asked for.
    ahead: Option<TransferId>,
    /// How many of the two tiers have each short name that routers know of.
    reported: FxHashMap<u64, u8>,
}

/// Gives the number by which the shell knows one of the tier's pages.
pub fn host_page(page: PageId, pool: &PagePool) -> PageId {
    PageId(pool.capacity() as u32 + page.0)
}

/// Holds those of the pages that `tier` has.
fn pin_present(keys: &[PageName], tier: &PagePool) -> Lease {
    tier.pin(&Vec::from_iter(keys.iter().copied().filter(|key| tier.contains(key))))
}

/// Copies.
impl HostCache {
    pub fn new(pages: Rc<PagePool>) -> Self {
        Self { pages, copies: BTreeMap::new(), ahead: None, reported: FxHashMap::default() }
    }

    fn is_absent(&self) -> bool {
        self.pages.capacity() == 0
    }

    pub fn is_copying(&self) -> bool {
        !self.copies.is_empty()
    }

    /// How many pages of the pool only copies hold. They will soon be let go.
    pub fn held_in_pool(&self) -> usize {
        let held = |copy: &TierCopy| match copy.direction {
            CopyDirection::Offload => copy.sources.unshared(),
            CopyDirection::Restore => copy.targets.len() + copy.kept.as_ref().map_or(0, Lease::unshared),
        };
        self.copies.values().map(held).sum()
    }

    pub fn is_pending(&self, wait: &HostWait) -> bool {
        wait.last.is_some_and(|(_, transfer)| self.copies.contains_key(&transfer))
    }

    fn has(&self, key: &PageName, pool: &PagePool) -> bool {
        pool.contains(key) || self.pages.contains(key)
    }

    /// The keys with which a sequence would resume from both tiers, if that is after more than `cached_tokens` tokens.
    pub fn longer_hit(
        &self,
        names: &[PageName],
        cached_tokens: usize,
        groups: CacheGroups,
        pool: &PagePool,
    ) -> Vec<PageName> {
        if self.is_absent() {
            return Vec::new();
        }
        let has = |place| self.has(&groups.key_at(names, place), pool);
        let point = groups.resume_point(0, groups.full_prefix(0, names.len(), has), has);
        if point * groups.page_tokens() > cached_tokens { groups.keys(&names[..point], 0) } else { Vec::new() }
    }

    /// Starts a request's next copy, and returns whether it must wait. The request wants the leading `keys` in the pool,
    /// and will take `fresh` pages, or as many as come back. `spare` pages are left for others.
    pub fn prepare(
        &mut self,
        wait: &mut HostWait,
        keys: &[PageName],
        [fresh, spare]: [usize; 2],
        pool: &PagePool,
        outbox: &mut Outbox,
    ) -> bool {
        let last = wait.last.map(|(direction, _)| direction);
        if self.is_absent() || last == Some(CopyDirection::Restore) || self.is_pending(wait) {
            return self.is_pending(wait);
        }
        let keys = &keys[..keys.iter().take_while(|key| self.has(key, pool)).count()];
        let absent = Vec::from_iter(keys.iter().copied().filter(|key| !pool.contains(key)));
        let (kept, sources) = (pin_present(keys, pool), self.pages.pin(&absent));
        let can_restore = !absent.is_empty() && pool.shortfall(absent.len() + spare) == 0;
        let taken = fresh.max(if can_restore { absent.len() } else { 0 });
        // Steps take pages while the next ones are being copied, and must find some that have been copied already.
        let margin = self.ahead_pages(pool).div_ceil(2);
        if last.is_none()
            && taken > 0
            && let Some(transfer) = self.offload(taken + margin, pool, outbox)
        {
            *wait = HostWait { last: Some((CopyDirection::Offload, transfer)), _wanted: Some(sources) };
            return true;
        }
        let Some(targets) = can_restore.then(|| pool.take(absent.len(), spare)).flatten() else { return false };
        let copy = TierCopy { direction: CopyDirection::Restore, keys: absent, sources, targets, kept: Some(kept) };
        *wait = HostWait { last: Some((CopyDirection::Restore, self.start(copy, pool, outbox))), _wanted: None };
        true
    }

    /// With more than half of the tier, the pages that are copied ahead would keep pushing each other out of it.
    fn ahead_pages(&self, pool: &PagePool) -> usize {
        OFFLOAD_AHEAD_PAGES.min(pool.capacity() / 4).min(self.pages.available() / 2)
    }

    /// Copies out the pages that are next to be evicted.
    pub fn offload_ahead(&mut self, pool: &PagePool, outbox: &mut Outbox) {
        if self.ahead.is_none_or(|transfer| !self.copies.contains_key(&transfer)) {
            self.ahead = self.offload(self.ahead_pages(pool), pool, outbox);
        }
    }

    /// Copies out what taking `count` pages would lose. If the tier is too small, it gets the most recently used.
    fn offload(&mut self, count: usize, pool: &PagePool, outbox: &mut Outbox) -> Option<TransferId> {
        let mut keys = pool.next_evictions(count);
        keys.retain(|key| !self.pages.contains(key));
        keys.reverse();
        keys.truncate(self.pages.available());
        let targets = self.pages.take(keys.len(), 0).filter(|_| !keys.is_empty())?;
        let copy = TierCopy { direction: CopyDirection::Offload, sources: pool.pin(&keys), keys, targets, kept: None };
        Some(self.start(copy, pool, outbox))
    }

    fn start(&mut self, copy: TierCopy, pool: &PagePool, outbox: &mut Outbox) -> TransferId {
        let pair = |(&from, &to): (&PageId, &PageId)| match copy.direction {
            CopyDirection::Offload => (from, host_page(to, pool)),
            CopyDirection::Restore => (host_page(from, pool), to),
        };
        let (transfer, pages) =
            (outbox.new_transfer(), copy.sources.pages().iter().zip(copy.targets.pages()).map(pair));
        outbox.push(WorkerAction::Copy { transfer, pages: pages.collect() });
        self.copies.insert(transfer, copy);
        transfer
    }

    /// A copy is over, and this many of its leading pages arrived.
    pub fn copied(&mut self, transfer: TransferId, arrived: usize, pool: &PagePool) {
        let Some(TierCopy { direction, keys, sources, mut targets, kept }) = self.copies.remove(&transfer) else {
            return;
        };
        let is_offload = direction == CopyDirection::Offload;
        let (from, to) = if is_offload { (pool, &*self.pages) } else { (&*self.pages, pool) };
        for (index, key) in keys.iter().enumerate().take(arrived) {
            targets.publish(index, key);
            if from.is_stored(key) {
                to.mark_stored(key);
            }
            pool.set_offloaded(key, is_offload);
        }
        // The first keys are let go last, and so stay longest: they are a prefix's start, or the most recently used.
        drop((sources, targets));
        drop(kept.map(|kept| kept.fork(0..kept.len())));
        // A page that is back needs no second copy, and one that could not be copied would only fail again.
        keys.iter().skip(if is_offload { arrived } else { 0 }).for_each(|key| from.forget(key));
    }

    /// These pages of the pool are in use again, so their copies would only take the place of others.
    pub fn used_again(&self, keys: &[PageName], pool: &PagePool) {
        for key in keys.iter().filter(|key| self.pages.contains(key)) {
            self.pages.forget(key);
            pool.set_offloaded(key, false);
        }
    }
}

/// The pool and the tier as one cache, which is how routers and metrics see them.
impl HostCache {
    pub fn flush(&mut self, pool: &PagePool) {
        pool.flush();
        self.pages.flush();
        self.copies.values_mut().for_each(|copy| copy.keys.clear());
    }

    pub fn counts(&self, pool: &PagePool) -> PageCounts {
        let (pool, host) = (pool.counts(), self.pages.counts());
        // Routers take pages in use for a load on the pool, so those that are held in the tier count as cached.
        let cached = pool.cached + host.cached + host.in_use;
        PageCounts { total: pool.total + host.total, free: pool.free + host.free, cached, ..pool }
    }

    /// How many of the tier's pages a copy, a request or a write to storage holds.
    pub fn held_in_tier(&self) -> usize {
        self.pages.counts().in_use
    }

    pub fn names(&self, pool: &PagePool) -> Vec<PageName> {
        let mut names = pool.names();
        names.extend(self.pages.names().into_iter().filter(|name| !pool.contains(name)));
        names
    }

    /// The names that came to the worker or left it since the last call. A move between the tiers is neither.
    pub fn take_changes(&mut self, pool: &PagePool) -> NameChanges {
        let mut changes = pool.take_changes();
        if self.is_absent() {
            return changes;
        }
        let NameChanges { added, removed } = self.pages.take_changes();
        changes.added.extend(added);
        changes.removed.extend(removed);
        changes.added.retain(|&name| *self.reported.entry(name).and_modify(|tiers| *tiers += 1).or_insert(1) == 1);
        changes.removed.retain(|name| match self.reported.get_mut(name) {
            Some(tiers @ 2..) => {
                *tiers -= 1;
                false
            }
            _ => self.reported.remove(name).is_some(),
        });
        changes
    }
}
