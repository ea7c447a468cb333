//! Pages on their way in, from a room, a prefix source or storage.
//!
//! A transfer holds its own lease. If its job ends first, the pages are quarantined until the transfer's answer comes,
//! because only that answer shows that nothing more can land in them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use baton_kv::{CacheGroups, Lease, PagePlace, PagePool};
use baton_protocol::{Outcome, Route};

use crate::action::{Offer, Outbox, Wanted, WorkerAction};
use crate::ids::{TransferId, WorkerJobId};
use crate::input::Transferred;
use crate::job::{JobStage, JobState};
use crate::planted::WorkerBug;
use crate::recurrent::RecurrentState;
use crate::sequence_kv::{Reach, SequenceKv};
use crate::timeouts;

/// Where pages come from. A job that is not an import tries its prefix source, then storage, and computes the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageOrigin {
    Room,
    PrefixSource,
    /// With windows or a state, storage is first asked what it has, since that decides which pages are worth loading.
    StorageIndex,
    Storage,
}

/// An import brings, from `origin`, what a job lacks to resume after `end` tokens.
struct ImportTarget {
    origin: PageOrigin,
    end: usize,
    /// The sequence's own tables have a page for every position up to there, and all are to be filled.
    is_dense: bool,
}

pub struct Import {
    pub job: WorkerJobId,
    pub origin: PageOrigin,
    /// The positions whose KV it brings.
    tokens: Range<usize>,
    pages: Lease,
    /// The sequence as it will be if all the pages come. Without this, they land in the sequence's own tables.
    ahead: Option<SequenceKv>,
    /// It brings every page of every group, so whatever part of it arrives is of use.
    is_dense: bool,
    is_foreign: bool,
    /// `None` once it has been cancelled, and only its fence is awaited.
    deadline: Option<Duration>,
}

impl Import {
    /// Returns the positions that the job has gained. A room must bring all its pages. What another origin
    /// does not bring is computed.
    pub fn deliver(
        &mut self,
        job: &mut JobState,
        result: Result<Transferred, String>,
        groups: CacheGroups,
    ) -> Result<Range<usize>, Outcome> {
        let (offered, is_room) = (self.pages.len(), self.origin == PageOrigin::Room);
        let Transferred { pages: count, bytes } = match result {
            Err(_) if WorkerBug::FailedImportBelieved.is_planted() => Transferred { pages: offered, bytes: 0 },
            Err(reason) if is_room => return Err(Outcome::RoomFailed(reason)),
            Ok(Transferred { pages, .. }) if is_room && pages < offered => {
                return Err(Outcome::RoomFailed(format!("only {pages} of {offered} pages came")));
            }
            Ok(Transferred { pages, bytes }) => Transferred { pages: pages.min(offered), bytes },
            Err(_) => Transferred::default(),
        };
        let gained = match count {
            _ if count == offered => self.tokens.len(),
            _ if self.is_dense => count / groups.attention() * groups.page_tokens(),
            // Part of a window or of a snapshot is of no use.
            _ => 0,
        };
        let tokens = self.tokens.start..self.tokens.start + gained;
        job.credit_cached(tokens.clone());
        // A room's bytes are its exporter's to report.
        if let (Some(prefill), PageOrigin::PrefixSource) = (&mut job.prefill, self.origin) {
            prefill.report.transfer_bytes += bytes;
        }
        if let Some(kv) = job.sequences[0].kv.as_mut().filter(|_| gained > 0) {
            if let Some(ahead) = self.ahead.take() {
                *kv = ahead;
            }
            kv.skip_to(tokens.end);
            kv.is_foreign |= self.is_foreign && !WorkerBug::ForeignPagesCached.is_planted();
            if let Some(state) = &mut kv.state {
                state.hand_over_start(tokens.end / groups.page_tokens());
            }
        }
        Ok(tokens)
    }
}

pub struct Imports {
    transfers: BTreeMap<TransferId, Import>,
    /// An import that was preempted, and until when steps wait for its pages.
    preempted: Option<(TransferId, Duration)>,
    groups: CacheGroups,
    has_storage: bool,
}

impl Imports {
    pub fn new(groups: CacheGroups, has_storage: bool) -> Self {
        Self { transfers: BTreeMap::new(), preempted: None, groups, has_storage }
    }

    /// Asks the next origin that could have some of a job's missing pages. With none left, the job runs.
    /// `tried` is the origin that has just answered, or `None` for a job that has just been admitted.
    pub fn fill(
        &mut self,
        job: &mut JobState,
        tried: Option<PageOrigin>,
        pool: &PagePool,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        let origins: &[PageOrigin] = match (job.spec.route(), tried) {
            (Route::Import(..), None) => &[PageOrigin::Room],
            (_, None) => &[PageOrigin::PrefixSource, self.first_of_storage()],
            (_, Some(PageOrigin::PrefixSource)) => &[self.first_of_storage()],
            _ => &[],
        };
        let (reusable, source) = (job.reusable_pages(0), &job.spec.assignment.prefix_source);
        let source_pages = source.as_ref().map_or(0, |source| source.tokens as usize) / self.groups.page_tokens();
        for &origin in origins {
            let end = match (origin, job.spec.route()) {
                (PageOrigin::Room, Route::Import(room, _)) => self.groups.transferable(room.tokens),
                (PageOrigin::PrefixSource, _) => reusable.min(source_pages) * self.groups.page_tokens(),
                _ if self.has_storage => reusable * self.groups.page_tokens(),
                _ => continue,
            };
            let target = ImportTarget { origin, end, is_dense: self.groups.is_all_full() };
            if self.start(job, target, pool, now, outbox) {
                return;
            }
        }
        job.begin_running(now);
    }

    fn first_of_storage(&self) -> PageOrigin {
        if self.groups.is_all_full() { PageOrigin::Storage } else { PageOrigin::StorageIndex }
    }

    /// Starts a transfer. Returns false if the job lacks nothing, or if the pool has no pages for it.
    fn start(
        &mut self,
        job: &mut JobState,
        ImportTarget { origin, end, is_dense }: ImportTarget,
        pool: &PagePool,
        now: Duration,
        outbox: &mut Outbox,
    ) -> bool {
        let Some((sequence, kv)) = job.residents().next() else { return false };
        let (groups, names) = (self.groups, &sequence.names);
        let (first_page, end_page) = (kv.computed / groups.page_tokens(), end / groups.page_tokens());
        if origin != PageOrigin::Room && end <= kv.computed {
            return false;
        }
        // Unlike a room, a fetch may fail and leave the job to go on, so the old windows and state are kept meanwhile.
        let mut ahead = None;
        if matches!(origin, PageOrigin::PrefixSource | PageOrigin::Storage) && !is_dense {
            let fork = ahead.insert(kv.fork(usize::MAX));
            fork.prepare_import(end, pool);
            if !fork.grow(Reach::all(end_page), pool, 0) {
                return false;
            }
        }
        let places = match origin {
            PageOrigin::StorageIndex => Vec::new(),
            PageOrigin::Storage if is_dense => every_place(groups.attention(), first_page..end_page).collect(),
            _ => groups.missing(first_page, end),
        };
        let filled = ahead.as_ref().unwrap_or(kv);
        let lease = filled.pin(&places, filled.state.as_ref().and_then(RecurrentState::incoming), pool);
        let (transfer, pages, key) =
            (outbox.new_transfer(), lease.pages().to_vec(), |place| groups.key_at(names, place));

        let (action, timeout) = match (origin, job.spec.route(), &job.spec.assignment.prefix_source) {
            (PageOrigin::Room, Route::Import(room, peer), _) => {
                let offer = Offer { wanted: Wanted::Room(*room), first_page };
                let timeout = job.queue_deadline.saturating_sub(now) + timeouts::ROOM;
                (WorkerAction::Receive { transfer, pages, peer: peer.clone(), offer }, timeout)
            }
            (PageOrigin::PrefixSource, _, Some(source)) => {
                let offer = Offer { wanted: Wanted::Prefix(names[..end_page].to_vec()), first_page };
                let timeout = timeouts::FETCH + timeouts::FETCH_PER_PAGE * pages.len() as u32;
                (WorkerAction::Receive { transfer, pages, peer: source.peer.clone(), offer }, timeout)
            }
            (PageOrigin::StorageIndex, ..) => {
                let names = every_place(indexed_parts(groups), first_page..end_page).map(key).collect();
                (WorkerAction::Find { transfer, names, tokens: end - kv.computed }, timeouts::STORAGE_LOAD)
            }
            _ => {
                let pages = places.into_iter().map(key).zip(pages).collect();
                (WorkerAction::Load { transfer, pages, tokens: end - kv.computed }, timeouts::STORAGE_LOAD)
            }
        };
        outbox.push(action);
        let (tokens, deadline) = (first_page * groups.page_tokens()..end, Some(now + timeout));
        let import = Import { job: job.id, origin, tokens, pages: lease, ahead, is_dense, is_foreign: false, deadline };
        self.transfers.insert(transfer, import);
        job.stage = JobStage::Filling(transfer);
        true
    }

    /// Storage has said which keys of `search` it has, so the job loads as much as it can resume from, or else runs.
    pub fn load_found(
        &mut self,
        job: &mut JobState,
        search: &Import,
        found: &[bool],
        pool: &PagePool,
        now: Duration,
        outbox: &mut Outbox,
    ) {
        let (groups, parts) = (self.groups, indexed_parts(self.groups));
        let [from, most] = [search.tokens.start, search.tokens.end].map(|tokens| tokens / groups.page_tokens());
        let is_stored =
            |place: PagePlace| found.get((place.number - from) * parts + place.part.min(parts - 1)) == Some(&true);
        let prefix = groups.full_prefix(from, most, is_stored);
        if let Some(SequenceKv { state: Some(state), .. }) = &mut job.sequences[0].kv {
            state.note_branch(prefix);
        }
        let point = groups.resume_point(from, prefix, is_stored);
        let (end, is_cancelled) = (point * groups.page_tokens(), search.deadline.is_none());
        // A load may miss its deadline. The pages behind the windows make any part of it useful, which is worth up to
        // twice the bytes.
        let is_dense = !is_cancelled
            && groups.state_pages() == 0
            && (point - from) * parts <= 2 * groups.missing(from, end).len()
            && every_place(parts, from..point).all(is_stored)
            && job.sequences[0].kv.as_mut().is_some_and(|kv| kv.grow(Reach::all(point), pool, 0));
        if is_cancelled
            || !self.start(job, ImportTarget { origin: PageOrigin::Storage, end, is_dense }, pool, now, outbox)
        {
            job.begin_running(now);
        }
    }

    /// The sender has another arithmetic, so its pages must never be taken for this worker's own.
    pub fn mark_foreign(&mut self, transfer: TransferId) {
        if let Some(import) = self.transfers.get_mut(&transfer) {
            import.is_foreign = true;
        }
    }

    /// Gives up on a transfer. A room cannot be opened again, so its job is returned, and must be ended. Any other job
    /// waits for the fence and then goes on without the pages.
    #[must_use]
    pub fn fail(&mut self, transfer: TransferId, reason: &str, outbox: &mut Outbox) -> Option<WorkerJobId> {
        let import = self.transfers.get_mut(&transfer).filter(|import| import.deadline.is_some())?;
        if import.origin == PageOrigin::Room {
            return Some(import.job);
        }
        import.deadline = None;
        outbox.push(WorkerAction::Cancel { transfer, reason: reason.into() });
        None
    }

    /// Makes steps wait a little for the pages of a transfer that is about to be failed so that others can have them.
    pub fn await_fence(&mut self, transfer: TransferId, now: Duration) {
        self.preempted = Some((transfer, now + timeouts::PREEMPTED_FENCE));
    }

    /// Quarantines the pages of a transfer whose job has ended.
    pub fn abandon(&mut self, transfer: TransferId, outbox: &mut Outbox) {
        let Some(import) = self.transfers.get_mut(&transfer) else { return };
        import.pages.quarantine();
        import.ahead = None;
        import.deadline = None;
        outbox.push(WorkerAction::Cancel { transfer, reason: "the job ended".into() });
        if WorkerBug::NoQuarantine.is_planted() {
            self.take_fenced(transfer);
        }
    }

    /// Takes a transfer whose answer has come. Dropping it gives back its hold on the pages.
    pub fn take_fenced(&mut self, transfer: TransferId) -> Option<Import> {
        self.preempted.take_if(|(awaited, _)| *awaited == transfer);
        self.transfers.remove(&transfer)
    }

    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn awaits_fence(&self) -> bool {
        self.preempted.is_some()
    }

    fn filling(&self, job: &JobState) -> Option<(TransferId, &Import)> {
        let JobStage::Filling(transfer) = job.stage else { return None };
        Some((transfer, self.transfers.get(&transfer)?))
    }

    pub fn awaits_room(&self, job: &JobState) -> bool {
        self.filling(job).is_some_and(|(_, import)| import.origin == PageOrigin::Room)
    }

    /// The transfer that is filling a job's pages, unless it has been cancelled.
    pub fn open_transfer(&self, job: &JobState) -> Option<TransferId> {
        self.filling(job).filter(|(_, import)| import.deadline.is_some()).map(|(transfer, _)| transfer)
    }

    /// Gives the transfers that are overdue.
    pub fn expire(&mut self, now: Duration) -> Vec<TransferId> {
        self.preempted.take_if(|(_, until)| *until <= now);
        let overdue = self.transfers.iter().filter(|(_, import)| import.deadline.is_some_and(|at| at <= now));
        overdue.map(|(&transfer, _)| transfer).collect()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.transfers.values().filter_map(|import| import.deadline).chain(self.preempted.map(|(_, until)| until)).min()
    }
}

/// How many keys of each position storage is asked for. A snapshot's first page stands for all of them.
fn indexed_parts(groups: CacheGroups) -> usize {
    groups.attention() + groups.state_pages().min(1)
}

fn every_place(parts: usize, numbers: Range<usize>) -> impl Iterator<Item = PagePlace> {
    numbers.flat_map(move |number| (0..parts).map(move |part| PagePlace { part, number }))
}
