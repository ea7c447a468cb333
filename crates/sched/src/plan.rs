//! Choosing the next step: every sequence that can decode, then prompt chunks within a budget.

use std::time::Duration;

use baton_kv::PageName;
use rustc_hash::FxHashSet;

use super::job::Job;
use super::record::{Flight, FlightChunk};
use super::shares::ByTenant;
use super::{Chunk, Decoding, JobId, Limits, Scheduler, Step};

/// A step being put together.
#[derive(Default)]
struct Draft {
    step: Step,
    flight: Flight,
    /// Prompt pages that this step or one in flight completes.
    claimed: FxHashSet<PageName>,
    /// How many sequences each tenant decodes.
    decodes: ByTenant<usize>,
}

impl Scheduler {
    /// The sequences that [`propose`](Self::propose) can be called for.
    pub fn decoding(&self) -> impl Iterator<Item = Decoding<'_>> {
        self.active_jobs().filter(|job| job.can_run()).flat_map(|job| {
            job.sequences.iter().filter(|sequence| sequence.is_decoding()).filter_map(|sequence| {
                let left = job.prompt_len + job.max_tokens - sequence.tokens.len();
                let max_draft = (left - 1).min(Limits::MAX_DRAFT);
                Some(Decoding { job: job.rank.id, choice: sequence.choice?, tokens: &sequence.tokens, max_draft })
            })
        })
    }

    /// Guesses a decoding sequence's next tokens. Its next step checks as many as fit, and keeps those that
    /// the sampler draws too.
    pub fn propose(&mut self, id: JobId, choice: u32, mut draft: Vec<u32>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(sequence) = job.find(Some(choice)).map(|index| &mut job.sequences[index]) else { return };
        if sequence.is_decoding() {
            draft.truncate((job.prompt_len + job.max_tokens - sequence.tokens.len() - 1).min(Limits::MAX_DRAFT));
            sequence.draft = draft;
        }
    }

    /// Whether another step may start.
    ///
    /// Each stage has one step that decodes. A step queued behind it would read the weights again for work that the next
    /// could have carried, and the sequences in it would stay apart from the others for good.
    pub fn has_room(&self) -> bool {
        let decoding = self.in_flight.iter().filter(|step| step.decodes).count();
        self.in_flight.len() < self.limits.depth && decoding < self.limits.stages
    }

    /// Admits what fits, and returns the next step if there is work and the pipeline has room.
    /// Each step must be answered, in order, by [`record`](Self::record) or [`fail_step`](Self::fail_step).
    pub fn plan(&mut self, now: Duration) -> Option<Step> {
        self.saves.resume();
        if !self.make_room(now) {
            return None;
        }
        self.admit(now);
        self.saves.pump(&self.pool, &mut self.outbox);
        if !self.has_room() {
            return None;
        }
        let running: Vec<JobId> = self.active_jobs().filter(|job| job.can_run()).map(|job| job.rank.id).collect();
        running.iter().for_each(|&id| self.adopt_cached_pages(id, now));

        let claimed = self.in_flight.iter().flat_map(|step| &step.claims).copied().collect();
        let mut draft = Draft { claimed, ..Draft::default() };
        let guesses = self.plan_decodes(&running, &mut draft);
        draft.flight.decodes = !draft.step.chunks.is_empty();
        let prefilled = self.plan_prompts(&running, &mut draft, self.limits.prefill_tokens - guesses);
        self.counters.prefilled += prefilled as u64;
        self.express.spend(prefilled);
        if draft.step.chunks.is_empty() {
            return None;
        }
        self.settle_shares();
        for chunk in &draft.step.chunks {
            self.jobs.entry(chunk.job).and_modify(|job| job.note_first_step(now));
        }
        draft.step.arrived = std::mem::take(&mut self.arrived).into_iter().collect();
        draft.flight.arrived.clone_from(&draft.step.arrived);
        self.in_flight.push_back(draft.flight);
        Some(draft.step)
    }

    /// Skips pages that another job has computed since this one was admitted.
    fn adopt_cached_pages(&mut self, id: JobId, now: Duration) {
        let page_tokens = self.limits.page_tokens;
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.report.is_some()) else { return };
        let reusable = job.reusable_pages(0);
        let sequence = &mut job.sequences[0];
        let Some(residence) = sequence.residence.as_mut().filter(|at| at.computed == at.scheduled && !at.foreign)
        else {
            return;
        };
        let before = residence.computed;
        for page in (before / page_tokens..reusable).take_while(|&page| page < sequence.names.len()) {
            if !residence.lease.adopt(page, &sequence.names[page]) {
                break;
            }
            residence.skip_to((page + 1) * page_tokens);
            residence.published = page + 1;
        }
        let gained = before..residence.computed;
        if !gained.is_empty() {
            self.counters.pool_hits += gained.len() as u64;
            job.credit_cached(gained);
            self.send_ready_pages(id, now);
        }
    }

    /// Returns how many guessed tokens it took.
    fn plan_decodes(&mut self, running: &[JobId], draft: &mut Draft) -> usize {
        // With a pipeline, each step takes its share of the sequences so that every stage has work.
        let residents: usize = self.active_jobs().map(|job| job.residents().count()).sum();
        let places = residents.div_ceil(self.limits.stages).min(self.limits.max_running);
        let mut sequences = Vec::new();
        for job in running.iter().filter_map(|id| self.jobs.get(id)) {
            let can_decode = |&index: &usize| job.sequences[index].is_decoding() && job.runnable(index) > 0;
            sequences.extend((0..job.sequences.len()).filter(can_decode).map(|index| (job.rank.id, index)));
        }
        self.ration_long_sequences(&mut sequences);
        if sequences.len() > if self.shares.is_shared() { places } else { self.limits.max_running } {
            self.share_places(&mut sequences, places);
        }
        // Half the prompt budget is always left to prompts.
        let (allowed, mut guesses) = (self.limits.prefill_tokens / 2, 0);
        sequences.truncate(places);
        // A guess attends to as many positions as the token before it.
        let positions: usize = sequences.iter().map(|(id, index)| self.jobs[id].sequences[*index].tokens.len()).sum();
        let mut spare_positions = self.decode_positions.saturating_sub(positions);
        for (id, index) in sequences {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let sequence = &mut job.sequences[index];
            let Some(residence) = &mut sequence.residence else { continue };
            sequence.steps_missed = 0;
            sequence.draft.truncate((allowed - guesses).min(spare_positions / sequence.tokens.len()));
            let pages = (sequence.tokens.len() + sequence.draft.len()).div_ceil(self.limits.page_tokens);
            // A guess is never worth a preemption.
            if !self.pool.grow(&mut residence.lease, pages, residents) {
                sequence.draft.truncate(residence.lease.len() * self.limits.page_tokens - sequence.tokens.len());
            }
            guesses += sequence.draft.len();
            spare_positions -= sequence.draft.len() * sequence.tokens.len();
            draft.take(job, index, 1, self.limits.page_tokens);
            *draft.decodes.entry(job.tenant).or_default() += 1;
            self.shares.charge(job.tenant, 1);
        }
        guesses
    }

    /// Returns how many prompt tokens it took, which is at most `limit`.
    fn plan_prompts(&mut self, running: &[JobId], draft: &mut Draft, limit: usize) -> usize {
        // Express prompts have the step to themselves. They get twice the tokens of its streams, which therefore add
        // only half to their time.
        let express: Vec<JobId> = running.iter().copied().filter(|&id| self.express.contains(id)).collect();
        if !express.is_empty() {
            let beside_streams = self.limits.mixed_prefill_tokens.max(2 * draft.step.chunks.len());
            let budget = if self.is_streaming() { beside_streams.min(limit) } else { limit };
            let taken = self.take_prompts(&express, draft, budget);
            if taken > 0 {
                return taken;
            }
        }
        let budget = self.prompt_budget().min(limit);
        if !self.shares.is_shared() {
            return self.take_prompts(running, draft, budget);
        }
        // What a tenant cannot use goes to the next.
        let (mut offered, mut taken) = (0, 0);
        for portion in self.share_prompts(running, &draft.decodes, budget, limit) {
            offered += portion.tokens;
            taken += self.take_prompts(&portion.jobs, draft, offered - taken);
        }
        taken
    }

    /// Takes prompt tokens of these jobs in their order, and returns how many.
    fn take_prompts(&mut self, running: &[JobId], draft: &mut Draft, budget: usize) -> usize {
        let page_tokens = self.limits.page_tokens;
        let mut left = budget;
        // First, with half the budget, prompts that are nearly done, so that they do not wait behind a long one.
        for short_only in [true, false] {
            for id in running {
                let Some(job) = self.jobs.get_mut(id).filter(|job| job.can_run()) else { continue };
                for index in 0..job.sequences.len() {
                    let sequence = &job.sequences[index];
                    let count = job.runnable(index).min(left);
                    let Some(residence) = sequence.residence.as_ref().filter(|_| count > 0) else { continue };
                    if sequence.is_decoding() || short_only && sequence.unscheduled() + budget / 2 > left {
                        continue;
                    }
                    let pages = residence.scheduled / page_tokens..(residence.scheduled + count) / page_tokens;
                    if job.report.is_some() && !residence.foreign {
                        // Another job is computing this very page: adopt it after that step.
                        if pages.start < job.reusable_pages(index)
                            && draft.claimed.contains(&sequence.names[pages.start])
                        {
                            continue;
                        }
                        draft.claimed.extend(&sequence.names[pages.clone()]);
                        draft.flight.claims.extend(&sequence.names[pages]);
                    }
                    self.shares
                        .charge(job.tenant, count.min((residence.scheduled + count).saturating_sub(sequence.paid)));
                    draft.take(job, index, count, page_tokens);
                    left -= count;
                }
            }
        }
        budget - left
    }
}

impl Draft {
    /// Adds the next `count` tokens of a sequence, and its guesses if it is decoding.
    fn take(&mut self, job: &mut Job, index: usize, count: usize, page_tokens: usize) {
        let sequence = &mut job.sequences[index];
        let guesses = Some(std::mem::take(&mut sequence.draft)).filter(|_| sequence.is_decoding()).unwrap_or_default();
        let Some(residence) = &mut sequence.residence else { return };
        let (start, end) = (residence.scheduled, residence.scheduled + count);
        residence.scheduled = end;
        if let Some(source) = residence.copy_from.take() {
            self.step.copies.push((source.pages()[0], residence.lease.pages()[start / page_tokens]));
            self.flight.sources.push(source);
        }
        let rows = job.unread.start..job.unread.end.min(end).max(job.unread.start);
        job.unread.start = rows.end;
        let draws = if sequence.choice.is_some() && end == sequence.tokens.len() { 1 + guesses.len() } else { 0 };
        let pages = residence.lease.share(0..(end + guesses.len()).div_ceil(page_tokens));
        let (id, choice) = (job.rank.id, sequence.choice);
        let tokens = [&sequence.tokens[start..end], &guesses].concat();
        self.step.chunks.push(Chunk { job: id, choice, start, tokens, pages: pages.pages().to_vec(), rows, draws });
        self.flight.chunks.push(FlightChunk { job: id, choice, end, guesses, _pages: pages });
    }
}
