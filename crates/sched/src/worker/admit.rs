//! Who gets pages, and who gives them up.
//!
//! Pages are taken in one order across the cluster: the importer's, all at once, and then the exporter's.

use std::time::Duration;

use baton_kv::Lease;

use super::job::{Job, Residence, Stage};
use super::{JobId, Outcome, Route, Scheduler};

/// Pages kept back for each running sequence to grow into, so that admitting one seldom preempts another.
const HEADROOM_PAGES: usize = 2;

impl Scheduler {
    /// Gives pages to jobs and preempted sequences in rank order, and stops at the first that must wait.
    pub(super) fn admit(&mut self, now: Duration) {
        loop {
            let resumable = self.active_jobs().find_map(|job| Some((job.rank, job.next_to_resume()?)));
            let queued = self.queue.first().map(|&rank| (rank, 0));
            let Some((rank, index)) = resumable.into_iter().chain(queued).min() else { return };
            if !self.has_slot(rank.holds_nothing) {
                return;
            }
            if self.give_pages(rank.id, index) {
                if self.queue.remove(&rank) {
                    self.active.insert(rank);
                    self.start(rank.id, now);
                }
            } else if !self.unblock(rank.id) {
                return;
            }
        }
    }

    fn has_slot(&self, decodes: bool) -> bool {
        let alike = self.active_jobs().filter(|job| job.is_export() != decodes);
        alike.map(|job| job.residents().count()).sum::<usize>() < self.limits.max_running
    }

    /// What running sequences may soon need. An export ignores imports, which may be waiting for it.
    fn headroom(&self, for_export: bool) -> usize {
        let growth = |job: &Job| -> usize {
            let to_come =
                job.residents().map(|(sequence, at)| job.final_pages(sequence).saturating_sub(at.lease.len()));
            to_come.map(|pages| pages.min(HEADROOM_PAGES)).sum()
        };
        self.active_jobs().filter(|job| !for_export || job.stage == Stage::Running).map(growth).sum()
    }

    /// Reserves pages for all the tokens of a sequence and one more, starting from the longest prefix at hand.
    fn give_pages(&mut self, id: JobId, index: usize) -> bool {
        let page_tokens = self.limits.page_tokens;
        let spare = self.headroom(self.jobs[&id].is_export());
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        job.name_pages(index);
        let mut reusable = job.reusable_pages(index);
        if let (Route::Import(room), Stage::Waiting) = (job.route, job.stage) {
            reusable = reusable.min(room.tokens / page_tokens);
        }
        let sequence = &job.sequences[index];
        let wanted = (sequence.tokens.len().div_ceil(page_tokens) + 1).min(job.final_pages(sequence));

        let hit = self.pool.lookup(&sequence.names[..reusable]);
        let cached = hit.len() * page_tokens;
        let mut residence = match job.trunk.as_ref().filter(|trunk| trunk.tokens > cached) {
            Some(trunk) => {
                drop(hit);
                let full = trunk.tokens / page_tokens;
                let partial: Option<Lease> = (full < trunk.lease.len()).then(|| trunk.lease.share(full..full + 1));
                let forked = Residence::new(trunk.lease.fork(full), trunk.tokens, page_tokens);
                Residence { foreign: trunk.foreign, copy_from: partial, ..forked }
            }
            None => Residence::new(hit, cached, page_tokens),
        };
        if !self.pool.grow(&mut residence.lease, wanted, spare) {
            let missing = wanted.saturating_sub(residence.lease.len());
            self.saves.give_way(self.pool.shortfall(missing + spare), &mut self.outbox);
            return false;
        }
        if job.stage.is_waiting() {
            self.saves.used_again(&sequence.names[..cached / page_tokens], &self.pool);
            self.counters.pool_hits += cached as u64;
            job.credit_cached(0..cached);
        }
        job.sequences[index].residence = Some(residence);
        job.release_trunk();
        true
    }

    /// Removes a cause of waiting that time would not remove. Returns whether there was one.
    fn unblock(&mut self, id: JobId) -> bool {
        let mut idle = self.jobs.values_mut().filter(|job| job.trunk.is_some() && job.residents().next().is_none());
        if let Some(job) = idle.next_back() {
            job.trunk = None;
            return true;
        }
        let job = &self.jobs[&id];
        let importing = self.active_jobs().filter(|job| self.imports.awaits_room(job.stage));
        let reserved: usize = importing.flat_map(Job::residents).map(|(_, residence)| residence.lease.len()).sum();
        let circular = job.is_export() && job.final_pages(&job.sequences[0]) + reserved > self.pool.capacity();
        if circular {
            self.end(id, Outcome::RoomFailed("the pages it needs are reserved for imports".into()));
        }
        circular
    }

    fn start(&mut self, id: JobId, now: Duration) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Some(report) = &mut job.report {
            report.queued = now.saturating_sub(job.since);
        }
        job.since = now;
        self.fill(id, now);
    }

    /// Makes sure that every running sequence has a page for its last token, preempting the least urgent
    /// ones if need be. Returns false if that has to wait for steps in flight, or for pages on their way back.
    pub(super) fn make_room(&mut self, now: Duration) -> bool {
        loop {
            let (pool, page_tokens) = (&self.pool, self.limits.page_tokens);
            let short = self.active.iter().any(|rank| {
                let sequences = self.jobs.get_mut(&rank.id).into_iter().flat_map(|job| &mut job.sequences);
                sequences.into_iter().any(|sequence| {
                    let pages = sequence.tokens.len().div_ceil(page_tokens);
                    let lease = sequence.residence.as_mut().map(|residence| &mut residence.lease);
                    lease.is_some_and(|lease| lease.len() < pages && !pool.grow(lease, pages, 0))
                })
            });
            if !short {
                return true;
            }
            let freeing =
                self.saves.give_way(self.pool.shortfall(1).max(1), &mut self.outbox) || self.imports.awaits_fence();
            if freeing || !self.in_flight.is_empty() || !self.preempt_one(now) {
                return false;
            }
        }
    }

    /// Takes the pages of the least urgent sequence. Its full pages stay cached, and it resumes from them.
    fn preempt_one(&mut self, now: Duration) -> bool {
        let holds = |job: &&Job| job.stage == Stage::Running && !job.is_export() && job.residents().next().is_some();
        let Some(victim) = self.active_jobs().rev().find(holds).map(|job| job.rank) else { return false };
        // An import loses the work of its sender, so being younger is not enough to make it yield.
        let less_urgent = self.active_jobs().rev().take_while(|job| job.rank.priority > victim.priority);
        let import = less_urgent.filter(|job| !job.is_export()).find_map(|job| self.imports.open(job.stage));
        if let Some(transfer) = import {
            self.preempt_import(transfer, now);
            return true;
        }
        let Some(job) = self.jobs.get_mut(&victim.id) else { return false };
        job.sequences.iter_mut().rev().find_map(|sequence| sequence.residence.take());
        job.tally.preemptions += 1;
        self.counters.preemptions += 1;
        if job.residents().next().is_none() {
            job.trunk = None;
        }
        true
    }
}
