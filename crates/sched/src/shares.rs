//! How far each tenant is ahead of its share, as in start-time fair queueing.
//!
//! A tenant's *lead* is the tokens that it was served, over its weight, beyond those of the waiting tenant that is
//! furthest behind. A lead is never negative, so a tenant that asks for nothing saves nothing up.

use std::collections::BTreeMap;

use baton_protocol::{TenantId, TenantWeight};

/// How many tenants without a job may still have a lead on record. Beyond that, those leads are forgiven.
const MAX_IDLE_ACCOUNTS: usize = 1024;

/// An amount for each tenant.
pub type ByTenant<T> = BTreeMap<TenantId, T>;

struct ShareAccount {
    weight: f64,
    lead: f64,
    jobs: usize,
}

#[derive(Default)]
pub struct FairShares {
    accounts: ByTenant<ShareAccount>,
    /// How many tenants have a job.
    busy: usize,
    /// The first tenant that came, and whether another ever has.
    first: Option<TenantId>,
    has_been_shared: bool,
}

impl FairShares {
    /// Counts a new job. The latest job sets its tenant's weight.
    pub fn join(&mut self, tenant: TenantWeight) {
        let account = self.accounts.entry(tenant.id).or_insert(ShareAccount { weight: 1.0, lead: 0.0, jobs: 0 });
        self.busy += usize::from(account.jobs == 0);
        account.weight = tenant.weight();
        account.jobs += 1;
        self.has_been_shared |= *self.first.get_or_insert(tenant.id) != tenant.id;
    }

    pub fn leave(&mut self, tenant: TenantId) {
        let Some(account) = self.accounts.get_mut(&tenant) else { return };
        account.jobs -= 1;
        self.busy -= usize::from(account.jobs == 0);
        if self.busy == 0 || self.accounts.len() - self.busy > MAX_IDLE_ACCOUNTS {
            self.accounts.retain(|_, account| account.jobs > 0);
        }
    }

    /// Whether more than one tenant has a job.
    pub fn is_shared(&self) -> bool {
        self.busy > 1
    }

    pub fn has_been_shared(&self) -> bool {
        self.has_been_shared
    }

    /// The tenants that have jobs, and how many each has.
    pub fn tenants(&self) -> impl Iterator<Item = (TenantWeight, usize)> {
        let busy = self.accounts.iter().filter(|(_, account)| account.jobs > 0);
        busy.map(|(&id, account)| (TenantWeight::new(id, account.weight), account.jobs))
    }

    pub fn weight(&self, tenant: TenantId) -> f64 {
        self.accounts[&tenant].weight
    }

    pub fn lead(&self, tenant: TenantId) -> f64 {
        self.accounts[&tenant].lead
    }

    pub fn charge(&mut self, tenant: TenantId, tokens: usize) {
        self.accounts.entry(tenant).and_modify(|account| account.lead += tokens as f64 / account.weight);
    }

    /// Measures the leads anew after a step that left these tenants waiting. With none waiting, nobody was served at
    /// another's cost, and so nobody is ahead.
    pub fn settle(&mut self, waiting: impl Iterator<Item = TenantId>) {
        let least = match self.accounts.len() {
            1 => f64::INFINITY,
            _ => waiting.map(|tenant| self.lead(tenant)).fold(f64::INFINITY, f64::min),
        };
        self.accounts.retain(|_, account| {
            account.lead = (account.lead - least).max(0.0);
            account.jobs > 0 || account.lead > 0.0
        });
    }

    /// Divides something that tenants hold by their weights. What one does not want goes to the others.
    pub fn divide(&self, capacity: usize, wants: &ByTenant<usize>) -> ByTenant<f64> {
        self.fill(capacity, wants, |_| 0.0)
    }

    /// Divides a step's tokens so that the leads come as close together as they can.
    pub fn even_out(&self, tokens: usize, wants: &ByTenant<usize>) -> ByTenant<f64> {
        self.fill(tokens, wants, |tenant| self.lead(tenant))
    }

    /// Raises one level until `capacity` is spent. From its `floor` up, each tenant takes its weight for each unit of
    /// the level, until it has what it wants.
    fn fill(&self, capacity: usize, wants: &ByTenant<usize>, floor: impl Fn(TenantId) -> f64) -> ByTenant<f64> {
        let mut edges = Vec::new();
        for (&tenant, &want) in wants {
            let (floor, weight) = (floor(tenant), self.weight(tenant));
            edges.extend([(floor, weight), (floor + want.min(capacity) as f64 / weight, -weight)]);
        }
        edges.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut level, mut rate, mut left) = (0.0, 0.0, capacity as f64);
        for (edge, change) in edges {
            if rate * (edge - level) > left {
                level += left / rate;
                break;
            }
            left -= rate * (edge - level);
            (level, rate) = (edge, rate + change);
        }
        let part = |(&tenant, &want): (&TenantId, &usize)| {
            let part = ((level - floor(tenant)) * self.weight(tenant)).clamp(0.0, want.min(capacity) as f64);
            // Callers compare it with whole numbers, which a rounding error must not tip.
            (tenant, (part * 1e9).round() / 1e9)
        };
        wants.iter().map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(weights: &[f64]) -> FairShares {
        let mut shares = FairShares::default();
        (0..).zip(weights).for_each(|(id, &weight)| shares.join(TenantWeight::new(TenantId(id), weight)));
        shares
    }

    fn wants(amounts: &[usize]) -> ByTenant<usize> {
        (0..).map(TenantId).zip(amounts.iter().copied()).collect()
    }

    #[test]
    fn what_one_tenant_leaves_is_divided_among_the_others() {
        let parts = shares(&[3.0, 1.0, 100.0]).divide(102, &wants(&[usize::MAX, 500, 2]));
        assert_eq!(Vec::from_iter(parts.into_values()), [75.0, 25.0, 2.0]);
    }

    #[test]
    fn the_tenant_that_is_behind_catches_up_first() {
        let mut shares = shares(&[1.0, 1.0]);
        shares.charge(TenantId(0), 60);
        assert_eq!(Vec::from_iter(shares.even_out(100, &wants(&[500, 500])).into_values()), [20.0, 80.0]);
    }

    #[test]
    fn tenants_that_come_and_go_leave_a_bounded_record() {
        let mut shares = shares(&[1.0]);
        for id in (1..10_000).map(TenantId) {
            shares.join(TenantWeight::new(id, 1.0));
            shares.charge(id, 10);
            shares.leave(id);
            shares.settle([TenantId(0)].into_iter());
            assert!(shares.accounts.len() <= 1 + MAX_IDLE_ACCOUNTS);
        }
    }
}
