//! Pages on their way out: to a room's importer, or to a peer that asked for a prefix.
//!
//! A room opens when its job and its importer's offer have both come, in either order. A transfer holds
//! every page it was given until its answer comes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use baton_kv::{Lease, PageName};

use super::job::Stage;
use super::{Action, JobId, Offer, Outbox, Outcome, Room, RoomId, Route, Scheduler, TransferId};

/// How long an offer waits for its job. The router sends both at once.
const OFFER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a commit waits for its acknowledgement.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Closed rooms are remembered, so that a late message is refused at once rather than after `OFFER_TIMEOUT`.
const CLOSED_ROOMS_KEPT: usize = 1 << 16;

#[derive(Clone, Copy)]
enum RoomState {
    /// The job has come, and the offer has not.
    Expected(JobId),
    /// The offer has come, and the job has not.
    Offered(TransferId, Offer),
    Open(JobId, TransferId),
    Closed,
}

#[derive(Default)]
struct Export {
    /// `None` for a prefix that is lent.
    room: Option<RoomId>,
    /// The next page of the job's table to send.
    next_page: usize,
    sent: Vec<Lease>,
    deadline: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Exports {
    rooms: BTreeMap<RoomId, RoomState>,
    closed: VecDeque<RoomId>,
    transfers: BTreeMap<TransferId, Export>,
}

impl Exports {
    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn has_sent(&self, transfer: TransferId) -> bool {
        self.transfers.get(&transfer).is_some_and(|export| !export.sent.is_empty())
    }

    /// Closes the room of a job that ended, unless the room was never that job's.
    pub fn close(&mut self, room: RoomId, job: JobId, outcome: &Outcome, outbox: &mut Outbox) {
        match self.rooms.get(&room) {
            Some(&RoomState::Open(owner, transfer)) if owner == job => {
                self.cancel(transfer, format!("the export ended: {outcome}"), outbox);
            }
            Some(&RoomState::Expected(owner)) if owner == job => {}
            _ => return,
        }
        self.remember_closed(room);
    }

    fn remember_closed(&mut self, room: RoomId) {
        self.rooms.insert(room, RoomState::Closed);
        self.closed.push_back(room);
        if self.closed.len() > CLOSED_ROOMS_KEPT {
            self.closed.pop_front().map(|oldest| self.rooms.remove(&oldest));
        }
    }

    fn cancel(&mut self, transfer: TransferId, reason: String, outbox: &mut Outbox) {
        if let Some(export) = self.transfers.get_mut(&transfer) {
            export.deadline = None;
            outbox.push(Action::Cancel { transfer, reason });
        }
    }

    pub fn expire(&self, now: Duration) -> Vec<TransferId> {
        let overdue = self.transfers.iter().filter(|(_, export)| export.deadline.is_some_and(|at| at <= now));
        overdue.map(|(&transfer, _)| transfer).collect()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.transfers.values().filter_map(|export| export.deadline).min()
    }

    /// Closes the transfer's room if no job has taken it, and otherwise gives that job.
    fn release_room(&mut self, room: Option<RoomId>) -> Option<JobId> {
        match *self.rooms.get(&room?)? {
            RoomState::Open(job, _) => return Some(job),
            RoomState::Offered(..) => self.remember_closed(room?),
            RoomState::Expected(_) | RoomState::Closed => {}
        }
        None
    }
}

impl Scheduler {
    pub(super) fn expect_offer(&mut self, id: JobId, room: Room, now: Duration) {
        match self.exports.rooms.get(&room.id).copied() {
            None => _ = self.exports.rooms.insert(room.id, RoomState::Expected(id)),
            Some(RoomState::Offered(transfer, offer)) => self.open_room(id, transfer, offer, now),
            Some(_) => self.end(id, Outcome::RoomFailed("the room is closed or taken".into())),
        }
    }

    /// An importer offers its pages. Open the returned transfer to it before the next action, and answer
    /// with [`sent`](Self::sent).
    pub fn offer(&mut self, offer: Offer, now: Duration) -> Result<TransferId, &'static str> {
        let job = match self.exports.rooms.get(&offer.room.id) {
            None => None,
            Some(&RoomState::Expected(job)) => Some(job),
            Some(_) => return Err("the room is closed or taken"),
        };
        let transfer = self.outbox.new_transfer();
        let deadline = Some(now + OFFER_TIMEOUT);
        let export = Export { room: Some(offer.room.id), next_page: offer.first_page, sent: Vec::new(), deadline };
        self.exports.transfers.insert(transfer, export);
        match job {
            Some(job) => self.open_room(job, transfer, offer, now),
            None => _ = self.exports.rooms.insert(offer.room.id, RoomState::Offered(transfer, offer)),
        }
        Ok(transfer)
    }

    fn open_room(&mut self, id: JobId, transfer: TransferId, offer: Offer, now: Duration) {
        self.exports.rooms.insert(offer.room.id, RoomState::Open(id, transfer));
        let (Some(job), Some(export)) = (self.jobs.get_mut(&id), self.exports.transfers.get_mut(&transfer)) else {
            return;
        };
        export.deadline = None;
        job.export = Some(transfer);
        if job.route != Route::Export(offer.room) || offer.first_page > offer.room.tokens / self.limits.page_tokens {
            self.end(id, Outcome::RoomFailed("the offer does not match the room".into()));
        } else if offer.first_page * self.limits.page_tokens == offer.room.tokens && job.unread.is_empty() {
            // The importer has it all, so there is nothing to compute.
            job.credit_cached(0..offer.room.tokens);
            job.sequences.clear();
            self.active.insert(job.rank);
            self.commit(id, transfer, now);
        } else {
            self.queue.insert((job.tenant, job.rank));
        }
    }

    /// Sends the pages of an export that have become final, and commits after the last.
    pub(super) fn send_ready_pages(&mut self, id: JobId, now: Duration) {
        let Some(job) = self.jobs.get(&id).filter(|job| job.stage == Stage::Running) else { return };
        let (Some(transfer), Some((sequence, residence))) = (job.export, job.residents().next()) else { return };
        let Some(export) = self.exports.transfers.get_mut(&transfer) else { return };
        let complete = residence.computed == sequence.tokens.len();
        let ready = if complete { residence.lease.len() } else { residence.computed / self.limits.page_tokens };
        if ready > export.next_page {
            let pages = residence.lease.share(export.next_page..ready);
            self.outbox.push(Action::Send { transfer, pages: pages.pages().to_vec() });
            export.sent.push(pages);
            export.next_page = ready;
        }
        if complete {
            self.commit(id, transfer, now);
        }
    }

    fn commit(&mut self, id: JobId, transfer: TransferId, now: Duration) {
        if let (Some(job), Some(export)) = (self.jobs.get_mut(&id), self.exports.transfers.get_mut(&transfer)) {
            job.stage = Stage::Committed(now);
            export.deadline = Some(now + COMMIT_TIMEOUT);
            self.outbox.push(Action::Commit { transfer });
        }
    }

    /// Sends a peer as many pages from `first_page` on as are cached without a gap. Open the returned transfer
    /// to it before the next action, and answer with [`sent`](Self::sent).
    pub fn lend(&mut self, names: &[PageName], first_page: usize, now: Duration) -> TransferId {
        let transfer = self.outbox.new_transfer();
        let pages = self.pool.pin(names.get(first_page..).unwrap_or_default());
        if !pages.is_empty() {
            self.outbox.push(Action::Send { transfer, pages: pages.pages().to_vec() });
        }
        self.outbox.push(Action::Commit { transfer });
        let export = Export { sent: vec![pages], deadline: Some(now + COMMIT_TIMEOUT), ..Export::default() };
        self.exports.transfers.insert(transfer, export);
        transfer
    }

    /// The job whose room an outgoing transfer serves.
    pub fn exporter(&self, transfer: TransferId) -> Option<JobId> {
        match self.exports.rooms.get(&self.exports.transfers.get(&transfer)?.room?)? {
            RoomState::Open(job, _) => Some(*job),
            _ => None,
        }
    }

    /// The receiver of an outgoing transfer gave up. The pages are held until [`sent`](Self::sent).
    pub fn withdraw(&mut self, transfer: TransferId, reason: &str) {
        let Some(room) = self.exports.transfers.get(&transfer).map(|export| export.room) else { return };
        match self.exports.release_room(room) {
            Some(job) => self.end(job, Outcome::RoomFailed(reason.into())),
            None => self.exports.cancel(transfer, reason.into(), &mut self.outbox),
        }
    }

    /// An outgoing transfer is over, and its pages are no longer read.
    pub fn sent(&mut self, transfer: TransferId, result: Result<(), String>, now: Duration) {
        let Some(export) = self.exports.transfers.remove(&transfer) else { return };
        let Some(id) = self.exports.release_room(export.room) else { return };
        let Some(job) = self.jobs.get_mut(&id) else { return };
        match (result, job.stage, job.report.take()) {
            (Ok(()), Stage::Committed(at), Some(mut report)) => {
                (report.prefill, report.transfer) = (at.saturating_sub(job.since), now.saturating_sub(at));
                self.outbox.push(Action::Prefilled { job: id, report });
                self.end(id, Outcome::Done);
            }
            (result, ..) => {
                let reason = result.err().unwrap_or_else(|| "the transfer ended before its commit".into());
                self.end(id, Outcome::RoomFailed(reason));
            }
        }
    }
}
