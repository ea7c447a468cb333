//! The worker's core as its shell sees it. It takes the routers' orders, hands jobs to the scheduler, and reports.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_kv::PagePool;
use baton_protocol::{
    DraftStats, Event, Load, Outcome, Pause, PauseMode, Report, Role, RowOutput, SamplingParams, ServedWeights, Step,
    StepCost,
};

use crate::action::{Offer, Wanted, WorkerAction};
use crate::adapters::LoadedAdapters;
use crate::connections::RouterConnections;
use crate::drain::Lifecycle;
use crate::encodings::Encodings;
use crate::grammar::MaskBatch;
use crate::ids::{Address, ConnectionId, TransferId, WorkerJobId};
use crate::input::WorkerInput;
use crate::job::{JobStage, JobState};
use crate::limits::WorkerLimits;
use crate::pacing::{OtherRanks, StepBudget};
use crate::pause::{Dismissal, PauseState};
use crate::plan::prompt_budget;
use crate::scheduler::{Scheduler, WorkerCounters};
use crate::spec::JobSpec;
use crate::timeouts;

/// How many jobs may wait for their first masks, outside the scheduler's queue.
const MAX_COMPILING: usize = 256;

/// A sequence whose next step samples a token.
#[derive(Clone, Copy, Debug)]
pub struct Decoding<'a> {
    pub job: WorkerJobId,
    pub choice: u32,
    pub tokens: &'a [u32],
    pub sampling: &'a Arc<SamplingParams>,
    /// The most draft tokens that it can take, which may be none.
    pub max_draft: usize,
}

/// A shell runs this loop, and after each call it carries out every [`next_action`](Self::next_action):
///
/// 1. [`handle`](Self::handle) the inputs that have come, and [`expire`](Self::expire).
/// 2. If it [`can_start_step`](Self::can_start_step): [`propose`](Self::propose) drafts,
///    [`order_masks`](Self::order_masks), and take inputs up to [`awaited_until`](Self::awaited_until).
/// 3. [`plan`](Self::plan) a step and give it to the engine. If there was one, go back to 2.
/// 4. [`record`](Self::record) the oldest step, or without one wait for the [`next_deadline`](Self::next_deadline).
/// 5. Send the [`reports`](Self::reports).
pub struct WorkerCore {
    limits: WorkerLimits,
    scheduler: Scheduler,
    /// Jobs whose grammars are being compiled. Each moves to the scheduler with its first masks.
    compiling: BTreeMap<WorkerJobId, JobState>,
    encodings: Encodings,
    last_job: u64,
    connections: RouterConnections,
    adapters: LoadedAdapters,
    lifecycle: Lifecycle,
    pause: PauseState,
    cost: StepCost,
    last_step_end: Duration,
    chain_tokens: usize,
    other_ranks: OtherRanks,
    role: Role,
    role_epoch: u64,
    /// Only routers act on this, so a job that was already on its way still runs.
    is_cordoned: bool,
}

/// Inputs.
impl WorkerCore {
    /// `cost` is a first estimate, which the core corrects with each step.
    pub fn new(limits: WorkerLimits, pool: PagePool, role: Role, cost: StepCost) -> Self {
        Self {
            limits,
            scheduler: Scheduler::new(limits, pool),
            compiling: BTreeMap::new(),
            encodings: Encodings::default(),
            last_job: 0,
            connections: RouterConnections::default(),
            adapters: LoadedAdapters::default(),
            lifecycle: Lifecycle::Serving,
            pause: PauseState::default(),
            cost,
            last_step_end: Duration::ZERO,
            chain_tokens: 0,
            other_ranks: OtherRanks::default(),
            role,
            role_epoch: 0,
            is_cordoned: false,
        }
    }

    pub fn handle(&mut self, input: WorkerInput, now: Duration) {
        match input {
            WorkerInput::Connected(connection) => self.connections.open(connection),
            WorkerInput::Disconnected(connection) => {
                for job in self.connections.close(connection) {
                    self.end(job, Outcome::Cancelled);
                }
            }
            WorkerInput::Start { address, spec, received } => {
                if let Err(outcome) = self.start(address, spec, received, now) {
                    self.scheduler.outbox().tell(address, Event::Ended(outcome, DraftStats::default()));
                }
            }
            WorkerInput::Cancel { address, choice } => self.cancel(address, choice),
            WorkerInput::Masks(job, Ok(batch)) => self.take_masks(job, batch, now),
            WorkerInput::Masks(job, Err(reason)) => self.end(job, Outcome::Invalid(reason)),
            WorkerInput::Foreign(transfer) => self.scheduler.mark_foreign(transfer),
            WorkerInput::SenderFailed(transfer, reason) => self.scheduler.fail_import(transfer, &reason),
            WorkerInput::Withdrawn(transfer) => self.scheduler.fail_export(transfer, "the receiver withdrew its offer"),
            WorkerInput::Received(transfer, result) => self.scheduler.received(transfer, result, now),
            WorkerInput::Sent(transfer, result, at) => self.scheduler.sent(transfer, result, at),
            WorkerInput::Found(transfer, found) => self.scheduler.found(transfer, &found, now),
            WorkerInput::Copied(transfer, pages) => self.scheduler.copied(transfer, pages),
            WorkerInput::Saved(transfer, stored) => self.scheduler.saved(transfer, stored),
            WorkerInput::Touched(transfer, missing) => self.scheduler.touched(transfer, missing),
            WorkerInput::Drain => self.drain(now),
        }
    }

    fn start(
        &mut self,
        address: Address,
        spec: Result<Arc<JobSpec>, String>,
        received: Duration,
        now: Duration,
    ) -> Result<(), Outcome> {
        self.last_job += 1;
        let id = WorkerJobId(self.last_job);
        // An order that is repeated, or whose router has gone, gets no answer.
        if !self.connections.bind(address, id) {
            return Ok(());
        }
        // A router of an earlier release may find an encoder at the address of a worker that has gone.
        let is_resumed = spec.as_ref().is_ok_and(|spec| spec.assignment.is_resumed);
        if self.role == Role::Encoder || !self.lifecycle.takes_job(is_resumed) {
            return Err(Outcome::Draining);
        }
        let spec = spec.map_err(Outcome::Invalid)?;
        if let Some(dismissal) = self.pause.for_order(&spec.assignment, self.is_quiet()) {
            return Err(self.announce(address, dismissal));
        }
        let mut job = JobState::new(id, address, spec.clone(), self.limits.groups, received);
        let weights = self.pause.weights();
        if !weights.digest.is_empty() {
            job.run_under(&weights.digest);
            if spec.assignment.weights.as_ref().is_some_and(|named| named.label != weights.label) {
                self.scheduler.outbox().tell(address, Event::Weights(weights.clone()));
            }
        }
        if let Some(wanted) = &spec.job().adapter {
            let lacking =
                || Outcome::Failed(format!("this worker lacks that version of the adapter {:?}", wanted.name));
            job.adapter = Some(self.adapters.find(wanted).ok_or_else(lacking)?);
        }
        if job.grammar.is_some() && self.compiling.len() >= MAX_COMPILING {
            return Err(Outcome::Overloaded("too many grammars are being compiled".into()));
        }
        self.scheduler.outbox().push(WorkerAction::Started { job: id, spec, received });
        if job.grammar.is_some() {
            job.order_masks(now, self.scheduler.outbox());
            self.compiling.insert(id, job);
        } else {
            self.scheduler.submit(job, now);
        }
        Ok(())
    }

    fn cancel(&mut self, address: Address, choice: Option<u32>) {
        // A cancel may cross the job's end on the wire.
        let Some(id) = self.connections.job(address) else { return };
        let Some(choice) = choice else { return self.end(id, Outcome::Cancelled) };
        if self.job_mut(id).is_some_and(|job| job.cancel_choice(choice)) {
            self.end(id, Outcome::Done);
        }
    }

    fn take_masks(&mut self, id: WorkerJobId, batch: MaskBatch, now: Duration) {
        let Some(mut job) = self.compiling.remove(&id) else { return self.scheduler.take_masks(id, batch, now) };
        job.take_masks(batch);
        self.scheduler.submit(job, now);
    }

    /// Takes a peer's offer of pages. The shell must open the returned transfer to that peer before the next action.
    pub fn take_offer(&mut self, offer: Offer, now: Duration) -> Result<TransferId, &'static str> {
        if self.pause.is_paused() && matches!(offer.wanted, Wanted::Prefix(_)) {
            return Err("the worker is paused");
        }
        self.scheduler.take_offer(offer, now)
    }

    /// Takes another worker's call on an encoder, which then counts as a job until the shell [ends](Self::end) it.
    pub fn take_encoding(&mut self, spec: Arc<JobSpec>, received: Duration) -> Result<WorkerJobId, Outcome> {
        self.last_job += 1;
        let (job, load) = (WorkerJobId(self.last_job), self.load());
        self.encodings.open(job, spec.clone(), &load, self.limits.max_running)?;
        self.scheduler.outbox().push(WorkerAction::Started { job, spec, received });
        Ok(job)
    }

    /// Ends a job, at whatever stage it is. A shell calls this when the job's images or grammar fail.
    pub fn end(&mut self, id: WorkerJobId, outcome: Outcome) {
        self.encodings.end(id, &outcome, self.scheduler.outbox());
        match self.compiling.remove(&id) {
            Some(job) => job.finish(outcome, self.scheduler.outbox()),
            None => self.scheduler.end(id, outcome),
        }
    }

    fn end_all(&mut self, is_chosen: impl Fn(&JobState) -> bool, outcome: &Outcome) {
        for id in Vec::from_iter(self.jobs().filter(|job| is_chosen(job)).map(|job| job.id)) {
            self.end(id, outcome.clone());
        }
    }

    /// Chunks stop short of these prompt positions, which are in order, because their images are not encoded yet.
    pub fn set_unready(&mut self, id: WorkerJobId, positions: Vec<Range<usize>>) {
        if let Some(job) = self.job_mut(id) {
            job.unready = positions;
        }
    }

    fn job_mut(&mut self, id: WorkerJobId) -> Option<&mut JobState> {
        self.compiling.get_mut(&id).or_else(|| self.scheduler.job_mut(id))
    }

    fn drain(&mut self, now: Duration) {
        if self.lifecycle != Lifecycle::Serving {
            return;
        }
        self.end_all(|job| !job.has_begun(), &Outcome::Draining);
        // With no job left, no stream can move and no peer will come for its pages, so the drain is over at once.
        self.lifecycle = Lifecycle::Draining(if self.job_count() == 0 { now } else { now + self.limits.drain });
    }

    /// Acts on every deadline that has passed, and moves a drain along.
    pub fn expire(&mut self, now: Duration) {
        self.scheduler.expire(now);
        let next = self.next_lifecycle(now);
        if next != self.lifecycle && matches!(next, Lifecycle::Stopping(_)) {
            self.end_all(|_| true, &Outcome::Draining);
            self.scheduler.stop();
        }
        self.lifecycle = next;
        for adapter in self.adapters.take_unused() {
            self.scheduler.outbox().push(WorkerAction::UnloadAdapter(adapter));
        }
    }

    fn next_lifecycle(&self, now: Duration) -> Lifecycle {
        self.lifecycle.next(self.job_count() > 0, self.scheduler.is_idle(), now)
    }

    /// When to call [`expire`](Self::expire) next, if no input comes first.
    pub fn next_deadline(&self, now: Duration) -> Option<Duration> {
        if self.next_lifecycle(now) != self.lifecycle {
            return Some(now);
        }
        self.scheduler.next_deadline().into_iter().chain(self.lifecycle.deadline()).min()
    }
}

/// Steps.
impl WorkerCore {
    pub fn can_start_step(&self) -> bool {
        self.pause.allows_steps() && self.scheduler.can_start_step()
    }

    /// The sequences that will decode, for a speculator to [`propose`](Self::propose) drafts.
    pub fn decoding(&self) -> impl Iterator<Item = Decoding<'_>> {
        // Drafts are made before masks, so unlike `can_run` this includes jobs whose masks have yet to be ordered.
        let is_due = |job: &&JobState| {
            job.stage == JobStage::Running && job.grammar.as_ref().is_none_or(|grammar| !grammar.is_awaiting_masks())
        };
        self.scheduler.jobs().active().filter(is_due).flat_map(|job| {
            let is_costly = job.grammar.as_ref().is_some_and(|grammar| grammar.is_costly());
            job.sequences.iter().filter(|sequence| sequence.is_decoding()).filter_map(move |sequence| {
                // A sequence that has its masks has its draft too.
                let max_draft = if is_costly || sequence.masks.is_some() { 0 } else { sequence.max_draft(&job.spec) };
                let (tokens, sampling) = (&sequence.tokens[..], &job.spec.job().sampling);
                Some(Decoding { job: job.id, choice: sequence.choice?, tokens, sampling, max_draft })
            })
        })
    }

    /// The sequence's next step checks as many of these draft tokens as fit, and keeps those that are sampled too.
    /// Under a grammar, the draft that comes back with the masks takes their place.
    pub fn propose(&mut self, id: WorkerJobId, choice: u32, draft: Vec<u32>) {
        if let Some(job) = self.scheduler.job_mut(id)
            && let Some(index) = job.find(Some(choice))
        {
            job.sequences[index].draft = draft;
        }
    }

    /// From the next step on, the engine's drafter is asked for up to this many tokens after each sequence that samples.
    /// They are that sequence's next draft.
    pub fn draft_in_engine(&mut self, tokens: usize) {
        self.chain_tokens = tokens;
    }

    /// Only a worker that steps together with others needs this.
    pub fn set_other_ranks(&mut self, others: OtherRanks) {
        self.other_ranks = others;
    }

    /// Asks for the grammar masks that the next step needs.
    pub fn order_masks(&mut self, now: Duration) {
        self.scheduler.order_masks(now);
    }

    /// Until when the next step should wait for an input that is about to come, if it should.
    ///
    /// One such input is a job's masks. The other is the acknowledgement of a commit: a request's first token is held until
    /// its export is reported, and nothing is reported during a step.
    pub fn awaited_until(&self, now: Duration) -> Option<Duration> {
        let jobs = self.scheduler.jobs();
        let masks = jobs.active().filter_map(|job| job.grammar.as_ref()?.awaited_until()).max();
        // An export that the last step finished was committed at the moment that step ended.
        let has_just_committed = jobs.active().any(|job| job.stage == JobStage::Committed(self.last_step_end));
        let mut commit = None;
        if has_just_committed && self.scheduler.oldest_step().is_none() {
            let next_tokens = jobs.prefill_backlog().min(prompt_budget(jobs, &self.limits, &self.budget()));
            let seconds = timeouts::COMMIT_SHARE_OF_STEP * next_tokens as f64 * self.cost.token;
            commit = Some(self.last_step_end + Duration::from_secs_f64(seconds));
        }
        masks.max(commit).filter(|&until| until > now)
    }

    fn budget(&self) -> StepBudget {
        let residents = self.scheduler.jobs().all().filter(|job| job.can_run()).flat_map(JobState::residents);
        let prompts = residents.filter(|(sequence, _)| !sequence.is_decoding() && sequence.unscheduled() > 0);
        let position = prompts.map(|(_, kv)| kv.scheduled).max().unwrap_or(0);
        StepBudget::new(&self.limits, &self.cost, self.other_ranks, position, self.chain_tokens)
    }

    /// Admits what fits, and returns the next step if there is work and the engine can take it. Steps must be answered in
    /// order, by [`record`](Self::record) or [`fail_step`](Self::fail_step).
    pub fn plan(&mut self, now: Duration) -> Option<Step> {
        // Planning also starts copies and writes, which a quiet worker must not do.
        if !self.pause.allows_steps() || self.is_quiet() {
            return None;
        }
        self.scheduler.plan(self.budget(), now)
    }

    /// Takes the outputs of the oldest step, which the engine was given at `submitted`, and returns how long it took.
    pub fn record(&mut self, outputs: Vec<Vec<RowOutput>>, submitted: Duration, now: Duration) -> Duration {
        let Some(step) = self.scheduler.oldest_step() else { return Duration::ZERO };
        // In a pipeline, the time spent behind the step before is not this one's.
        let time = now.saturating_sub(submitted.max(self.last_step_end));
        self.cost.observe(step.work(), time.as_secs_f64());
        self.last_step_end = now;
        self.scheduler.record(outputs, now);
        time
    }

    /// The oldest step could not be run, so its jobs end, and their routers try them elsewhere.
    pub fn fail_step(&mut self, reason: &str) {
        self.scheduler.fail_step(reason);
    }
}

/// Administration.
impl WorkerCore {
    /// Returns false, and changes nothing, if the role or the cordon has changed since `if_epoch`.
    pub fn set_role(&mut self, role: Role, if_epoch: Option<u64>) -> bool {
        if if_epoch.is_some_and(|epoch| epoch != self.role_epoch) {
            return false;
        }
        self.role = role;
        self.role_epoch += 1;
        true
    }

    pub fn set_cordon(&mut self, is_cordoned: bool) {
        self.is_cordoned = is_cordoned;
        self.role_epoch += 1;
    }

    /// Empties the prefix cache, in the pool and in the host tier.
    pub fn flush_cache(&mut self) {
        self.scheduler.flush_cache();
    }

    pub fn adapters(&mut self) -> &mut LoadedAdapters {
        &mut self.adapters
    }

    /// Tells the routers of the chosen jobs to abort them, and gives their request ids. Exports are not listed, since
    /// their importers list the same requests.
    pub fn abort(&mut self, is_chosen: impl Fn(&JobSpec) -> bool) -> Vec<String> {
        let chosen = self.jobs().filter(|job| is_chosen(&job.spec));
        let request_ids =
            chosen.clone().filter(|job| !job.is_export()).map(|job| job.spec.job().request_id.clone()).collect();
        for address in Vec::from_iter(chosen.map(|job| job.address)) {
            self.scheduler.outbox().tell(address, Event::Aborted);
        }
        request_ids
    }
}

/// Pauses and weights.
impl WorkerCore {
    /// Begins a pause, changes its mode, or ends it.
    pub fn set_pause(&mut self, mode: Option<PauseMode>) {
        self.pause.set_mode(mode);
        if mode.is_some() {
            self.encodings.retract(self.scheduler.outbox());
        }
        let leaving = self.jobs().filter_map(|job| Some((job.id, job.address, self.pause.for_job(job)?)));
        for (id, address, dismissal) in Vec::from_iter(leaving) {
            let outcome = self.announce(address, dismissal);
            self.end(id, outcome);
        }
    }

    /// Gives the outcome with which a dismissed job ends, after telling its router of an abort.
    fn announce(&mut self, address: Address, dismissal: Dismissal) -> Outcome {
        match dismissal {
            Dismissal::Retract => Outcome::Retracted,
            Dismissal::Abort => {
                self.scheduler.outbox().tell(address, Event::Aborted);
                Outcome::Cancelled
            }
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        self.pause.status(self.job_count() > 0, self.scheduler.oldest_step().is_some())
    }

    fn is_quiet(&self) -> bool {
        self.pause().is_some_and(|pause| pause.is_quiet)
    }

    pub fn weights(&self) -> &ServedWeights {
        self.pause.weights()
    }

    /// The engine runs these weights from the next step on. Their digest may change only before the first job, or while
    /// the worker is quiet.
    pub fn set_weights(&mut self, weights: ServedWeights) {
        let earlier = self.pause.replace_weights(weights);
        let weights = self.pause.weights().clone();
        if weights.digest != earlier.digest {
            assert!(self.scheduler.oldest_step().is_none(), "the weights changed under a step");
            let is_kept = |job| self.pause.carries_over(job, &earlier.digest);
            for (id, is_kept) in Vec::from_iter(self.jobs().map(|job| (job.id, is_kept(job)))) {
                match self.job_mut(id) {
                    Some(job) if is_kept => job.run_under(&weights.digest),
                    _ => self.end(id, Outcome::Retracted),
                }
            }
            self.scheduler.forget_pages();
        }
        if !weights.is_named_like(&earlier) {
            for address in Vec::from_iter(self.jobs().map(|job| job.address)) {
                self.scheduler.outbox().tell(address, Event::Weights(weights.clone()));
            }
        }
    }

    /// Lets go of every page, so that their memory can be released. A shell calls it after each input until it returns
    /// true, which it does only while the worker is quiet. No page is then read or written until the pause ends.
    pub fn drop_pages(&mut self) -> bool {
        if !self.is_quiet() {
            return false;
        }
        self.end_all(|_| true, &Outcome::Retracted);
        self.scheduler.free_pages()
    }
}

/// Outputs.
impl WorkerCore {
    pub fn next_action(&mut self) -> Option<WorkerAction> {
        self.scheduler.outbox().next_action()
    }

    /// Whether routers should get a report before a step starts. Nothing is reported during a step, which may be long,
    /// and a first token may be waiting for this news.
    pub fn has_news(&mut self) -> bool {
        self.scheduler.jobs().running().count() > self.connections.reported_load().running as usize
            || self.scheduler.outbox().has_events()
    }

    /// The shell adds what only it measures: the transfers and storage.
    pub fn load(&self) -> Load {
        let jobs = self.scheduler.jobs();
        let running = jobs.running().count() + self.encodings.count();
        let running_exports = jobs.running().filter(|job| job.is_export()).count();
        let is_stopping = self.lifecycle != Lifecycle::Serving;
        Load {
            role: self.role,
            role_epoch: self.role_epoch,
            draining: is_stopping || self.is_cordoned,
            cordoned: self.is_cordoned && !is_stopping,
            running: running as u32,
            waiting: (self.job_count() - running) as u32,
            queued: jobs.queued() as u32,
            running_exports: running_exports as u32,
            waiting_exports: (jobs.all().filter(|job| job.is_export()).count() - running_exports) as u32,
            prefill_backlog: jobs.prefill_backlog() as u64,
            pages: self.scheduler.page_counts(),
            cost: self.cost,
            adapters: self.adapters.list(),
            adapter_epoch: self.adapters.epoch(),
            tenants: jobs.tenant_loads(),
            weights: self.weights().clone(),
            pause: self.pause(),
            ..Load::default()
        }
    }

    /// Gives what each router has yet to hear. `load` is [`load`](Self::load) as the shell has completed it.
    pub fn reports(&mut self, load: Load) -> Vec<(ConnectionId, Report)> {
        let events = self.scheduler.outbox().take_events();
        let changes = self.scheduler.take_cache_changes();
        self.connections.reports(events, load, changes, || self.scheduler.cached_names())
    }

    /// The positions that a running job has yet to run, for its sequence that is furthest behind.
    pub fn unscheduled(&self, id: WorkerJobId) -> Option<Range<usize>> {
        let job = self.scheduler.jobs().get(id).filter(|job| job.stage == JobStage::Running);
        let Some(job) = job else { return self.encodings.positions(id) };
        let left = job.residents().map(|(sequence, kv)| kv.scheduled..sequence.tokens.len());
        left.filter(|positions| !positions.is_empty()).min_by_key(|positions| positions.start)
    }

    pub fn has_choice(&self, id: WorkerJobId, choice: u32) -> bool {
        self.scheduler.jobs().get(id).is_some_and(|job| job.find(Some(choice)).is_some())
    }

    fn jobs(&self) -> impl Iterator<Item = &JobState> + Clone {
        self.scheduler.jobs().all().chain(self.compiling.values())
    }

    pub fn has_streams(&self) -> bool {
        self.scheduler.jobs().has_streams()
    }

    pub fn job_count(&self) -> usize {
        self.scheduler.jobs().all().len() + self.compiling.len() + self.encodings.count()
    }

    pub fn pool(&self) -> &PagePool {
        self.scheduler.pool()
    }

    pub fn cost(&self) -> &StepCost {
        &self.cost
    }

    pub fn counters(&self) -> WorkerCounters {
        self.scheduler.counters()
    }

    /// Whether no job, step, transfer or write is left.
    pub fn is_idle(&self) -> bool {
        self.compiling.is_empty() && self.scheduler.is_idle()
    }

    /// Whether a drain is over, so that the process may exit.
    pub fn has_stopped(&self) -> bool {
        self.lifecycle == Lifecycle::Stopped
    }
}
