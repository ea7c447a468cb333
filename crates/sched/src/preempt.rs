//! Who gives up pages: for a sequence that has to grow, or for a tenant that has less than its share.

use std::time::Duration;

use baton_kv::PageId;
use rustc_hash::FxHashSet;

use super::admit::Shortage;
use super::claims::Claim;
use super::job::{Job, Stage};
use super::shares::ByTenant;
use super::{JobId, Outcome, Scheduler};
use baton_protocol::TenantId;

impl Scheduler {
    /// Makes sure that every running sequence has a page for its last token, preempting others if need be. Returns false
    /// if that has to wait for steps in flight, or for pages on their way back.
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

    /// Takes the pages of the least urgent sequence, from the tenant that holds the most for its weight.
    fn preempt_one(&mut self, now: Duration) -> bool {
        let tenants = match self.shares.is_shared() {
            true => self.by_holding(&self.pages_held()),
            false => self.shares.tenants().map(|(tenant, _)| tenant.id).collect(),
        };
        for tenant in tenants {
            let jobs = || self.active_jobs().rev().filter(|job| job.tenant == tenant && !job.is_export());
            let running = jobs().find(|job| job.stage == Stage::Running && job.residents().next().is_some());
            let Some(victim) = running.map(|job| job.rank) else {
                let Some(import) = jobs().find(|job| self.can_yield(job)).map(|job| job.rank.id) else { continue };
                self.take_pages(import, now);
                return true;
            };
            // An import loses the work of its sender, so being younger is not enough to make it yield.
            let mut less_urgent = jobs().take_while(|job| job.rank.priority > victim.priority);
            let import = less_urgent.find_map(|job| self.imports.open(job.stage));
            drop(less_urgent);
            match import {
                Some(transfer) => {
                    self.preempt_import(transfer, Outcome::Overloaded("a more urgent request needed its pages"), now)
                }
                None => self.take_pages(victim.id, now),
            }
            return true;
        }
        false
    }

    /// Takes one sequence's pages for a claim that is within its tenant's share of the pool, from the tenant that is most
    /// over its own. Returns whether it did.
    pub(super) fn reclaim(&mut self, claim: &Claim, shortage: Shortage, now: Duration) -> bool {
        let on_their_way = self.imports.awaits_fence() && self.pool.counts().quarantined >= shortage.missing;
        if !self.shares.is_shared() || shortage.missing == 0 || on_their_way {
            return false;
        }
        let mut held = self.pages_held();
        let own = held.insert(claim.tenant, usize::MAX).unwrap_or(0);
        let shares = self.shares.divide(self.pool.capacity(), &held);
        held.remove(&claim.tenant);
        if (own + shortage.wanted) as f64 > shares[&claim.tenant] {
            return false;
        }
        // Two busy tenants overtake each other all the time. To preempt for that would thrash, so the victim must be
        // ahead by as much as it could have to compute again.
        let must_yield = |tenant: &TenantId| {
            let ahead = (self.shares.lead(*tenant) - claim.lead) * self.shares.weight(*tenant);
            held[tenant] as f64 > shares[tenant]
                && (claim.express || ahead > (held[tenant] * self.limits.page_tokens) as f64)
        };
        let victim = self.by_holding(&held).into_iter().filter(must_yield).find_map(|tenant| {
            // An export's importer already holds pages for it, so it yields only to another export.
            let mut jobs = self.active_jobs().rev().filter(|job| job.rank.holds_nothing >= claim.rank.holds_nothing);
            // Sparing express jobs keeps two of them from taking the same pages from each other for ever.
            let yields =
                |job: &&Job| job.tenant == tenant && !self.express.contains(job.rank.id) && self.can_yield(job);
            Some(jobs.find(yields)?.rank.id)
        });
        victim.map(|job| self.take_pages(job, now)).is_some()
    }

    /// A page that several of a tenant's sequences share counts once.
    fn pages_held(&self) -> ByTenant<usize> {
        let mut pages = ByTenant::<FxHashSet<PageId>>::new();
        for job in self.active_jobs() {
            pages.entry(job.tenant).or_default().extend(job.residents().flat_map(|(_, at)| at.lease.pages()));
        }
        pages.into_iter().map(|(tenant, pages)| (tenant, pages.len())).collect()
    }

    /// The tenants, from the one that holds the most for its weight.
    fn by_holding(&self, held: &ByTenant<usize>) -> Vec<TenantId> {
        let holding = |tenant: &TenantId| held[tenant] as f64 / self.shares.weight(*tenant);
        let mut tenants: Vec<TenantId> = held.keys().copied().collect();
        tenants.sort_by(|a, b| holding(b).total_cmp(&holding(a)));
        tenants
    }

    /// Whether [`take_pages`](Self::take_pages) would free pages, with no step or outgoing transfer still holding them.
    fn can_yield(&self, job: &Job) -> bool {
        let idle = job.residents().last().is_some_and(|(_, at)| at.computed == at.scheduled);
        let has_sent = job.export.is_some_and(|transfer| self.exports.has_sent(transfer));
        self.imports.awaits_room(job.stage) || job.stage == Stage::Running && idle && !has_sent
    }

    /// Takes the pages of a job's last sequence that has any. Its full pages stay cached, and it resumes from them.
    fn take_pages(&mut self, id: JobId, now: Duration) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if let Stage::Filling(transfer) = job.stage {
            return self.preempt_import(transfer, Outcome::Displaced, now);
        }
        if let Some(sequence) = job.sequences.iter_mut().rev().find(|sequence| sequence.residence.is_some()) {
            sequence.paid = sequence.residence.take().map_or(0, |residence| residence.computed).max(sequence.paid);
        }
        job.tally.preemptions += 1;
        self.counters.preemptions += 1;
        if job.residents().next().is_none() {
            job.trunk = None;
        }
    }
}
