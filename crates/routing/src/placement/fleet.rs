//! The workers of one model, as one router sees them.

use baton_protocol::{CacheChanges, GroupRank, Load, Role, StepCost};

use super::demand::{Demand, PinnedWorkers, Placement};
use super::unreachable_pairs::UnreachablePairs;
use super::worker::{LoadReservation, Presence, WorkerProfile, WorkerState};
use crate::ids::WorkerId;
use crate::settings::RoutingSettings;

/// Changes to a worker that has been removed are ignored.
#[derive(Debug)]
pub struct Fleet {
    settings: RoutingSettings,
    pub(crate) unreachable_pairs: UnreachablePairs,
    /// They are kept in order of id, which is the order in which they joined.
    workers: Vec<WorkerState>,
    /// Encoders run no jobs, so they are kept apart from the workers that placement looks at.
    encoders: Vec<WorkerState>,
    next_id: u64,
    /// This counts reservations, so that equally good workers can take turns.
    turn: u64,
}

impl Fleet {
    pub fn new(settings: RoutingSettings) -> Self {
        Self {
            settings,
            unreachable_pairs: UnreachablePairs::default(),
            workers: Vec::new(),
            encoders: Vec::new(),
            next_id: 0,
            turn: 0,
        }
    }

    pub fn settings(&self) -> &RoutingSettings {
        &self.settings
    }

    pub fn workers(&self) -> &[WorkerState] {
        &self.workers
    }

    pub fn encoders(&self) -> &[WorkerState] {
        &self.encoders
    }

    /// This and [`find`](Self::find) also give encoders.
    pub fn get(&self, id: WorkerId) -> Option<&WorkerState> {
        let worker = self.position(id).map(|position| &self.workers[position]);
        worker.or_else(|| self.encoders.iter().find(|encoder| encoder.id() == id))
    }

    /// Looks a worker up by the id that it gave itself.
    pub fn find(&self, name: &str) -> Option<&WorkerState> {
        self.workers.iter().chain(&self.encoders).find(|worker| worker.profile().peer.id == name)
    }

    /// How many jobs the workers could together run or queue.
    pub(crate) fn places(&self) -> usize {
        self.workers.iter().map(|worker| worker.profile().places() as usize).sum()
    }

    pub fn add(&mut self, profile: WorkerProfile, load: Load) -> WorkerId {
        let id = WorkerId(self.next_id);
        self.next_id += 1;
        // A worker on a GPU also caches pages in host memory, so it may have more than `kv_tokens` accounts for.
        let pages = self.settings.groups.pool_pages(profile.kv_tokens as usize).max(load.pages.total);
        let list = if load.role == Role::Encoder { &mut self.encoders } else { &mut self.workers };
        list.push(WorkerState::new(id, profile, self.settings.groups, pages));
        self.update_load(id, load);
        id
    }

    pub fn remove(&mut self, id: WorkerId) {
        let group = self.get(id).and_then(|worker| worker.profile().group.clone());
        self.workers.retain(|worker| worker.id() != id);
        self.encoders.retain(|encoder| encoder.id() != id);
        self.review_group(group);
    }

    pub fn set_presence(&mut self, id: WorkerId, presence: Presence) {
        self.change(id, |worker| worker.set_presence(presence));
    }

    /// A worker's refusal can say that it is stopping before its next load does.
    pub fn mark_stopping(&mut self, id: WorkerId) {
        self.change(id, WorkerState::mark_stopping);
        self.review_group(self.get(id).and_then(|worker| worker.profile().group.clone()));
    }

    pub fn update_cache(&mut self, id: WorkerId, changes: &CacheChanges) {
        self.change(id, |worker| worker.update_cache(changes));
    }

    pub fn update_load(&mut self, id: WorkerId, load: Load) {
        self.change(id, |worker| worker.update_load(load));
        self.review_group(self.get(id).and_then(|worker| worker.profile().group.clone()));
    }

    /// Reserves the load of a fresh placement: that of the main assignment, and that of the export if there is one.
    pub fn reserve(&mut self, placement: &Placement, demand: &Demand) -> (LoadReservation, Option<LoadReservation>) {
        // An importer computes nothing of the prompt.
        let main_cached = if placement.exporter.is_some() { demand.context_tokens() } else { placement.cached_tokens };
        let main = self.reserve_on(placement.main, demand, demand.choices, main_cached);
        let export = placement.exporter.map(|worker| self.reserve_on(worker, demand, 1, placement.cached_tokens));
        // Intake is meant to show whose cache is being evicted fastest now. So it is halved whenever the workers have
        // together taken in as many tokens as their pools hold.
        let intake: u64 = self.workers.iter().map(WorkerState::intake).sum();
        if intake > self.workers.iter().map(|worker| worker.profile().kv_tokens).sum() {
            self.workers.iter_mut().for_each(WorkerState::halve_intake);
        }
        (main, export)
    }

    /// The assignment's prompt is in place: it no longer delays other prompts, and the index now knows its pages.
    pub fn prefilled(&mut self, reservation: &mut LoadReservation) {
        self.change(reservation.worker(), |worker| worker.release_prefill(reservation));
    }

    pub fn release(&mut self, reservation: LoadReservation) {
        self.change(reservation.worker(), |worker| worker.release(reservation));
    }

    /// A worker that a fresh placement names.
    pub(crate) fn member(&self, id: WorkerId) -> &WorkerState {
        self.get(id).expect("a placement names live workers")
    }

    pub(crate) fn profile(&self, id: WorkerId) -> &WorkerProfile {
        self.member(id).profile()
    }

    /// Whether there are workers that do not drain, and all of them have other weights.
    pub(crate) fn serves_only_other_than(&self, digest: &str) -> bool {
        let mut staying = self.workers.iter().filter(|worker| !worker.is_draining()).peekable();
        staying.peek().is_some() && staying.all(|worker| worker.weights().digest != digest)
    }

    /// Each named worker is pinned in its own role. Of two in the same role, the first computes the prompt.
    pub(crate) fn resolve_pins(&self, names: &[String]) -> Result<PinnedWorkers, String> {
        let find = |name: &String| match self.find(name) {
            Some(worker) if worker.role() == Role::Encoder => {
                Err(format!("`{name}` is an encoder, which runs no request"))
            }
            Some(worker) => Ok((worker.id(), worker.role())),
            None => Err(format!("no worker `{name:.64}` serves this model")),
        };
        let (prefill, decode) = match names.iter().map(find).collect::<Result<Vec<_>, _>>()?[..] {
            [] => (None, None),
            [(id, Role::Prefill)] => (Some(id), None),
            [(id, _)] => (None, Some(id)),
            [(decode, Role::Decode), (prefill, Role::Prefill | Role::Both)]
            | [(decode, Role::Both), (prefill, Role::Prefill)] => (Some(prefill), Some(decode)),
            [(prefill, _), (decode, _)] => (Some(prefill), Some(decode)),
            _ => return Err("a request can pin two workers at most".into()),
        };
        // Paused workers may be in the middle of one update.
        let running = |id: Option<WorkerId>| self.get(id?).filter(|worker| !worker.is_paused());
        if running(prefill)
            .zip(running(decode))
            .is_some_and(|(one, other)| one.weights().digest != other.weights().digest)
        {
            return Err("the two workers have different weights".into());
        }
        Ok(PinnedWorkers { prefill, decode })
    }

    /// Tells each rank of a group how many of the others are missing, and gives them all their mean cost. A rank with
    /// little work times mostly its wait for the others, so by its own cost it would look slow, and get even less.
    fn review_group(&mut self, group: Option<GroupRank>) {
        let Some(GroupRank { id, ranks, .. }) = group else { return };
        let is_member = |worker: &WorkerState| worker.profile().group.as_ref().is_some_and(|group| group.id == id);
        let mut members = Vec::from_iter(self.workers.iter_mut().filter(|worker| is_member(worker)));
        // The ranks stop together, but one says so first. Its streams must not move to the others meanwhile.
        if members.iter().any(|worker| worker.is_stopping()) {
            members.iter_mut().for_each(|worker| worker.mark_stopping());
        }
        let mean = |term: fn(StepCost) -> f64| {
            members.iter().map(|worker| term(worker.own_cost())).sum::<f64>() / members.len() as f64
        };
        let cost =
            StepCost { step: mean(|it| it.step), token: mean(|it| it.token), attention: mean(|it| it.attention) };
        let missing = ranks.saturating_sub(members.len() as u32);
        members.into_iter().for_each(|worker| worker.follow_group(missing, cost));
    }

    fn reserve_on(&mut self, id: WorkerId, demand: &Demand, sequences: u32, cached_tokens: u32) -> LoadReservation {
        self.turn += 1;
        let position = self.position(id).expect("a placement names live workers");
        self.workers[position].reserve(demand, sequences, cached_tokens, self.turn)
    }

    fn change(&mut self, id: WorkerId, change: impl FnOnce(&mut WorkerState)) {
        if let Some(position) = self.position(id) {
            change(&mut self.workers[position]);
        } else if let Some(encoder) = self.encoders.iter_mut().find(|encoder| encoder.id() == id) {
            change(encoder);
        }
    }

    fn position(&self, id: WorkerId) -> Option<usize> {
        self.workers.binary_search_by_key(&id, WorkerState::id).ok()
    }
}
