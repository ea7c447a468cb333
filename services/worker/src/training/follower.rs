//! Brings the worker to what its [`TrainingRecord`] says, and answers each call once that has had its effect.
//!
//! A call only changes the record or the lock. [`follow`](RecordFollower::follow) then does whatever is due, in the
//! same way whether this worker took part in an update, missed its end, or started long after it.

use std::time::Duration;

use baton_engine::{AgreedChanges, Engine, Lockstep};
use baton_protocol::{
    AwaitedPart, Load, MemoryParts, PauseMode, ServedWeights, TrainingCall, TrainingLoad, TrainingRecord,
    TrainingReply, UPDATE_LOCK_LIFE, WeightsUpdate,
};
use baton_sched::WorkerCore;
use baton_wire::internal::AdminReply;
use tokio::sync::oneshot;
use tonic::Status;

use super::memory::{MemoryKeeper, bring_to};
use super::preparer::{CheckpointState, WantedCheckpoint, WeightsPreparer};

/// A worker that cannot read the current weights tries again after the first time, which doubles up to the second.
const CATCH_UP_RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// The parts of the engine thread that a record can change.
pub struct FollowedParts<'a> {
    pub core: &'a mut WorkerCore,
    pub engine: &'a mut dyn Engine,
    pub draft: Option<&'a mut dyn Engine>,
    /// Other ranks run their steps on this one's experts, so weights and memory change only when all are ready.
    pub lockstep: Option<&'a mut Lockstep>,
}

struct HeldLock {
    holder: u64,
    lapses: Duration,
    pause: Option<PauseMode>,
    /// The preparer works for the holder, so the worker neither catches up nor commits meanwhile.
    has_preparer: bool,
}

/// What an open call waits for.
#[derive(Clone, Copy)]
enum CallGoal {
    Record(AwaitedPart),
    Locked(u64),
    Prepared(u64),
    Quiet(u64),
}

pub struct RecordFollower {
    pub preparer: WeightsPreparer,
    record: TrainingRecord,
    /// The digest of the weights that the worker started from.
    origin: String,
    lock: Option<HeldLock>,
    calls: Vec<(CallGoal, oneshot::Sender<Result<AdminReply, Status>>)>,
    /// The record names weights that the worker should run, and does not.
    is_outdated: bool,
    /// Why the last try to catch up failed, and how long the next one waits.
    catch_up_failure: Option<(String, Duration)>,
    memory: MemoryKeeper,
    /// In lockstep, a part counts as released while any rank has released it.
    released: MemoryParts,
    /// The last change of memory failed on some rank, so all must try again.
    is_group_uneven: bool,
    revision: u64,
}

impl RecordFollower {
    pub fn new(preparer: WeightsPreparer, origin: String) -> Self {
        Self {
            preparer,
            origin,
            record: TrainingRecord::default(),
            lock: None,
            calls: Vec::new(),
            is_outdated: false,
            catch_up_failure: None,
            memory: MemoryKeeper::default(),
            released: MemoryParts::NONE,
            is_group_uneven: false,
            revision: 0,
        }
    }

    pub fn take_call(&mut self, call: TrainingCall, reply: oneshot::Sender<Result<AdminReply, Status>>, now: Duration) {
        let goal = match call {
            TrainingCall::Sync { record, awaited } => {
                self.revision += u64::from(self.record.merge(&record));
                if let (AwaitedPart::Update, Some(lock)) = (awaited, &mut self.lock) {
                    lock.has_preparer = false;
                }
                CallGoal::Record(awaited)
            }
            TrainingCall::Lock { holder } => {
                let lapses = now + UPDATE_LOCK_LIFE;
                self.lock.get_or_insert(HeldLock { holder, lapses, pause: None, has_preparer: false });
                CallGoal::Record(AwaitedPart::Nothing)
            }
            TrainingCall::Renew { holder } => {
                if let Some(lock) = self.lock_of(holder) {
                    lock.lapses = now + UPDATE_LOCK_LIFE;
                }
                CallGoal::Locked(holder)
            }
            TrainingCall::Prepare { holder, path } => {
                if let Some(lock) = self.lock_of(holder) {
                    lock.has_preparer = true;
                    self.preparer.prepare(WantedCheckpoint { path, digest: String::new() });
                }
                CallGoal::Prepared(holder)
            }
            TrainingCall::Quiet { holder, mode } => {
                if let Some(lock) = self.lock_of(holder) {
                    lock.pause = Some(mode);
                }
                CallGoal::Quiet(holder)
            }
            TrainingCall::Unlock { holder } => {
                self.lock.take_if(|lock| lock.holder == holder);
                CallGoal::Record(AwaitedPart::Nothing)
            }
        };
        self.calls.push((goal, reply));
    }

    fn lock_of(&mut self, holder: u64) -> Option<&mut HeldLock> {
        self.lock.as_mut().filter(|lock| lock.holder == holder)
    }

    /// Does what is due, and says whether the engine's weights or memory have changed. Call it after the waiting
    /// messages have been taken, since one of them may renew the lock.
    pub fn follow(&mut self, mut parts: FollowedParts, now: Duration) -> baton_engine::Result<bool> {
        if self.lock.take_if(|lock| now > lock.lapses).is_some() {
            tracing::warn!("the router that was updating the weights has gone");
        }
        self.is_outdated = self.lacks_update(parts.core);
        self.direct_preparer(now);
        self.set_pause(parts.core);
        let agreed = self.agree_on_changes(&mut parts, now)?;
        let has_changed = (agreed.weights && self.commit(&mut parts, now)?) | agreed.memory;
        if agreed.memory {
            self.move_memory(&mut parts, now)?;
        }
        self.relabel(parts.core);
        self.set_pause(parts.core);
        Ok(has_changed)
    }

    /// A worker that is stopping reads no new weights. Its streams end on those that it has.
    fn lacks_update(&self, core: &WorkerCore) -> bool {
        let (update, digest) = (&self.record.update, &core.weights().digest);
        let is_stopping = || matches!(core.load(), Load { draining: true, cordoned: false, .. });
        update.digest != *digest && update.applies_to(&self.origin, digest) && (self.has_prepared() || !is_stopping())
    }

    fn has_prepared(&self) -> bool {
        self.preparer.ready().is_some_and(|prepared| prepared.digest == self.record.update.digest)
    }

    fn is_preparer_lent(&self) -> bool {
        self.lock.as_ref().is_some_and(|lock| lock.has_preparer)
    }

    fn direct_preparer(&mut self, now: Duration) {
        if !self.is_outdated {
            self.catch_up_failure = None;
        }
        if self.is_preparer_lent() || (self.is_outdated && self.has_prepared()) {
            return;
        }
        if !self.is_outdated {
            return self.preparer.discard();
        }
        let WeightsUpdate { path, digest, .. } = &self.record.update;
        let wanted = WantedCheckpoint { path: path.clone(), digest: digest.clone() };
        if !self.preparer.was_asked_for(&wanted) {
            tracing::info!(path, digest, "reading the model's current weights");
            self.catch_up_failure = None;
            return self.preparer.prepare(wanted);
        }
        let CheckpointState::Failed { reason, at } = self.preparer.state() else { return };
        let (known, wait) = self.catch_up_failure.get_or_insert((String::new(), CATCH_UP_RETRY[0]));
        if known != reason {
            tracing::warn!(cause = ?reason, "cannot read the model's current weights, and takes no request without them");
            known.clone_from(reason);
            self.revision += 1;
        }
        if now >= *at + *wait {
            *wait = CATCH_UP_RETRY[1].min(*wait * 2);
            self.preparer.prepare(wanted);
        }
    }

    fn set_pause(&mut self, core: &mut WorkerCore) {
        let (current, asked) = (core.pause().map(|pause| pause.mode), self.record.suspension.mode());
        let lacks_memory = self.released != MemoryParts::NONE;
        let mode = match self.lock.as_ref().and_then(|lock| lock.pause) {
            Some(PauseMode::Wait) => asked.or(Some(PauseMode::Wait)),
            Some(mode) => Some(mode),
            None => asked.or(current.filter(|_| lacks_memory)).or(self.is_outdated.then_some(PauseMode::Wait)),
        };
        // Streams that were kept cannot run to their ends without weights.
        let cannot_wait = mode == Some(PauseMode::Wait) && lacks_memory && core.job_count() > 0;
        let mode = if cannot_wait { Some(PauseMode::Keep) } else { mode };
        if mode != current {
            tracing::debug!(?mode, "the pause has changed");
            core.set_pause(mode);
            self.revision += 1;
        }
    }

    /// Says which changes to make now.
    fn agree_on_changes(&mut self, parts: &mut FollowedParts, now: Duration) -> baton_engine::Result<AgreedChanges> {
        let weights = self.is_outdated && self.has_prepared() && !self.is_preparer_lent() && is_quiet(parts.core);
        let memory = self.may_move_memory(parts, now);
        let Some(lockstep) = &mut parts.lockstep else { return Ok(AgreedChanges { weights, memory }) };
        let TrainingRecord { update, suspension, .. } = &self.record;
        lockstep.propose(weights.then_some(update.digest.as_str()), memory.then(|| suspension.released()), parts.engine)
    }

    fn commit(&mut self, parts: &mut FollowedParts, now: Duration) -> baton_engine::Result<bool> {
        let update = &self.record.update;
        match parts.engine.commit_weights(&update.digest) {
            // The other ranks change too, so even a refusal must end the group.
            Err(error) if error.is_fatal() || parts.lockstep.is_some() => return Err(error),
            Err(error) => self.preparer.fail(error.to_string(), now),
            Ok(()) => {
                tracing::info!(digest = update.digest, version = update.label, "the weights have changed");
                parts.core.set_weights(weights_of(update));
                self.preparer.discard();
                (self.is_outdated, self.revision) = (false, self.revision + 1);
            }
        }
        Ok(!self.is_outdated)
    }

    fn relabel(&mut self, core: &mut WorkerCore) {
        let (update, weights) = (&self.record.update, core.weights());
        if update.digest == weights.digest && (update.epoch, &update.label) != (weights.epoch, &weights.label) {
            core.set_weights(weights_of(update));
            self.revision += 1;
        }
    }

    /// Also drops the pages, if they are to go.
    fn may_move_memory(
        &mut self,
        FollowedParts { core, engine, draft, .. }: &mut FollowedParts,
        now: Duration,
    ) -> bool {
        let wanted = self.record.suspension.released();
        let is_done = engine.released() == wanted && draft.as_ref().is_none_or(|draft| draft.released() == wanted);
        if is_done && !self.is_group_uneven {
            self.memory.forget_failure();
            return false;
        }
        is_quiet(core) && (!wanted.kv || core.drop_pages()) && self.memory.may_try(wanted, now)
    }

    fn move_memory(&mut self, parts: &mut FollowedParts, now: Duration) -> baton_engine::Result<()> {
        let (FollowedParts { engine, draft, lockstep, .. }, wanted) = (parts, self.record.suspension.released());
        let mut engines: Vec<&mut dyn Engine> = vec![&mut **engine];
        if let Some(draft) = draft {
            engines.push(&mut **draft);
        }
        let mut outcome = bring_to(wanted, &mut engines);
        self.released = engines.iter().fold(MemoryParts::NONE, |parts, engine| parts.with(engine.released()));
        if let Some(lockstep) = lockstep {
            let (released, is_even) = lockstep.compare_memory(self.released, outcome.is_ok())?;
            (self.released, self.is_group_uneven) = (released, !is_even);
            if outcome.is_ok() && !is_even {
                outcome = Err("another rank of the group cannot release or resume memory".into());
            }
        }
        self.memory.note(wanted, outcome, now);
        self.revision += 1;
        Ok(())
    }

    /// Why the worker is not as its record says, where that may last.
    fn lag(&self) -> Option<String> {
        let weights = match &self.catch_up_failure {
            _ if !self.is_outdated || self.has_prepared() => None,
            Some((reason, _)) => Some(format!("it cannot read the model's current weights: {reason}")),
            None => Some("it is reading the model's current weights".into()),
        };
        weights.or_else(|| self.memory.failure(self.record.suspension.released()).map(String::from))
    }

    pub fn load(&self) -> TrainingLoad {
        let is_asleep = self.record.suspension.sleep.is_some() || self.released != MemoryParts::NONE;
        TrainingLoad { revision: self.revision, is_asleep, behind: self.lag() }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn has_open_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Answers the calls that have had their effect, or never will.
    pub fn answer_calls(&mut self, load: &Load) {
        for (goal, reply) in std::mem::take(&mut self.calls) {
            match self.is_reached(goal, load) {
                Ok(true) => _ = reply.send(Ok(self.reply(load))),
                Ok(false) if reply.is_closed() => {}
                Ok(false) => self.calls.push((goal, reply)),
                Err(status) => _ = reply.send(Err(status)),
            }
        }
    }

    fn is_reached(&self, goal: CallGoal, load: &Load) -> Result<bool, Status> {
        let (is_quiet, suspension) = (load.pause.is_some_and(|pause| pause.is_quiet), &self.record.suspension);
        match goal {
            CallGoal::Record(AwaitedPart::Nothing) => Ok(true),
            CallGoal::Record(AwaitedPart::Suspension) => match self.memory.failure(suspension.released()) {
                Some(reason) => Err(Status::internal(reason)),
                None => Ok(self.released == suspension.released() && (is_quiet || suspension.mode().is_none())),
            },
            CallGoal::Record(AwaitedPart::Update) => match &self.catch_up_failure {
                Some((reason, _)) if self.is_outdated => Err(Status::internal(reason)),
                _ => Ok(!self.is_outdated),
            },
            CallGoal::Locked(holder) | CallGoal::Prepared(holder) | CallGoal::Quiet(holder)
                if self.lock.as_ref().is_none_or(|lock| lock.holder != holder) =>
            {
                Err(Status::internal("the update's lock has lapsed"))
            }
            CallGoal::Locked(_) => Ok(true),
            CallGoal::Prepared(_) => match self.preparer.state() {
                CheckpointState::Reading => Ok(false),
                CheckpointState::Ready(_) => Ok(true),
                CheckpointState::Failed { reason, .. } => Err(Status::invalid_argument(reason)),
                CheckpointState::Idle => Err(Status::internal("another update came in between")),
            },
            CallGoal::Quiet(_) => Ok(is_quiet),
        }
    }

    fn reply(&self, load: &Load) -> AdminReply {
        let prepared = self.preparer.ready().cloned().unwrap_or_default();
        let training = TrainingReply {
            record: self.record.clone(),
            origin: self.origin.clone(),
            holder: self.lock.as_ref().map_or(0, |lock| lock.holder),
            prepared: prepared.digest,
            warnings: prepared.warnings,
        };
        AdminReply { load: Some(load.clone().into()), training: Some(training.into()), ..AdminReply::default() }
    }
}

fn is_quiet(core: &WorkerCore) -> bool {
    core.pause().is_some_and(|pause| pause.is_quiet)
}

fn weights_of(update: &WeightsUpdate) -> ServedWeights {
    let WeightsUpdate { epoch, digest, label, continues, .. } = update.clone();
    ServedWeights { digest, label, epoch, continues }
}
