//! A semaphore whose permits are shared fairly between tenants, and between one tenant's requests.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use baton_protocol::Tenant;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::error::{ApiError, ErrorKind};

/// A free permit goes to the waiting tenant that holds the fewest for its weight. A tenant's turns go alternately to
/// its oldest and its newest work, so that nothing starves, and yet a newcomer does not wait for the whole of a burst.
pub struct FairSemaphore {
    state: Arc<Mutex<FairState>>,
    /// The limit applies to each tenant, so that none can fill the queue for the others.
    max_waiting: usize,
}

struct FairState {
    free: usize,
    /// Counts arrivals and turns, to order them.
    clock: u64,
    tenants: HashMap<Arc<str>, TenantQueue>,
}

#[derive(Default)]
struct TenantQueue {
    weight: f32,
    held: usize,
    last_turn: u64,
    newest_is_next: bool,
    /// The work that waits for a permit, by the `clock` of its arrival.
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
}

/// While its holder waits, this keeps their place in the queue, and afterwards their permit. Dropping it frees either.
pub struct FairPermit {
    state: Arc<Mutex<FairState>>,
    tenant: Arc<str>,
    arrival: u64,
}

impl FairSemaphore {
    pub fn new(permits: usize, max_waiting: usize) -> Self {
        Self {
            state: Arc::new(Mutex::new(FairState { free: permits, clock: 0, tenants: HashMap::new() })),
            max_waiting,
        }
    }

    pub async fn take(&self, tenant: &Tenant) -> Result<FairPermit, ApiError> {
        let (permit, turn) = self.join(tenant)?;
        let _ = turn.await;
        Ok(permit)
    }

    /// Returns `None` if no permit is free.
    pub fn try_take(&self, tenant: &Tenant) -> Option<FairPermit> {
        let (permit, mut turn) = self.join(tenant).ok()?;
        turn.try_recv().is_ok().then_some(permit)
    }

    fn join(&self, tenant: &Tenant) -> Result<(FairPermit, oneshot::Receiver<()>), ApiError> {
        let mut state = self.state.lock();
        state.clock += 1;
        let arrival = state.clock;
        let queue = state.tenants.entry(tenant.name.clone()).or_default();
        if queue.waiting.len() >= self.max_waiting {
            let reason = format_args!("{} requests are already waiting to be prepared", self.max_waiting);
            return Err(ApiError::new(ErrorKind::Overloaded, reason));
        }
        let (sender, turn) = oneshot::channel();
        queue.weight = tenant.weight;
        queue.waiting.insert(arrival, sender);
        state.hand_out();
        Ok((FairPermit { state: self.state.clone(), tenant: tenant.name.clone(), arrival }, turn))
    }
}

impl FairState {
    fn hand_out(&mut self) {
        if self.free == 0 {
            return;
        }
        let share = |queue: &TenantQueue| queue.held as f32 / queue.weight;
        let waiting = self.tenants.values_mut().filter(|queue| !queue.waiting.is_empty());
        let next = waiting.min_by(|a, b| share(a).total_cmp(&share(b)).then(a.last_turn.cmp(&b.last_turn)));
        let Some(queue) = next else { return };
        let had_choice = queue.waiting.len() > 1;
        let chosen = if queue.newest_is_next { queue.waiting.pop_last() } else { queue.waiting.pop_first() };
        queue.newest_is_next ^= had_choice;
        self.free -= 1;
        self.clock += 1;
        queue.held += 1;
        queue.last_turn = self.clock;
        // If the receiver has gone, its `FairPermit` is about to be dropped, which passes the permit on.
        if let Some((_, turn)) = chosen {
            let _ = turn.send(());
        }
    }
}

impl Drop for FairPermit {
    fn drop(&mut self) {
        let state = &mut *self.state.lock();
        let queue = state.tenants.get_mut(&self.tenant).expect("a tenant is listed while it holds or awaits a permit");
        if queue.waiting.remove(&self.arrival).is_none() {
            queue.held -= 1;
            state.free += 1;
        }
        if queue.held == 0 && queue.waiting.is_empty() {
            state.tenants.remove(&self.tenant);
        }
        state.hand_out();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn tenant(name: &str, weight: f32) -> Tenant {
        Tenant { name: name.into(), weight }
    }

    /// Queues the work in order, and returns the order in which it gets a permit if the oldest running work ends first.
    fn turns(permits: usize, arrivals: &[&Tenant]) -> Vec<usize> {
        let permits = FairSemaphore::new(permits, 1000);
        let mut waiting: Vec<_> = arrivals.iter().map(|tenant| permits.join(tenant).unwrap()).enumerate().collect();
        let (mut running, mut order) = (VecDeque::new(), Vec::new());
        while !waiting.is_empty() {
            for (index, (permit, _)) in waiting.extract_if(.., |(_, (_, turn))| turn.try_recv().is_ok()) {
                order.push(index);
                running.push_back(permit);
            }
            running.pop_front().expect("work waits beside a free permit");
        }
        order
    }

    #[test]
    fn another_tenant_gets_the_next_free_permit() {
        let (busy, quiet) = (tenant("busy", 1.0), tenant("quiet", 1.0));
        let arrivals = [&[&busy; 50][..], &[&quiet], &[&busy; 50]].concat();
        assert_eq!(turns(4, &arrivals)[4], 50);
    }

    #[test]
    fn one_tenants_turns_go_to_its_oldest_and_its_newest_work() {
        assert_eq!(turns(1, &[&tenant("one", 1.0); 7]), [0, 1, 6, 2, 5, 3, 4]);
    }

    #[test]
    fn busy_tenants_hold_permits_by_their_weights() {
        let (light, heavy) = (tenant("light", 1.0), tenant("heavy", 3.0));
        let order = turns(4, &[[&light; 200], [&heavy; 200]].concat());
        assert_eq!(order[20..120].iter().filter(|&&index| index >= 200).count(), 75);
    }

    #[test]
    fn a_full_queue_refuses_only_its_tenant_and_a_hang_up_frees_a_place() {
        let (permits, busy) = (FairSemaphore::new(1, 2), tenant("busy", 1.0));
        let mut places: Vec<_> = (0..3).map(|_| permits.join(&busy).unwrap()).collect();
        assert_eq!(permits.join(&busy).err().map(|error| error.kind), Some(ErrorKind::Overloaded));
        assert!(permits.join(&tenant("quiet", 1.0)).is_ok());
        places.pop();
        assert!(permits.join(&busy).is_ok() && permits.try_take(&busy).is_none());
        places.clear();
        assert!(permits.try_take(&busy).is_some() && permits.state.lock().tenants.is_empty());
    }
}
