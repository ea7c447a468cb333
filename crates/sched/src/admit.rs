//! Giving out pages.
//!
//! Pages are taken in one order across the cluster: the importer's, all at once, and then the exporter's.

use std::time::Duration;

use baton_kv::Lease;

use super::claims::Claim;
use super::job::{Job, Residence, Stage};
use super::{JobId, Outcome, Route, Scheduler};

/// Pages kept back for each running sequence to grow into, so that admitting one seldom preempts another.
const HEADROOM_PAGES: usize = 2;

/// Why a sequence got no pages.
#[derive(Clone, Copy, Default)]
pub(super) struct Shortage {
    /// The pages that it would hold.
    pub wanted: usize,
    /// How many others would have to let go of, unless writes to storage are already doing so.
    pub missing: usize,
}

impl Scheduler {
    /// Gives pages to jobs and preempted sequences in turn, and stops at the first that must wait.
    pub(super) fn admit(&mut self, now: Duration) {
        loop {
            let export = self.next_claim(true);
            if export.is_some_and(|claim| self.advance(&claim, now)) {
                continue;
            }
            // An export that must wait holds up its own tenant and those whose turn is later. Nothing but an export ever
            // holds up an export, or two workers could wait for each other.
            let may_pass =
                |claim: &Claim| export.is_none_or(|it| it.tenant != claim.tenant && claim.turn() < it.turn());
            if !self.next_claim(false).filter(may_pass).is_some_and(|claim| self.advance(&claim, now)) {
                return;
            }
        }
    }

    /// Grants a claim, or removes something that stands in its way. Returns false if it must wait.
    fn advance(&mut self, claim: &Claim, now: Duration) -> bool {
        let &Claim { tenant, rank, index, .. } = claim;
        if !self.has_slot(claim) {
            return false;
        }
        if let Err(shortage) = self.give_pages(rank.id, index) {
            return self.unblock(rank.id) || self.reclaim(claim, shortage, now);
        }
        if self.queue.remove(&(tenant, rank)) {
            self.active.insert(rank);
            self.waive_uncontested_import(rank.id);
            self.start(rank.id, now);
        } else {
            // A preempted export may find all its pages cached, and then no step would send them.
            self.send_ready_pages(rank.id, now);
        }
        true
    }

    /// An import is charged only when it arrives, which may be long after. If no other tenant wanted its place, it used an
    /// idle share, and to charge for a whole burst of those would starve its tenant afterwards.
    fn waive_uncontested_import(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let ends = [self.queue.first(), self.queue.last()];
        if let (Route::Import(room), true) = (job.route, ends.iter().flatten().all(|(tenant, _)| *tenant == job.tenant))
        {
            job.sequences[0].paid = room.tokens;
        }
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
    fn give_pages(&mut self, id: JobId, index: usize) -> Result<(), Shortage> {
        let page_tokens = self.limits.page_tokens;
        let spare = self.headroom(self.jobs[&id].is_export());
        let Some(job) = self.jobs.get_mut(&id) else { return Err(Shortage::default()) };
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
            let missing = self.pool.shortfall(wanted.saturating_sub(residence.lease.len()) + spare);
            let freeing = self.saves.give_way(missing, &mut self.outbox);
            return Err(Shortage { wanted, missing: if freeing { 0 } else { missing } });
        }
        if job.stage.is_waiting() {
            self.saves.used_again(&sequence.names[..cached / page_tokens], &self.pool);
            self.counters.pool_hits += cached as u64;
            job.credit_cached(0..cached);
        }
        job.sequences[index].residence = Some(residence);
        job.release_trunk();
        Ok(())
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
}
