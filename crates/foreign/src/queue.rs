//! Decides when each assignment goes to its engine. It has no I/O and no clock.
//!
//! An engine serves its own queue in order of arrival, and knows no tenants. So it is given only what it can start on
//! soon, and the rest waits here, where tenants take turns.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use baton_protocol::{AssignmentId, Load, TenantId, TenantLoad, TenantWeight};
use baton_sched::FairShares;

/// An engine has at most this many tokens to compute, which is a few of its largest steps.
const PROMPT_WINDOW: u64 = 32_768;
/// However long they are, it may have this many prompts, so that it does not idle between two.
const LEAST_PROMPTS: u32 = 2;
const MAX_REPORTED_TENANTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueStage {
    /// It is an export whose importer has no slot yet.
    Unoffered,
    Waiting,
    /// The engine has it, and has not finished its prompt.
    Sent,
    Streaming,
}

#[derive(Clone, Copy, Debug)]
pub struct QueuedWork {
    pub tenant: TenantWeight,
    pub priority: i32,
    pub deadline: Option<Instant>,
    pub sequences: u32,
    pub context_tokens: u32,
    /// The tokens that the engine is expected to compute. An import has none.
    pub new_tokens: u32,
    pub is_export: bool,
    pub stage: QueueStage,
}

impl QueuedWork {
    pub fn is_sent(&self) -> bool {
        matches!(self.stage, QueueStage::Sent | QueueStage::Streaming)
    }
}

pub struct EngineQueue {
    slots: u32,
    max_waiting: usize,
    shares: FairShares,
    entries: BTreeMap<AssignmentId, QueuedWork>,
}

impl EngineQueue {
    pub fn new(slots: u32, max_waiting: u32) -> Self {
        Self { slots, max_waiting: max_waiting as usize, shares: FairShares::default(), entries: BTreeMap::new() }
    }

    pub fn add(&mut self, id: AssignmentId, work: QueuedWork) {
        self.shares.join(work.tenant);
        self.entries.insert(id, work);
    }

    pub fn remove(&mut self, id: AssignmentId) -> Option<QueuedWork> {
        self.entries.remove(&id).inspect(|work| self.shares.leave(work.tenant.id))
    }

    /// Moves an entry on if it is at `from`, and gives it.
    pub fn advance(&mut self, id: AssignmentId, from: QueueStage, to: QueueStage) -> Option<QueuedWork> {
        let work = self.entries.get_mut(&id).filter(|work| work.stage == from)?;
        work.stage = to;
        Some(*work)
    }

    pub fn charge(&mut self, tenant: TenantId, tokens: u32) {
        self.shares.charge(tenant, tokens as usize);
    }

    /// Gives the entries that go to the engine now.
    pub fn admit(&mut self) -> Vec<(AssignmentId, QueuedWork)> {
        let mut admitted = Vec::new();
        // Exports have slots of their own. Otherwise two engines could fill up with imports that wait for each other.
        for exports in [true, false] {
            while let Some((id, work)) = self.next(exports).filter(|(_, work)| self.fits(work)) {
                self.advance(id, QueueStage::Waiting, QueueStage::Sent);
                self.charge(work.tenant.id, if work.new_tokens > 0 { work.new_tokens } else { work.context_tokens });
                admitted.push((id, work));
            }
        }
        self.shares.settle(self.entries.values().filter(|work| !work.is_sent()).map(|work| work.tenant.id));
        admitted
    }

    fn next(&self, exports: bool) -> Option<(AssignmentId, QueuedWork)> {
        let waiting = self.entries.iter().filter(|(_, it)| it.stage == QueueStage::Waiting && it.is_export == exports);
        // A tenant that has waited alone has no lead, so between equals the one with fewer jobs goes first.
        let jobs = BTreeMap::from_iter(self.shares.tenants().map(|(tenant, jobs)| (tenant.id, jobs)));
        // A lead is never negative, so its bits sort as it does.
        let turn = |tenant: TenantId| (self.shares.lead(tenant).to_bits(), jobs[&tenant]);
        let next = waiting.min_by_key(|(id, work)| (turn(work.tenant.id), work.priority, **id));
        next.map(|(&id, &work)| (id, work))
    }

    fn fits(&self, work: &QueuedWork) -> bool {
        let (mut sequences, mut prompts, mut tokens) = (0, 0, u64::from(work.new_tokens));
        for other in self.entries.values().filter(|other| other.is_sent()) {
            sequences += if other.is_export == work.is_export { other.sequences } else { 0 };
            if other.stage == QueueStage::Sent && other.new_tokens > 0 {
                (prompts, tokens) = (prompts + 1, tokens + u64::from(other.new_tokens));
            }
        }
        (sequences == 0 || sequences + work.sequences <= self.slots)
            && (work.new_tokens == 0 || prompts < LEAST_PROMPTS || tokens <= PROMPT_WINDOW)
    }

    /// Gives an entry that may wait no longer, with the reason.
    pub fn overdue(&self, now: Instant) -> Option<(AssignmentId, &'static str)> {
        let waiting = || self.entries.iter().filter(|(_, work)| !work.is_sent());
        if let Some((&id, _)) = waiting().find(|(_, work)| work.deadline.is_some_and(|deadline| deadline <= now)) {
            return Some((id, "it waited past its queue timeout"));
        }
        // An export that is not offered yet has its place in its importer's queue.
        let queued = || waiting().filter(|(_, work)| work.stage == QueueStage::Waiting);
        queued().nth(self.max_waiting)?;
        let mut counts = BTreeMap::<TenantId, usize>::new();
        queued().for_each(|(_, work)| *counts.entry(work.tenant.id).or_default() += 1);
        let last = queued().max_by_key(|(id, work)| (counts[&work.tenant.id], work.priority, **id));
        last.map(|(&id, _)| (id, "the engine's queue is full"))
    }

    /// The sequences that the engine has from this router.
    pub fn sent_sequences(&self) -> u32 {
        self.entries.values().filter(|work| work.is_sent()).map(|work| work.sequences).sum()
    }

    /// The sequences in a decode step, and the tokens that they attend to.
    pub fn batch(&self) -> (f64, f64) {
        let streams = self.entries.values().filter(|work| work.stage == QueueStage::Streaming);
        streams.fold((0.0, 0.0), |(sequences, tokens), work| {
            let count = f64::from(work.sequences);
            (sequences + count, tokens + count * f64::from(work.context_tokens))
        })
    }

    /// Gives this router's part of the engine's load.
    pub fn load(&self) -> Load {
        let (mut load, mut tenants) = (Load::default(), BTreeMap::new());
        for work in self.entries.values() {
            let has_backlog = matches!(work.stage, QueueStage::Waiting | QueueStage::Sent);
            let backlog = if has_backlog { work.new_tokens.into() } else { 0 };
            let (all, exports) = match work.is_sent() {
                true => (&mut load.running, &mut load.running_exports),
                false => (&mut load.waiting, &mut load.waiting_exports),
            };
            *all += 1;
            *exports += u32::from(work.is_export);
            load.queued += u32::from(work.stage == QueueStage::Waiting);
            load.prefill_backlog += backlog;
            let empty = TenantLoad { tenant: work.tenant, jobs: 0, prefill_backlog: 0 };
            let tenant = tenants.entry(work.tenant.id).or_insert(empty);
            tenant.jobs += 1;
            tenant.prefill_backlog += backlog;
        }
        load.tenants = tenants.into_values().collect();
        load.tenants.sort_by_key(|tenant| Reverse(tenant.jobs));
        load.tenants.truncate(MAX_REPORTED_TENANTS);
        load
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn work(tenant: u64, weight: f64, new_tokens: u32) -> QueuedWork {
        QueuedWork {
            tenant: TenantWeight::new(TenantId(tenant), weight),
            priority: 0,
            deadline: None,
            sequences: 1,
            context_tokens: new_tokens,
            new_tokens,
            is_export: false,
            stage: QueueStage::Waiting,
        }
    }

    fn admit(queue: &mut EngineQueue) -> Vec<u64> {
        queue.admit().into_iter().map(|(id, _)| id.0).collect()
    }

    #[test]
    fn tenants_take_turns_by_weight_whoever_came_first() {
        let mut queue = EngineQueue::new(1, 100);
        for id in 0..80 {
            queue.add(AssignmentId(id), if id < 40 { work(0, 1.0, 100) } else { work(1, 3.0, 100) });
        }
        let served = (0..40).map(|_| {
            let [id] = admit(&mut queue)[..] else { panic!("there is one slot") };
            queue.remove(AssignmentId(id)).unwrap().tenant.id.0
        });
        assert_eq!(served.sum::<u64>(), 30);
    }

    #[test]
    fn long_prompts_wait_here_and_a_full_queue_drops_from_the_tenant_with_the_most() {
        let mut queue = EngineQueue::new(8, 2);
        (0..4).for_each(|id| queue.add(AssignmentId(id), work(0, 1.0, 100_000)));
        assert_eq!(admit(&mut queue), [0, 1]);
        assert_eq!(queue.overdue(Instant::now()), None);
        queue.add(AssignmentId(4), work(1, 1.0, 10));
        assert_eq!(queue.overdue(Instant::now()).unwrap().0, AssignmentId(3));
        queue.advance(AssignmentId(0), QueueStage::Sent, QueueStage::Streaming);
        assert_eq!(admit(&mut queue), [4]);
    }

    #[test]
    fn imports_that_fill_the_slots_do_not_keep_exports_out() {
        let mut queue = EngineQueue::new(1, 8);
        queue.add(AssignmentId(0), work(0, 1.0, 0));
        queue.add(AssignmentId(1), QueuedWork { is_export: true, stage: QueueStage::Unoffered, ..work(0, 1.0, 10) });
        assert_eq!(admit(&mut queue), [0]);
        queue.advance(AssignmentId(1), QueueStage::Unoffered, QueueStage::Waiting);
        assert_eq!(admit(&mut queue), [1]);
    }
}
