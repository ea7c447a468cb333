//! The work on one worker, and how much of it is ahead of a tenant's next job.

use std::ops::{AddAssign, SubAssign};

use baton_kv::CacheGroups;
use baton_protocol::{Load, TenantId, TenantWeight};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct WorkAmount {
    pub assignments: u32,
    /// An assignment has one sequence for each choice.
    pub sequences: u32,
    pub tokens: u64,
    pub prefill_tokens: u64,
    /// This is in whole microseconds, so that releasing every reservation gives exactly zero.
    pub prefill_micros: u64,
}

impl AddAssign for WorkAmount {
    fn add_assign(&mut self, other: Self) {
        self.assignments += other.assignments;
        self.sequences += other.sequences;
        self.tokens += other.tokens;
        self.prefill_tokens += other.prefill_tokens;
        self.prefill_micros += other.prefill_micros;
    }
}

impl SubAssign for WorkAmount {
    fn sub_assign(&mut self, other: Self) {
        self.assignments -= other.assignments;
        self.sequences -= other.sequences;
        self.tokens -= other.tokens;
        self.prefill_tokens -= other.prefill_tokens;
        self.prefill_micros -= other.prefill_micros;
    }
}

/// A worker's work, divided by who sent it.
#[derive(Debug, Default)]
struct WorkBySender {
    reserved: WorkAmount,
    /// This is what the worker's last report showed beyond this router's reservations.
    other_routers: WorkAmount,
}

impl WorkBySender {
    fn sum(&self, measure: impl Fn(&WorkAmount) -> u64) -> u64 {
        measure(&self.reserved).saturating_add(measure(&self.other_routers))
    }

    fn report(&mut self, assignments: u32, prefill_tokens: u64, token_seconds: f64) {
        let assignments = assignments.saturating_sub(self.reserved.assignments);
        let prefill_tokens = prefill_tokens.saturating_sub(self.reserved.prefill_tokens);
        let prefill_micros = (prefill_tokens as f64 * token_seconds * 1e6) as u64;
        self.other_routers =
            WorkAmount { assignments, sequences: assignments, tokens: 0, prefill_tokens, prefill_micros };
    }
}

#[derive(Debug, Default)]
pub(super) struct WorkByTenant {
    total: WorkBySender,
    /// The tenants that have work on the worker, with their weights.
    tenants: FxHashMap<TenantId, (f64, WorkBySender)>,
}

impl WorkByTenant {
    pub fn report(&mut self, load: &Load, groups: CacheGroups) {
        self.total.report(load.running.saturating_add(load.waiting), load.prefill_backlog, load.cost.token);
        let used_tokens = groups.tokens_in(load.pages.in_use) as u64;
        self.total.other_routers.tokens = used_tokens.saturating_sub(self.total.reserved.tokens);
        let tokens_each = self.total.other_routers.tokens / u64::from(self.total.other_routers.assignments.max(1));
        self.tenants.retain(|_, (_, tenant_work)| {
            tenant_work.other_routers = WorkAmount::default();
            tenant_work.reserved.assignments > 0
        });
        for part in &load.tenants {
            let tenant_work = self.of_tenant(part.tenant);
            tenant_work.report(part.jobs, part.prefill_backlog, load.cost.token);
            tenant_work.other_routers.tokens = tokens_each.saturating_mul(tenant_work.other_routers.assignments.into());
        }
    }

    fn of_tenant(&mut self, tenant: TenantWeight) -> &mut WorkBySender {
        let (weight, tenant_work) = self.tenants.entry(tenant.id).or_default();
        *weight = tenant.weight();
        tenant_work
    }

    pub fn reserve(&mut self, tenant: TenantWeight, work: WorkAmount) {
        self.total.reserved += work;
        self.of_tenant(tenant).reserved += work;
    }

    pub fn release(&mut self, tenant: TenantId, work: WorkAmount) {
        self.total.reserved -= work;
        self.tenants.entry(tenant).and_modify(|(_, tenant_work)| tenant_work.reserved -= work);
    }

    pub fn has_reservations(&self) -> bool {
        self.total.reserved != WorkAmount::default()
    }

    pub fn total(&self, measure: impl Fn(&WorkAmount) -> u64) -> u64 {
        self.total.sum(measure)
    }

    /// Gives the other tenants' weights and amounts.
    fn others(&self, tenant: TenantId, measure: impl Fn(&WorkAmount) -> u64) -> impl Iterator<Item = (f64, u64)> {
        let others = self.tenants.iter().filter(move |(id, _)| **id != tenant);
        others.map(move |(_, (weight, tenant_work))| (*weight, tenant_work.sum(&measure)))
    }

    /// Work of no known tenant counts as this one's: a worker that names none serves all jobs in one order.
    fn own(&self, tenant: TenantId, measure: impl Fn(&WorkAmount) -> u64 + Copy) -> u64 {
        let others = self.others(tenant, measure).fold(0u64, |sum, (_, amount)| sum.saturating_add(amount));
        let known = self.tenants.get(&tenant).map_or(0, |(_, tenant_work)| tenant_work.sum(measure));
        self.total(measure).saturating_sub(others).max(known)
    }

    /// Gives what a tenant's next job competes with. That is all of the tenant's own work, and of each other tenant's
    /// work the fair share that is served in the meantime, plus up to `extra`.
    pub fn ahead(&self, tenant: TenantWeight, extra: u64, measure: impl Fn(&WorkAmount) -> u64 + Copy) -> u64 {
        let own = self.own(tenant.id, measure);
        self.others(tenant.id, measure).fold(own, |sum, (weight, amount)| {
            let meanwhile = (own as f64 * weight / tenant.weight()) as u64;
            sum.saturating_add(amount.min(meanwhile.saturating_add(extra)))
        })
    }

    /// Whether, with one more job, no tenant would have more jobs here than this one.
    pub fn would_have_most(&self, tenant: TenantId) -> bool {
        let assignments = |work: &WorkAmount| u64::from(work.assignments);
        let own = self.own(tenant, assignments);
        self.others(tenant, assignments).all(|(_, other)| other <= own + 1)
    }
}
