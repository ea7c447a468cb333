//! Chooses who gives up pages: for a sequence that has to grow, or for a tenant that has less than its share.

use baton_kv::PageId;
use baton_protocol::{Outcome, TenantId};
use rustc_hash::FxHashSet;

use crate::claims::PageClaim;
use crate::export::Exports;
use crate::ids::{TransferId, WorkerJobId};
use crate::import::Imports;
use crate::job::{JobStage, JobState};
use crate::shares::ByTenant;
use crate::table::JobTable;

pub enum Victim {
    /// The job's last sequence that has pages.
    Sequence(WorkerJobId),
    /// A job whose pages are being filled. If they come from a room, it ends with this outcome.
    Import(TransferId, Outcome),
    /// An export whose transfer holds some of its pages, so that it has to end.
    Export(WorkerJobId),
}

impl Victim {
    fn of(job: &JobState) -> Self {
        match job.stage {
            JobStage::Filling(transfer) => Self::Import(transfer, Outcome::Displaced),
            _ => Self::Sequence(job.id),
        }
    }
}

/// A view of everything that holds pages for a job.
pub struct PageHolders<'a> {
    pub jobs: &'a JobTable,
    pub imports: &'a Imports,
    pub exports: &'a Exports,
    /// Looks ahead to when the steps in flight have ended.
    pub after_steps: bool,
}

impl PageHolders<'_> {
    /// The least urgent sequence of the tenant that holds the most pages for its weight.
    pub fn victim_for_growth(&self) -> Option<Victim> {
        let tenants = if self.jobs.shares().is_shared() {
            self.by_holding(&self.pages_held())
        } else {
            self.jobs.shares().tenants().map(|(tenant, _)| tenant.id).collect()
        };
        tenants.into_iter().find_map(|tenant| self.least_urgent(tenant)).or_else(|| self.least_urgent_export())
    }

    /// An export takes a window's pages as it goes, so two of them can be in each other's way. One alone fits, and only
    /// has to wait for transfers to end.
    fn least_urgent_export(&self) -> Option<Victim> {
        let mut running = self.jobs.active().rev().filter(|job| job.stage == JobStage::Running && job.holds_pages());
        let (last, _) = (running.next()?, running.next()?);
        Some(if self.exports.has_sent(last) { Victim::Export(last.id) } else { Victim::Sequence(last.id) })
    }

    fn least_urgent(&self, tenant: TenantId) -> Option<Victim> {
        let jobs = || self.jobs.active().rev().filter(|job| job.tenant() == tenant && !job.is_export());
        let Some(running) = jobs().find(|job| job.stage == JobStage::Running && job.holds_pages()) else {
            return jobs().find(|job| self.can_yield(job)).map(Victim::of);
        };
        // An import loses the work of its sender, so being younger is not enough to make it yield.
        let mut less_urgent = jobs().take_while(|job| job.urgency().priority > running.urgency().priority);
        Some(match less_urgent.find_map(|job| self.imports.open_transfer(job)) {
            Some(transfer) => {
                Victim::Import(transfer, Outcome::Overloaded("a more urgent request needed its pages".into()))
            }
            None => Victim::Sequence(running.id),
        })
    }

    /// If `pages` more would leave the claim's tenant within its share of a pool of `capacity` pages, this is a sequence
    /// of the tenant that is most over its own.
    pub fn victim_for_claim(
        &self,
        claim: &PageClaim,
        pages: usize,
        capacity: usize,
        page_tokens: usize,
    ) -> Option<Victim> {
        let shares = self.jobs.shares();
        let mut held = self.pages_held();
        let own = held.insert(claim.tenant, usize::MAX).unwrap_or(0);
        let fair = shares.divide(capacity, &held);
        held.remove(&claim.tenant);
        if (own + pages) as f64 > fair[&claim.tenant] {
            return None;
        }
        // Two busy tenants overtake each other all the time. To preempt for that would thrash, so the victim must be
        // ahead by as much as it could have to compute again.
        let must_yield = |tenant: &TenantId| {
            let ahead = (shares.lead(*tenant) - claim.lead) * shares.weight(*tenant);
            held[tenant] as f64 > fair[tenant] && (claim.is_express || ahead > (held[tenant] * page_tokens) as f64)
        };
        self.by_holding(&held).into_iter().filter(must_yield).find_map(|tenant| {
            // An export's importer already holds pages for it, so it yields only to another export.
            let mut jobs = self.jobs.active().rev().filter(|job| job.tenant() == tenant && job.class() >= claim.class);
            // Sparing express jobs keeps two of them from taking the same pages from each other for ever.
            jobs.find(|job| !self.jobs.express().contains(job.id) && self.can_yield(job)).map(Victim::of)
        })
    }

    /// A page that several of a tenant's sequences share counts once.
    fn pages_held(&self) -> ByTenant<usize> {
        let mut pages = ByTenant::<FxHashSet<PageId>>::new();
        for job in self.jobs.active() {
            pages.entry(job.tenant()).or_default().extend(job.residents().flat_map(|(_, kv)| kv.pages()));
        }
        pages.into_iter().map(|(tenant, pages)| (tenant, pages.len())).collect()
    }

    /// The tenants, starting with the one that holds the most for its weight.
    fn by_holding(&self, held: &ByTenant<usize>) -> Vec<TenantId> {
        let holding = |tenant: &TenantId| held[tenant] as f64 / self.jobs.shares().weight(*tenant);
        let mut tenants: Vec<TenantId> = held.keys().copied().collect();
        tenants.sort_by(|a, b| holding(b).total_cmp(&holding(a)));
        tenants
    }

    /// Whether preempting the job would free pages, with no step or outgoing transfer still holding them.
    fn can_yield(&self, job: &JobState) -> bool {
        let is_idle = job.residents().last().is_some_and(|(_, kv)| self.after_steps || kv.computed == kv.scheduled);
        self.imports.awaits_room(job) || job.stage == JobStage::Running && is_idle && !self.exports.has_sent(job)
    }
}
