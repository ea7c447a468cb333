//! The workers of one model, and the load that this router has booked on each.

use std::sync::Arc;

use super::load::{Load, Loads};
use super::{CacheIndex, Demand, History, Links, Plan, Presence, Profile, Settings, Status, WorkerId};
use baton_protocol::{TenantId, TenantWeight};

/// How many prompts on their way to a worker are remembered, so that a burst with one prefix stays together.
const MAX_ARRIVING: usize = 8;

/// One leg's share of a worker's load. Give it back with [`Fleet::release`].
#[derive(Debug)]
#[must_use]
pub struct Booking {
    worker: WorkerId,
    tenant: TenantId,
    load: Load,
    names: Option<Arc<[u64]>>,
}

impl Booking {
    pub fn worker(&self) -> WorkerId {
        self.worker
    }
}

#[derive(Debug)]
pub struct Worker {
    pub id: WorkerId,
    pub profile: Profile,
    pub presence: Presence,
    pub cache: CacheIndex,
    status: Status,
    /// It refused a job because it is stopping, which unlike a cordon is never taken back.
    is_stopping: bool,
    loads: Loads,
    arriving: Vec<Arc<[u64]>>,
    /// Tokens that it was recently given to compute.
    pub(super) intake: u64,
    pub(super) last_turn: u64,
}

impl Worker {
    pub fn status(&self) -> &Status {
        &self.status
    }

    pub fn report(&mut self, status: Status) {
        self.loads.report(&status);
        self.status = Status { draining: status.draining || self.is_stopping, ..status };
    }

    /// A refusal can say so before the next report does.
    pub fn mark_draining(&mut self) {
        (self.is_stopping, self.status.draining) = (true, true);
    }

    /// Whether this router has anything open on it.
    pub fn has_bookings(&self) -> bool {
        self.loads.has_bookings()
    }

    pub fn sequences(&self) -> u32 {
        self.loads.total(|load| load.sequences.into()).try_into().unwrap_or(u32::MAX)
    }

    pub fn tokens(&self) -> u64 {
        self.loads.total(|load| load.tokens)
    }

    /// Seconds of prefill that it has to do.
    pub fn backlog(&self) -> f64 {
        self.loads.total(|load| load.prefill_micros) as f64 / 1e6
    }

    /// Seconds of prefill that delay a tenant's new prompt, which itself takes `seconds`.
    pub(super) fn backlog_for(&self, tenant: TenantWeight, seconds: f64) -> f64 {
        self.loads.ahead(tenant, (seconds * 1e6) as u64, |load| load.prefill_micros) as f64 / 1e6
    }

    /// The sequences that a tenant's new job competes with.
    pub(super) fn sequences_for(&self, tenant: TenantWeight) -> u64 {
        self.loads.ahead(tenant, 1, |load| load.sequences.into())
    }

    /// The tokens that a tenant's new job competes with, which itself has `tokens`.
    pub(super) fn tokens_for(&self, tenant: TenantWeight, tokens: u32) -> u64 {
        self.loads.ahead(tenant, tokens.into(), |load| load.tokens)
    }

    /// A full queue still takes a job if it can drop one of a tenant that has more.
    pub(super) fn is_full_for(&self, tenant: TenantWeight) -> bool {
        let places = u64::from(self.profile.max_running) + u64::from(self.profile.max_waiting);
        self.loads.total(|load| load.legs.into()) >= places && self.loads.would_have_most(tenant.id)
    }

    /// Whether it has a free slot, and pages for `tokens` more.
    pub(super) fn has_room(&self, tokens: u32) -> bool {
        self.sequences() < self.profile.max_running && self.tokens() + u64::from(tokens) <= self.profile.kv_tokens
    }

    /// The leading pages of `chain` that it will have once the prompts on their way are computed.
    pub(super) fn arriving_overlap(&self, chain: &[u64], cached: usize) -> usize {
        self.arriving.iter().fold(cached, |mut low, other| {
            // Names are chained, so two chains that agree on a page agree on all before it.
            let mut high = chain.len().min(other.len());
            if low < high && chain[low] == other[low] {
                while low < high {
                    let middle = low.midpoint(high);
                    if chain[middle] == other[middle] { low = middle + 1 } else { high = middle }
                }
            }
            low
        })
    }
}

#[derive(Debug)]
pub struct Fleet {
    pub settings: Settings,
    pub(crate) links: Links,
    /// In order of id.
    workers: Vec<Worker>,
    next_id: u64,
    turn: u64,
    total_intake: u64,
    total_kv_tokens: u64,
}

impl Fleet {
    pub fn new(settings: Settings) -> Self {
        let links = Links::default();
        Self { settings, links, workers: Vec::new(), next_id: 0, turn: 0, total_intake: 0, total_kv_tokens: 0 }
    }

    /// `pages` bounds its cache index.
    pub fn add(&mut self, profile: Profile, status: Status, pages: usize) -> WorkerId {
        let id = WorkerId(self.next_id);
        self.next_id += 1;
        let mut worker = Worker {
            id,
            profile,
            presence: Presence::Present,
            cache: CacheIndex::new(pages),
            status: Status::default(),
            is_stopping: false,
            loads: Loads::default(),
            arriving: Vec::new(),
            intake: 0,
            last_turn: 0,
        };
        worker.report(status);
        self.total_kv_tokens += profile.kv_tokens;
        self.workers.push(worker);
        id
    }

    pub fn remove(&mut self, id: WorkerId) {
        if let Some(position) = self.position(id) {
            let worker = self.workers.remove(position);
            self.total_intake -= worker.intake;
            self.total_kv_tokens -= worker.profile.kv_tokens;
        }
    }

    pub fn workers(&self) -> &[Worker] {
        &self.workers
    }

    pub fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.position(id).map(|position| &self.workers[position])
    }

    pub fn get_mut(&mut self, id: WorkerId) -> Option<&mut Worker> {
        self.position(id).map(|position| &mut self.workers[position])
    }

    /// Books a plan that [`place`](Self::place) just gave: the main leg, and the export if there is one.
    pub fn book(&mut self, plan: &Plan, demand: &Demand, history: &History) -> (Booking, Option<Booking>) {
        let context = demand.prompt_tokens + history.replayed;
        let computed = Some(plan.cached_tokens);
        let main =
            self.book_leg(plan.main, demand, demand.choices, context, computed.filter(|_| plan.exporter.is_none()));
        let export = plan.exporter.map(|worker| self.book_leg(worker, demand, 1, context, computed));
        // Halving whenever the caches could have turned over makes intake a measure of recent evictions.
        if self.total_intake > self.total_kv_tokens {
            self.workers.iter_mut().for_each(|worker| worker.intake /= 2);
            self.total_intake = self.workers.iter().map(|worker| worker.intake).sum();
        }
        (main, export)
    }

    /// The leg's prompt is in place: it no longer delays other prompts, and the index now knows its pages.
    pub fn prefilled(&mut self, booking: &mut Booking) {
        let Some(worker) = self.get_mut(booking.worker) else { return };
        let prefill = Load { legs: 0, sequences: 0, tokens: 0, ..booking.load };
        booking.load -= prefill;
        worker.loads.release(booking.tenant, prefill);
        if let Some(names) = booking.names.take() {
            worker.arriving.retain(|other| !Arc::ptr_eq(other, &names));
        }
    }

    pub fn release(&mut self, mut booking: Booking) {
        self.prefilled(&mut booking);
        if let Some(worker) = self.get_mut(booking.worker) {
            worker.loads.release(booking.tenant, booking.load);
        }
    }

    fn book_leg(&mut self, id: WorkerId, demand: &Demand, sequences: u32, context: u32, from: Option<u32>) -> Booking {
        self.turn += 1;
        let position = self.position(id).expect("a plan names live workers");
        let worker = &mut self.workers[position];
        let from = from.unwrap_or(context).min(context);
        let load = Load {
            legs: 1,
            sequences: sequences.max(1),
            tokens: context.into(),
            prefill_tokens: (context - from).into(),
            prefill_micros: (worker.status.cost.prefill(from, context).min(1e6) * 1e6) as u64,
        };
        worker.loads.book(demand.tenant, load);
        worker.last_turn = self.turn;
        worker.intake += load.prefill_tokens;
        self.total_intake += load.prefill_tokens;
        let names =
            demand.names.get(worker.profile.arithmetic).filter(|_| worker.arriving.len() < MAX_ARRIVING).cloned();
        worker.arriving.extend(names.clone());
        Booking { worker: id, tenant: demand.tenant.id, load, names }
    }

    fn position(&self, id: WorkerId) -> Option<usize> {
        self.workers.binary_search_by_key(&id, |worker| worker.id).ok()
    }
}
