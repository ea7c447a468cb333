//! The scheduler: it gives jobs their pages, plans each step, and records what the step and the transfers bring.
//!
//! Its parts make the choices, each in a file of its own. This file calls them in order and carries the choices out.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use baton_kv::{NameChanges, PageCounts, PageName, PagePool};
use baton_protocol::{Outcome, Route, RowOutput, Step};

use crate::action::{Offer, Outbox, Wanted};
use crate::admit::{self, Admission};
use crate::claims::{self, PageClaim};
use crate::export::{Exports, RoomOffer};
use crate::grammar::MaskBatch;
use crate::host_cache::{HostCache, HostWait};
use crate::ids::{TransferId, WorkerJobId};
use crate::import::{Imports, PageOrigin};
use crate::input::Transferred;
use crate::job::{JobClass, JobStage, JobState};
use crate::limits::WorkerLimits;
use crate::pacing::StepBudget;
use crate::plan::{PlannedStep, StepPlanner, may_follow};
use crate::planted::WorkerBug;
use crate::preempt::{PageHolders, Victim};
use crate::saves::Saves;
use crate::step::{InflightChunk, InflightStep};
use crate::table::JobTable;

/// Totals since the worker started. They count tokens, unless their names say otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerCounters {
    pub prefilled: u64,
    pub generated: u64,
    pub pool_hits: u64,
    pub peer_hits: u64,
    pub storage_hits: u64,
    pub drafted: u64,
    pub accepted: u64,
    pub preemptions: u64,
    /// Pages that were meant for storage and did not get there.
    pub dropped_pages: u64,
}

pub struct Scheduler {
    limits: WorkerLimits,
    pool: PagePool,
    host: HostCache,
    jobs: JobTable,
    imports: Imports,
    exports: Exports,
    saves: Saves,
    steps_in_flight: VecDeque<InflightStep>,
    outbox: Outbox,
    counters: WorkerCounters,
}

/// A job's beginning and end.
impl Scheduler {
    pub fn new(limits: WorkerLimits, pool: PagePool) -> Self {
        let host_pages = Rc::new(PagePool::new(limits.host_pages));
        Self {
            jobs: JobTable::new(limits.prefill_tokens),
            imports: Imports::new(limits.groups, limits.storage.is_some()),
            exports: Exports::new(limits.groups),
            saves: Saves::new(limits.storage, host_pages.clone()),
            host: HostCache::new(host_pages),
            steps_in_flight: VecDeque::new(),
            outbox: Outbox::default(),
            counters: WorkerCounters::default(),
            limits,
            pool,
        }
    }

    pub fn submit(&mut self, mut job: JobState, now: Duration) {
        job.queue_deadline = now + job.spec.queue_timeout();
        let (id, spec) = (job.id, job.spec.clone());
        self.jobs.insert(job);
        match spec.route() {
            Route::Local | Route::Import(..) => self.jobs.enqueue(id),
            Route::Export(room, _) => match self.exports.enter_job(id, room.id) {
                Ok(Some(offer)) => self.open_room(id, offer, now),
                Ok(None) if WorkerBug::ExporterFirst.is_planted() => self.jobs.enqueue(id),
                Ok(None) => {}
                Err(reason) => self.end(id, Outcome::RoomFailed(reason.into())),
            },
        }
        if self.jobs.waiting() > self.limits.max_waiting {
            self.admit(now);
        }
        if self.jobs.waiting() > self.limits.max_waiting
            && let Some(refused) = self.jobs.first_to_shed()
        {
            self.end(refused, Outcome::Overloaded("the queue is full".into()));
        }
    }

    /// Ends a job and lets go of all that it holds. Every outcome takes this one path, and a second call does nothing.
    pub fn end(&mut self, id: WorkerJobId, outcome: Outcome) {
        let Some(job) = self.jobs.remove(id) else { return };
        for sequence in &job.sequences {
            self.saves.finished(sequence, self.limits.groups, &self.pool);
        }
        if let JobStage::Filling(transfer) = job.stage {
            self.imports.abandon(transfer, &mut self.outbox);
        }
        if let Route::Export(room, _) = job.spec.route() {
            self.exports.close(room.id, id, &outcome, &mut self.outbox);
        }
        job.finish(outcome, &mut self.outbox);
    }

    pub fn end_all(&mut self, is_chosen: impl Fn(&JobState) -> bool, outcome: impl Fn() -> Outcome) {
        for id in Vec::from_iter(self.jobs.all().filter(|job| is_chosen(job)).map(|job| job.id)) {
            self.end(id, outcome());
        }
    }

    /// Ends every job, and queues for storage what a clean stop should leave there.
    pub fn stop(&mut self) {
        self.end_all(|_| true, || Outcome::Draining);
        self.saves.stopping(&self.pool);
        self.saves.start_work(&self.pool, &mut self.outbox);
    }

    /// Acts on every deadline that has passed.
    pub fn expire(&mut self, now: Duration) {
        let is_late = |job: &JobState| job.stage == JobStage::Waiting && job.queue_deadline <= now;
        self.end_all(is_late, || Outcome::Overloaded("it waited in the queue past its deadline".into()));
        for transfer in self.imports.expire(now) {
            self.fail_import(transfer, "the pages did not arrive in time");
        }
        for transfer in self.exports.expire(now) {
            self.fail_export(transfer, "the room timed out");
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let queued = self.jobs.all().filter(|job| job.stage == JobStage::Waiting).map(|job| job.queue_deadline);
        queued.chain(self.imports.next_deadline()).chain(self.exports.next_deadline()).min()
    }
}

/// Steps.
impl Scheduler {
    /// Whether another step may start.
    ///
    /// At most one step for each pipeline stage may decode. With more, the sequences would settle into separate batches,
    /// each of which reads all the weights, where one batch could have carried them all. A step that follows the one in
    /// flight is no such batch, since it takes the same sequences again.
    pub fn can_start_step(&self) -> bool {
        let decoding = self.steps_in_flight.iter().filter(|step| step.decodes).count();
        let may_decode = decoding < self.limits.stages || may_follow(&self.limits, &self.steps_in_flight);
        self.steps_in_flight.len() < self.limits.depth && may_decode
    }

    /// Admits what fits, and returns the next step if there is work and the engine can take it.
    pub fn plan(&mut self, budget: StepBudget, now: Duration) -> Option<Step> {
        self.saves.resume();
        self.adopt_cached_pages(now);
        if !self.grow_sequences(now) {
            return None;
        }
        self.admit(now);
        self.saves.start_work(&self.pool, &mut self.outbox);
        self.host.offload_ahead(&self.pool, &mut self.outbox);
        if !self.can_start_step() {
            return None;
        }
        let planner = StepPlanner::new(&mut self.jobs, &self.pool, &self.limits, budget, &self.steps_in_flight);
        let PlannedStep { step, inflight, prompt_tokens } = planner.plan()?;
        self.counters.prefilled += prompt_tokens as u64;
        for chunk in &inflight.chunks {
            if let Some(job) = self.jobs.get_mut(chunk.job) {
                job.note_step(now);
            }
        }
        self.steps_in_flight.push_back(inflight);
        Some(step)
    }

    fn adopt_cached_pages(&mut self, now: Duration) {
        for id in Vec::from_iter(self.jobs.all().filter(|job| job.is_prefilling() && job.can_run()).map(|job| job.id)) {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            self.counters.pool_hits += job.adopt_cached_pages(&self.pool) as u64;
            self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
        }
    }

    /// Records the oldest step, given the outputs of each of its chunks.
    pub fn record(&mut self, outputs: Vec<Vec<RowOutput>>, now: Duration) {
        let Some(step) = self.steps_in_flight.pop_front() else { return };
        for (chunk, outputs) in step.chunks.into_iter().zip(outputs) {
            self.record_chunk(chunk, outputs, now);
        }
    }

    fn record_chunk(&mut self, mut chunk: InflightChunk, mut outputs: Vec<RowOutput>, now: Duration) {
        let Some(job) = self.jobs.get_mut(chunk.job) else { return };
        chunk.record_prompt_outputs(job, &mut outputs, &mut self.outbox);
        let Some(index) = job.find(chunk.choice) else { return };
        let Some(kv) = &mut job.sequences[index].kv else { return };
        kv.computed = chunk.positions.end;
        if chunk.positions.end < job.sequences[index].tokens.len() || job.is_export() {
            self.saves.published(&chunk.publish(job, index, &self.pool), &self.pool);
            job.release_windows(index);
            return self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
        }
        let ends_prompt = job.is_prefilling();
        if ends_prompt {
            // Publishing may replace a page with an equal cached one, so it comes before the choices share pages.
            self.saves.published(&chunk.publish(job, 0, &self.pool), &self.pool);
            job.report_prefilled(now, now, &mut self.outbox);
            job.share_prompt();
        }
        let accepted = chunk.accept_tokens(job, index, outputs, &mut self.outbox);
        self.counters.generated += accepted.tokens as u64;
        self.counters.drafted += chunk.draft.len() as u64;
        self.counters.accepted += accepted.draft_tokens as u64;
        self.saves.published(&chunk.publish(job, index, &self.pool), &self.pool);
        job.release_windows(index);
        if accepted.is_finished {
            self.saves.finished(&job.sequences.remove(index), self.limits.groups, &self.pool);
        }
        let (tenant, is_done) = (job.tenant(), job.sequences.is_empty());
        self.jobs.charge(tenant, accepted.draft_tokens);
        if ends_prompt {
            self.jobs.express_mut().remove(chunk.job);
        }
        if is_done {
            self.end(chunk.job, Outcome::Done);
        }
    }

    /// The oldest step could not be run, so its jobs end.
    pub fn fail_step(&mut self, reason: &str) {
        let Some(step) = self.steps_in_flight.pop_front() else { return };
        for chunk in &step.chunks {
            self.end(chunk.job, Outcome::Failed(reason.into()));
        }
    }
}

/// Pages.
impl Scheduler {
    /// Makes sure that every running sequence has a page for its last token, preempting others if need be. Returns false
    /// if that has to wait for steps in flight, or for pages on their way back.
    fn grow_sequences(&mut self, now: Duration) -> bool {
        while !self.jobs.all_active(|job| admit::grow(job, &self.pool, self.limits.page_tokens())) {
            let writes_give_way = self.saves.give_way(self.pool.shortfall(1).max(1), &mut self.outbox);
            let are_on_their_way = writes_give_way || self.host.is_copying() || self.imports.awaits_fence();
            if are_on_their_way || !self.steps_in_flight.is_empty() {
                return false;
            }
            let Some(victim) = self.holders().victim_for_growth() else { return false };
            self.preempt(victim, now);
        }
        if !self.limits.groups.windows().is_empty() {
            self.jobs.all_active(|job| {
                admit::top_up_windows(job, &self.pool, &self.limits);
                true
            });
        }
        true
    }

    /// Gives pages to jobs and preempted sequences in turn, and stops at the first that must wait.
    fn admit(&mut self, now: Duration) {
        let slots = self.limits.max_running;
        loop {
            let export = claims::next_claim(&self.jobs, JobClass::Export, slots);
            if export.is_some_and(|claim| self.advance(&claim, now)) {
                continue;
            }
            let Some(claim) = claims::next_claim(&self.jobs, JobClass::Other, slots) else { return };
            // An export that must wait holds up its own tenant and those whose turn is later. Nothing but an export ever
            // holds up an export, or two workers could wait for each other.
            let is_held_up =
                export.is_some_and(|export| export.tenant == claim.tenant || export.turn() <= claim.turn());
            if is_held_up || !self.advance(&claim, now) {
                return;
            }
        }
    }

    /// Grants a claim, or removes something that stands in its way. Returns false if it must wait.
    fn advance(&mut self, claim: &PageClaim, now: Duration) -> bool {
        if !claims::has_slot(&self.jobs, claim, self.limits.max_running)
            || self.host.is_pending(&self.jobs[claim.job].host_wait)
        {
            return false;
        }
        let spare = admit::headroom(&self.jobs, claim.class, &self.limits);
        let Some(job) = self.jobs.get_mut(claim.job) else { return false };
        let mut admission = Admission::prepare(job, claim.index, &self.pool, &self.limits);
        let (pages, fresh) = (admission.pages(), admission.kv.missing_pages(admission.reach));
        let missing = self.pool.shortfall(fresh + spare);
        if missing == 0 {
            let names = &job.sequences[claim.index].names[..admission.reusable_pages];
            let keys = self.host.longer_hit(names, admission.kv.computed, self.limits.groups, &self.pool);
            if self.host.prepare(&mut job.host_wait, &keys, [fresh, spare], &self.pool, &mut self.outbox) {
                return false;
            }
        } else if self.host.held_in_pool() >= missing {
            return false;
        }
        job.host_wait = HostWait::default();
        if missing == 0 && admission.kv.grow(admission.reach, &self.pool, spare) {
            self.grant(claim, admission, now);
            return true;
        }
        let writes_give_way = self.saves.give_way(missing, &mut self.outbox);
        drop(admission);
        if self.unblock(claim.job, pages) {
            return true;
        }
        // If writes to storage are about to release their pages, wait for those and preempt nobody.
        !writes_give_way && self.reclaim(claim, pages, missing, now)
    }

    fn grant(&mut self, claim: &PageClaim, Admission { kv, cached_tokens, .. }: Admission, now: Duration) {
        let is_new = self.jobs.activate(claim.job);
        let Some(job) = self.jobs.get_mut(claim.job) else { return };
        job.sequences[claim.index].kv = Some(kv);
        job.release_shared_prompt();
        let hit = &job.sequences[claim.index].names[..cached_tokens / self.limits.page_tokens()];
        let hit = self.limits.groups.keys(hit, 0);
        self.host.used_again(&hit, &self.pool);
        if is_new {
            self.saves.used_again(&hit, &self.pool);
            self.counters.pool_hits += cached_tokens as u64;
            job.credit_cached(0..cached_tokens);
            job.note_admission(now);
            self.imports.fill(job, None, &self.pool, now, &mut self.outbox);
        }
        // An export may find all its pages cached, and then no step would send them.
        self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
    }

    /// Deals with the two cases in which waiting for pages could last for ever. Returns whether there was one.
    fn unblock(&mut self, id: WorkerJobId, pages: usize) -> bool {
        // A shared prompt is held for choices that all wait for pages themselves.
        if let Some(job) = self.jobs.all_mut().rfind(|job| job.shared_prompt.is_some() && !job.holds_pages()) {
            job.shared_prompt = None;
            return true;
        }
        if admit::could_deadlock(&self.jobs[id], pages, &self.jobs, &self.imports, &self.pool) {
            self.end(id, Outcome::RoomFailed("the pages it needs are reserved for imports".into()));
            return true;
        }
        false
    }

    /// Preempts another tenant for a claim that wants `pages` and is `missing` some. Returns whether it did.
    fn reclaim(&mut self, claim: &PageClaim, pages: usize, missing: usize, now: Duration) -> bool {
        let are_on_their_way = self.imports.awaits_fence() && self.pool.counts().quarantined >= missing;
        if !self.jobs.shares().is_shared() || missing == 0 || are_on_their_way {
            return false;
        }
        let (capacity, page_tokens) = (self.pool.capacity(), self.limits.page_tokens());
        if let Some(victim) = self.holders().victim_for_claim(claim, pages, capacity, page_tokens) {
            self.preempt(victim, now);
            return true;
        }
        // A stream can give up its pages only with no step in flight, which never happens while steps overlap.
        let later = PageHolders { after_steps: true, ..self.holders() };
        if self.limits.overlaps
            && later.victim_for_claim(claim, pages, capacity, page_tokens).is_some()
            && let Some(step) = self.steps_in_flight.back_mut()
        {
            step.must_end_first = true;
        }
        false
    }

    fn holders(&self) -> PageHolders<'_> {
        PageHolders { jobs: &self.jobs, imports: &self.imports, exports: &self.exports, after_steps: false }
    }

    fn preempt(&mut self, victim: Victim, now: Duration) {
        match victim {
            Victim::Sequence(id) => {
                let Some(job) = self.jobs.get_mut(id) else { return };
                job.preempt();
            }
            Victim::Import(transfer, outcome) => {
                self.imports.await_fence(transfer, now);
                // A job that only fetches a prefix stays, and is later preempted like a running one.
                let Some(id) = self.imports.fail(transfer, &outcome.to_string(), &mut self.outbox) else { return };
                self.end(id, outcome);
            }
            Victim::Export(id) => self.end(id, Outcome::RoomFailed("another export needed its pages".into())),
        }
        self.counters.preemptions += 1;
    }
}

/// Transfers and storage.
impl Scheduler {
    pub fn take_offer(
        &mut self,
        Offer { wanted, first_page }: Offer,
        now: Duration,
    ) -> Result<TransferId, &'static str> {
        let transfer = self.outbox.new_transfer();
        match wanted {
            Wanted::Room(room) => {
                let offer = RoomOffer { transfer, room, first_page };
                if let Some(job) = self.exports.enter_offer(offer, now)? {
                    self.open_room(job, offer, now);
                }
            }
            Wanted::Prefix(names) => {
                self.exports.enter_prefix(transfer, self.limits.groups.keys(&names, first_page), now);
                self.send_prefixes();
            }
        }
        Ok(transfer)
    }

    fn send_prefixes(&mut self) {
        let spare = admit::headroom(&self.jobs, JobClass::Other, &self.limits);
        self.exports.send_prefixes(&mut self.host, &self.pool, spare, &mut self.outbox);
    }

    pub fn copied(&mut self, transfer: TransferId, pages: usize) {
        self.host.copied(transfer, pages, &self.pool);
        self.send_prefixes();
    }

    /// Starts an export, now that both its job and its importer's offer have come.
    fn open_room(&mut self, id: WorkerJobId, offer: RoomOffer, now: Duration) {
        let Some(job) = self.jobs.get_mut(id) else { return };
        job.export = Some(offer.transfer);
        let held_tokens = offer.first_page.saturating_mul(self.limits.page_tokens());
        if !matches!(job.spec.route(), Route::Export(room, _) if *room == offer.room && held_tokens <= room.tokens) {
            self.end(id, Outcome::RoomFailed("the offer does not match the room".into()));
        } else if WorkerBug::ExporterFirst.is_planted() && job.stage != JobStage::Waiting {
            self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
        } else if held_tokens == self.limits.groups.transferable(offer.room.tokens)
            && job.reader.first_unread().is_none()
        {
            // The importer has every page already, so there is nothing to compute.
            job.credit_cached(0..held_tokens);
            job.note_admission(now);
            job.sequences.clear();
            self.exports.commit(job, offer.transfer, now, &mut self.outbox);
            self.jobs.activate(id);
        } else {
            self.jobs.enqueue(id);
        }
    }

    pub fn mark_foreign(&mut self, transfer: TransferId) {
        self.imports.mark_foreign(transfer);
    }

    pub fn fail_import(&mut self, transfer: TransferId, reason: &str) {
        if let Some(job) = self.imports.fail(transfer, reason, &mut self.outbox) {
            self.end(job, Outcome::RoomFailed(reason.into()));
        }
    }

    pub fn fail_export(&mut self, transfer: TransferId, reason: &str) {
        if let Some(job) = self.exports.fail(transfer, reason, &mut self.outbox) {
            self.end(job, Outcome::RoomFailed(reason.into()));
        }
    }

    pub fn received(&mut self, transfer: TransferId, result: Result<Transferred, String>, now: Duration) {
        let Some(mut import) = self.imports.take_fenced(transfer) else { return };
        let Some(job) = self.jobs.get_mut(import.job) else { return };
        let (id, origin) = (import.job, import.origin);
        let tokens = match import.deliver(job, result, self.limits.groups) {
            Ok(tokens) => tokens,
            Err(outcome) => return self.end(id, outcome),
        };
        let names = job.publish_arrival(!tokens.is_empty());
        job.release_windows(0);
        if origin == PageOrigin::Storage {
            for name in &names {
                self.pool.mark_stored(name);
            }
        } else {
            self.saves.published(&names, &self.pool);
        }
        self.imports.fill(job, Some(origin), &self.pool, now, &mut self.outbox);
        self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
        match origin {
            PageOrigin::Room => {
                // Another worker computed these tokens. They are charged here too, because this worker's queue decides
                // whose prompt starts next.
                let (tenant, paid) = (job.tenant(), job.sequences[0].paid.max(tokens.start));
                self.jobs.charge(tenant, tokens.end.saturating_sub(paid));
            }
            PageOrigin::PrefixSource => self.counters.peer_hits += tokens.len() as u64,
            PageOrigin::StorageIndex | PageOrigin::Storage => self.counters.storage_hits += tokens.len() as u64,
        }
    }

    pub fn found(&mut self, transfer: TransferId, found: &[bool], now: Duration) {
        let Some(search) = self.imports.take_fenced(transfer) else { return };
        let Some(job) = self.jobs.get_mut(search.job) else { return };
        self.imports.load_found(job, &search, found, &self.pool, now, &mut self.outbox);
        self.exports.send_ready_pages(job, &self.pool, now, &mut self.outbox);
    }

    pub fn sent(&mut self, transfer: TransferId, result: Result<Transferred, String>, now: Duration) {
        let Some(job) = self.exports.finish(transfer).and_then(|id| self.jobs.get_mut(id)) else { return };
        let outcome = match (result, job.stage, &mut job.prefill) {
            (Ok(transferred), JobStage::Committed(at), Some(prefill)) => {
                prefill.report.transfer_bytes += transferred.bytes;
                job.report_prefilled(at, now, &mut self.outbox);
                Outcome::Done
            }
            (Ok(_), ..) => Outcome::RoomFailed("the transfer ended before its commit".into()),
            (Err(reason), ..) => Outcome::RoomFailed(reason),
        };
        let id = job.id;
        self.end(id, outcome);
    }

    pub fn saved(&mut self, transfer: TransferId, stored: usize) {
        self.saves.saved(transfer, stored, &self.pool, &mut self.outbox);
    }

    pub fn touched(&mut self, transfer: TransferId, missing: Vec<PageName>) {
        self.saves.touched(transfer, missing, &self.pool, &mut self.outbox);
    }
}

/// What the core reads and changes between steps.
impl Scheduler {
    pub fn jobs(&self) -> &JobTable {
        &self.jobs
    }

    pub fn job_mut(&mut self, id: WorkerJobId) -> Option<&mut JobState> {
        self.jobs.get_mut(id)
    }

    pub fn order_masks(&mut self, now: Duration) {
        for job in self.jobs.all_mut() {
            job.order_masks(now, &mut self.outbox);
        }
    }

    pub fn take_masks(&mut self, id: WorkerJobId, batch: MaskBatch, now: Duration) {
        let Some(job) = self.jobs.get_mut(id) else { return };
        job.take_masks(batch);
        // In a pipeline, some of its other choices may have got a token meanwhile.
        job.order_masks(now, &mut self.outbox);
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    /// This and the next three take the pool and the host tier as one cache.
    pub fn page_counts(&self) -> PageCounts {
        self.host.counts(&self.pool)
    }

    pub fn cached_names(&self) -> Vec<PageName> {
        self.host.names(&self.pool)
    }

    pub fn take_cache_changes(&mut self) -> NameChanges {
        self.host.take_changes(&self.pool)
    }

    pub fn flush_cache(&mut self) {
        self.host.flush(&self.pool);
    }

    /// Empties the cache, of which nothing is of any more use.
    pub fn forget_pages(&mut self) {
        self.flush_cache();
        self.saves.forget();
    }

    /// Also cancels the writes to storage, and returns whether every page is free.
    pub fn free_pages(&mut self) -> bool {
        self.forget_pages();
        self.saves.give_way(0, &mut self.outbox);
        let counts = self.page_counts();
        counts.free == counts.total
    }

    pub fn oldest_step(&self) -> Option<&InflightStep> {
        self.steps_in_flight.front()
    }

    pub fn counters(&self) -> WorkerCounters {
        WorkerCounters { dropped_pages: self.saves.dropped(&self.pool), ..self.counters }
    }

    /// Whether no job, step, transfer, copy or write is left.
    pub fn is_idle(&self) -> bool {
        self.jobs.all().len() == 0
            && self.steps_in_flight.is_empty()
            && self.imports.is_empty()
            && self.exports.is_empty()
            && self.saves.is_empty()
            && !self.host.is_copying()
            && self.host.held_in_tier() == 0
    }
}
