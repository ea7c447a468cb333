//! The work on one worker, and how much of it is ahead of a tenant's next job.

use std::ops::{AddAssign, SubAssign};

use rustc_hash::FxHashMap;

use super::Status;
use baton_protocol::{TenantId, TenantWeight};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub legs: u32,
    /// A leg has one for each choice.
    pub sequences: u32,
    pub tokens: u64,
    pub prefill_tokens: u64,
    /// Whole microseconds, so that releasing every booking gives exactly zero.
    pub prefill_micros: u64,
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.legs += other.legs;
        self.sequences += other.sequences;
        self.tokens += other.tokens;
        self.prefill_tokens += other.prefill_tokens;
        self.prefill_micros += other.prefill_micros;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.legs -= other.legs;
        self.sequences -= other.sequences;
        self.tokens -= other.tokens;
        self.prefill_tokens -= other.prefill_tokens;
        self.prefill_micros -= other.prefill_micros;
    }
}

#[derive(Debug, Default)]
struct Account {
    booked: Load,
    /// What the worker's last report showed beyond our bookings: other routers' work.
    foreign: Load,
}

impl Account {
    fn sum(&self, measure: impl Fn(&Load) -> u64) -> u64 {
        measure(&self.booked).saturating_add(measure(&self.foreign))
    }

    fn report(&mut self, legs: u32, prefill_tokens: u64, token_seconds: f64) {
        let legs = legs.saturating_sub(self.booked.legs);
        let prefill_tokens = prefill_tokens.saturating_sub(self.booked.prefill_tokens);
        let prefill_micros = (prefill_tokens as f64 * token_seconds * 1e6) as u64;
        self.foreign = Load { legs, sequences: legs, tokens: 0, prefill_tokens, prefill_micros };
    }
}

#[derive(Debug, Default)]
pub(super) struct Loads {
    total: Account,
    /// The tenants that have work on the worker, with their weights.
    tenants: FxHashMap<TenantId, (f64, Account)>,
}

impl Loads {
    pub fn report(&mut self, status: &Status) {
        self.total.report(status.running.saturating_add(status.waiting), status.prefill_backlog, status.cost.token);
        self.total.foreign.tokens = status.used_tokens.saturating_sub(self.total.booked.tokens);
        let tokens_each = self.total.foreign.tokens / u64::from(self.total.foreign.legs.max(1));
        self.tenants.retain(|_, (_, account)| {
            account.foreign = Load::default();
            account.booked.legs > 0
        });
        for load in &status.tenants {
            let account = self.account(load.tenant);
            account.report(load.jobs, load.prefill_backlog, status.cost.token);
            account.foreign.tokens = tokens_each.saturating_mul(account.foreign.legs.into());
        }
    }

    fn account(&mut self, tenant: TenantWeight) -> &mut Account {
        let (weight, account) = self.tenants.entry(tenant.id).or_default();
        *weight = tenant.weight();
        account
    }

    pub fn book(&mut self, tenant: TenantWeight, load: Load) {
        self.total.booked += load;
        self.account(tenant).booked += load;
    }

    pub fn release(&mut self, tenant: TenantId, load: Load) {
        self.total.booked -= load;
        self.tenants.entry(tenant).and_modify(|(_, account)| account.booked -= load);
    }

    pub fn has_bookings(&self) -> bool {
        self.total.booked != Load::default()
    }

    pub fn total(&self, measure: impl Fn(&Load) -> u64) -> u64 {
        self.total.sum(measure)
    }

    /// The other tenants' weights and amounts.
    fn others(&self, tenant: TenantId, measure: impl Fn(&Load) -> u64) -> impl Iterator<Item = (f64, u64)> {
        let others = self.tenants.iter().filter(move |(id, _)| **id != tenant);
        others.map(move |(_, (weight, account))| (*weight, account.sum(&measure)))
    }

    /// Work of no known tenant counts as this one's: a worker that names none serves all jobs in one order.
    fn own(&self, tenant: TenantId, measure: impl Fn(&Load) -> u64 + Copy) -> u64 {
        let others = self.others(tenant, measure).fold(0u64, |sum, (_, amount)| sum.saturating_add(amount));
        let known = self.tenants.get(&tenant).map_or(0, |(_, account)| account.sum(measure));
        self.total(measure).saturating_sub(others).max(known)
    }

    /// What a tenant's next job competes with: all of the tenant's own work, and of each other's what is served in the
    /// meantime, plus up to `extra`.
    pub fn ahead(&self, tenant: TenantWeight, extra: u64, measure: impl Fn(&Load) -> u64 + Copy) -> u64 {
        let own = self.own(tenant.id, measure);
        self.others(tenant.id, measure).fold(own, |sum, (weight, amount)| {
            let meanwhile = (own as f64 * weight / tenant.weight()) as u64;
            sum.saturating_add(amount.min(meanwhile.saturating_add(extra)))
        })
    }

    /// Whether, with one more job, no tenant would have more jobs here than this one.
    pub fn would_have_most(&self, tenant: TenantId) -> bool {
        let legs = |load: &Load| u64::from(load.legs);
        let own = self.own(tenant, legs);
        self.others(tenant, legs).all(|(_, other)| other <= own + 1)
    }
}
