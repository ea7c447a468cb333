//! Pages on their way in: from a room, a donor or storage.
//!
//! A transfer holds its own lease. If its job ends first, the pages are quarantined until the transfer's
//! answer comes, because only that answer shows that nothing more can land in them.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_kv::Lease;

use super::job::Stage;
use super::{Action, JobId, Offer, Outbox, Outcome, Route, Scheduler, Source, TransferId};

/// An exporter may queue for as long as the job may, and then has this long to compute and send.
/// A dead or frozen exporter is noticed far sooner, by its connection.
const ROOM_TIMEOUT: Duration = Duration::from_secs(3600);
/// A fetch from a donor is given up after this, plus a time for each page; the rest is computed.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT_PER_PAGE: Duration = Duration::from_millis(5);
/// How long steps wait for the fence of a preempted import. A frozen sender can hold a fence up for much longer.
const PREEMPTED_FENCE_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Room { tokens: usize },
    Donor,
    Storage,
}

enum State {
    Open {
        deadline: Duration,
    },
    /// Cancelled, but the job waits for the fence and then computes the pages itself.
    Cancelled,
    /// The job is gone.
    Quarantined,
}

struct Import {
    job: JobId,
    origin: Origin,
    first_page: usize,
    pages: Lease,
    state: State,
}

#[derive(Default)]
pub(super) struct Imports {
    transfers: BTreeMap<TransferId, Import>,
    /// An import that was preempted, and until when its pages are waited for.
    preempted: Option<(TransferId, Duration)>,
}

impl Imports {
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn awaits_room(&self, stage: Stage) -> bool {
        let Stage::Filling(transfer) = stage else { return false };
        self.transfers.get(&transfer).is_some_and(|import| matches!(import.origin, Origin::Room { .. }))
    }

    /// The transfer that is filling a job at this stage, unless it has been cancelled.
    pub fn open(&self, stage: Stage) -> Option<TransferId> {
        let Stage::Filling(transfer) = stage else { return None };
        matches!(self.transfers.get(&transfer)?.state, State::Open { .. }).then_some(transfer)
    }

    pub fn awaits_fence(&self) -> bool {
        self.preempted.is_some()
    }

    pub fn abandon(&mut self, transfer: TransferId, outbox: &mut Outbox) {
        let Some(import) = self.transfers.get_mut(&transfer) else { return };
        import.pages.quarantine();
        import.state = State::Quarantined;
        outbox.push(Action::Cancel { transfer, reason: "the job ended".into() });
    }

    fn deadlines(&self) -> impl Iterator<Item = (TransferId, Duration)> {
        self.transfers.iter().filter_map(|(&transfer, import)| match import.state {
            State::Open { deadline } => Some((transfer, deadline)),
            State::Cancelled | State::Quarantined => None,
        })
    }

    /// Gives the transfers that are overdue.
    pub fn expire(&mut self, now: Duration) -> Vec<TransferId> {
        self.preempted.take_if(|(_, until)| *until <= now);
        self.deadlines().filter(|&(_, deadline)| deadline <= now).map(|(transfer, _)| transfer).collect()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.deadlines().chain(self.preempted).map(|(_, deadline)| deadline).min()
    }
}

impl Scheduler {
    /// Asks the first source that could have the missing pages of a job just admitted.
    pub(super) fn fill(&mut self, id: JobId, now: Duration) {
        let origin = match self.jobs[&id].route {
            Route::Import(room) => Origin::Room { tokens: room.tokens },
            Route::Local | Route::Export(_) => Origin::Donor,
        };
        self.fill_from(id, Some(origin), now);
    }

    /// Asks `origin` if it could have anything, else the next source. With none left, the job runs.
    fn fill_from(&mut self, id: JobId, origin: Option<Origin>, now: Duration) {
        let page_tokens = self.limits.page_tokens;
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (Some(origin), Some((sequence, residence))) = (origin, job.residents().next()) else {
            job.stage = Stage::Running;
            job.ready_since = (!matches!(job.route, Route::Import(_))).then_some(now);
            return self.send_ready_pages(id, now);
        };
        let (first_page, reusable) = (residence.computed / page_tokens, job.reusable_pages(0));
        let (end, source) = match (origin, job.route) {
            (Origin::Room { tokens }, Route::Import(room)) => {
                (tokens.div_ceil(page_tokens), Source::Room(Offer { room, first_page }))
            }
            (Origin::Donor, _) => {
                let end = reusable.min(job.donor_tokens / page_tokens);
                if end <= first_page {
                    return self.fill_from(id, Some(Origin::Storage), now);
                }
                (end, Source::Donor { names: sequence.names[..end].to_vec(), first_page })
            }
            _ if self.limits.storage.is_some() && reusable > first_page => {
                (reusable, Source::Storage { names: sequence.names[first_page..reusable].to_vec() })
            }
            _ => return self.fill_from(id, None, now),
        };
        let pages = residence.lease.share(first_page..end);
        let deadline = match origin {
            Origin::Room { .. } => job.queue_deadline.max(now) + ROOM_TIMEOUT,
            // Storage keeps a deadline of its own, which the operator sets.
            Origin::Storage => now + ROOM_TIMEOUT,
            Origin::Donor => now + FETCH_TIMEOUT + FETCH_TIMEOUT_PER_PAGE * pages.len() as u32,
        };
        let transfer = self.outbox.new_transfer();
        job.stage = Stage::Filling(transfer);
        self.outbox.push(Action::Receive { transfer, job: id, pages: pages.pages().to_vec(), source });
        self.imports
            .transfers
            .insert(transfer, Import { job: id, origin, first_page, pages, state: State::Open { deadline } });
    }

    /// The room's exporter uses other arithmetic, so its pages must never be taken for this worker's own.
    pub fn mark_foreign(&mut self, transfer: TransferId) {
        let job = self.imports.transfers.get(&transfer).and_then(|import| self.jobs.get_mut(&import.job));
        if let Some(residence) = job.and_then(|job| job.sequences.first_mut()?.residence.as_mut()) {
            residence.foreign = true;
        }
    }

    /// The other side of an incoming transfer failed. This is no fence: the pages wait for [`received`](Self::received).
    pub fn fail_import(&mut self, transfer: TransferId, reason: String) {
        let Some(import) = self.imports.transfers.get_mut(&transfer) else { return };
        match (&import.state, import.origin) {
            (State::Open { .. }, Origin::Room { .. }) => {
                let job = import.job;
                self.end(job, Outcome::RoomFailed(reason));
            }
            (State::Open { .. }, Origin::Donor | Origin::Storage) => {
                import.state = State::Cancelled;
                self.outbox.push(Action::Cancel { transfer, reason });
            }
            (State::Cancelled | State::Quarantined, _) => {}
        }
    }

    /// Stops an import so that other sequences can have its pages. A room cannot be opened again, so its job goes
    /// back to the router with `outcome`. Any other job is left to be preempted like a running one.
    pub(super) fn preempt_import(&mut self, transfer: TransferId, outcome: Outcome, now: Duration) {
        let Some(&Import { job, origin, .. }) = self.imports.transfers.get(&transfer) else { return };
        self.imports.preempted = Some((transfer, now + PREEMPTED_FENCE_WAIT));
        if let Origin::Room { .. } = origin {
            self.counters.preemptions += 1;
            self.end(job, outcome);
        } else {
            self.fail_import(transfer, outcome.to_string());
        }
    }

    /// An incoming transfer is over and fenced. `result` counts the leading pages that arrived whole.
    pub fn received(&mut self, transfer: TransferId, result: Result<usize, String>, now: Duration) {
        self.imports.preempted.take_if(|(awaited, _)| *awaited == transfer);
        let Some(Import { job: id, origin, first_page, pages, .. }) = self.imports.transfers.remove(&transfer) else {
            return;
        };
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let count = result.as_ref().map_or(0, |&count| count.min(pages.len()));
        let page_tokens = self.limits.page_tokens;
        let gained = first_page * page_tokens..(first_page + count) * page_tokens;
        let (computed, next) = match (origin, result) {
            (Origin::Room { tokens }, Ok(_)) if count == pages.len() => (tokens, None),
            (Origin::Room { .. }, result) => {
                let reason = result.err().unwrap_or_else(|| format!("only {count} of {} pages came", pages.len()));
                return self.end(id, Outcome::RoomFailed(reason));
            }
            (Origin::Donor, _) => {
                self.counters.peer_hits += gained.len() as u64;
                (gained.end, Some(Origin::Storage))
            }
            (Origin::Storage, _) => {
                self.counters.storage_hits += gained.len() as u64;
                (gained.end, None)
            }
        };
        if let Origin::Room { .. } = origin {
            // Another worker computed them, but it is here that the tenants' prompts are let into the cluster.
            self.shares.charge(job.tenant, computed.saturating_sub(gained.start.max(job.sequences[0].paid)));
        }
        job.credit_cached(gained);
        if let Some(residence) = &mut job.sequences[0].residence {
            residence.skip_to(computed);
        }
        self.arrived.extend(&pages.pages()[..count]);
        if origin == Origin::Storage {
            self.cache_filled_pages(id, 0).iter().for_each(|name| _ = self.pool.mark_stored(name));
        } else {
            self.publish(id, 0);
        }
        self.fill_from(id, next, now);
    }
}
