//! The jobs on a worker: which wait, which have pages, and how far each tenant is ahead of its share.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use baton_protocol::{Route, TenantId, TenantLoad};

use crate::express::ExpressJobs;
use crate::ids::WorkerJobId;
use crate::job::{JobClass, JobStage, JobState, Urgency};
use crate::shares::{ByTenant, FairShares};

/// How many tenants a worker names in its load.
const MAX_REPORTED_TENANTS: usize = 64;

/// A job is *queued* while it lacks only pages or a slot, and *active* once it has been given them. An export that
/// waits for its importer's offer is neither.
pub struct JobTable {
    jobs: BTreeMap<WorkerJobId, JobState>,
    queue: BTreeSet<(TenantId, Urgency)>,
    active: BTreeSet<Urgency>,
    shares: FairShares,
    express: ExpressJobs,
}

impl Index<WorkerJobId> for JobTable {
    type Output = JobState;

    fn index(&self, id: WorkerJobId) -> &JobState {
        &self.jobs[&id]
    }
}

impl JobTable {
    /// `prefill_tokens` is the most that a step can take.
    pub fn new(prefill_tokens: usize) -> Self {
        Self {
            jobs: BTreeMap::new(),
            queue: BTreeSet::new(),
            active: BTreeSet::new(),
            shares: FairShares::default(),
            express: ExpressJobs::new(prefill_tokens),
        }
    }

    pub fn insert(&mut self, job: JobState) {
        self.shares.join(job.spec.tenant);
        if self.shares.is_shared() {
            let pending = self.jobs.values().filter(|other| other.tenant() == job.tenant() && other.is_prefilling());
            self.express.classify(&job, pending, &mut self.shares);
        }
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: WorkerJobId) -> Option<JobState> {
        let job = self.jobs.remove(&id)?;
        self.shares.leave(job.tenant());
        self.express.remove(id);
        self.queue.remove(&(job.tenant(), job.urgency()));
        self.active.remove(&job.urgency());
        Some(job)
    }

    pub fn enqueue(&mut self, id: WorkerJobId) {
        self.queue.insert((self[id].tenant(), self[id].urgency()));
    }

    /// Makes a job active, and says whether it was not before.
    pub fn activate(&mut self, id: WorkerJobId) -> bool {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| self.active.insert(job.urgency())) else { return false };
        self.queue.remove(&(job.tenant(), job.urgency()));
        // An import is charged only when its pages arrive, which may be long after. If no other tenant wanted its slot,
        // it used an idle share, and to charge for a whole burst of those would starve its tenant afterwards.
        let is_uncontested =
            self.queue.first().into_iter().chain(self.queue.last()).all(|(tenant, _)| *tenant == job.tenant());
        if let (Route::Import(room, _), true) = (job.spec.route(), is_uncontested) {
            job.sequences[0].paid = room.tokens;
        }
        true
    }

    pub fn get(&self, id: WorkerJobId) -> Option<&JobState> {
        self.jobs.get(&id)
    }

    pub fn get_mut(&mut self, id: WorkerJobId) -> Option<&mut JobState> {
        self.jobs.get_mut(&id)
    }

    /// Every job, oldest first.
    pub fn all(&self) -> impl ExactSizeIterator<Item = &JobState> + Clone {
        self.jobs.values()
    }

    pub fn all_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut JobState> {
        self.jobs.values_mut()
    }

    /// The active jobs, most urgent first.
    pub fn active(&self) -> impl DoubleEndedIterator<Item = &JobState> {
        self.active.iter().map(|urgency| &self[urgency.id])
    }

    /// Visits the active jobs, most urgent first, until `visit` returns false. Returns whether it never did.
    pub fn all_active(&mut self, mut visit: impl FnMut(&mut JobState) -> bool) -> bool {
        self.active.iter().all(|urgency| self.jobs.get_mut(&urgency.id).is_none_or(&mut visit))
    }

    pub fn is_active(&self, id: WorkerJobId) -> bool {
        self.active.contains(&self[id].urgency())
    }

    /// Of each tenant's queued jobs of this class, the most urgent.
    pub fn first_queued(&self, class: JobClass) -> impl Iterator<Item = &JobState> {
        let most_urgent = Urgency { class, priority: i32::MIN, id: WorkerJobId(0) };
        self.shares.tenants().filter_map(move |(tenant, _)| {
            let (owner, urgency) = self.queue.range((tenant.id, most_urgent)..).next()?;
            (*owner == tenant.id && urgency.class == class).then(|| &self[urgency.id])
        })
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How many jobs have not been given pages yet.
    pub fn waiting(&self) -> usize {
        self.jobs.len() - self.active.len()
    }

    /// The active jobs that do not wait for their pages to be filled.
    pub fn running(&self) -> impl Iterator<Item = &JobState> {
        self.active().filter(|job| !matches!(job.stage, JobStage::Filling(_)))
    }

    /// Whether a job is past its prompt and holds pages, so that a client waits for its next token.
    pub fn has_streams(&self) -> bool {
        self.active().any(|job| !job.is_prefilling() && job.holds_pages())
    }

    /// The job to refuse when too many wait. It is of the tenant that has the most waiting, and is the least urgent
    /// that holds no pages on a peer. Weights play no part, since they divide tokens, and waiting uses none.
    pub fn first_to_shed(&self) -> Option<WorkerJobId> {
        let waiting = || self.all().filter(|job| job.stage == JobStage::Waiting);
        let mut counts = ByTenant::<usize>::new();
        for job in waiting() {
            *counts.entry(job.tenant()).or_default() += 1;
        }
        let order = |job: &&JobState| (counts[&job.tenant()], job.export.is_none(), job.urgency().priority, job.id);
        waiting().max_by_key(order).map(|job| job.id)
    }

    /// The prompt tokens that wait for this worker to compute them.
    pub fn prefill_backlog(&self) -> usize {
        self.all().filter(|job| !job.awaits_offer()).map(JobState::backlog).sum()
    }

    /// The loads of the tenants that have the most jobs.
    pub fn tenant_loads(&self) -> Vec<TenantLoad> {
        let mut backlogs = ByTenant::<usize>::new();
        for job in self.all().filter(|job| job.is_prefilling() && !job.awaits_offer()) {
            *backlogs.entry(job.tenant()).or_default() += job.backlog();
        }
        let loads = self.shares.tenants().map(|(tenant, jobs)| {
            let prefill_backlog = backlogs.get(&tenant.id).map_or(0, |&tokens| tokens as u64);
            TenantLoad { tenant, jobs: jobs as u32, prefill_backlog }
        });
        let mut loads: Vec<TenantLoad> = loads.collect();
        loads.sort_by_key(|load| Reverse(load.jobs));
        loads.truncate(MAX_REPORTED_TENANTS);
        loads
    }

    pub fn shares(&self) -> &FairShares {
        &self.shares
    }

    pub fn charge(&mut self, tenant: TenantId, tokens: usize) {
        self.shares.charge(tenant, tokens);
    }

    /// Tells the shares who is left waiting by the step just planned. A job that waits for another worker is not.
    pub fn settle_shares(&mut self) {
        let is_waiting = |job: &&JobState| {
            let has_work = job.can_run() && (0..job.sequences.len()).any(|index| job.runnable(index) > 0);
            has_work || job.stage == JobStage::Running && job.next_to_resume().is_some()
        };
        let active = self.active.iter().map(|urgency| &self.jobs[&urgency.id]).filter(is_waiting).map(JobState::tenant);
        self.shares.settle(active.chain(self.queue.iter().map(|&(tenant, _)| tenant)));
    }

    pub fn express(&self) -> &ExpressJobs {
        &self.express
    }

    pub fn express_mut(&mut self) -> &mut ExpressJobs {
        &mut self.express
    }
}
