//! Recording a finished step. Every token, the first too, is accepted here.

use std::time::Duration;

use baton_kv::{Lease, PageId, PageName};

use super::job::Trunk;
use super::{Action, JobId, Outcome, Scheduler};

/// A step in flight. It holds what it touches, so its sequences can be dropped at any time.
#[derive(Default)]
pub(super) struct Flight {
    pub chunks: Vec<FlightChunk>,
    /// Pages that it copies from.
    pub sources: Vec<Lease>,
    /// Prompt pages that it completes.
    pub claims: Vec<PageName>,
    pub arrived: Vec<PageId>,
    pub decodes: bool,
}

pub(super) struct FlightChunk {
    pub job: JobId,
    pub choice: Option<u32>,
    /// Where its known tokens end, and its guesses begin.
    pub end: usize,
    pub guesses: Vec<u32>,
    pub _pages: Lease,
}

impl Scheduler {
    /// The oldest step is done. `drawn` has, for each of its chunks, one token for each draw.
    pub fn record(&mut self, drawn: &[Vec<u32>], now: Duration) {
        let Some(flight) = self.in_flight.pop_front() else { return };
        for (number, (chunk, drawn)) in flight.chunks.iter().zip(drawn).enumerate() {
            self.record_chunk(number, chunk, drawn, now);
        }
    }

    /// The oldest step could not be run. Its jobs end.
    pub fn fail_step(&mut self, reason: &str) {
        let Some(flight) = self.in_flight.pop_front() else { return };
        self.arrived.extend(flight.arrived);
        flight.chunks.iter().for_each(|chunk| self.end(chunk.job, Outcome::Failed(reason.into())));
    }

    fn record_chunk(&mut self, number: usize, chunk: &FlightChunk, drawn: &[u32], now: Duration) {
        let id = chunk.job;
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(index) = job.find(chunk.choice) else { return };
        let sequence = &mut job.sequences[index];
        let Some(residence) = &mut sequence.residence else { return };
        residence.computed = chunk.end;
        if chunk.end < sequence.tokens.len() || job.is_export() {
            self.publish(id, index);
            return self.send_ready_pages(id, now);
        }

        self.report_prefilled(id, now);
        let finished = match chunk.choice {
            Some(choice) => self.accept_tokens(number, chunk, choice, drawn),
            None => true,
        };
        self.publish(id, index);
        let Some(job) = self.jobs.get_mut(&id).filter(|_| finished) else { return };
        self.saves.finished(&job.sequences.remove(index), &self.pool);
        if job.sequences.is_empty() {
            self.end(id, Outcome::Done);
        }
    }

    /// Reports, once, that the prompt is in place, and lets the other choices start from it.
    fn report_prefilled(&mut self, id: JobId, now: Duration) {
        if self.jobs[&id].report.is_none() {
            return;
        }
        // The trunk shares pages, and a shared page must not wait for one holder to name it.
        self.publish(id, 0);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(mut report) = job.report.take() else { return };
        report.prefill = now.saturating_sub(job.since);
        self.express.remove(id);
        self.outbox.push(Action::Prefilled { job: id, report });
        if let (true, Some(first)) = (job.sequences.len() > 1, &job.sequences[0].residence) {
            let tokens = job.prompt_len - 1;
            let lease = first.lease.fork(tokens.div_ceil(self.limits.page_tokens));
            job.trunk = Some(Trunk { lease, tokens, foreign: first.foreign });
        }
    }

    /// Keeps drawn tokens up to the first that was not guessed. Returns whether the choice is over.
    fn accept_tokens(&mut self, number: usize, chunk: &FlightChunk, choice: u32, drawn: &[u32]) -> bool {
        let Some(job) = self.jobs.get_mut(&chunk.job) else { return false };
        let Some(index) = job.find(chunk.choice) else { return false };
        if std::mem::take(&mut job.first_cancelled) {
            return true;
        }
        let (mut right_guesses, mut finish) = (0, None);
        for (draw, &id) in drawn.iter().enumerate() {
            finish = job.accept(index, id);
            self.counters.generated += 1;
            self.outbox.push(Action::Token { job: chunk.job, choice, id, finish, chunk: number, draw });
            if finish.is_some() || chunk.guesses.get(draw) != Some(&id) {
                break;
            }
            right_guesses += 1;
        }
        if let Some(residence) = &mut job.sequences[index].residence {
            residence.skip_to(chunk.end + right_guesses);
        }
        self.shares.charge(job.tenant, right_guesses);
        job.tally.verify_steps += u32::from(!chunk.guesses.is_empty());
        job.tally.accepted_tokens += right_guesses as u32;
        self.counters.drafted += chunk.guesses.len() as u64;
        self.counters.accepted += right_guesses as u64;
        finish.is_some()
    }

    /// Enters a sequence's newly filled pages in the prefix cache, and offers them to storage.
    pub(super) fn publish(&mut self, id: JobId, index: usize) {
        let entered = self.cache_filled_pages(id, index);
        self.saves.published(&entered, &self.pool);
    }

    /// Gives the names that are new to the cache.
    pub(super) fn cache_filled_pages(&mut self, id: JobId, index: usize) -> Vec<PageName> {
        let Some(job) = self.jobs.get_mut(&id) else { return Vec::new() };
        job.name_pages(index);
        let sequence = &mut job.sequences[index];
        let Some(residence) = sequence.residence.as_mut().filter(|residence| !residence.foreign) else {
            return Vec::new();
        };
        let full = residence.computed / self.limits.page_tokens;
        let filled = std::mem::replace(&mut residence.published, full)..full;
        let named = filled.map(|page| (page, sequence.names[page]));
        named.filter(|(page, name)| residence.lease.publish(*page, name)).map(|(_, name)| name).collect()
    }
}
