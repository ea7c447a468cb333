//! One job's state, and the rules for when it is tried again.

use std::time::Duration;

use super::{Attempt, Cause, End, JobId, LegId, Outcome};
use crate::placement::{Booking, Demand, Fleet, History, Pair, Pin, Unplaced, WorkerId};
use baton_protocol::TenantId;

/// Workers that may die or fail under a job with no token in between. The job may be what kills them.
const MAX_STRIKES: u32 = 3;
/// The same over the job's whole life, however it advances.
const MAX_TOTAL_STRIKES: u32 = 8;
/// Failed handoffs after which one worker does the whole job.
const MAX_ROOM_FAILURES: u32 = 2;
const MAX_ATTEMPTS: u16 = 1000;
/// How long a stream that has begun may wait for room on another worker.
const RESUME_PATIENCE: Duration = Duration::from_secs(120);
/// How long a job outlives the last worker, in case one is about to come back.
pub const WORKER_GRACE: Duration = Duration::from_secs(2);
/// A worker times a job's wait until it has its pages, and a handoff's until its two ends have met. With no queue that
/// still takes a moment, which must not count against a short queue timeout.
const START_ALLOWANCE: Duration = Duration::from_secs(2);
/// Long enough to notice the other workers of a host that went down.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    Unfinished,
    Finished,
    Stopped,
}

#[derive(Debug)]
struct Choice {
    index: u32,
    generated: Vec<u32>,
    progress: Progress,
}

#[derive(Debug)]
pub struct Leg {
    /// Present until the leg ends.
    pub booking: Option<Booking>,
    pub prefilled: bool,
}

impl Leg {
    fn new(booking: Booking) -> Self {
        Self { booking: Some(booking), prefilled: false }
    }

    pub fn worker(&self) -> Option<WorkerId> {
        self.booking.as_ref().map(Booking::worker)
    }
}

/// The attempt under way.
#[derive(Debug)]
pub struct Legs {
    pub id: LegId,
    pub main: Leg,
    pub export: Option<Leg>,
    pub pair: Option<Pair>,
    pub began: Duration,
    arithmetic: Option<usize>,
    /// The main leg was cancelled, to be resumed elsewhere.
    moving: bool,
}

impl Legs {
    /// The worker that most likely caused the end of `leg`. A broken handoff is reported by the end that is left.
    pub fn culprit(&self, leg: LegId, cause: Cause) -> Option<WorkerId> {
        let (exporter, importer) = self.pair?;
        Some(if leg.is_export() == (cause == Cause::RoomFailed) { importer } else { exporter })
    }

    pub fn side(&mut self, leg: LegId) -> &mut Leg {
        self.export.as_mut().filter(|_| leg.is_export()).unwrap_or(&mut self.main)
    }

    pub fn on(&self, worker: WorkerId) -> Option<LegId> {
        let exports = self.export.as_ref().and_then(Leg::worker) == Some(worker);
        (self.main.worker() == Some(worker)).then_some(self.id).or(exports.then_some(self.id.export()))
    }
}

pub enum Verdict {
    Continue,
    Retry { cause: Cause, pause: Duration },
    End(End),
}

#[derive(Debug)]
pub struct Job {
    demand: Demand,
    history: History,
    /// In order of index.
    choices: Vec<Choice>,
    /// `None` between attempts.
    pub legs: Option<Legs>,
    /// The client has the prompt's results, and gets tokens as they come.
    pub open: bool,
    /// Until when it waits for a worker, should none be able to take it.
    pub waits_until: Duration,
    /// When it must be out of every queue.
    deadline: Duration,
    attempts: u16,
    strikes: u32,
    total_strikes: u32,
    room_failures: u32,
    refused: bool,
}

impl Job {
    pub fn new(demand: Demand, indices: &[u32], now: Duration) -> Self {
        let choice = |&index| Choice { index, generated: Vec::new(), progress: Progress::Unfinished };
        let mut choices: Vec<_> = indices.iter().map(choice).collect();
        choices.sort_unstable_by_key(|choice| choice.index);
        Self {
            deadline: now + demand.patience,
            waits_until: now + demand.worker_wait,
            demand,
            history: History::default(),
            choices,
            legs: None,
            open: false,
            attempts: 0,
            strikes: 0,
            total_strikes: 0,
            room_failures: 0,
            refused: false,
        }
    }

    pub fn tenant(&self) -> TenantId {
        self.demand.tenant.id
    }

    pub fn is_live(&self, leg: LegId) -> bool {
        self.legs.as_ref().is_some_and(|legs| match &legs.export {
            Some(export) if leg == legs.id.export() => export.booking.is_some(),
            _ => leg == legs.id && legs.main.booking.is_some(),
        })
    }

    pub fn has_unfinished_choice(&self) -> bool {
        self.unfinished().next().is_some()
    }

    pub fn accept(&mut self, index: u32, token: u32, last: bool) -> bool {
        let Some(choice) = self.choice(index).filter(|choice| choice.progress == Progress::Unfinished) else {
            return false;
        };
        choice.generated.push(token);
        if last {
            choice.progress = Progress::Finished;
        }
        if self.open {
            self.strikes = 0;
        }
        true
    }

    /// Says whether the choice was still running.
    pub fn stop_choice(&mut self, index: u32) -> bool {
        self.choice(index)
            .is_some_and(|choice| std::mem::replace(&mut choice.progress, Progress::Stopped) == Progress::Unfinished)
    }

    pub fn start(&mut self, id: JobId, fleet: &mut Fleet, now: Duration) -> Result<Attempt, Unplaced> {
        self.count_remaining_work();
        let plan = fleet.place(&self.demand, &self.history)?;
        let (main, export) = fleet.book(&plan, &self.demand, &self.history);
        let leg = LegId::main(id, self.attempts);
        self.attempts += 1;
        self.legs = Some(Legs {
            id: leg,
            main: Leg::new(main),
            export: export.map(Leg::new),
            pair: plan.exporter.map(|exporter| (exporter, plan.main)),
            began: now,
            arithmetic: fleet.get(plan.main).map(|worker| worker.profile.arithmetic),
            moving: false,
        });
        let least_patience = if plan.starts_at_once { START_ALLOWANCE } else { Duration::from_millis(1) };
        Ok(Attempt {
            leg,
            plan,
            room_tokens: (self.demand.prompt_tokens + self.history.replayed).saturating_sub(1),
            choices: self.unfinished().map(|choice| (choice.index, choice.generated.clone())).collect(),
            patience: self.deadline.saturating_sub(now).max(least_patience),
            resumed: self.open,
            decoded_tokens: 0,
        })
    }

    /// Marks the job as leaving `worker`, and gives the leg to cancel, if another worker can take all of it.
    pub fn begin_move(&mut self, fleet: &Fleet, worker: WorkerId) -> Option<LegId> {
        self.legs.as_ref().filter(|legs| !legs.moving)?;
        self.count_remaining_work();
        self.demand.pin = Pin::default();
        let arithmetic = self.legs.as_ref()?.arithmetic;
        let history = History { donor: Some(worker), admitted: true, arithmetic, ..self.history.clone() };
        let plan = fleet.place(&self.demand, &history).ok()?;
        // Finishing here is better than a shorter or a different answer elsewhere.
        if plan.max_tokens < self.demand.max_tokens || Some(fleet.get(plan.main)?.profile.arithmetic) != arithmetic {
            return None;
        }
        let legs = self.legs.as_mut()?;
        legs.moving = true;
        Some(legs.id)
    }

    /// Decides what follows the end of a leg. Without an outcome, its worker was lost.
    pub fn judge(&mut self, leg: LegId, worker: WorkerId, outcome: Option<Outcome>, now: Duration) -> Verdict {
        let complete = !self.has_unfinished_choice();
        let Some(legs) = &mut self.legs else { return Verdict::Continue };
        if leg.is_export() {
            // Once the importer has the pages, only the exporter's scores could still be missed.
            let needless = legs.main.prefilled && (self.open || !self.demand.reads_prompt);
            let export = legs.side(leg);
            export.prefilled |= needless;
            if export.prefilled {
                return Verdict::Continue;
            }
        } else if complete && (legs.main.prefilled || self.open) {
            return Verdict::Continue;
        }
        let cause = match outcome {
            // A grammar that fails in mid-answer would fail on every worker.
            Some(Outcome::Invalid) if !self.open || legs.main.prefilled => return Verdict::End(End::Invalid),
            None => Cause::WorkerLost,
            Some(Outcome::Draining) => Cause::Draining,
            Some(Outcome::Cancelled) if legs.moving => Cause::Draining,
            Some(Outcome::Overloaded | Outcome::Displaced) => Cause::Overloaded,
            Some(Outcome::RoomFailed | Outcome::Cancelled) if legs.export.is_some() => Cause::RoomFailed,
            Some(_) => Cause::WorkerFailed,
        };
        self.history.admitted |= outcome == Some(Outcome::Displaced);
        let has_pages = cause == Cause::Draining && !leg.is_export() && legs.main.prefilled;
        self.history.donor = has_pages.then_some(worker);
        if self.open {
            self.history.arithmetic = self.history.arithmetic.or(legs.arithmetic);
        }
        // A failed room does not say which end was at fault; another exporter is the cheaper guess.
        let suspect = legs.export.as_ref().and_then(Leg::worker).filter(|_| cause == Cause::RoomFailed);
        self.history.avoid.retain(|&other| other != suspect.unwrap_or(worker));
        self.history.avoid.push(suspect.unwrap_or(worker));
        self.retry(cause, now)
    }

    fn retry(&mut self, cause: Cause, now: Duration) -> Verdict {
        let mut pause = Duration::ZERO;
        match cause {
            Cause::WorkerLost | Cause::WorkerFailed => {
                self.strikes += 1;
                self.total_strikes += 1;
                pause = PAUSE * (self.strikes - 1);
            }
            Cause::RoomFailed => {
                self.room_failures += 1;
                self.history.never_split = self.room_failures >= MAX_ROOM_FAILURES;
            }
            // A new job gets one more worker. One that has begun keeps asking until its patience ends.
            Cause::Overloaded => {
                let again = std::mem::replace(&mut self.refused, true);
                if now >= self.deadline || !self.history.admitted && (again || self.demand.pin != Pin::default()) {
                    return Verdict::End(End::Unplaced(Unplaced::Overloaded { wait: Duration::ZERO }));
                }
                pause = PAUSE * u32::from(again);
            }
            Cause::Draining => {}
        }
        if self.strikes >= MAX_STRIKES || self.total_strikes >= MAX_TOTAL_STRIKES || self.attempts >= MAX_ATTEMPTS {
            return Verdict::End(End::GaveUp(cause));
        }
        if cause != Cause::Overloaded {
            self.history.admitted = true;
            self.deadline = now + if self.open { RESUME_PATIENCE } else { self.demand.patience };
        }
        if !self.open {
            for choice in self.choices.iter_mut().filter(|choice| choice.progress != Progress::Stopped) {
                choice.generated.clear();
                choice.progress = Progress::Unfinished;
            }
        }
        self.demand.pin = Pin::default();
        self.waits_until = (now + WORKER_GRACE).max(if self.open { now } else { self.waits_until });
        Verdict::Retry { cause, pause }
    }

    fn count_remaining_work(&mut self) {
        self.demand.choices = self.unfinished().count() as u32;
        let sole = self.unfinished().next().filter(|_| self.demand.choices == 1);
        self.history.replayed = sole.map_or(0, |choice| choice.generated.len() as u32);
    }

    fn unfinished(&self) -> impl Iterator<Item = &Choice> {
        self.choices.iter().filter(|choice| choice.progress == Progress::Unfinished)
    }

    fn choice(&mut self, index: u32) -> Option<&mut Choice> {
        let position = self.choices.binary_search_by_key(&index, |choice| choice.index).ok()?;
        Some(&mut self.choices[position])
    }
}
