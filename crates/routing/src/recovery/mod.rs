//! What a router does with a job, from placing it to its end: joining its two legs, and resuming it after a failure.
//!
//! The caller feeds in events and the time, then takes [`Action`]s until there are none.

mod job;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use job::WORKER_GRACE;
use job::{Job, Legs, Verdict};
use rustc_hash::FxHashMap;

use crate::placement::{Demand, Fleet, Plan, Presence, Settings, Unplaced, WorkerId};
use baton_protocol::TenantId;

/// How often [`Dispatcher::tick`] should be called.
pub const TICK: Duration = Duration::from_millis(100);
/// For how many tenants decoded tokens are counted. Beyond that, the counts start again.
const MAX_TENANTS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId(pub u64);

/// One worker's share of one attempt: the job, the attempt's number, and a bit for the export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LegId(pub u64);

impl LegId {
    fn main(job: JobId, attempt: u16) -> Self {
        Self(job.0 << 17 | u64::from(attempt) << 1)
    }

    pub fn job(self) -> JobId {
        JobId(self.0 >> 17)
    }

    /// The export leg of the same attempt.
    pub fn export(self) -> Self {
        Self(self.0 | 1)
    }

    pub fn is_export(self) -> bool {
        self.0 & 1 == 1
    }
}

/// How a worker ended a leg.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Cancelled,
    Invalid,
    Overloaded,
    /// It had been admitted, and gave its pages to another tenant.
    Displaced,
    Draining,
    RoomFailed,
    Failed,
}

/// Why an attempt was given up for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    WorkerLost,
    WorkerFailed,
    RoomFailed,
    Overloaded,
    Draining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Done,
    Cancelled,
    /// A worker said that none could run it.
    Invalid,
    Unplaced(Unplaced),
    /// It failed too often, the last time for this cause.
    GaveUp(Cause),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    /// Goes to `plan.main`. With an exporter, mint a room and send it `leg.export()`.
    pub leg: LegId,
    pub plan: Plan,
    /// What a room carries: all but the last token.
    pub room_tokens: u32,
    /// The unfinished choices, with the tokens that each has.
    pub choices: Vec<(u32, Vec<u32>)>,
    /// How long it may wait in a queue.
    pub patience: Duration,
    /// The client already has the prompt's results.
    pub resumed: bool,
    /// For the exporter: what decode workers have generated for the job's tenant since an exporter was last told.
    pub decoded_tokens: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Start(Attempt),
    Cancel {
        worker: WorkerId,
        leg: LegId,
        choice: Option<u32>,
    },
    /// The prompt's results are complete. Pass them on, then the tokens held so far, then tokens as they come.
    Open(JobId),
    /// An attempt is over because of that worker, and another follows. If the job is not open, forget what is held of it.
    Retry(JobId, Cause, WorkerId),
    /// Always the job's last action.
    End(JobId, End),
}

#[derive(Debug)]
pub struct Dispatcher {
    /// Add workers and apply their reports here, but remove them with [`lose_worker`](Self::lose_worker).
    pub fleet: Fleet,
    jobs: FxHashMap<JobId, Job>,
    /// Jobs between attempts, and when each may try again.
    parked: Vec<(Duration, JobId)>,
    /// Each tenant's [`Attempt::decoded_tokens`] so far.
    decoded: FxHashMap<TenantId, u32>,
    actions: VecDeque<Action>,
    next_job: u64,
}

impl Dispatcher {
    pub fn new(settings: Settings) -> Self {
        let fleet = Fleet::new(settings);
        Self {
            fleet,
            jobs: FxHashMap::default(),
            parked: Vec::new(),
            decoded: FxHashMap::default(),
            actions: VecDeque::new(),
            next_job: 0,
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn open_jobs(&self) -> usize {
        self.jobs.len()
    }

    /// The jobs that are on no worker, and have given their clients nothing yet.
    pub fn unplaced(&self) -> impl Iterator<Item = JobId> {
        self.parked.iter().map(|&(_, id)| id).filter(|id| self.jobs.get(id).is_some_and(|job| !job.open))
    }

    /// Forgets an [`unplaced`](Self::unplaced) job, with no action, so that it can be submitted elsewhere.
    pub fn withdraw(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    /// Takes a job whose choices have these indices, or refuses it with no action.
    pub fn submit(&mut self, demand: Demand, choices: &[u32], now: Duration) -> Result<JobId, Unplaced> {
        let (id, mut job) = (JobId(self.next_job), Job::new(demand, choices, now));
        match job.start(id, &mut self.fleet, now) {
            Ok(attempt) => self.begin(attempt, job.tenant()),
            Err(Unplaced::NoWorker) if now < job.waits_until => self.parked.push((now, id)),
            Err(unplaced) => return Err(unplaced),
        }
        self.next_job += 1;
        self.jobs.insert(id, job);
        Ok(id)
    }

    /// Whether events of this leg still count.
    pub fn is_live(&self, leg: LegId) -> bool {
        self.jobs.get(&leg.job()).is_some_and(|job| job.is_live(leg))
    }

    pub fn prefilled(&mut self, leg: LegId) {
        let job = self.jobs.get_mut(&leg.job()).filter(|job| job.is_live(leg));
        let Some(legs) = job.and_then(|job| job.legs.as_mut()) else { return };
        if let Some(pair) = legs.pair {
            self.fleet.links.worked(pair);
        }
        let side = legs.side(leg);
        side.prefilled = true;
        if let Some(booking) = &mut side.booking {
            self.fleet.prefilled(booking);
        }
        self.advance(leg.job());
    }

    /// Records a token, and says whether it is part of the answer.
    pub fn token(&mut self, leg: LegId, choice: u32, token: u32, last: bool) -> bool {
        let Some(job) = self.jobs.get_mut(&leg.job()).filter(|job| !leg.is_export() && job.is_live(leg)) else {
            return false;
        };
        if job.legs.as_ref().is_some_and(|legs| legs.pair.is_some()) {
            self.decoded.entry(job.tenant()).and_modify(|tokens| *tokens = tokens.saturating_add(1));
        }
        job.accept(choice, token, last)
    }

    pub fn ended(&mut self, leg: LegId, outcome: Outcome, now: Duration) {
        self.close_leg(leg, Some(outcome), now);
    }

    /// The worker died, froze or was cut off.
    pub fn lose_worker(&mut self, worker: WorkerId, now: Duration) {
        self.fleet.remove(worker);
        let mut legs: Vec<LegId> = self.jobs.values().filter_map(|job| job.legs.as_ref()?.on(worker)).collect();
        legs.sort_unstable();
        for leg in legs {
            self.close_leg(leg, None, now);
        }
    }

    /// Harmless for a job that has ended.
    pub fn cancel(&mut self, id: JobId) {
        self.end(id, End::Cancelled);
    }

    pub fn cancel_choice(&mut self, id: JobId, choice: u32) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if !job.stop_choice(choice) {
            return;
        }
        let choice = job.has_unfinished_choice().then_some(choice);
        let main = job.legs.as_ref().and_then(|legs| Some((legs.main.worker()?, legs.id)));
        match main {
            // The job ends with the leg, whose last event carries its counts.
            Some((worker, leg)) if job.open || choice.is_some() => {
                self.actions.push_back(Action::Cancel { worker, leg, choice })
            }
            _ if choice.is_none() => self.end(id, End::Done),
            _ => {}
        }
    }

    /// Tries parked jobs again, and moves running ones off draining workers.
    pub fn tick(&mut self, now: Duration) {
        self.fleet.links.expire(now);
        let due: Vec<_> = self.parked.extract_if(.., |(time, _)| *time <= now).collect();
        for (_, id) in due {
            self.restart(id, now);
        }
        if self.fleet.workers().iter().any(|worker| worker.status().draining && worker.has_bookings()) {
            self.evacuate();
        }
    }

    /// Cancels the streams on draining workers that have somewhere to go. Each resumes when its leg has ended, by
    /// when the old worker has published its pages.
    fn evacuate(&mut self) {
        let takers = self.fleet.workers().iter().filter(|w| !w.status().draining && w.presence == Presence::Present);
        let mut slots: u64 = takers.map(|w| u64::from(w.profile.max_running.saturating_sub(w.sequences()))).sum();
        let draining =
            |legs: &Legs| legs.main.worker().filter(|&id| self.fleet.get(id).is_some_and(|w| w.status().draining));
        let mut streams: Vec<_> = (self.jobs.iter())
            .filter(|(_, job)| job.open && job.has_unfinished_choice())
            .filter_map(|(&id, job)| Some((id, draining(job.legs.as_ref()?)?)))
            .collect();
        streams.sort_unstable();
        for (id, worker) in streams {
            let Some(job) = self.jobs.get_mut(&id).filter(|_| slots > 0) else { break };
            slots -= 1;
            if let Some(leg) = job.begin_move(&self.fleet, worker) {
                self.actions.push_back(Action::Cancel { worker, leg, choice: None });
            }
        }
    }

    /// Without an outcome, the leg's worker was lost.
    fn close_leg(&mut self, leg: LegId, outcome: Option<Outcome>, now: Duration) {
        let id = leg.job();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.is_live(leg)) else { return };
        let Some(booking) = job.legs.as_mut().and_then(|legs| legs.side(leg).booking.take()) else { return };
        let worker = booking.worker();
        self.fleet.release(booking);
        if let (Some(Outcome::Draining), Some(worker)) = (outcome, self.fleet.get_mut(worker)) {
            worker.mark_draining();
        }
        match job.judge(leg, worker, outcome, now) {
            Verdict::Continue => self.advance(id),
            Verdict::End(end) => self.end(id, end),
            Verdict::Retry { cause, pause } => {
                let legs = job.legs.take();
                if let (Cause::RoomFailed, Some(Legs { pair: Some(pair), began, .. })) = (cause, &legs) {
                    self.fleet.links.failed(*pair, *began, now);
                }
                let culprit = legs.as_ref().and_then(|legs| legs.culprit(leg, cause)).unwrap_or(worker);
                self.abandon(legs);
                self.actions.push_back(Action::Retry(id, cause, culprit));
                if pause.is_zero() { self.restart(id, now) } else { self.parked.push((now + pause, id)) }
            }
        }
    }

    /// Opens the job once both legs have given the prompt's results, and ends it once the main leg has.
    fn advance(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(legs) = &job.legs else { return };
        if !job.open && legs.main.prefilled && legs.export.as_ref().is_none_or(|export| export.prefilled) {
            job.open = true;
            self.actions.push_back(Action::Open(id));
        }
        if job.open && legs.main.booking.is_none() {
            self.end(id, End::Done);
        }
    }

    fn begin(&mut self, mut attempt: Attempt, tenant: TenantId) {
        if attempt.plan.exporter.is_some() {
            if self.decoded.len() > MAX_TENANTS {
                self.decoded.clear();
            }
            attempt.decoded_tokens = self.decoded.insert(tenant, 0).unwrap_or(0);
        }
        self.actions.push_back(Action::Start(attempt));
    }

    fn restart(&mut self, id: JobId, now: Duration) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let tenant = job.tenant();
        match job.start(id, &mut self.fleet, now) {
            Ok(attempt) => self.begin(attempt, tenant),
            Err(Unplaced::NoWorker) if now < job.waits_until => self.parked.push((now, id)),
            Err(unplaced) => self.end(id, End::Unplaced(unplaced)),
        }
    }

    fn end(&mut self, id: JobId, end: End) {
        if let Some(job) = self.jobs.remove(&id) {
            self.abandon(job.legs);
            self.actions.push_back(Action::End(id, end));
        }
    }

    fn abandon(&mut self, legs: Option<Legs>) {
        let Some(Legs { id, main, export, .. }) = legs else { return };
        // An export that has delivered ends by itself.
        let export = export.and_then(|export| Some((id.export(), export.booking?, !export.prefilled)));
        for (leg, booking, busy) in main.booking.map(|booking| (id, booking, true)).into_iter().chain(export) {
            if busy && self.fleet.get(booking.worker()).is_some() {
                self.actions.push_back(Action::Cancel { worker: booking.worker(), leg, choice: None });
            }
            self.fleet.release(booking);
        }
    }
}
