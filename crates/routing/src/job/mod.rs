//! One job, from its arrival to its end. All that the router knows of it is in a [`RoutedJob`].
//!
//! A job goes through one attempt after another. It *opens* once every assignment of an attempt has reported on the
//! prompt. Until then its client has been sent nothing, tokens are held back, and a retry starts from scratch. From
//! then on tokens are passed on as they come, a retry resumes after them, and the job is tied to its weights.

mod attempt;
mod choices;
mod environment;
mod recorder;
mod recovery;
mod terms;

use std::sync::Arc;
use std::time::Duration;

use attempt::{Attempt, SentAssignment};
use baton_protocol::{
    Adapter, Assignment, AssignmentId, Event, Job, Order, Outcome, Peer, PrefixSource, Room, Route, ServedWeights,
    Tenant, Token,
};
use choices::Choices;
pub(crate) use environment::JobEnvironment;
use recorder::Recorder;
use recovery::{AttemptFailure, Recovery, RetryDecision};
pub use terms::{HandoffHalf, JobTerms};

use crate::action::RouterAction;
use crate::client::Refusal;
use crate::ids::{JobId, WorkerId};
use crate::limits::{MAX_ATTEMPTS, MAX_FAILURES_TO_MOVE, PAUSE_SPREAD, PAUSE_WAIT, RESUME_TIMEOUT, WORKER_GRACE};
use crate::page_names::PageNamer;
use crate::placement::{
    AttemptHistory, Demand, Fleet, PinnedWorkers, Placement, Unplaced, VersionKey, Whereabouts, choose_encoders,
    locate_weights, media_keys, place,
};
use crate::planted::RouterBug;
use crate::record::{Ending, Failover, FailoverCause, JobRecord};

/// What the dispatcher must do with a job after it has taken an input.
#[must_use]
pub(crate) enum JobStatus {
    Running,
    /// It is on no worker, and wants to be started again at this time.
    Parked(Duration),
    Ended(Ending),
}

#[derive(Debug)]
pub struct RoutedJob {
    /// Its choices have been moved to `choices`.
    job: Job,
    /// Once the job is open, their version is that of its weights.
    terms: JobTerms,
    demand: Demand,
    choices: Choices,
    /// This is `None` between attempts.
    attempt: Option<Attempt>,
    is_open: bool,
    is_stranded: bool,
    recovery: Recovery,
    recorder: Recorder,
}

impl RoutedJob {
    /// This hashes the prompt, so it should not be called under a lock.
    pub fn new(mut job: Job, terms: JobTerms, namer: &PageNamer) -> Box<Self> {
        let demand = Demand {
            prompt_tokens: job.prompt.len() as u32,
            max_tokens: job.max_tokens,
            open_ended: job.open_ended,
            names: namer.names(&job, &terms.version.weights),
            media: media_keys(&job),
            adapter: job.adapter.clone(),
            has_token_rules: job.has_token_rules(),
            has_video_or_audio: job.has_video_or_audio(),
            training_output: job.training_output(),
            tenant: terms.tenant.weighted(),
            priority: job.priority,
            ..Demand::default()
        };
        let recorder = Recorder::new(&job, &terms.tenant, terms.arrived);
        let choices = Choices::new(std::mem::take(&mut job.choices));
        let recovery = Recovery::default();
        Box::new(Self {
            job,
            terms,
            demand,
            choices,
            attempt: None,
            is_open: false,
            is_stranded: false,
            recovery,
            recorder,
        })
    }

    /// Readies a withdrawn job for other workers, or for another version of the model or its adapter. This hashes the prompt again.
    pub fn redirect(&mut self, adapter: Option<Adapter>, version: VersionKey, namer: &PageNamer) {
        self.terms.pins.clear();
        self.terms.half = None;
        self.demand.adapter.clone_from(&adapter);
        self.job.adapter = adapter;
        self.demand.names = namer.names(&self.job, &version.weights);
        self.terms.version = version;
    }

    /// Gives the record of a job that is in no dispatcher.
    pub fn into_record(self, ending: &Ending, now: Duration) -> Box<JobRecord> {
        Box::new(self.recorder.finish(ending, now))
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.job.adapter.as_ref()
    }

    pub fn version(&self) -> &VersionKey {
        &self.terms.version
    }

    /// Whether its last try found no worker of its version that could take it, not even a paused one.
    pub fn is_stranded(&self) -> bool {
        self.is_stranded
    }

    /// Whether it is on no worker because of a pause.
    pub(crate) fn is_paused(&self) -> bool {
        self.recovery.is_paused()
    }

    pub fn tenant(&self) -> &Tenant {
        &self.terms.tenant
    }

    pub fn request_id(&self) -> &str {
        &self.job.request_id
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(crate) fn may_be_withdrawn(&self) -> bool {
        !self.is_open && !self.is_paused() && self.recorder.failures() <= MAX_FAILURES_TO_MOVE
    }

    pub(crate) fn assignment_on(&self, worker: WorkerId) -> Option<AssignmentId> {
        let mut assignments = self.attempt.as_ref()?.assignments();
        Some(assignments.find(|assignment| assignment.worker == worker && assignment.is_running())?.id)
    }

    pub(crate) fn main_worker(&self) -> Option<WorkerId> {
        Some(self.attempt.as_ref()?.main.worker)
    }

    /// The worker that is generating tokens for the client, if any is.
    pub(crate) fn streaming_worker(&self) -> Option<WorkerId> {
        let main = &self.attempt.as_ref()?.main;
        (self.is_open && main.is_running() && !self.choices.are_complete()).then_some(main.worker)
    }

    /// Sets the job's timeouts from what is left of its terms, and starts its first attempt.
    pub(crate) fn enter(&mut self, id: JobId, env: &mut JobEnvironment, now: Duration) -> JobStatus {
        let terms = &self.terms;
        self.demand.pins = match env.fleet.resolve_pins(&terms.pins) {
            Ok(pins) => pins,
            Err(message) => return failed(Refusal::Invalid { field: Some("worker"), message }),
        };
        let waited = now.saturating_sub(terms.arrived);
        let until_deadline = terms.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_sub(now));
        self.demand.queue_timeout = terms.queue_timeout.saturating_sub(waited).min(until_deadline);
        let worker_wait = if terms.pins.is_empty() {
            terms.worker_wait.saturating_sub(waited).max(WORKER_GRACE)
        } else {
            Duration::ZERO
        };
        self.recovery = Recovery::new(self.demand.queue_timeout, worker_wait, now);
        self.start(id, env, now)
    }

    /// Places the next attempt and sends its orders.
    pub(crate) fn start(&mut self, id: JobId, env: &mut JobEnvironment, now: Duration) -> JobStatus {
        let half = self.terms.half.take();
        let placement = match self.find_workers(&env.fleet, half.is_some(), now) {
            Ok(placement) => placement,
            Err(status) => return status,
        };
        let weights = env.fleet.member(placement.main).weights().clone();
        // The two routers have agreed on the weights that the job came with.
        let half =
            half.filter(|_| self.terms.version.weights.is_empty() || *self.terms.version.weights == *weights.digest);
        if self.is_open {
            self.terms.version = VersionKey::of(&weights);
        } else {
            self.recorder.note_weights(&weights);
        }
        let (main_reservation, export_reservation) = env.fleet.reserve(&placement, &self.demand);
        let peer = |worker| env.fleet.profile(worker).peer.clone();
        let (decoder, prefiller) = (peer(placement.main), peer(placement.exporter.unwrap_or(placement.main)));
        let prefix_source =
            placement.prefix_source.map(|holder| PrefixSource { peer: peer(holder.worker), tokens: holder.tokens });
        self.recorder.placed(&prefiller.id, &decoder.id, placement.cached_tokens, now);

        let number = self.recovery.begin_attempt();
        let main = SentAssignment::new(id.main_assignment(number), decoder.id.clone(), main_reservation);
        let export = export_reservation
            .map(|reservation| SentAssignment::new(id.export_assignment(number), prefiller.id.clone(), reservation));
        let mut assignment = self.assignment(&placement, weights.clone(), now);
        // The importer runs the last token itself, to sample the next one.
        let tokens = (self.demand.context_tokens() as usize).saturating_sub(1);
        match half {
            Some(HandoffHalf::Export(id)) => assignment.route = Route::Export(Room { id, tokens }, Peer::default()),
            Some(HandoffHalf::Import(id, peer)) => assignment.route = Route::Import(Room { id, tokens }, peer),
            None => {}
        }
        if export.is_some() {
            let room = Room { id: env.new_room_id(), tokens };
            let import = Assignment { route: Route::Import(room, prefiller), ..assignment.clone() };
            env.order(main.worker, main.id, Order::Start(Box::new(import)));
            assignment.route = Route::Export(room, decoder);
            assignment.decoded_tokens = env.take_decoded_tokens(self.demand.tenant.id);
        }
        assignment.prefix_source = prefix_source;
        let computing = export.as_ref().unwrap_or(&main);
        assignment.encoders = choose_encoders(&env.fleet, computing.worker, &self.demand.media);
        env.order(computing.worker, computing.id, Order::Start(Box::new(assignment)));

        let arithmetic = env.fleet.profile(placement.main).arithmetic;
        self.attempt =
            Some(Attempt { main, export, began: now, arithmetic, weights, held_tokens: Vec::new(), is_moving: false });
        JobStatus::Running
    }

    /// Chooses the next attempt's weights, and then its workers. Without any, it says what becomes of the job.
    fn find_workers(&mut self, fleet: &Fleet, is_half: bool, now: Duration) -> Result<Placement, JobStatus> {
        self.count_remaining_work();
        let wanted = &self.terms.version;
        let whereabouts = locate_weights(fleet, wanted, self.is_open, &self.demand, self.recovery.history());
        self.is_stranded = matches!(whereabouts, Whereabouts::Nowhere);
        (self.demand.version, self.demand.last_resort) = match whereabouts {
            Whereabouts::Serving(version) => (Some(version), None),
            Whereabouts::LastResort(version, worker) => (Some(version), Some(worker)),
            Whereabouts::Paused if self.recovery.wait_for_pause(now) => {
                return Err(JobStatus::Parked(now + PAUSE_SPREAD));
            }
            Whereabouts::Paused => {
                let message = format!("the model has been paused for more than {} s", PAUSE_WAIT.as_secs());
                return Err(failed(Refusal::Unavailable(message)));
            }
            // Placement finds no worker either, and says why.
            Whereabouts::Nowhere => (Some(wanted.clone()).filter(|it| self.is_open || !it.weights.is_empty()), None),
        };
        self.recovery.end_pause(if self.is_open { RESUME_TIMEOUT } else { self.demand.queue_timeout }, now);
        let unsplit = is_half.then(|| AttemptHistory { never_split: true, ..self.recovery.history().clone() });
        place(fleet, &self.demand, unsplit.as_ref().unwrap_or(self.recovery.history())).map_err(|unplaced| {
            match (unplaced, self.recorder.weights()) {
                (Unplaced::NoWorker, _) if self.recovery.may_wait_for_worker(now) => JobStatus::Parked(now),
                (Unplaced::NoWorker, Some(weights))
                    if self.is_open && fleet.serves_only_other_than(&wanted.weights) =>
                {
                    failed(Refusal::weights_gone(weights))
                }
                _ => failed(unplaced.into()),
            }
        })
    }

    /// Takes a token from a worker, and says whether it is part of the answer.
    pub(crate) fn token(&mut self, from: AssignmentId, token: Token, env: &mut JobEnvironment, now: Duration) -> bool {
        let Some(attempt) = &mut self.attempt else { return false };
        let is_current = attempt.main.id == from && attempt.main.is_running();
        if !is_current && !RouterBug::BelievesOldAttempt.is_planted() {
            return false;
        }
        if attempt.export.is_some() {
            env.count_decoded_token(self.demand.tenant.id);
        }
        if !self.choices.push(&token) {
            return false;
        }
        if self.is_open {
            self.recovery.advanced();
            if self.recorder.note_weights(&attempt.weights) {
                env.actions.push_back(RouterAction::Weights(JobId::of(from), attempt.weights.clone()));
            }
            let gap = self.recorder.token(token.choice, now);
            env.actions.push_back(RouterAction::Token { job: JobId::of(from), token, gap });
        } else {
            attempt.held_tokens.push(token);
        }
        true
    }

    /// Takes any other event from a worker. Those of an assignment that the job has left behind are ignored.
    pub(crate) fn event(
        &mut self,
        from: AssignmentId,
        event: Event,
        env: &mut JobEnvironment,
        now: Duration,
    ) -> JobStatus {
        match (event, self.attempt.as_mut().and_then(|attempt| attempt.running(from))) {
            (Event::Aborted, _) => JobStatus::Ended(Ending::Aborted),
            (Event::Token(_), _) | (_, None) => JobStatus::Running,
            (Event::Weights(weights), Some(_)) => self.weights_changed(from, weights, env, now),
            (Event::PromptOutputs(outputs), Some(assignment)) => {
                // A resumed job's worker repeats the hidden states, which the client already has.
                if !self.is_open {
                    assignment.add_outputs(*outputs);
                }
                JobStatus::Running
            }
            (Event::Prefilled(prefilled), Some(assignment)) if self.is_open && assignment.has_prefilled() => {
                self.recorder.correct_cached(prefilled.cached_tokens);
                JobStatus::Running
            }
            (Event::Prefilled(prefilled), Some(assignment)) => {
                assignment.set_prefilled(prefilled, &mut env.fleet);
                if let Some(pair) = self.attempt.as_ref().and_then(Attempt::pair) {
                    env.fleet.unreachable_pairs.worked(pair);
                }
                self.advance(JobId::of(from), env, now)
            }
            (Event::Ended(outcome, drafts), Some(assignment)) => {
                if outcome == Outcome::Draining {
                    env.fleet.mark_stopping(assignment.worker);
                }
                self.recorder.add_drafts(drafts);
                self.assignment_ended(from, Some(outcome), env, now)
            }
        }
    }

    fn weights_changed(
        &mut self,
        from: AssignmentId,
        weights: Arc<ServedWeights>,
        env: &mut JobEnvironment,
        now: Duration,
    ) -> JobStatus {
        let Some(attempt) = self.attempt.as_mut().filter(|it| it.main.id == from) else { return JobStatus::Running };
        if self.is_open {
            self.terms.version = VersionKey::of(&weights);
        } else if weights.digest != attempt.weights.digest {
            // The client has nothing yet, so its whole answer can come from the new weights.
            return self.retract(env, now);
        }
        if !RouterBug::HidesNewWeights.is_planted() {
            attempt.weights = weights;
        }
        JobStatus::Running
    }

    /// Decides what follows the end of an assignment. Without an outcome, its worker was lost.
    pub(crate) fn assignment_ended(
        &mut self,
        ended: AssignmentId,
        outcome: Option<Outcome>,
        env: &mut JobEnvironment,
        now: Duration,
    ) -> JobStatus {
        let Some(attempt) = &mut self.attempt else { return JobStatus::Running };
        let (is_main, main_has_prefilled) = (attempt.main.id == ended, attempt.main.has_prefilled());
        let Some(assignment) = attempt.running(ended) else { return JobStatus::Running };
        assignment.end(&mut env.fleet);
        let has_done_its_part = if is_main {
            self.choices.are_complete() && (main_has_prefilled || self.is_open)
        } else {
            // Once the importer has the pages, only the exporter's prompt outputs could still be missed.
            let wants_outputs =
                self.job.prompt_logprobs.is_some() || self.job.hidden_states || !self.job.routed_prompt().is_empty();
            if main_has_prefilled && (self.is_open || !wants_outputs) {
                assignment.waive_prefilled();
            }
            assignment.has_prefilled()
        };
        if has_done_its_part {
            return self.advance(JobId::of(ended), env, now);
        }
        let cause = match &outcome {
            // A grammar that fails in mid-answer would fail on every worker.
            Some(Outcome::Invalid(reason)) if !self.is_open || main_has_prefilled => {
                return failed(Refusal::Invalid { field: None, message: reason.clone() });
            }
            Some(Outcome::Retracted) => return self.retract(env, now),
            // A worker that gives back its half of a handoff breaks the other half.
            Some(Outcome::RoomFailed(_)) if attempt.has_paused_worker(&env.fleet) => return self.retract(env, now),
            None => FailoverCause::WorkerLost,
            Some(Outcome::Draining) => FailoverCause::Draining,
            Some(Outcome::Cancelled) if attempt.is_moving => FailoverCause::Draining,
            Some(Outcome::Overloaded(_) | Outcome::Displaced) => FailoverCause::Overloaded,
            Some(Outcome::RoomFailed(_)) => FailoverCause::RoomFailed,
            Some(Outcome::Cancelled) if attempt.export.is_some() => FailoverCause::RoomFailed,
            Some(_) => FailoverCause::WorkerFailed,
        };
        self.fail_over(ended, cause, outcome, env, now)
    }

    pub(crate) fn stop_choice(&mut self, index: u32, env: &mut JobEnvironment) -> JobStatus {
        if !self.choices.stop(index) {
            return JobStatus::Running;
        }
        let main = self.attempt.as_ref().map(|attempt| &attempt.main).filter(|main| main.is_running());
        match (main, self.choices.are_complete()) {
            (Some(main), false) => env.order(main.worker, main.id, Order::Cancel { choice: Some(index) }),
            // The job ends with its assignment, whose last event carries the counts of draft tokens.
            (Some(main), true) if self.is_open => env.order(main.worker, main.id, Order::Cancel { choice: None }),
            (_, true) => return JobStatus::Ended(Ending::Done),
            (None, false) => {}
        }
        JobStatus::Running
    }

    /// Cancels the main assignment if another worker can take all of the job. It resumes there once the assignment has
    /// ended, because by then the old worker has published its pages.
    pub(crate) fn try_to_move(&mut self, env: &mut JobEnvironment) {
        self.count_remaining_work();
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| !attempt.is_moving) else { return };
        self.demand.pins = PinnedWorkers::default();
        (self.demand.version, self.demand.last_resort) = (Some(self.terms.version.clone()), None);
        let history = AttemptHistory {
            prefix_source: Some(attempt.main.worker),
            admitted: true,
            arithmetic: Some(attempt.arithmetic),
            ..self.recovery.history().clone()
        };
        // Finishing where it is beats a shorter or a different answer elsewhere.
        if let Ok(placement) = place(&env.fleet, &self.demand, &history)
            && placement.max_tokens == self.demand.max_tokens
            && env.fleet.profile(placement.main).arithmetic == attempt.arithmetic
        {
            attempt.is_moving = true;
            env.order(attempt.main.worker, attempt.main.id, Order::Cancel { choice: None });
        }
    }

    pub(crate) fn abandon_attempt(&mut self, env: &mut JobEnvironment) {
        if let Some(attempt) = self.attempt.take() {
            attempt.abandon(env);
        }
    }

    /// Opens the job once every assignment has reported on the prompt, and ends it once the main one has ended.
    fn advance(&mut self, id: JobId, env: &mut JobEnvironment, now: Duration) -> JobStatus {
        let Some(attempt) = &mut self.attempt else { return JobStatus::Running };
        if attempt.assignments().all(SentAssignment::has_prefilled)
            && let Some(main) = attempt.main.take_prefilled()
        {
            let export = attempt.export.as_mut().and_then(SentAssignment::take_prefilled);
            if !self.is_open {
                self.is_open = true;
                self.terms.version = VersionKey::of(&attempt.weights);
                self.demand.pins = PinnedWorkers::default();
                self.recorder.note_weights(&attempt.weights);
                env.actions.push_back(RouterAction::Prompt(id, Box::new(self.recorder.open(export, main, now))));
                for token in std::mem::take(&mut attempt.held_tokens) {
                    self.recorder.token(token.choice, now);
                    env.actions.push_back(RouterAction::Token { job: id, token, gap: None });
                }
            }
        }
        if self.is_open && !attempt.main.is_running() { JobStatus::Ended(Ending::Done) } else { JobStatus::Running }
    }

    /// Gives up the current attempt, whose assignment `ended` has failed, and starts another if the job may have one.
    fn fail_over(
        &mut self,
        ended: AssignmentId,
        cause: FailoverCause,
        outcome: Option<Outcome>,
        env: &mut JobEnvironment,
        now: Duration,
    ) -> JobStatus {
        let Some(attempt) = &self.attempt else { return JobStatus::Running };
        let (id, blame) = (JobId::of(ended), attempt.blame(ended, cause));
        let failure = AttemptFailure {
            cause,
            suspect: blame.suspect,
            prefix_source: blame.prefix_source,
            sent_arithmetic: self.is_open.then_some(attempt.arithmetic),
            was_displaced: outcome == Some(Outcome::Displaced),
            was_stopped: outcome == Some(Outcome::Draining),
        };
        let detail = match outcome {
            None | Some(Outcome::Done) => String::new(),
            Some(outcome) => outcome.to_string(),
        };
        let pause = match self.recovery.decide(&failure, &self.demand, now) {
            RetryDecision::After(pause) => pause,
            RetryDecision::Overloaded => return failed(Unplaced::Overloaded { wait: Duration::ZERO }.into()),
            RetryDecision::GiveUp => {
                let attempts = self.recorder.failovers() + 1;
                let reason = if detail.is_empty() { cause.label() } else { &detail };
                let message = format!("the request failed in {attempts} attempts, last with: {reason}");
                return failed(Refusal::Failed(message));
            }
        };

        if cause == FailoverCause::RoomFailed
            && let Some(pair) = attempt.pair()
        {
            env.fleet.unreachable_pairs.failed(pair, attempt.began, now);
        }
        let failover = Failover { worker: blame.culprit, cause };
        self.recorder.failover(failover.clone());
        self.interrupt(env, now);
        let request_id = self.job.request_id.clone();
        env.actions.push_back(RouterAction::Failover { job: id, request_id, failover, detail });
        self.demand.pins = PinnedWorkers::default();
        if pause.is_zero() { self.start(id, env, now) } else { JobStatus::Parked(now + pause) }
    }

    /// Gives up the current attempt because of a pause or an update. The next waits until the workers' loads show which.
    fn retract(&mut self, env: &mut JobEnvironment, now: Duration) -> JobStatus {
        let sent_arithmetic = self.attempt.as_ref().filter(|_| self.is_open).map(|attempt| attempt.arithmetic);
        if !self.recovery.retracted(sent_arithmetic, now) {
            return failed(Refusal::Failed(format!("the request was interrupted in {MAX_ATTEMPTS} attempts")));
        }
        self.interrupt(env, now);
        JobStatus::Parked(now + PAUSE_SPREAD)
    }

    /// Leaves the current attempt, and keeps only the tokens that the client has.
    fn interrupt(&mut self, env: &mut JobEnvironment, now: Duration) {
        let export = self.attempt.as_ref().and_then(|attempt| attempt.export.as_ref());
        self.recorder.interrupted(export.and_then(SentAssignment::cached_tokens), now);
        self.abandon_attempt(env);
        if !self.is_open && !RouterBug::KeepsHeldTokens.is_planted() {
            self.choices.restart();
        } else if RouterBug::ForgetsLastToken.is_planted() {
            self.choices.forget_one_token();
        }
    }

    fn count_remaining_work(&mut self) {
        self.demand.choices = self.choices.unfinished().count() as u32;
        self.demand.replayed_tokens = self.choices.replayed_tokens();
    }

    /// What every worker of an attempt is told, whatever its route.
    fn assignment(&self, placement: &Placement, weights: Arc<ServedWeights>, now: Duration) -> Assignment {
        let choices = self.choices.unfinished().cloned().collect();
        let mut job = Job { choices, max_tokens: placement.max_tokens, ..self.job.clone() };
        if self.is_open {
            // The client already has the prompt's result, and is watching a stream that has stalled.
            job.prompt_logprobs = None;
            job.embedding = false;
            job.routed_experts_from = job.routed_experts_from.map(|from| from.max(self.job.routed_prompt().end as u32));
            // A lower number goes first, so this puts the job ahead of its tenant's new jobs of the same priority.
            job.priority = job.priority.saturating_sub(1);
        }
        Assignment {
            job,
            queue_timeout: self.recovery.queue_timeout(placement, now),
            tenant: self.terms.tenant.clone(),
            request_key: self.terms.request_key,
            expected_cached: placement.cached_tokens,
            takes_prompt_outputs: true,
            weights: Some(weights),
            is_resumed: self.is_open,
            traceparent: self.terms.traceparent.clone(),
            ..Assignment::default()
        }
    }
}

fn failed(refusal: Refusal) -> JobStatus {
    JobStatus::Ended(Ending::Failed(refusal))
}
