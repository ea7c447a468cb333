//! A fixed number of lanes for work, shared fairly between tenants and between one tenant's requests.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use baton_protocol::Tenant;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::error::{ApiError, Kind};

/// A free lane goes to the waiting tenant that holds the fewest for its weight. A tenant's turns go alternately to its
/// oldest and its newest work, so that nothing starves, and yet a newcomer does not wait for the whole of a burst.
pub struct Lanes {
    state: Arc<Mutex<State>>,
    /// For each tenant, so that none can fill the queue for the others.
    max_waiting: usize,
}

struct State {
    free: usize,
    /// Counts arrivals and turns, to order them.
    clock: u64,
    tenants: HashMap<Arc<str>, Line>,
}

/// One tenant's work.
#[derive(Default)]
struct Line {
    weight: f32,
    held: usize,
    last_turn: u64,
    newest_is_next: bool,
    /// By time of arrival.
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
}

/// A place in the queue, and then a lane. Dropping it gives up whichever it is.
pub struct Lane {
    state: Arc<Mutex<State>>,
    tenant: Arc<str>,
    arrival: u64,
}

impl Lanes {
    pub fn new(lanes: usize, max_waiting: usize) -> Self {
        Self { state: Arc::new(Mutex::new(State { free: lanes, clock: 0, tenants: HashMap::new() })), max_waiting }
    }

    pub async fn take(&self, tenant: &Tenant) -> Result<Lane, ApiError> {
        let (lane, turn) = self.join(tenant)?;
        let _ = turn.await;
        Ok(lane)
    }

    /// `None` if no lane is free.
    pub fn try_take(&self, tenant: &Tenant) -> Option<Lane> {
        let (lane, mut turn) = self.join(tenant).ok()?;
        turn.try_recv().is_ok().then_some(lane)
    }

    fn join(&self, tenant: &Tenant) -> Result<(Lane, oneshot::Receiver<()>), ApiError> {
        let mut state = self.state.lock();
        state.clock += 1;
        let arrival = state.clock;
        let line = state.tenants.entry(tenant.name.clone()).or_default();
        if line.waiting.len() >= self.max_waiting {
            let reason = format_args!("{} requests are already waiting to be prepared", self.max_waiting);
            return Err(ApiError::new(Kind::Overloaded, reason));
        }
        let (sender, turn) = oneshot::channel();
        line.weight = tenant.weight;
        line.waiting.insert(arrival, sender);
        state.hand_out();
        Ok((Lane { state: self.state.clone(), tenant: tenant.name.clone(), arrival }, turn))
    }
}

impl State {
    fn hand_out(&mut self) {
        if self.free == 0 {
            return;
        }
        let share = |line: &Line| line.held as f32 / line.weight;
        let waiting = self.tenants.values_mut().filter(|line| !line.waiting.is_empty());
        let next = waiting.min_by(|a, b| share(a).total_cmp(&share(b)).then(a.last_turn.cmp(&b.last_turn)));
        let Some(line) = next else { return };
        let had_choice = line.waiting.len() > 1;
        let chosen = if line.newest_is_next { line.waiting.pop_last() } else { line.waiting.pop_first() };
        line.newest_is_next ^= had_choice;
        (self.free, self.clock) = (self.free - 1, self.clock + 1);
        (line.held, line.last_turn) = (line.held + 1, self.clock);
        // If the receiver has gone, its `Lane` is about to be dropped, and passes the lane on.
        let _ = chosen.map(|(_, turn)| turn.send(()));
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let state = &mut *self.state.lock();
        let line = state.tenants.get_mut(&self.tenant).expect("a tenant is listed while it has a lane or a place");
        if line.waiting.remove(&self.arrival).is_none() {
            line.held -= 1;
            state.free += 1;
        }
        if line.held == 0 && line.waiting.is_empty() {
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

    /// Queues the work in order, and returns the order in which it gets a lane if the oldest running work ends first.
    fn turns(lanes: usize, arrivals: &[&Tenant]) -> Vec<usize> {
        let lanes = Lanes::new(lanes, 1000);
        let mut waiting: Vec<_> = arrivals.iter().map(|tenant| lanes.join(tenant).unwrap()).enumerate().collect();
        let (mut running, mut order) = (VecDeque::new(), Vec::new());
        while !waiting.is_empty() {
            for (index, (lane, _)) in waiting.extract_if(.., |(_, (_, turn))| turn.try_recv().is_ok()) {
                order.push(index);
                running.push_back(lane);
            }
            running.pop_front().expect("work waits beside a free lane");
        }
        order
    }

    #[test]
    fn another_tenant_gets_the_next_free_lane() {
        let (busy, quiet) = (tenant("busy", 1.0), tenant("quiet", 1.0));
        let arrivals = [&[&busy; 50][..], &[&quiet], &[&busy; 50]].concat();
        assert_eq!(turns(4, &arrivals)[4], 50);
    }

    #[test]
    fn one_tenants_turns_go_to_its_oldest_and_its_newest_work() {
        assert_eq!(turns(1, &[&tenant("one", 1.0); 7]), [0, 1, 6, 2, 5, 3, 4]);
    }

    #[test]
    fn busy_tenants_hold_lanes_by_their_weights() {
        let (light, heavy) = (tenant("light", 1.0), tenant("heavy", 3.0));
        let order = turns(4, &[[&light; 200], [&heavy; 200]].concat());
        assert_eq!(order[20..120].iter().filter(|&&index| index >= 200).count(), 75);
    }

    #[test]
    fn a_full_queue_refuses_only_its_tenant_and_a_hang_up_frees_a_place() {
        let (lanes, busy) = (Lanes::new(1, 2), tenant("busy", 1.0));
        let mut places: Vec<_> = (0..3).map(|_| lanes.join(&busy).unwrap()).collect();
        assert_eq!(lanes.join(&busy).err().map(|error| error.kind), Some(Kind::Overloaded));
        assert!(lanes.join(&tenant("quiet", 1.0)).is_ok());
        places.pop();
        assert!(lanes.join(&busy).is_ok() && lanes.try_take(&busy).is_none());
        places.clear();
        assert!(lanes.try_take(&busy).is_some() && lanes.state.lock().tenants.is_empty());
    }
}
