//! The one budget of bytes from which requests pay for their memory before they use it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use baton_protocol::Tenant;
use baton_routing::Refusal;
use bytes::Bytes;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// A request that holds no more than this may use the part of the budget that larger ones must leave.
const SMALL_BYTES: usize = 1 << 20;
/// A request that has used up its credit buys at least this much, so that tokens seldom take the budget's lock.
const TOP_UP_BYTES: usize = 16 << 10;
/// A request is huge if this many of it would fill the budget.
const HUGE_REQUESTS: usize = 32;

#[derive(Clone, Copy)]
enum RequestStage {
    Arriving,
    Answering,
}

/// Gives how many sixteenths of the budget one tenant may hold, and how many all tenants may, once a request has grown
/// to `bytes` and its tenant's requests to `tenant_bytes`.
///
/// As the budget fills, large requests are refused before small ones, and new ones before an answer is cut off. All the
/// requests of a tenant that holds little count as small, so no single tenant can shut them out.
fn ceilings(stage: RequestStage, bytes: usize, tenant_bytes: usize, total: usize) -> [usize; 2] {
    let is_small = bytes <= SMALL_BYTES || tenant_bytes <= total / 16;
    match stage {
        RequestStage::Arriving if is_small => [13, 15],
        RequestStage::Answering if is_small => [14, 16],
        RequestStage::Arriving => [10, 12],
        RequestStage::Answering if bytes > total / HUGE_REQUESTS => [11, 13],
        RequestStage::Answering => [12, 14],
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Shortage {
    #[error(
        "the request needs {needed} bytes of the router's memory, and one request may hold {limit}, which is half of \
         --request-memory-bytes; send or ask for less"
    )]
    Never { needed: usize, limit: usize },
    #[error("other requests hold too much of the router's memory (--request-memory-bytes)")]
    Now,
}

impl From<Shortage> for Refusal {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::Never { .. } => Self::TooLarge(shortage.to_string()),
            Shortage::Now => Self::Overloaded { message: shortage.to_string(), retry_after: Duration::from_secs(1) },
        }
    }
}

pub struct MemoryBudget {
    total: usize,
    /// Only tenants that hold something are listed.
    tenants: Mutex<HashMap<Arc<str>, usize>>,
    /// This changes only under the lock of `tenants`.
    used: Gauge,
}

impl MemoryBudget {
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self { total, tenants: Mutex::default(), used: Gauge::default() })
    }

    pub fn register(&self, registry: &mut Registry) {
        let limit: Gauge = Gauge::default();
        limit.set(self.total as i64);
        registry.register("request_memory_bytes", "Memory that open requests have paid for", self.used.clone());
        registry.register("request_memory_limit_bytes", "The budget that requests pay from", limit);
    }

    /// Opens the charge of one request, which holds nothing yet.
    pub fn open(self: &Arc<Self>, tenant: Tenant) -> Charge {
        Charge(Some(Arc::new(MemoryAccount { budget: self.clone(), tenant, balance: Mutex::default() })))
    }
}

/// The memory that one request has paid for. Clones share it, and it returns to the budget when the last is dropped, so
/// keep a clone beside the memory that it stands for. The default belongs to no budget, and is for the router's own
/// requests.
#[derive(Clone, Default)]
pub struct Charge(Option<Arc<MemoryAccount>>);

struct MemoryAccount {
    budget: Arc<MemoryBudget>,
    tenant: Tenant,
    balance: Mutex<MemoryBalance>,
}

#[derive(Default)]
struct MemoryBalance {
    held: usize,
    /// The part of `held` that is paid ahead for the answer, and not in use.
    credit: usize,
}

impl MemoryAccount {
    fn hold(&self, balance: &mut MemoryBalance, needed: usize, stage: RequestStage) -> Result<(), Shortage> {
        let MemoryBudget { total, tenants, used } = &*self.budget;
        if needed > total / 2 {
            return Err(Shortage::Never { needed, limit: total / 2 });
        }
        let mut tenants = tenants.lock();
        let tenant = tenants.get(&self.tenant.name).unwrap_or(&0) - balance.held + needed;
        let everyone = used.get() as usize - balance.held + needed;
        let [most_for_tenant, most] = ceilings(stage, needed, tenant, *total).map(|sixteenths| total / 16 * sixteenths);
        if needed > balance.held && (tenant > most_for_tenant || everyone > most) {
            return Err(Shortage::Now);
        }
        match tenant {
            0 => tenants.remove(&self.tenant.name),
            _ => tenants.insert(self.tenant.name.clone(), tenant),
        };
        used.set(everyone as i64);
        balance.held = needed;
        Ok(())
    }
}

impl Drop for MemoryAccount {
    fn drop(&mut self) {
        // Holding less is never refused.
        let _ = self.hold(&mut self.balance.lock(), 0, RequestStage::Answering);
    }
}

impl Charge {
    fn change(
        &self,
        change: impl FnOnce(&MemoryAccount, &mut MemoryBalance) -> Result<(), Shortage>,
    ) -> Result<(), Shortage> {
        self.0.as_ref().map_or(Ok(()), |account| change(account, &mut account.balance.lock()))
    }

    pub fn tenant(&self) -> Tenant {
        self.0.as_ref().map_or_else(Tenant::default, |account| account.tenant.clone())
    }

    pub fn held(&self) -> usize {
        self.0.as_ref().map_or(0, |account| account.balance.lock().held)
    }

    /// Pays for something that is needed before the answer begins.
    pub fn add(&self, bytes: usize) -> Result<(), Shortage> {
        self.change(|account, balance| {
            account.hold(balance, balance.held.saturating_add(bytes), RequestStage::Arriving)
        })
    }

    /// Replaces all that was paid so far by what the answer keeps from its start, and `credit` for what it will spend.
    pub fn begin_answer(&self, kept: usize, credit: usize) -> Result<(), Shortage> {
        self.change(|account, balance| {
            account.hold(balance, kept.saturating_add(credit), RequestStage::Arriving)?;
            balance.credit = credit;
            Ok(())
        })
    }

    /// Pays for a part of the answer from the credit, and past that from the budget.
    pub fn spend(&self, bytes: usize) -> Result<(), Shortage> {
        self.change(|account, balance| {
            if bytes > balance.credit {
                let more = TOP_UP_BYTES.max(bytes - balance.credit);
                account.hold(balance, balance.held + more, RequestStage::Answering)?;
                balance.credit += more;
            }
            balance.credit -= bytes;
            Ok(())
        })
    }

    /// Turns spent bytes back into credit.
    pub fn refund(&self, bytes: usize) {
        if let Some(account) = &self.0 {
            account.balance.lock().credit += bytes;
        }
    }

    pub fn spend_until_dropped(&self, bytes: usize) -> Result<SpentBytes, Shortage> {
        self.spend(bytes).map(|()| SpentBytes { charge: self.clone(), bytes })
    }
}

impl std::fmt::Debug for Charge {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Charge").field(&self.held()).finish()
    }
}

/// Bytes that stay spent until this is dropped.
pub struct SpentBytes {
    charge: Charge,
    bytes: usize,
}

impl Drop for SpentBytes {
    fn drop(&mut self) {
        self.charge.refund(self.bytes);
    }
}

/// Wraps bytes of a reply so that they keep their `payment` alive. A connection holds them until its client has read
/// them, which may be long after the handler has returned.
pub fn paid_bytes(data: impl AsRef<[u8]> + Send + 'static, payment: impl Send + 'static) -> Bytes {
    struct Paid<D, P> {
        data: D,
        _payment: P,
    }
    impl<D: AsRef<[u8]>, P> AsRef<[u8]> for Paid<D, P> {
        fn as_ref(&self) -> &[u8] {
            self.data.as_ref()
        }
    }
    Bytes::from_owner(Paid { data, _payment: payment })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Opens requests of that size until one is refused.
    fn fill(budget: &Arc<MemoryBudget>, tenant: &str, bytes: usize) -> Vec<Charge> {
        let pay = || Some(budget.open(tenant.into())).filter(|charge| charge.add(bytes).is_ok());
        std::iter::from_fn(pay).collect()
    }

    #[test]
    fn large_requests_and_single_tenants_leave_space() {
        let budget = MemoryBudget::new(64 * MIB);
        let order = [("a", 2 * MIB), ("b", 2 * MIB), ("a", MIB), ("b", MIB)];
        let open = order.map(|(tenant, bytes)| fill(&budget, tenant, bytes));
        assert_eq!(open.each_ref().map(Vec::len), [20, 4, 12, 0]);
        drop(open);
        let open = ["a", "b"].map(|tenant| fill(&budget, tenant, MIB));
        assert_eq!(open.each_ref().map(Vec::len), [52, 8]);
        drop(open);
        assert_eq!((budget.used.get(), budget.tenants.lock().len()), (0, 0));
    }

    #[test]
    fn a_tenant_that_holds_all_it_can_leaves_space_for_anothers_large_request() {
        let budget = MemoryBudget::new(1024 * MIB);
        let _hog = [fill(&budget, "a", 30 * MIB), fill(&budget, "a", MIB)];
        assert_eq!(fill(&budget, "b", 30 * MIB).len(), 2);
    }

    #[test]
    fn an_answer_can_grow_after_arrivals_are_refused() {
        let budget = MemoryBudget::new(64 * MIB);
        let answer = budget.open("a".into());
        assert_eq!(answer.add(33 * MIB), Err(Shortage::Never { needed: 33 * MIB, limit: 32 * MIB }));
        answer.begin_answer(MIB, MIB).unwrap();
        let _others = fill(&budget, "a", 2 * MIB);
        assert_eq!(answer.add(1), Err(Shortage::Now));
        let spent = answer.spend_until_dropped(5 * MIB).unwrap();
        assert_eq!(answer.spend(1), Err(Shortage::Now));
        drop(spent);
        assert_eq!((answer.spend(5 * MIB), answer.held()), (Ok(()), 6 * MIB));
    }
}
