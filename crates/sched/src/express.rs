//! Express jobs: those of a quiet tenant, which go ahead of other tenants' backlogs until their first token.
//!
//! An equal share of each step would make a first token as many times slower as there are busy tenants. The tokens are
//! charged like any others, so a tenant that keeps sending gets a lead and loses the privilege.

use std::collections::BTreeMap;

use super::job::Job;
use super::{JobId, Scheduler};

/// How many of a tenant's jobs may be short of their first token, for its next one to be express.
const MAX_PENDING: usize = 3;
/// A job is express for the prompt tokens of this many full steps, and only if its tenant is ahead by fewer.
const EXPRESS_STEPS: usize = 4;

/// For each express job, how many more prompt tokens the worker may compute before it is like any other.
#[derive(Default)]
pub(super) struct Express(BTreeMap<JobId, usize>);

impl Express {
    pub fn contains(&self, job: JobId) -> bool {
        self.0.contains_key(&job)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remove(&mut self, job: JobId) {
        self.0.remove(&job);
    }

    pub fn spend(&mut self, tokens: usize) {
        self.0.retain(|_, left| {
            *left = left.saturating_sub(tokens);
            *left > 0
        });
    }
}

impl Scheduler {
    /// Makes a new job express if its tenant is quiet. Otherwise the tenant pays for what it was served on decode workers.
    pub(super) fn classify(&mut self, new: &Job, decoded_tokens: usize) {
        if !self.shares.is_shared() {
            return;
        }
        let pending = self.jobs.values().filter(|job| job.tenant == new.tenant && job.report.is_some());
        let pending: Vec<usize> = pending.take(MAX_PENDING + 1).map(Job::owed).collect();
        let lead = self.shares.lead(new.tenant) * self.shares.weight(new.tenant);
        let ahead = lead as usize + pending.iter().sum::<usize>();
        let allowance = EXPRESS_STEPS * self.limits.prefill_tokens;
        if pending.len() <= MAX_PENDING && ahead < allowance {
            self.express.0.insert(new.rank.id, allowance);
        } else if !pending.is_empty() {
            if pending.len() > MAX_PENDING {
                // This is a burst, whose first jobs only looked quiet. An import among them would otherwise stay express,
                // and keep its pages from quiet tenants, for as long as it waits for its prompt.
                self.express.0.retain(|job, _| self.jobs[job].tenant != new.tenant);
            }
            self.shares.charge(new.tenant, decoded_tokens);
        }
    }
}
