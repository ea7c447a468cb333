//! A sequence's pages in every cache group, and how far they are filled.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use baton_kv::{BlockTable, CacheGroups, Lease, PageId, PageName, PagePlace, PagePool};

use crate::planted::WorkerBug;
use crate::recurrent::RecurrentState;

/// The page numbers up to which a sequence's tables should reach.
#[derive(Clone, Copy)]
pub struct Reach {
    pub full: usize,
    pub window: usize,
}

impl Reach {
    pub fn all(pages: usize) -> Self {
        Self { full: pages, window: pages }
    }
}

/// Keeps the pages that a sequence lets go while a step is using them. A step thus holds a whole block table without any
/// work for each page.
#[derive(Default)]
pub struct StepHold(RefCell<Vec<Lease>>);

/// The pages of one attention group.
struct GroupTable {
    /// The number of the lease's first page.
    first: usize,
    lease: Lease,
    /// What steps are given, until the pages change.
    for_steps: Option<BlockTable>,
}

impl GroupTable {
    fn end(&self) -> usize {
        self.first + self.lease.len()
    }

    fn pin(&self, number: usize) -> Lease {
        self.lease.share(number - self.first..number - self.first + 1)
    }

    fn change(&mut self) -> &mut Lease {
        self.for_steps = None;
        &mut self.lease
    }
}

pub struct SequenceKv {
    groups: CacheGroups,
    tables: Vec<GroupTable>,
    /// `None` for a model without recurrent layers.
    pub state: Option<RecurrentState>,
    /// Tokens whose KV is in place.
    pub computed: usize,
    /// Tokens whose KV is in place or in a step in flight.
    pub scheduled: usize,
    /// Leading pages that have been offered to the prefix cache.
    pub published: usize,
    /// It has pages from another arithmetic or other weights, so neither they nor the pages after them may get names.
    pub is_foreign: bool,
    /// The shared prompt's partial page in each group, which the sequence's first step copies into its own.
    copy_from: Vec<Lease>,
    /// Steps end in order, so the latest to use the sequence outlasts the others.
    last_step: Weak<StepHold>,
}

/// Getting pages.
impl SequenceKv {
    /// Makes a sequence with no pages. An export gives the number of full pages that it hands over.
    pub fn new(groups: CacheGroups, pool: &PagePool, handoff_pages: Option<usize>) -> Self {
        let table = |_| GroupTable { first: 0, lease: pool.empty_table(), for_steps: None };
        Self {
            groups,
            tables: (0..groups.attention()).map(table).collect(),
            state: (groups.state_pages() > 0).then(|| RecurrentState::new(groups, pool, handoff_pages)),
            computed: 0,
            scheduled: 0,
            published: 0,
            is_foreign: false,
            copy_from: Vec::new(),
            last_step: Weak::new(),
        }
    }

    /// A second holder of the pages before number `end`.
    pub fn fork(&self, end: usize) -> Self {
        let fork = |table: &GroupTable| {
            let lease = table.lease.fork(0..end.min(table.end()) - table.first);
            GroupTable { first: table.first, lease, for_steps: None }
        };
        let (tables, state) = (self.tables.iter().map(fork).collect(), self.state.as_ref().map(RecurrentState::fork));
        Self { tables, state, copy_from: Vec::new(), last_step: Weak::new(), ..*self }
    }

    /// The KV of the first `tokens` tokens, for other choices to start from. Gives `None` if a window or a state has moved
    /// past them.
    pub fn share_prefix(&self, tokens: usize) -> Option<Self> {
        let (number, end) = (tokens / self.groups.page_tokens(), tokens.div_ceil(self.groups.page_tokens()));
        let has_window = |group: usize| self.tables[group].first <= self.groups.first_needed(group, number);
        (self.state.is_none() && self.groups.windows().all(has_window)).then(|| {
            let mut shared = self.fork(end);
            (shared.computed, shared.scheduled, shared.published) = (tokens, tokens, number);
            shared.release_windows();
            shared
        })
    }

    /// Starts a choice from a [shared prefix](Self::share_prefix). It shares the full pages, and copies a partial one.
    pub fn start_choice(&self) -> Self {
        let full = self.computed / self.groups.page_tokens();
        let mut choice = self.fork(full);
        choice.copy_from = self.tables.iter().filter(|table| full < table.end()).map(|table| table.pin(full)).collect();
        choice
    }

    pub fn pages(&self) -> impl Iterator<Item = PageId> {
        let leases =
            self.tables.iter().map(|table| &table.lease).chain(self.state.iter().flat_map(RecurrentState::leases));
        leases.flat_map(Lease::pages).copied()
    }

    /// The page number up to which every table reaches.
    pub fn end(&self) -> usize {
        self.tables.iter().map(GroupTable::end).min().unwrap_or(0)
    }

    fn wanted_end(&self, group: usize, reach: Reach) -> usize {
        if self.groups.windows().contains(&group) { reach.window } else { reach.full }
    }

    pub fn missing_pages(&self, reach: Reach) -> usize {
        let missing = |(group, table): (usize, &GroupTable)| self.wanted_end(group, reach).saturating_sub(table.end());
        let tables: usize = self.tables.iter().enumerate().map(missing).sum();
        tables + self.state.as_ref().map_or(0, RecurrentState::missing_pages)
    }

    /// Takes the missing pages, if there are none or `spare` more would still be available. Otherwise it changes nothing and
    /// returns false.
    #[must_use]
    pub fn grow(&mut self, reach: Reach, pool: &PagePool, spare: usize) -> bool {
        let missing = self.missing_pages(reach);
        if missing == 0 || pool.shortfall(missing + spare) > 0 {
            return missing == 0;
        }
        for group in 0..self.tables.len() {
            let (end, table) = (self.wanted_end(group, reach), &mut self.tables[group]);
            if end > table.end() {
                let pages = end - table.first;
                let _ = pool.grow(table.change(), pages, 0);
            }
        }
        if let Some(state) = &mut self.state {
            state.grow(pool);
        }
        true
    }

    /// Lengthens the windows' tables towards page number `end`, as far as the pool allows.
    pub fn top_up_windows(&mut self, end: usize, pool: &PagePool) {
        let window = end.min(self.end() + pool.available() / self.groups.windows().len().max(1));
        let _ = self.grow(Reach { full: 0, window }, pool, 0);
    }
}

/// Skipping ahead, over pages that come from the prefix cache or from a transfer.
impl SequenceKv {
    /// Takes the KV of `tokens` as in place, with no step in flight.
    pub fn skip_to(&mut self, tokens: usize) {
        (self.computed, self.scheduled) = (tokens, tokens);
    }

    /// Skips to the last of the pages called `names` at which every group can resume from the prefix cache.
    pub fn adopt_cached(&mut self, names: &[PageName], pool: &PagePool) {
        let (groups, from) = (self.groups, self.computed / self.groups.page_tokens());
        let is_cached = |place: PagePlace| pool.contains(&groups.key_at(names, place));
        let prefix = groups.full_prefix(from, names.len(), is_cached);
        let point = if WorkerBug::HitOnAttentionAlone.is_planted() && groups.windows().is_empty() {
            prefix
        } else {
            groups.resume_point(from, prefix, is_cached)
        };
        if let Some(state) = &mut self.state {
            state.note_branch(prefix);
        }
        if point <= from {
            return;
        }
        self.release_before(point);
        let mut snapshot = pool.empty_table();
        for place in groups.missing(from, point * groups.page_tokens()) {
            let key = groups.key_at(names, place);
            match self.tables.get_mut(place.part) {
                Some(table) if place.number < table.end() => {
                    let index = place.number - table.first;
                    table.change().adopt(index, &key);
                }
                Some(table) => table.change().join(pool.pin(&[key])),
                None => snapshot.join(pool.pin(&[key])),
            }
        }
        if let Some(state) = &mut self.state {
            state.resume_from(snapshot, point);
        }
        self.skip_to(point * groups.page_tokens());
        self.published = point;
    }

    /// Prepares for a transfer to bring what it lacks to resume after `tokens`. It must be grown afterwards, and cannot
    /// go on from where it was.
    pub fn prepare_import(&mut self, tokens: usize, pool: &PagePool) {
        if tokens > self.computed {
            let pages = tokens / self.groups.page_tokens();
            self.release_before(pages);
            if let Some(state) = &mut self.state {
                state.resume_from(pool.empty_table(), pages);
            }
        }
    }

    /// Holds some of its pages for a transfer. `snapshot` has those that belong to no table.
    pub fn pin(&self, places: &[PagePlace], snapshot: Option<&Lease>, pool: &PagePool) -> Lease {
        let mut pinned = pool.pin(&[]);
        for place in places {
            match (place.part.checked_sub(self.tables.len()), snapshot) {
                (None, _) => pinned.join(self.tables[place.part].pin(place.number)),
                (Some(index), Some(snapshot)) => pinned.join(snapshot.share(index..index + 1)),
                (Some(_), None) => unreachable!("a transfer of a state has its snapshot"),
            }
        }
        pinned
    }
}

/// Steps.
impl SequenceKv {
    /// Gives a step the block tables, and what it must keep until it ends.
    pub fn enter_step(&mut self) -> (Vec<BlockTable>, Rc<StepHold>) {
        let share = |table: &mut GroupTable| {
            let new = || BlockTable { first: table.first, pages: table.lease.pages().into() };
            table.for_steps.get_or_insert_with(new).clone()
        };
        let hold = Rc::default();
        self.last_step = Rc::downgrade(&hold);
        (self.tables.iter_mut().map(share).collect(), hold)
    }

    /// Gives the copies that its first step makes. It must have [entered](Self::enter_step) that step.
    pub fn take_copies(&mut self, copies: &mut Vec<(PageId, PageId)>) {
        let number = self.computed / self.groups.page_tokens();
        for (source, table) in std::mem::take(&mut self.copy_from).into_iter().zip(&self.tables) {
            copies.push((source.pages()[0], table.lease.pages()[number - table.first]));
            self.retire(source);
        }
    }

    /// Lets pages go, once no step uses them.
    pub fn retire(&self, lease: Lease) {
        if let Some(step) = self.last_step.upgrade().filter(|_| !WorkerBug::StepHoldsNothing.is_planted()) {
            step.0.borrow_mut().push(lease);
        }
    }

    /// Enters the newly filled pages in the prefix cache, and gives the keys that are new to it.
    pub fn publish(&mut self, names: &[PageName]) -> Vec<PageName> {
        let (full, mut fresh) = (self.computed / self.groups.page_tokens(), Vec::new());
        if self.is_foreign {
            return fresh;
        }
        for number in std::mem::replace(&mut self.published, full)..full {
            for part in 0..self.tables.len() {
                let (key, table) = (self.groups.key_at(names, PagePlace { part, number }), &mut self.tables[part]);
                let Some(index) = number.checked_sub(table.first) else { continue };
                let own = table.pin(number);
                if table.lease.publish(index, &key) {
                    fresh.push(key);
                } else {
                    // The table has moved to an equal page, but a step in flight still reads this one.
                    table.change();
                    self.retire(own);
                }
            }
        }
        fresh
    }

    /// Lets go of the pages that have left the windows. They must have been published, and stay cached.
    pub fn release_windows(&mut self) {
        self.release_before(self.computed / self.groups.page_tokens());
    }

    fn release_before(&mut self, number: usize) {
        for group in self.groups.windows() {
            let (first, table) = (self.groups.first_needed(group, number), &mut self.tables[group]);
            if first > table.first {
                let count = (first - table.first).min(table.lease.len());
                table.first = first;
                let left = table.change().take_front(count);
                self.retire(left);
            }
        }
    }
}

impl Drop for SequenceKv {
    fn drop(&mut self) {
        // The full groups go last, and so stay cached longest.
        for table in std::mem::take(&mut self.tables).into_iter().rev() {
            self.retire(table.lease);
        }
        for lease in self.state.iter().flat_map(RecurrentState::leases) {
            self.retire(lease.share(0..lease.len()));
        }
    }
}
