//! Pages on their way in, from a room, a prefix source or storage.
//!
//! A transfer holds its own lease. If its job ends first, the pages are quarantined until the transfer's answer comes,
//! because only that answer shows that nothing more can land in them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use baton_kv::{Lease, PageId};
use baton_protocol::{Outcome, Route};

use crate::action::{Offer, Outbox, Wanted, WorkerAction};
use crate::ids::{TransferId, WorkerJobId};
use crate::input::Transferred;
use crate::job::{JobStage, JobState};
use crate::planted::WorkerBug;
use crate::timeouts;

/// Where pages come from. A job that is not an import tries its prefix source, then storage, and computes the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageOrigin {
    Room,
    PrefixSource,
    Storage,
}

pub struct Import {
    pub job: WorkerJobId,
    pub origin: PageOrigin,
    /// The positions whose KV it brings.
    tokens: Range<usize>,
    pages: Lease,
    is_foreign: bool,
    /// `None` once it has been cancelled, and only its fence is awaited.
    deadline: Option<Duration>,
}

/// What a finished import has put in its job's block table.
pub struct ArrivedPages<'a> {
    pub tokens: Range<usize>,
    pub pages: &'a [PageId],
}

impl Import {
    /// A room must bring all its pages. What another origin does not bring is computed.
    pub fn deliver(
        &self,
        job: &mut JobState,
        result: Result<Transferred, String>,
        page_tokens: usize,
    ) -> Result<ArrivedPages<'_>, Outcome> {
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
        let tokens = self.tokens.start..self.tokens.end.min(self.tokens.start + count * page_tokens);
        job.credit_cached(tokens.clone());
        // A room's bytes are its exporter's to report.
        if let (Some(prefill), PageOrigin::PrefixSource) = (&mut job.prefill, self.origin) {
            prefill.report.transfer_bytes += bytes;
        }
        if let Some(table) = &mut job.sequences[0].table {
            table.skip_to(tokens.end);
            table.is_foreign |= self.is_foreign && count > 0 && !WorkerBug::ForeignPagesCached.is_planted();
        }
        Ok(ArrivedPages { tokens, pages: &self.pages.pages()[..count] })
    }
}

pub struct Imports {
    transfers: BTreeMap<TransferId, Import>,
    /// An import that was preempted, and until when steps wait for its pages.
    preempted: Option<(TransferId, Duration)>,
    page_tokens: usize,
    has_storage: bool,
}

impl Imports {
    pub fn new(page_tokens: usize, has_storage: bool) -> Self {
        Self { transfers: BTreeMap::new(), preempted: None, page_tokens, has_storage }
    }

    /// Asks the next origin that could have some of a job's missing pages. With none left, the job runs.
    /// `tried` is the origin that has just answered, or `None` for a job that has just been admitted.
    pub fn fill(&mut self, job: &mut JobState, tried: Option<PageOrigin>, now: Duration, outbox: &mut Outbox) {
        let Some((sequence, table)) = job.residents().next() else { return job.begin_running(now) };
        let (first_page, reusable) = (table.computed / self.page_tokens, job.reusable_pages(0));
        let source = job.spec.assignment.prefix_source.as_ref();
        let source_pages = reusable.min(source.map_or(0, |source| source.tokens as usize) / self.page_tokens);
        let may_load = self.has_storage && reusable > first_page;

        let (origin, end, timeout, offer_to) = match (job.spec.route(), tried, source) {
            (Route::Import(room, peer), None, _) => {
                let timeout = job.queue_deadline.saturating_sub(now) + timeouts::ROOM;
                (PageOrigin::Room, room.tokens, timeout, Some((peer, Wanted::Room(*room))))
            }
            (_, None, Some(source)) if source_pages > first_page => {
                let timeout = timeouts::FETCH + timeouts::FETCH_PER_PAGE * (source_pages - first_page) as u32;
                let wanted = Wanted::Prefix(sequence.names[..source_pages].to_vec());
                (PageOrigin::PrefixSource, source_pages * self.page_tokens, timeout, Some((&source.peer, wanted)))
            }
            (_, None | Some(PageOrigin::PrefixSource), _) if may_load => {
                (PageOrigin::Storage, reusable * self.page_tokens, timeouts::STORAGE_LOAD, None)
            }
            _ => return job.begin_running(now),
        };
        let (transfer, lease) = (outbox.new_transfer(), table.lease.share(first_page..end.div_ceil(self.page_tokens)));
        let pages = lease.pages().to_vec();
        outbox.push(match offer_to {
            Some((peer, wanted)) => {
                WorkerAction::Receive { transfer, pages, peer: peer.clone(), offer: Offer { wanted, first_page } }
            }
            None => WorkerAction::Load {
                transfer,
                pages: sequence.names[first_page..].iter().copied().zip(pages).collect(),
            },
        });
        let (tokens, deadline) = (first_page * self.page_tokens..end, Some(now + timeout));
        self.transfers
            .insert(transfer, Import { job: job.id, origin, tokens, pages: lease, is_foreign: false, deadline });
        job.stage = JobStage::Filling(transfer);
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
