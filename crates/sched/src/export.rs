//! Pages on their way out, to a room's importer or to a peer that asked for a prefix.
//!
//! A room opens when its job and its importer's offer have both come, in either order. A transfer holds every page that
//! it was given until its answer comes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use baton_kv::{CacheGroups, Lease, PageName, PagePlace, PagePool};
use baton_protocol::{Outcome, Room, RoomId};

use crate::action::{Outbox, WorkerAction};
use crate::host_cache::{HostCache, HostWait};
use crate::ids::{TransferId, WorkerJobId};
use crate::job::{JobStage, JobState};
use crate::recurrent::RecurrentState;
use crate::timeouts;

/// Closed rooms are remembered, so that a late message is refused at once and does not wait for its timeout.
const CLOSED_ROOMS_KEPT: usize = 1 << 16;
const ROOM_IS_TAKEN: &str = "the room is closed or taken";

#[derive(Clone, Copy)]
enum RoomState {
    /// The job has come, and the offer has not.
    Expected(WorkerJobId),
    /// The offer has come, and the job has not.
    Offered(RoomOffer),
    Open(WorkerJobId, TransferId),
    Closed,
}

/// An importer's offer, and the transfer that answers it.
#[derive(Clone, Copy)]
pub struct RoomOffer {
    pub transfer: TransferId,
    pub room: Room,
    pub first_page: usize,
}

struct Export {
    /// `None` for a prefix that a peer asked for.
    room: Option<RoomId>,
    /// The importer has the pages before this one.
    first_page: usize,
    /// The pages to send, which are listed once the job runs, and how many of them have been.
    places: Option<Vec<PagePlace>>,
    next: usize,
    sent: Vec<Lease>,
    /// The keys of a prefix that has not been sent yet, because some of it is on its way from the host tier.
    awaited: Option<(Vec<PageName>, HostWait)>,
    deadline: Option<Duration>,
}

impl Export {
    fn new(room: Option<RoomId>, first_page: usize, deadline: Duration) -> Self {
        Self { room, first_page, places: None, next: 0, sent: Vec::new(), awaited: None, deadline: Some(deadline) }
    }
}

pub struct Exports {
    rooms: BTreeMap<RoomId, RoomState>,
    closed: VecDeque<RoomId>,
    transfers: BTreeMap<TransferId, Export>,
    groups: CacheGroups,
}

impl Exports {
    pub fn new(groups: CacheGroups) -> Self {
        Self { rooms: BTreeMap::new(), closed: VecDeque::new(), transfers: BTreeMap::new(), groups }
    }

    /// Puts a job in its room, and gives the offer if that has come first.
    pub fn enter_job(&mut self, job: WorkerJobId, room: RoomId) -> Result<Option<RoomOffer>, &'static str> {
        match self.rooms.get(&room).copied() {
            None => {
                self.rooms.insert(room, RoomState::Expected(job));
                Ok(None)
            }
            Some(RoomState::Offered(offer)) => {
                self.open(job, offer);
                Ok(Some(offer))
            }
            Some(_) => Err(ROOM_IS_TAKEN),
        }
    }

    /// Puts an offer in its room, and gives the job if that has come first.
    pub fn enter_offer(&mut self, offer: RoomOffer, now: Duration) -> Result<Option<WorkerJobId>, &'static str> {
        let job = match self.rooms.get(&offer.room.id) {
            None => None,
            Some(&RoomState::Expected(job)) => Some(job),
            Some(_) => return Err(ROOM_IS_TAKEN),
        };
        self.transfers
            .insert(offer.transfer, Export::new(Some(offer.room.id), offer.first_page, now + timeouts::OFFER));
        self.rooms.insert(offer.room.id, RoomState::Offered(offer));
        if let Some(job) = job {
            self.open(job, offer);
        }
        Ok(job)
    }

    fn open(&mut self, job: WorkerJobId, offer: RoomOffer) {
        self.rooms.insert(offer.room.id, RoomState::Open(job, offer.transfer));
        self.set_deadline(offer.transfer, None);
    }

    /// Sends the pages of a running export that have become final, and commits after the last.
    pub fn send_ready_pages(&mut self, job: &mut JobState, pool: &PagePool, now: Duration, outbox: &mut Outbox) {
        let (JobStage::Running, Some(transfer)) = (job.stage, job.export) else { return };
        let (Some(export), Some((sequence, kv))) = (self.transfers.get_mut(&transfer), job.residents().next()) else {
            return;
        };
        let (groups, tokens) = (self.groups, sequence.tokens.len());
        let places =
            export.places.get_or_insert_with(|| groups.missing(export.first_page, groups.transferable(tokens)));
        let (unsent, is_complete) = (&places[export.next..], kv.computed == tokens);
        let ready = unsent.partition_point(|place| is_complete || place.number < kv.computed / groups.page_tokens());
        if ready > 0 {
            let pages = kv.pin(&unsent[..ready], kv.state.as_ref().and_then(RecurrentState::outgoing), pool);
            outbox.push(WorkerAction::Send { transfer, pages: pages.pages().to_vec() });
            export.sent.push(pages);
            export.next += ready;
        }
        if is_complete {
            self.commit(job, transfer, now, outbox);
        }
    }

    pub fn commit(&mut self, job: &mut JobState, transfer: TransferId, now: Duration, outbox: &mut Outbox) {
        job.stage = JobStage::Committed(now);
        self.set_deadline(transfer, Some(now + timeouts::COMMIT));
        outbox.push(WorkerAction::Commit { transfer });
    }

    /// Notes that a peer asks for the pages with these keys, for [`send_prefixes`](Self::send_prefixes).
    pub fn enter_prefix(&mut self, transfer: TransferId, keys: Vec<PageName>, now: Duration) {
        let awaited = Some((keys, HostWait::default()));
        self.transfers.insert(transfer, Export { awaited, ..Export::new(None, 0, now + timeouts::COMMIT) });
    }

    /// Sends each peer the cached pages of its prefix, once the host tier has returned its share. That leaves `spare` pages.
    pub fn send_prefixes(&mut self, host: &mut HostCache, pool: &PagePool, spare: usize, outbox: &mut Outbox) {
        for (&transfer, export) in &mut self.transfers {
            let is_ready = |(keys, wait): &mut (Vec<_>, _)| !host.prepare(wait, keys, [0, spare], pool, outbox);
            let Some((keys, _)) = export.awaited.take_if(is_ready) else { continue };
            let pages = pool.pin(&keys);
            if !pages.is_empty() {
                outbox.push(WorkerAction::Send { transfer, pages: pages.pages().to_vec() });
            }
            outbox.push(WorkerAction::Commit { transfer });
            export.sent.push(pages);
        }
    }

    /// Gives up on a transfer, whose pages stay held until its answer. If it has a job, that is returned, and must be ended.
    #[must_use]
    pub fn fail(&mut self, transfer: TransferId, reason: &str, outbox: &mut Outbox) -> Option<WorkerJobId> {
        let job = self.job_or_close(self.transfers.get(&transfer)?.room);
        if job.is_none() {
            self.cancel(transfer, reason.into(), outbox);
        }
        job
    }

    /// Lets go of a transfer whose answer has come, and gives its job if that is still there.
    pub fn finish(&mut self, transfer: TransferId) -> Option<WorkerJobId> {
        let export = self.transfers.remove(&transfer)?;
        self.job_or_close(export.room)
    }

    /// Gives the job of a room whose transfer is ending. A room that no job has entered is closed.
    fn job_or_close(&mut self, room: Option<RoomId>) -> Option<WorkerJobId> {
        let room = room?;
        match *self.rooms.get(&room)? {
            RoomState::Open(job, _) => return Some(job),
            RoomState::Offered(_) => self.remember_closed(room),
            RoomState::Expected(_) | RoomState::Closed => {}
        }
        None
    }

    /// Closes the room of a job that ended, unless the room was never that job's.
    pub fn close(&mut self, room: RoomId, job: WorkerJobId, outcome: &Outcome, outbox: &mut Outbox) {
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
        if self.closed.len() > CLOSED_ROOMS_KEPT
            && let Some(oldest) = self.closed.pop_front()
        {
            self.rooms.remove(&oldest);
        }
    }

    fn cancel(&mut self, transfer: TransferId, reason: String, outbox: &mut Outbox) {
        if let Some(export) = self.transfers.get_mut(&transfer) {
            (export.deadline, export.awaited) = (None, None);
            outbox.push(WorkerAction::Cancel { transfer, reason });
        }
    }

    fn set_deadline(&mut self, transfer: TransferId, deadline: Option<Duration>) {
        if let Some(export) = self.transfers.get_mut(&transfer) {
            export.deadline = deadline;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn has_sent(&self, job: &JobState) -> bool {
        job.export.and_then(|transfer| self.transfers.get(&transfer)).is_some_and(|export| !export.sent.is_empty())
    }

    /// Gives the transfers that are overdue.
    pub fn expire(&self, now: Duration) -> Vec<TransferId> {
        let overdue = self.transfers.iter().filter(|(_, export)| export.deadline.is_some_and(|at| at <= now));
        overdue.map(|(&transfer, _)| transfer).collect()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.transfers.values().filter_map(|export| export.deadline).min()
    }
}
