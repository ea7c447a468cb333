//! A worker's scheduler: choose, run, record.
//!
//! The caller feeds in events and the time, runs each [`Step`] that [`Scheduler::plan`] returns, and carries out
//! every [`Action`]. Nothing here reads a clock or touches a page's bytes.

mod admit;
mod claims;
mod export;
mod express;
#[cfg(test)]
mod fairness_tests;
mod import;
mod job;
mod plan;
mod preempt;
mod record;
mod saves;
mod shares;
#[cfg(test)]
mod storage_tests;
#[cfg(test)]
mod tests;
mod turns;
mod types;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use baton_kv::{PageId, PagePool};

pub use types::*;

use baton_protocol::{TenantId, TenantLoad};
use export::Exports;
use express::Express;
use import::Imports;
use job::{Job, Rank, Stage};
use record::Flight;
use saves::Saves;
use shares::{ByTenant, Shares};

/// How many tenants a worker names in its load.
const MAX_REPORTED_TENANTS: usize = 64;

/// Actions for the caller, and the source of transfer ids.
#[derive(Default)]
struct Outbox {
    actions: VecDeque<Action>,
    last_transfer: u64,
}

impl Outbox {
    fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn new_transfer(&mut self) -> TransferId {
        self.last_transfer += 1;
        TransferId(self.last_transfer)
    }
}

pub struct Scheduler {
    limits: Limits,
    pool: PagePool,
    jobs: BTreeMap<JobId, Job>,
    /// Jobs that hold no pages and could take them.
    queue: BTreeSet<(TenantId, Rank)>,
    /// Jobs that have been given pages.
    active: BTreeSet<Rank>,
    shares: Shares,
    express: Express,
    deep_prefill_tokens: usize,
    decode_positions: usize,
    imports: Imports,
    exports: Exports,
    saves: Saves,
    in_flight: VecDeque<Flight>,
    /// Pages written from outside since the last step.
    arrived: BTreeSet<PageId>,
    outbox: Outbox,
    counters: Counters,
    draining: bool,
}

impl Scheduler {
    pub fn new(limits: Limits, pool: PagePool) -> Self {
        Self {
            saves: Saves::new(limits.storage),
            limits,
            pool,
            jobs: BTreeMap::new(),
            queue: BTreeSet::new(),
            active: BTreeSet::new(),
            shares: Shares::default(),
            express: Express::default(),
            deep_prefill_tokens: usize::MAX,
            decode_positions: usize::MAX,
            imports: Imports::default(),
            exports: Exports::default(),
            in_flight: VecDeque::new(),
            arrived: BTreeSet::new(),
            outbox: Outbox::default(),
            counters: Counters::default(),
            draining: false,
        }
    }

    /// Takes a job. Whatever happens, it ends with exactly one [`Action::Ended`]. Ids rise and are never reused.
    pub fn submit(&mut self, id: JobId, spec: JobSpec, now: Duration) {
        let capacity = self.pool.capacity() * self.limits.page_tokens;
        let refusal = if self.draining { Err(Outcome::Draining) } else { spec.check(capacity) };
        if let Err(outcome) = refusal {
            return self.outbox.push(Action::Ended { job: id, outcome, tally: Tally::default() });
        }
        self.shares.join(spec.tenant);
        let decoded_tokens = spec.decoded_tokens;
        let job = Job::new(id, spec, self.limits.page_tokens, now);
        self.classify(&job, decoded_tokens);
        let (tenant, rank, route) = (job.tenant, job.rank, job.route);
        self.jobs.insert(id, job);
        match route {
            Route::Export(room) => self.expect_offer(id, room, now),
            Route::Local | Route::Import(_) => _ = self.queue.insert((tenant, rank)),
        }
        if self.waiting() > self.limits.max_waiting {
            self.admit(now);
            self.shed();
        }
    }

    /// If too many wait, ends a job of the tenant that has the most waiting: its least urgent that holds no pages on a
    /// peer. Weights play no part, since a place in the queue is no service.
    fn shed(&mut self) {
        if self.waiting() <= self.limits.max_waiting {
            return;
        }
        let waiting = || self.jobs.values().filter(|job| job.stage.is_waiting());
        let mut counts = ByTenant::<usize>::new();
        waiting().for_each(|job| *counts.entry(job.tenant).or_default() += 1);
        if let Some(job) =
            waiting().max_by_key(|job| (counts[&job.tenant], job.export.is_none(), job.rank.priority, job.rank.id))
        {
            self.end(job.rank.id, Outcome::Overloaded("the queue is full"));
        }
    }

    /// Ends a job and lets go of all it holds. Every outcome takes this one path; a second call does nothing.
    pub fn end(&mut self, id: JobId, outcome: Outcome) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.shares.leave(job.tenant);
        self.express.remove(id);
        self.queue.remove(&(job.tenant, job.rank));
        self.active.remove(&job.rank);
        job.sequences.iter().for_each(|sequence| self.saves.finished(sequence, &self.pool));
        if let Stage::Filling(transfer) = job.stage {
            self.imports.abandon(transfer, &mut self.outbox);
        }
        if let Route::Export(room) = job.route {
            self.exports.close(room.id, id, &outcome, &mut self.outbox);
        }
        self.outbox.push(Action::Ended { job: id, outcome, tally: job.tally });
    }

    /// Ends one choice. The job is done when it has none left.
    pub fn cancel_choice(&mut self, id: JobId, choice: u32) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.sequences.len() == 1 && job.sequences[0].choice == Some(choice) {
            return self.end(id, Outcome::Done);
        }
        job.remove_choice(choice);
    }

    /// A paused job keeps its pages, but is left out of steps.
    pub fn set_paused(&mut self, id: JobId, paused: bool) {
        self.jobs.entry(id).and_modify(|job| job.paused = paused);
    }

    /// Chunks stop short of these prompt positions, which are in order: their images have not been encoded.
    pub fn set_unready(&mut self, id: JobId, positions: Vec<Range<usize>>) {
        self.jobs.entry(id).and_modify(|job| job.unready = positions);
    }

    /// The positions that a running job has yet to run, for its sequence that is furthest behind.
    pub fn unscheduled(&self, id: JobId) -> Option<Range<usize>> {
        let job = self.jobs.get(&id).filter(|job| job.stage == Stage::Running)?;
        let left = job.residents().map(|(sequence, residence)| residence.scheduled..sequence.tokens.len());
        left.filter(|positions| !positions.is_empty()).min_by_key(|positions| positions.start)
    }

    /// Refuses new jobs and those that have not started. The rest go on.
    pub fn drain(&mut self) {
        self.draining = true;
        self.end_all(|job| job.stage.is_waiting() && job.export.is_none(), &Outcome::Draining);
    }

    /// Ends every job, and queues for storage what a clean stop should leave there.
    pub fn stop(&mut self) {
        self.draining = true;
        self.end_all(|_| true, &Outcome::Draining);
        self.saves.stopping(&self.pool);
        self.saves.pump(&self.pool, &mut self.outbox);
    }

    fn end_all(&mut self, chosen: impl Fn(&Job) -> bool, outcome: &Outcome) {
        let ids: Vec<JobId> = self.jobs.values().filter(|job| chosen(job)).map(|job| job.rank.id).collect();
        ids.into_iter().for_each(|id| self.end(id, outcome.clone()));
    }

    /// Acts on every deadline that has passed.
    pub fn expire(&mut self, now: Duration) {
        let late = |job: &Job| job.stage.is_waiting() && job.queue_deadline <= now;
        self.end_all(late, &Outcome::Overloaded("it waited in the queue past its deadline"));
        for transfer in self.imports.expire(now) {
            self.fail_import(transfer, "the pages did not arrive in time".into());
        }
        for transfer in self.exports.expire(now) {
            self.withdraw(transfer, "the room timed out");
        }
    }

    /// When to call [`expire`](Self::expire) next.
    pub fn next_deadline(&self) -> Option<Duration> {
        let queued = self.jobs.values().filter(|job| job.stage.is_waiting()).map(|job| job.queue_deadline);
        queued.chain(self.imports.next_deadline()).chain(self.exports.next_deadline()).min()
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.outbox.actions.pop_front()
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    pub fn counters(&self) -> Counters {
        Counters { dropped_pages: self.saves.dropped(&self.pool), ..self.counters }
    }

    pub fn is_draining(&self) -> bool {
        self.draining
    }

    /// No job, step, transfer or write is left.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
            && self.in_flight.is_empty()
            && self.imports.is_empty()
            && self.exports.is_empty()
            && self.saves.is_empty()
    }

    pub fn jobs(&self) -> usize {
        self.jobs.len()
    }

    /// Jobs that have their pages and are not waiting for them to be filled.
    pub fn running(&self) -> usize {
        self.active_jobs().filter(|job| !matches!(job.stage, Stage::Filling(_))).count()
    }

    /// How many exports are [`running`](Self::running), and how many are not.
    pub fn exports(&self) -> (usize, usize) {
        let runs = |job: &&Job| job.is_export() && !matches!(job.stage, Stage::Filling(_));
        let running = self.active_jobs().filter(runs).count();
        (running, self.jobs.values().filter(|job| job.is_export()).count() - running)
    }

    pub fn set_mixed_prefill_tokens(&mut self, tokens: usize) {
        self.limits.mixed_prefill_tokens = tokens.max(1);
    }

    /// Lowers the prompt tokens of a step for prompts that are far along, where each token takes much longer.
    pub fn set_deep_prefill_tokens(&mut self, tokens: usize) {
        self.deep_prefill_tokens = tokens.max(1);
    }

    /// Bounds the positions that one step's streams attend to. Past it, the longest take turns.
    pub fn set_decode_positions(&mut self, positions: usize) {
        self.decode_positions = positions;
    }

    /// The furthest position from which a prompt would go on in the next step.
    pub fn deepest_prompt(&self) -> usize {
        let residents = self.active_jobs().filter(|job| job.can_run()).flat_map(Job::residents);
        let prompts = residents.filter(|(sequence, _)| !sequence.is_decoding() && sequence.unscheduled() > 0);
        prompts.map(|(_, residence)| residence.scheduled).max().unwrap_or(0)
    }

    /// Jobs that have no pages yet.
    fn waiting(&self) -> usize {
        self.jobs.len() - self.active.len()
    }

    /// Jobs that lack only pages or a place on this worker.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Prompt tokens that wait for this worker to compute them.
    pub fn prefill_backlog(&self) -> usize {
        self.jobs.values().filter(|job| !job.awaits_offer()).map(Job::backlog).sum()
    }

    /// The tenants with the most jobs.
    pub fn tenant_loads(&self) -> Vec<TenantLoad> {
        let mut backlogs = ByTenant::<usize>::new();
        for job in self.jobs.values().filter(|job| job.report.is_some() && !job.awaits_offer()) {
            *backlogs.entry(job.tenant).or_default() += job.backlog();
        }
        let loads = self.shares.tenants().map(|(tenant, jobs)| {
            let prefill_backlog = backlogs.get(&tenant.id).map_or(0, |&tokens| tokens as u64);
            TenantLoad { tenant, jobs: jobs as u32, prefill_backlog }
        });
        let mut loads: Vec<TenantLoad> = loads.collect();
        loads.sort_by_key(|load| std::cmp::Reverse(load.jobs));
        loads.truncate(MAX_REPORTED_TENANTS);
        loads
    }

    /// About how many prompt tokens the next step will take.
    pub fn next_prefill_tokens(&self) -> usize {
        self.prefill_backlog().min(self.prompt_budget())
    }

    /// Inputs are taken only between steps, so steps are short while a stream or an express job may be waiting for one.
    fn prompt_budget(&self) -> usize {
        let short = !self.express.is_empty() || self.is_streaming();
        // A quiet tenant may come at any time. Half a step leaves it the other half for its handoff, or for the second step
        // that a GPU has queued.
        let most = self.limits.prefill_tokens.div_ceil(if self.shares.has_been_shared() { 2 } else { 1 });
        most.min(self.deep_prefill_tokens).min(if short { self.limits.mixed_prefill_tokens } else { usize::MAX })
    }

    fn is_streaming(&self) -> bool {
        self.active_jobs().any(|job| job.report.is_none() && job.residents().next().is_some())
    }

    /// The active jobs, most urgent first.
    fn active_jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.active.iter().map(|rank| &self.jobs[&rank.id])
    }
}
