//! A request whose model has no worker is refused at once, or held until one comes.
//!
//! It is held before it is tokenized, since the next worker may bring other files.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use baton_protocol::Tenant;
use baton_request::SubmitOptions;
use baton_routing::limits::{TICK, WORKER_GRACE};
use baton_routing::{JobRecord, Refusal};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::Span;

use super::catalog::Catalog;
use super::metrics::RouterMetrics;
use super::model::ServedModel;
use super::recent::RequestLog;
use crate::args::RoutingArgs;

const MAX_HELD: usize = 4096;
/// A held request keeps its body, which counts against the budget that the other models' requests need too.
const MAX_HELD_BYTES: usize = 32 << 20;

/// A request that has not been tokenized yet.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub model: Option<&'a str>,
    /// There is one for each prompt.
    pub request_ids: &'a [&'a str],
    pub bytes: usize,
}

struct HeldRequest {
    tenant: Tenant,
    base: Option<String>,
    request_ids: Vec<String>,
    bytes: usize,
    aborted: bool,
}

#[derive(Default)]
pub struct HeldRequests {
    /// The key is a request's place in the order of arrival.
    entries: Mutex<BTreeMap<u64, HeldRequest>>,
    next_place: AtomicU64,
}

impl HeldRequests {
    /// Counts the prompts that wait for a worker of this model.
    pub fn count(&self, base: &str) -> usize {
        let entries = self.entries.lock();
        entries.values().filter(|entry| entry.base.as_deref() == Some(base)).map(|entry| entry.request_ids.len()).sum()
    }

    pub fn abort(&self, matches: impl Fn(&Tenant, &str) -> bool) {
        for entry in self.entries.lock().values_mut() {
            entry.aborted |= entry.request_ids.iter().any(|id| matches(&entry.tenant, id));
        }
    }

    /// Gives the request a place. If none is free, tenants that hold more than this one lose their newest requests.
    fn enter(&self, arrival: Arrival, tenant: Tenant, base: Option<String>) -> Option<u64> {
        let mut entries = self.entries.lock();
        loop {
            let bytes = arrival.bytes + entries.values().map(|entry| entry.bytes).sum::<usize>();
            if entries.len() < MAX_HELD && bytes <= MAX_HELD_BYTES {
                break;
            }
            let size = |entry_bytes| if bytes > MAX_HELD_BYTES { entry_bytes } else { 1 };
            let mut holdings = BTreeMap::<&str, (usize, u64)>::new();
            for (&place, entry) in entries.iter() {
                let (held, newest) = holdings.entry(&entry.tenant.name).or_default();
                (*held, *newest) = (*held + size(entry.bytes), place);
            }
            let own = holdings.get(&*tenant.name).map_or(0, |&(held, _)| held) + size(arrival.bytes);
            let (_, newest) = holdings.into_values().max().filter(|&(most, _)| most > own)?;
            entries.remove(&newest);
        }
        let place = self.next_place.fetch_add(1, Ordering::Relaxed);
        let request_ids = arrival.request_ids.iter().map(|&id| id.to_owned()).collect();
        entries.insert(place, HeldRequest { tenant, base, request_ids, bytes: arrival.bytes, aborted: false });
        Some(place)
    }
}

pub struct RouterAdmission {
    args: RoutingArgs,
    catalog: Arc<Catalog>,
    metrics: Arc<RouterMetrics>,
    log: Arc<RequestLog>,
    held: HeldRequests,
}

impl RouterAdmission {
    pub fn new(args: RoutingArgs, catalog: Arc<Catalog>, metrics: Arc<RouterMetrics>, log: Arc<RequestLog>) -> Self {
        Self { args, catalog, metrics, log, held: HeldRequests::default() }
    }

    pub fn held(&self) -> &HeldRequests {
        &self.held
    }

    pub async fn admit(&self, arrival: Arrival<'_>, options: &mut SubmitOptions) -> Result<ServedModel, Refusal> {
        let arrival = Arrival { model: arrival.model.filter(|name| !name.is_empty()), ..arrival };
        if let Some(verdict) = self.catalog.choose(arrival.model, options) {
            return verdict;
        }
        let (base, began) = (self.catalog.base_of(arrival.model), Instant::now());
        let mut wait = WorkerWait { admission: self, arrival, options, base, began, place: None, end: None };
        let verdict = wait.run().await;
        drop(wait);
        options.held = began.elapsed();
        verdict
    }
}

/// Dropping it gives up the request's place, and accounts for a request that goes no further.
struct WorkerWait<'a> {
    admission: &'a RouterAdmission,
    arrival: Arrival<'a>,
    options: &'a SubmitOptions,
    base: Option<String>,
    began: Instant,
    place: Option<u64>,
    /// This is still `None` at the drop if the client hung up.
    end: Option<WaitEnd>,
}

enum WaitEnd {
    Admitted,
    /// The request went no further, with this outcome.
    Refused(&'static str),
}

fn crowded() -> Refusal {
    Refusal::overloaded("too many requests are waiting for a worker", Duration::from_secs(1))
}

impl WorkerWait<'_> {
    async fn run(&mut self) -> Result<ServedModel, Refusal> {
        let RouterAdmission { args, catalog, held, .. } = self.admission;
        let mut timeout = self.options.worker_wait(args.queue_timeout_ms, args.wait_for_workers);
        // If the base model has workers, an adapter is missing, as it briefly is while it is replaced.
        if self.base.as_ref().is_some_and(|base| catalog.has_worker(base)) {
            timeout = timeout.max(WORKER_GRACE);
        }
        if timeout.is_zero() {
            return self.give_up(Refusal::no_worker());
        }
        self.place = held.enter(self.arrival, self.options.tenant.clone(), self.base.clone());
        let Some(place) = self.place else { return self.refuse(crowded()) };
        while let Some(left) = timeout.checked_sub(self.began.elapsed()) {
            sleep(left.min(TICK)).await;
            let aborted = held.entries.lock().get(&place).map(|entry| entry.aborted);
            let Some(aborted) = aborted else { return self.refuse(crowded()) };
            if aborted {
                self.end = Some(WaitEnd::Refused("aborted"));
                return Err(Refusal::Unavailable("the request was aborted while it waited for a worker".into()));
            }
            if let Some(verdict) = catalog.choose(self.arrival.model, self.options) {
                self.end = Some(WaitEnd::Admitted);
                return verdict;
            }
        }
        self.give_up(Refusal::Unavailable(format!("no worker became available in {} ms", timeout.as_millis())))
    }

    /// After a rollback the workers are up and ready, so the usual refusal would send an admin looking in vain.
    fn give_up(&mut self, usual: Refusal) -> Result<ServedModel, Refusal> {
        if !self.base.as_ref().is_some_and(|base| self.admission.catalog.is_rolled_back(base)) {
            return self.refuse(usual);
        }
        let message = "every worker of the model runs a version that was rolled back; start another version, or let \
                       this one serve with `baton rollout reset`";
        self.refuse(Refusal::Unavailable(message.into()))
    }

    fn refuse(&mut self, refusal: Refusal) -> Result<ServedModel, Refusal> {
        self.end = Some(WaitEnd::Refused(refusal.label()));
        Err(refusal)
    }
}

impl Drop for WorkerWait<'_> {
    fn drop(&mut self) {
        let RouterAdmission { metrics, log, held, .. } = self.admission;
        if let Some(place) = self.place {
            held.entries.lock().remove(&place);
        }
        let outcome = match self.end {
            Some(WaitEnd::Admitted) => return,
            Some(WaitEnd::Refused(outcome)) => outcome,
            None => self.options.cancellation(Instant::now()),
        };
        let mut record = JobRecord {
            request_id: self.arrival.request_ids.first().copied().unwrap_or_default().to_owned(),
            tenant: self.options.tenant.name.clone(),
            total: self.began.elapsed(),
            ..JobRecord::default()
        };
        record.summary.timings.queue = record.total;
        if let Some(base) = &self.base {
            metrics.for_model(base).count_request(outcome, &record);
        }
        let model = self.arrival.model.or(self.base.as_deref()).unwrap_or_default();
        log.account(model, self.base.as_deref(), "", outcome, record, &Span::none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_router_drops_the_newest_request_of_the_tenant_that_holds_the_most() {
        for (count, bytes) in [(MAX_HELD, 1), (8, MAX_HELD_BYTES / 8)] {
            let held = HeldRequests::default();
            let enter = |name: &str| {
                let tenant = Tenant { name: name.into(), weight: 1.0 };
                held.enter(Arrival { model: None, request_ids: &[], bytes }, tenant, None)
            };
            let newest = (0..count).map(|_| enter("busy").unwrap()).max().unwrap();
            assert_eq!(enter("busy"), None);
            assert!(enter("quiet").is_some());
            assert!(!held.entries.lock().contains_key(&newest));
            assert_eq!(enter("busy"), None);
        }
    }
}
