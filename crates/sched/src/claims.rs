//! Whose turn it is to be given pages: the tenant's that is furthest behind, and of its jobs the most urgent.

use baton_protocol::TenantId;

use crate::ids::WorkerJobId;
use crate::job::{JobClass, JobStage, JobState};
use crate::shares::ByTenant;
use crate::table::JobTable;

/// A sequence that wants pages.
#[derive(Clone, Copy)]
pub struct PageClaim {
    pub tenant: TenantId,
    pub job: WorkerJobId,
    pub class: JobClass,
    /// The sequence's index in its job.
    pub index: usize,
    pub is_express: bool,
    /// What its tenant's lead will be once the prompts that have pages are computed.
    pub lead: f64,
}

impl PageClaim {
    /// Lower goes first.
    pub fn turn(&self) -> impl Ord + use<> {
        // Leads are never negative, so their bits sort as they do.
        (!self.is_express, self.lead.to_bits(), self.job)
    }
}

/// The first claim among the jobs of one class.
pub fn next_claim(jobs: &JobTable, class: JobClass, slots: usize) -> Option<PageClaim> {
    let shares = jobs.shares();
    let (mut owed, mut claims) = (ByTenant::<usize>::new(), Vec::new());
    // Walking the jobs by age is much quicker than by urgency, and they are sorted below.
    for job in jobs.all().filter(|job| job.stage != JobStage::Waiting) {
        if shares.is_shared() {
            *owed.entry(job.tenant()).or_default() += job.owed();
        }
        if job.class() == class {
            claims.extend(job.next_to_resume().map(|index| (job, index)));
        }
    }
    claims.extend(jobs.first_queued(class).map(|job| (job, 0)));
    claims.sort_by_cached_key(|(job, _)| {
        (job.tenant(), job.urgency().priority, job.residents().count() > slots_of_one_job(slots), job.id)
    });
    claims.dedup_by_key(|(job, _)| job.tenant());
    let claim = |(job, index): (&JobState, usize)| {
        let tenant = job.tenant();
        let lead = shares.lead(tenant) + owed.get(&tenant).map_or(0.0, |&tokens| tokens as f64 / shares.weight(tenant));
        PageClaim { tenant, job: job.id, class, index, is_express: jobs.express().contains(job.id), lead }
    };
    claims.into_iter().map(claim).min_by_key(PageClaim::turn)
}

/// A job with many choices may fill every slot, but only this many of them keep another job out.
fn slots_of_one_job(slots: usize) -> usize {
    slots.div_ceil(2)
}

/// With every slot taken, a tenant that has less than its share of them still gets one. The sequences then take turns
/// in the steps, which costs less than preempting one.
pub fn has_slot(jobs: &JobTable, claim: &PageClaim, slots: usize) -> bool {
    let of_class = || jobs.active().filter(|job| job.class() == claim.class);
    let counts = of_class().map(|job| job.residents().count());
    let (taken, largest) = counts.fold((0, 0), |(sum, largest), count| (sum + count, count.max(largest)));
    let uncounted = if jobs.is_active(claim.job) { 0 } else { largest.saturating_sub(slots_of_one_job(slots)) };
    if taken - uncounted < slots {
        return true;
    }
    if !jobs.shares().is_shared() {
        return false;
    }
    let mut wants = ByTenant::<usize>::new();
    for job in of_class() {
        *wants.entry(job.tenant()).or_default() += job.residents().count();
    }
    let held = wants.insert(claim.tenant, usize::MAX).unwrap_or(0);
    held == 0 || (held as f64) < jobs.shares().divide(slots, &wants)[&claim.tenant]
}
