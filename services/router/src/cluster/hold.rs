//! Requests whose model has no worker: refused at once, or held until one comes.
//!
//! They are held before they are tokenized, since the next worker may bring other files.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use baton_routing::recovery::{TICK, WORKER_GRACE};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::Span;

use super::flight::Record;
use super::{Cluster, Refusal, ServedModel, Shared, SubmitOptions, Tenant};

const MAX_HELD: usize = 4096;
/// A held request keeps its body, which counts against the budget that the other models' requests need too.
const MAX_HELD_BYTES: usize = 32 << 20;

/// A request that has not been tokenized yet.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub model: Option<&'a str>,
    /// One for each prompt.
    pub request_ids: &'a [&'a str],
    pub bytes: usize,
}

struct Entry {
    tenant: Tenant,
    base: Option<String>,
    request_ids: Vec<String>,
    bytes: usize,
    aborted: bool,
}

#[derive(Default)]
pub(super) struct Held {
    /// By the order of arrival.
    entries: Mutex<BTreeMap<u64, Entry>>,
    next_place: AtomicU64,
}

impl Held {
    /// The prompts that wait for a worker of this model.
    pub fn count(&self, base: &str) -> usize {
        let entries = self.entries.lock();
        entries.values().filter(|entry| entry.base.as_deref() == Some(base)).map(|entry| entry.request_ids.len()).sum()
    }

    pub fn abort(&self, matches: impl Fn(&Tenant, &str) -> bool) -> usize {
        let mut count = 0;
        for entry in self.entries.lock().values_mut().filter(|entry| !entry.aborted) {
            let prompts = entry.request_ids.iter().filter(|id| matches(&entry.tenant, id)).count();
            entry.aborted = prompts > 0;
            count += prompts;
        }
        count
    }

    /// When there is no room, tenants that hold more than this one would lose their newest requests.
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
        entries.insert(place, Entry { tenant, base, request_ids, bytes: arrival.bytes, aborted: false });
        Some(place)
    }
}

/// Dropping it gives up the request's place, and accounts for a request that goes no further.
struct Wait<'a> {
    shared: &'a Shared,
    arrival: Arrival<'a>,
    options: &'a SubmitOptions,
    base: Option<String>,
    began: Instant,
    place: Option<u64>,
    state: State,
}

enum State {
    Waiting,
    Admitted,
    Ended(&'static str),
}

impl Cluster {
    /// Like [`resolve`](Self::resolve), but waits for a worker if the request may, and notes in `options` how long.
    pub async fn admit(&self, arrival: Arrival<'_>, options: &mut SubmitOptions) -> Result<ServedModel, Refusal> {
        let arrival = Arrival { model: arrival.model.filter(|name| !name.is_empty()), ..arrival };
        if let Some(verdict) = self.verdict(arrival.model) {
            return verdict;
        }
        let (shared, began) = (&*self.shared, Instant::now());
        let base = shared.base_of(arrival.model);
        let mut wait = Wait { shared, arrival, options, base, began, place: None, state: State::Waiting };
        let verdict = wait.run(self).await;
        drop(wait);
        options.held = began.elapsed();
        verdict
    }

    /// `None` while the model lacks a worker.
    fn verdict(&self, name: Option<&str>) -> Option<Result<ServedModel, Refusal>> {
        match self.resolve(name) {
            Ok(model) => (model.pool.offer().accepting > 0).then_some(Ok(model)),
            Err(Refusal::Unavailable(_)) => None,
            Err(refusal) => Some(Err(refusal)),
        }
    }
}

fn crowded() -> Refusal {
    Refusal::overloaded("too many requests are waiting for a worker", Duration::from_secs(1))
}

impl Wait<'_> {
    async fn run(&mut self, cluster: &Cluster) -> Result<ServedModel, Refusal> {
        let mut patience =
            self.options.worker_wait(self.shared.args.queue_timeout_ms, self.shared.args.wait_for_workers);
        // What is missing is then an adapter, which is briefly on no worker while it is replaced.
        if self.base.as_ref().is_some_and(|base| self.shared.has_worker(base)) {
            patience = patience.max(WORKER_GRACE);
        }
        if patience.is_zero() {
            return self.refuse(Refusal::no_worker());
        }
        self.place = self.shared.held.enter(self.arrival, self.options.tenant.clone(), self.base.clone());
        let Some(place) = self.place else { return self.refuse(crowded()) };
        while let Some(left) = patience.checked_sub(self.began.elapsed()) {
            sleep(left.min(TICK)).await;
            let aborted = self.shared.held.entries.lock().get(&place).map(|entry| entry.aborted);
            let Some(aborted) = aborted else { return self.refuse(crowded()) };
            if aborted {
                self.state = State::Ended("aborted");
                return Err(Refusal::Unavailable("the request was aborted while it waited for a worker".into()));
            }
            if let Some(verdict) = cluster.verdict(self.arrival.model) {
                self.state = State::Admitted;
                return verdict;
            }
        }
        self.refuse(Refusal::Unavailable(format!("no worker became available in {} ms", patience.as_millis())))
    }

    fn refuse(&mut self, refusal: Refusal) -> Result<ServedModel, Refusal> {
        self.state = State::Ended(refusal.label());
        Err(refusal)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.shared.held.entries.lock().remove(&place);
        }
        let outcome = match self.state {
            State::Admitted => return,
            State::Waiting => self.options.cancellation(Instant::now()),
            State::Ended(outcome) => outcome,
        };
        let request_id = self.arrival.request_ids.first().copied().unwrap_or_default().to_owned();
        let key = self.options.tenant.name.clone();
        let mut record = Record { request_id, key, outcome, total: self.began.elapsed(), ..Record::default() };
        record.summary.timings.queue = record.total;
        if let Some(base) = &self.base {
            self.shared.metrics.for_model(base).count_request(&record);
        }
        let model = self.arrival.model.or(self.base.as_deref()).unwrap_or_default();
        self.shared.recent.account(model, self.base.as_deref(), record, &Span::none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_router_drops_the_newest_request_of_the_tenant_that_holds_the_most() {
        for (count, bytes) in [(MAX_HELD, 1), (8, MAX_HELD_BYTES / 8)] {
            let held = Held::default();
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
