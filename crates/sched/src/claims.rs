//! Whose turn it is to be given pages: the tenant's that is furthest behind, and of its jobs the most urgent.

use super::job::{Job, Rank};
use super::shares::ByTenant;
use super::{JobId, Scheduler};
use baton_protocol::TenantId;

/// A sequence that wants pages.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub tenant: TenantId,
    pub rank: Rank,
    /// Its place among its job's sequences.
    pub index: usize,
    pub express: bool,
    /// Its tenant's lead once the prompts that have pages are computed.
    pub lead: f64,
}

impl Claim {
    /// Lower goes first.
    pub fn turn(&self) -> impl Ord + use<> {
        // Leads are never negative, so their bits sort as they do.
        (!self.express, self.lead.to_bits(), self.rank.id)
    }
}

impl Scheduler {
    /// The first claim among the exports, or among the other jobs.
    pub(super) fn next_claim(&self, exports: bool) -> Option<Claim> {
        let (mut owed, mut claims) = (ByTenant::<usize>::new(), Vec::new());
        for job in self.active_jobs() {
            if self.shares.is_shared() {
                *owed.entry(job.tenant).or_default() += job.owed();
            }
            let index = job.next_to_resume().filter(|_| job.is_export() == exports);
            claims.extend(index.map(|index| (job, index)));
        }
        let most_urgent = Rank { holds_nothing: !exports, priority: i32::MIN, id: JobId(0) };
        for (tenant, _) in self.shares.tenants() {
            let first = self.queue.range((tenant.id, most_urgent)..).next();
            let first = first.filter(|(owner, rank)| *owner == tenant.id && rank.holds_nothing != exports);
            claims.extend(first.map(|(_, rank)| (&self.jobs[&rank.id], 0)));
        }
        claims.sort_by_cached_key(|(job, _)| {
            (job.tenant, job.rank.priority, job.residents().count() > self.slots_of_one_job(), job.rank.id)
        });
        claims.dedup_by_key(|(job, _)| job.tenant);
        let claim = |(&Job { tenant, rank, .. }, index): (&Job, usize)| {
            let owed = owed.get(&tenant).map_or(0.0, |&tokens| tokens as f64 / self.shares.weight(tenant));
            Claim {
                tenant,
                rank,
                index,
                express: self.express.contains(rank.id),
                lead: self.shares.lead(tenant) + owed,
            }
        };
        claims.into_iter().map(claim).min_by_key(Claim::turn)
    }

    /// A job with many choices may fill every slot, but only this many of them keep another job out.
    fn slots_of_one_job(&self) -> usize {
        self.limits.max_running.div_ceil(2)
    }

    /// With every slot taken, a tenant that has less than its share of them still gets one. The sequences then take
    /// turns in the steps, which costs less than preempting one.
    pub(super) fn has_slot(&self, claim: &Claim) -> bool {
        let most = if self.active.contains(&claim.rank) { usize::MAX } else { self.slots_of_one_job() };
        let alike = || self.active_jobs().filter(|job| job.rank.holds_nothing == claim.rank.holds_nothing);
        let counts = alike().map(|job| job.residents().count());
        let (taken, largest) = counts.fold((0, 0), |(sum, largest), count| (sum + count, count.max(largest)));
        if taken - largest.saturating_sub(most) < self.limits.max_running {
            return true;
        } else if !self.shares.is_shared() {
            return false;
        }
        let mut wants = ByTenant::<usize>::new();
        alike().for_each(|job| *wants.entry(job.tenant).or_default() += job.residents().count());
        let held = wants.insert(claim.tenant, usize::MAX).unwrap_or(0);
        held == 0 || (held as f64) < self.shares.divide(self.limits.max_running, &wants)[&claim.tenant]
    }
}
