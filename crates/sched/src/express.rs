//! Express jobs are those of a quiet tenant. They go ahead of other tenants' backlogs until their first token.
//!
//! An equal share of each step would make the TTFT as many times longer as there are busy tenants. The tokens are
//! charged like any others, so a tenant that keeps sending gets a lead and loses the privilege.

use std::collections::BTreeMap;

use baton_protocol::TenantId;

use crate::ids::WorkerJobId;
use crate::job::JobState;
use crate::shares::FairShares;

/// A tenant's next job can be express only if at most this many of its jobs have yet to give a token.
const MAX_PENDING: usize = 3;
/// A job is express for the prompt tokens of this many full steps, and only if its tenant is ahead by fewer.
const EXPRESS_STEPS: usize = 4;

pub struct ExpressJobs {
    /// Each one's tenant, and how many more prompt tokens the worker may compute before the job is like any other.
    jobs: BTreeMap<WorkerJobId, (TenantId, usize)>,
    allowance: usize,
}

impl ExpressJobs {
    pub fn new(prefill_tokens: usize) -> Self {
        Self { jobs: BTreeMap::new(), allowance: EXPRESS_STEPS * prefill_tokens }
    }

    /// Makes a new job express if its tenant is quiet. Otherwise the tenant pays for what decode workers have generated
    /// for it. `pending` are the tenant's other jobs that have yet to give a token.
    pub fn classify<'a>(
        &mut self,
        job: &JobState,
        pending: impl Iterator<Item = &'a JobState>,
        shares: &mut FairShares,
    ) {
        let tenant = job.tenant();
        let pending: Vec<usize> = pending.take(MAX_PENDING + 1).map(JobState::owed).collect();
        let ahead = (shares.lead(tenant) * shares.weight(tenant)) as usize + pending.iter().sum::<usize>();
        if pending.len() <= MAX_PENDING && ahead < self.allowance {
            self.jobs.insert(job.id, (tenant, self.allowance));
        } else if !pending.is_empty() {
            if pending.len() > MAX_PENDING {
                // This is a burst, whose first jobs only looked quiet. An import among them would otherwise stay express,
                // and keep its pages from quiet tenants, for as long as it waits for its prompt.
                self.jobs.retain(|_, (owner, _)| *owner != tenant);
            }
            shares.charge(tenant, job.spec.assignment.decoded_tokens as usize);
        }
    }

    pub fn contains(&self, job: WorkerJobId) -> bool {
        self.jobs.contains_key(&job)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn remove(&mut self, job: WorkerJobId) {
        self.jobs.remove(&job);
    }

    /// Counts a step's prompt tokens against every allowance.
    pub fn spend(&mut self, tokens: usize) {
        self.jobs.retain(|_, (_, left)| {
            *left = left.saturating_sub(tokens);
            *left > 0
        });
    }
}
