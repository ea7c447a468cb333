//! Choosing the next step: every sequence that can decode, then chunks of prompts within a budget.

use std::collections::VecDeque;

use baton_kv::{PageName, PagePool};
use baton_protocol::Step;
use rustc_hash::FxHashSet;

use crate::ids::WorkerJobId;
use crate::job::JobState;
use crate::limits::WorkerLimits;
use crate::pacing::StepBudget;
use crate::recurrent::SavedStates;
use crate::sequence_kv::Reach;
use crate::shares::ByTenant;
use crate::step::InflightStep;
use crate::table::JobTable;
use crate::turns::{self, SequenceKey};

pub struct PlannedStep {
    pub step: Step,
    pub inflight: InflightStep,
    pub prompt_tokens: usize,
}

pub struct StepPlanner<'a> {
    jobs: &'a mut JobTable,
    pool: &'a PagePool,
    limits: &'a WorkerLimits,
    budget: StepBudget,
    step: Step,
    inflight: InflightStep,
    /// The prompt pages that this step or one in flight completes.
    under_way: FxHashSet<PageName>,
    /// How many sequences each tenant decodes in this step.
    decodes: ByTenant<usize>,
    /// Sequences may go on from the tokens that the one step in flight is sampling.
    may_follow: bool,
    /// A draft is never worth a preemption, so it leaves a page in each group for each resident sequence.
    spare_pages: usize,
    /// How many more prompt tokens the engine takes in this step. Only an image that runs whole may use more than its
    /// share of them.
    spare_tokens: usize,
}

impl<'a> StepPlanner<'a> {
    pub fn new(
        jobs: &'a mut JobTable,
        pool: &'a PagePool,
        limits: &'a WorkerLimits,
        budget: StepBudget,
        earlier: &VecDeque<InflightStep>,
    ) -> Self {
        let under_way = earlier.iter().flat_map(|step| &step.completes).copied().collect();
        let (step, inflight, decodes) = Default::default();
        let may_follow = may_follow(limits, earlier);
        let (spare_pages, spare_tokens) = (0, limits.prefill_tokens);
        Self { jobs, pool, limits, budget, step, inflight, under_way, decodes, may_follow, spare_pages, spare_tokens }
    }

    /// Gives `None` if no job has work that can run.
    pub fn plan(mut self) -> Option<PlannedStep> {
        let has_prompt = |job: &&JobState| {
            job.can_run() && job.sequences.iter().any(|sequence| sequence.unscheduled() > 0 && !sequence.is_decoding())
        };
        let prompts: Vec<WorkerJobId> = self.jobs.active().filter(has_prompt).map(|job| job.id).collect();
        let owed = self.owed_image(&prompts);
        self.spare_tokens -= self.add_decodes(owed.map_or(0, |(_, tokens)| tokens));
        self.inflight.decodes = !self.step.chunks.is_empty();
        let prompt_tokens = match owed.map_or(0, |(sequence, tokens)| self.take_chunk(sequence, tokens)) {
            0 => self.add_prompts(&prompts, self.spare_tokens),
            taken => taken,
        };
        if self.step.chunks.is_empty() {
            return None;
        }
        self.jobs.express_mut().spend(prompt_tokens);
        self.jobs.settle_shares();
        Some(PlannedStep { step: self.step, inflight: self.inflight, prompt_tokens })
    }

    /// Finds the first sequence that is owed a step for an image, and the tokens that it needs.
    fn owed_image(&self, prompts: &[WorkerJobId]) -> Option<(SequenceKey, usize)> {
        prompts.iter().find_map(|&id| {
            let job = &self.jobs[id];
            job.sequences.iter().enumerate().find_map(|(index, sequence)| {
                let start = sequence.kv.as_ref().filter(|_| sequence.is_owed_a_step)?.scheduled;
                let image = job.spec.whole_images.at(start)?;
                Some((SequenceKey { job: id, index }, image.end - start))
            })
        })
    }

    /// Returns how many draft tokens it took. They leave at least `reserved` of the step's prompt tokens.
    fn add_decodes(&mut self, reserved: usize) -> usize {
        let residents: usize = self.jobs.all().map(|job| job.residents().count()).sum();
        self.spare_pages = residents * self.limits.groups.attention();
        let sequences = self.choose_decodes(residents);
        // Half of the prompt budget is always left to prompts.
        let (allowed, mut taken) =
            ((self.limits.prefill_tokens / 2).min(self.spare_tokens.saturating_sub(reserved)), 0);
        // A draft token attends to as many positions as the token before it.
        let mut spare_positions = self.budget.decode_positions.saturating_sub(turns::positions(self.jobs, &sequences));
        let page_tokens = self.limits.page_tokens();
        for SequenceKey { job, index } in sequences {
            let Some(job) = self.jobs.get_mut(job) else { continue };
            let sequence = &mut job.sequences[index];
            if let Some(masks) = &sequence.masks {
                sequence.draft.clone_from(&masks.draft);
            }
            let length = sequence.tokens.len();
            sequence.draft.truncate(sequence.max_draft(&job.spec).min(allowed - taken).min(spare_positions / length));
            let Some(kv) = &mut sequence.kv else { continue };
            // Behind a step in flight, a sequence may lack the page for its token. It gets that once the step has ended.
            let end = kv.scheduled + 1;
            if !kv.grow(Reach::all(end.div_ceil(page_tokens)), self.pool, 0) {
                continue;
            }
            let mut states = SavedStates::default();
            if end > length {
                sequence.draft.clear();
            }
            if !sequence.draft.is_empty() {
                let spare = self.spare_pages;
                if !kv.grow(Reach::all((end + sequence.draft.len()).div_ceil(page_tokens)), self.pool, spare) {
                    sequence.draft.truncate(kv.end() * page_tokens - end);
                }
                if let Some(state) = &kv.state {
                    states = state.reserve_drafts(sequence.draft.len(), self.pool, spare);
                    sequence.draft.truncate(states.draft_tokens());
                }
            }
            sequence.steps_missed = 0;
            taken += sequence.draft.len();
            spare_positions -= sequence.draft.len() * length;
            let chain = job.reserve_chain(index, 1, self.budget.chain_tokens, self.pool, self.spare_pages);
            self.inflight.add_chunk(&mut self.step, job, (index, 1), states, chain, self.pool);
            let tenant = job.tenant();
            *self.decodes.entry(tenant).or_default() += 1;
            self.jobs.charge(tenant, 1);
        }
        taken
    }

    fn choose_decodes(&mut self, residents: usize) -> Vec<SequenceKey> {
        let mut sequences = Vec::new();
        for job in self.jobs.active().filter(|job| job.can_run()) {
            let can_decode = |&index: &usize| {
                let sequence = &job.sequences[index];
                sequence.is_decoding() && job.runnable(index) > 0 || self.may_follow && sequence.can_follow(&job.spec)
            };
            sequences
                .extend((0..job.sequences.len()).filter(can_decode).map(|index| SequenceKey { job: job.id, index }));
        }
        // In a pipeline, each step takes only its share of the sequences, so that every stage has work.
        let size = residents.div_ceil(self.limits.stages).min(self.limits.max_running);
        let mut left_out = turns::leave_out_long(self.jobs, &mut sequences, self.budget.decode_positions);
        if sequences.len() > if self.jobs.shares().is_shared() { size } else { self.limits.max_running } {
            turns::sort_by_turn(self.jobs, &mut sequences, size);
            left_out.extend(sequences.split_off(size));
        }
        for SequenceKey { job, index } in left_out {
            if let Some(job) = self.jobs.get_mut(job) {
                job.sequences[index].steps_missed += 1;
            }
        }
        sequences.truncate(size);
        sequences
    }

    /// Returns how many prompt tokens it took. Only an encoder's last prompt can take that past `limit`.
    fn add_prompts(&mut self, prompts: &[WorkerJobId], limit: usize) -> usize {
        if prompts.is_empty() {
            return 0;
        }
        // Express prompts share the step with no other prompts. They get twice the tokens of its streams, which
        // therefore add only half to their time.
        let express: Vec<WorkerJobId> =
            prompts.iter().copied().filter(|&id| self.jobs.express().contains(id)).collect();
        if !express.is_empty() {
            let beside_streams = self.budget.mixed_prefill_tokens.max(2 * self.step.chunks.len());
            let taken =
                self.take_prompts(&express, if self.jobs.has_streams() { beside_streams.min(limit) } else { limit });
            if taken > 0 {
                return taken;
            }
        }
        let budget = prompt_budget(self.jobs, self.limits, &self.budget).min(limit);
        if !self.jobs.shares().is_shared() {
            return self.take_prompts(prompts, budget);
        }
        // What a tenant cannot use goes to the next.
        let (mut offered, mut taken) = (0, 0);
        for portion in
            turns::share_prompts(self.jobs, prompts, &self.decodes, budget, limit, self.limits.prefill_tokens)
        {
            offered += portion.tokens;
            taken += self.take_prompts(&portion.jobs, offered.saturating_sub(taken));
        }
        taken
    }

    /// Takes prompt tokens of these jobs in their order, and returns how many. An image may take it past the budget.
    fn take_prompts(&mut self, jobs: &[WorkerJobId], budget: usize) -> usize {
        let mut taken = 0;
        // Half of the budget goes first to prompts that are nearly done, so that they do not wait behind a long one.
        for nearly_done_only in [true, false] {
            for &job in jobs {
                for index in 0..self.jobs[job].sequences.len() {
                    let left = budget.saturating_sub(taken);
                    if !nearly_done_only || self.jobs[job].sequences[index].unscheduled() + budget / 2 <= left {
                        taken += self.take_chunk(SequenceKey { job, index }, left);
                    }
                }
            }
        }
        taken
    }

    /// Takes up to `most` tokens of one prompt, or the rest of an image that must run whole, and returns how many.
    /// An encoder's prompt cannot be cut, so any budget takes all of it. If it had to fit, shorter prompts could keep it
    /// waiting for ever.
    fn take_chunk(&mut self, SequenceKey { job, index }: SequenceKey, most: usize) -> usize {
        let Some(job) = self.jobs.get_mut(job) else { return 0 };
        let (sequence, page_tokens) = (&job.sequences[index], self.limits.page_tokens());
        let Some(kv) = &sequence.kv else { return 0 };
        let is_whole = job.spec.is_encoder && most > 0;
        let held = (kv.end() * page_tokens).saturating_sub(kv.scheduled);
        let (held, most, spare) = if is_whole { [usize::MAX; 3].into() } else { (held, most, self.spare_tokens) };
        let possible = job.runnable(index).min(held);
        let wanted = kv.scheduled..kv.scheduled + possible.min(most);
        let count = job.spec.whole_images.chunk_end(wanted) - kv.scheduled;
        if !(1..=possible).contains(&count) || sequence.is_decoding() {
            return 0;
        }
        if count > spare {
            job.sequences[index].is_owed_a_step = true;
            return 0;
        }
        let end = kv.scheduled + count;
        if job.is_prefilling() && !kv.is_foreign && !job.spec.is_encoder {
            let pages = kv.scheduled / page_tokens..end / page_tokens;
            // Another job is computing this very page, so this one waits a step and adopts it.
            if pages.start < job.reusable_pages(index) && self.under_way.contains(&sequence.names[pages.start]) {
                return 0;
            }
            self.under_way.extend(&sequence.names[pages.clone()]);
            self.inflight.completes.extend(&sequence.names[pages]);
        }
        let (tenant, unpaid) = (job.tenant(), count.min(end.saturating_sub(sequence.paid)));
        job.sequences[index].is_owed_a_step = false;
        self.spare_tokens = self.spare_tokens.saturating_sub(count);
        let chain = job.reserve_chain(index, count, self.budget.chain_tokens, self.pool, self.spare_pages);
        self.inflight.add_chunk(&mut self.step, job, (index, count), SavedStates::default(), chain, self.pool);
        self.jobs.charge(tenant, unpaid);
        count
    }
}

/// Whether the next step may decode behind the one in flight. If one sequence had to wait for the host, it would fall into
/// every second step, so then they all wait.
pub fn may_follow(limits: &WorkerLimits, in_flight: &VecDeque<InflightStep>) -> bool {
    limits.overlaps && in_flight.len() == 1 && !in_flight[0].must_end_first
}

/// The prompt tokens of an ordinary step. Inputs are taken only between steps, so steps are short while a stream or an
/// express job may be waiting for one.
pub fn prompt_budget(jobs: &JobTable, limits: &WorkerLimits, budget: &StepBudget) -> usize {
    // A quiet tenant's request may come at any time, and should wait for at most one full step in all. It can meet two
    // steps, because of its handoff or of a GPU's queue, so a worker that has seen several tenants halves them.
    let full = limits.prefill_tokens.div_ceil(if jobs.shares().has_been_shared() { 2 } else { 1 });
    let most = full.min(budget.prefill_tokens);
    if jobs.express().is_empty() && !jobs.has_streams() { most } else { most.min(budget.mixed_prefill_tokens) }
}
