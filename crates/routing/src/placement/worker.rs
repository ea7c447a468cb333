//! What the router knows of one worker: what it reported, and the load that this router has reserved on it.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_kv::CacheGroups;
use baton_protocol::{
    Adapter, CacheChanges, Capabilities, GroupRank, Load, PauseMode, Peer, Role, ServedWeights, StepCost, TenantId,
    TenantWeight, WorkerInfo,
};
use rustc_hash::FxHashSet;

use super::demand::{Demand, VersionKey};
use super::index::CacheIndex;
use super::load::{WorkAmount, WorkByTenant};
use crate::ids::WorkerId;

/// This many prompts on their way to a worker are remembered, so that a burst with one prefix stays together.
const MAX_ARRIVING: usize = 8;
/// A job that has not begun follows a worker through this many updates in place.
const MAX_FORMER_WEIGHTS: usize = 16;

/// The part of a [`WorkerInfo`] that placement needs.
#[derive(Clone, Debug, Default)]
pub struct WorkerProfile {
    pub peer: Peer,
    pub capabilities: Capabilities,
    /// The digest in its pairing, which counts unless its load has one.
    pub weights: String,
    /// As in [`VersionKey`].
    pub settings: [u8; 32],
    /// Under the same weights, workers with equal numbers share page names, and give bit-identical answers.
    pub arithmetic: usize,
    /// The longest sequence that both its context and its page pool hold.
    pub max_length: u32,
    pub kv_tokens: u64,
    pub max_running: u32,
    pub max_waiting: u32,
    pub group: Option<GroupRank>,
}

impl WorkerProfile {
    pub(crate) fn new(info: &WorkerInfo, settings: [u8; 32], arithmetic: usize) -> Self {
        Self {
            peer: Peer { id: info.id.clone(), address: info.address.clone() },
            capabilities: info.capabilities,
            weights: info.pairing.weights.clone(),
            settings,
            arithmetic,
            max_length: info.max_length(),
            // Placement divides by these two.
            kv_tokens: info.kv_tokens.max(1),
            max_running: info.max_running.max(1),
            max_waiting: info.max_waiting,
            group: info.group.clone(),
        }
    }

    pub(super) fn places(&self) -> u64 {
        u64::from(self.max_running) + u64::from(self.max_waiting)
    }
}

/// A worker that is not `Present` gets new work only when no better one can take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Present,
    /// It is gone from discovery, but still reports.
    Unlisted,
    /// It is late with its report.
    Quiet,
}

/// One assignment's share of a worker's load. Give it back with [`Fleet::release`](super::Fleet::release).
#[derive(Debug)]
#[must_use]
pub struct LoadReservation {
    worker: WorkerId,
    tenant: TenantId,
    work: WorkAmount,
    /// The prompt's page names, while they are among the worker's `arriving`.
    names: Option<Arc<[u64]>>,
}

impl LoadReservation {
    pub fn worker(&self) -> WorkerId {
        self.worker
    }
}

#[derive(Debug)]
pub struct WorkerState {
    id: WorkerId,
    profile: WorkerProfile,
    presence: Presence,
    cache: CacheIndex,
    load: Load,
    /// Those of `load`, always with a digest.
    weights: Arc<ServedWeights>,
    /// The digests that updates in place have replaced, oldest first.
    former_weights: VecDeque<String>,
    /// The adapters of `load`, for quick lookups.
    adapters: FxHashSet<Adapter>,
    /// A refusal, or another rank of its group, has shown that it is stopping. Unlike a cordon, that is never taken back.
    is_stopping: bool,
    /// How many ranks of its group this router has no connection to.
    missing_ranks: u32,
    /// The cost that it reported. In a group, `load` has the mean of all ranks instead.
    own_cost: StepCost,
    work: WorkByTenant,
    /// The page names of prompts that it has been sent and has not computed yet.
    arriving: Vec<Arc<[u64]>>,
    /// Tokens that it was recently given to compute.
    intake: u64,
    /// When it was last chosen, in the fleet's count of reservations.
    last_turn: u64,
}

impl WorkerState {
    pub(super) fn new(id: WorkerId, profile: WorkerProfile, groups: CacheGroups, pages: usize) -> Self {
        Self {
            id,
            weights: Arc::new(ServedWeights { digest: profile.weights.clone(), ..ServedWeights::default() }),
            former_weights: VecDeque::new(),
            profile,
            presence: Presence::Present,
            cache: CacheIndex::new(groups, pages),
            load: Load::default(),
            adapters: FxHashSet::default(),
            is_stopping: false,
            missing_ranks: 0,
            own_cost: StepCost::default(),
            work: WorkByTenant::default(),
            arriving: Vec::new(),
            intake: 0,
            last_turn: 0,
        }
    }

    pub fn id(&self) -> WorkerId {
        self.id
    }

    pub fn profile(&self) -> &WorkerProfile {
        &self.profile
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }

    pub fn cache(&self) -> &CacheIndex {
        &self.cache
    }

    /// What the worker last reported. It counts every router's jobs.
    pub fn load(&self) -> &Load {
        &self.load
    }

    pub fn role(&self) -> Role {
        self.load.role
    }

    pub fn is_draining(&self) -> bool {
        self.load.draining || self.is_stopping
    }

    pub fn weights(&self) -> &Arc<ServedWeights> {
        &self.weights
    }

    pub fn is_paused(&self) -> bool {
        self.load.pause.is_some()
    }

    /// A group can step only with all its ranks. One that lacks some is still starting, or about to end.
    pub fn missing_ranks(&self) -> u32 {
        self.missing_ranks
    }

    /// Whether a new job would have to wait for a slot or for pages.
    pub fn is_full(&self) -> bool {
        self.load.queued > 0 || !self.has_space(1)
    }

    /// Whether this router has anything open on it.
    pub fn has_reservations(&self) -> bool {
        self.work.has_reservations()
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.takes_jobs() && self.presence == Presence::Present
    }

    /// Unlike new jobs, streams go on through a drain, and through a pause that is still waiting for some.
    pub(super) fn runs_streams(&self) -> bool {
        self.load.pause.is_none_or(|pause| pause.mode == PauseMode::Wait && !pause.is_quiet)
    }

    pub(crate) fn takes_jobs(&self) -> bool {
        !self.is_draining() && !self.is_paused() && self.missing_ranks == 0
    }

    pub(crate) fn free_slots(&self) -> u32 {
        self.profile.max_running.saturating_sub(self.sequences())
    }

    pub(super) fn can_run(&self, demand: &Demand) -> bool {
        (self.takes_jobs() || demand.last_resort == Some(self.id))
            && self.is_of_version(demand)
            && self.is_equipped_for(demand)
    }

    pub(super) fn is_equipped_for(&self, demand: &Demand) -> bool {
        self.would_ignore(demand).is_none()
            && demand.adapter.as_ref().is_none_or(|adapter| self.adapters.contains(adapter))
    }

    pub(super) fn is_of_version(&self, demand: &Demand) -> bool {
        self.has_weights_of(demand) && demand.version.as_ref().is_none_or(|version| self.has_settings(version))
    }

    pub(super) fn has_weights_of(&self, demand: &Demand) -> bool {
        demand.version.as_ref().is_none_or(|version| self.weights.digest == *version.weights)
    }

    pub(super) fn has_settings(&self, version: &VersionKey) -> bool {
        version.settings.is_none_or(|settings| settings == self.profile.settings)
    }

    pub(super) fn once_ran(&self, digest: &str) -> bool {
        self.former_weights.iter().any(|former| former == digest)
    }

    /// Names the parts of a job that are newer than this worker's release.
    pub(super) fn would_ignore(&self, demand: &Demand) -> Option<&'static str> {
        let capabilities = self.profile.capabilities;
        let rules = (demand.has_token_rules && !capabilities.token_rules).then_some("bad_words and a thinking budget");
        let media = (demand.has_video_or_audio && !capabilities.video_and_audio).then_some("video and audio");
        rules.or(media).or(demand.training_output.filter(|_| !capabilities.training_outputs))
    }

    pub(super) fn intake(&self) -> u64 {
        self.intake
    }

    pub(super) fn last_turn(&self) -> u64 {
        self.last_turn
    }

    pub(super) fn sequences(&self) -> u32 {
        self.work.total(|work| work.sequences.into()).try_into().unwrap_or(u32::MAX)
    }

    pub(super) fn tokens(&self) -> u64 {
        self.work.total(|work| work.tokens)
    }

    /// The seconds of prefill that it has to do.
    pub(super) fn backlog(&self) -> f64 {
        self.work.total(|work| work.prefill_micros) as f64 / 1e6
    }

    /// The seconds of prefill that delay a tenant's new prompt, which itself takes `seconds`.
    pub(super) fn backlog_for(&self, tenant: TenantWeight, seconds: f64) -> f64 {
        self.work.ahead(tenant, (seconds * 1e6) as u64, |work| work.prefill_micros) as f64 / 1e6
    }

    /// The sequences that a tenant's new job competes with.
    pub(super) fn sequences_for(&self, tenant: TenantWeight) -> u64 {
        self.work.ahead(tenant, 1, |work| work.sequences.into())
    }

    /// The tokens that a tenant's new job competes with, which itself has `tokens`.
    pub(super) fn tokens_for(&self, tenant: TenantWeight, tokens: u32) -> u64 {
        self.work.ahead(tenant, tokens.into(), |work| work.tokens)
    }

    /// A full queue still takes a job if it can drop one of a tenant that has more.
    pub(super) fn is_full_for(&self, tenant: TenantWeight) -> bool {
        self.work.total(|work| work.assignments.into()) >= self.profile.places() && self.work.would_have_most(tenant.id)
    }

    /// How much of its pool a sequence of this many tokens takes. Windows make that less than its length.
    pub(super) fn footprint(&self, tokens: u32) -> u64 {
        self.cache.groups().footprint(tokens as usize) as u64
    }

    /// Whether it has a free slot, and pages for `tokens` more.
    pub(super) fn has_space(&self, tokens: u32) -> bool {
        self.free_slots() > 0 && self.tokens() + self.footprint(tokens) <= self.profile.kv_tokens
    }

    /// Counts the leading pages of `chain` that it will have once the prompts on their way are computed.
    pub(super) fn arriving_overlap(&self, chain: &[u64], cached: usize) -> usize {
        let mut low = cached;
        for other in &self.arriving {
            // Names are chained, so two chains that agree on a page agree on all before it, and bisection works.
            let mut high = chain.len().min(other.len());
            if low < high && chain[low] == other[low] {
                while low < high {
                    let middle = low.midpoint(high);
                    if chain[middle] == other[middle] { low = middle + 1 } else { high = middle }
                }
            }
        }
        low
    }

    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.presence = presence;
    }

    pub(super) fn own_cost(&self) -> StepCost {
        self.own_cost
    }

    pub(super) fn follow_group(&mut self, missing_ranks: u32, cost: StepCost) {
        (self.missing_ranks, self.load.cost) = (missing_ranks, cost);
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping || self.load.draining && !self.load.cordoned
    }

    pub(super) fn mark_stopping(&mut self) {
        self.is_stopping = true;
    }

    pub(super) fn update_cache(&mut self, changes: &CacheChanges) {
        self.cache.apply(changes);
    }

    pub(super) fn update_load(&mut self, load: Load) {
        self.work.report(&load, self.cache.groups());
        if load.adapters != self.load.adapters {
            self.adapters = load.adapters.iter().cloned().collect();
        }
        if load.weights != self.load.weights {
            self.update_weights(load.weights.clone());
        }
        (self.own_cost, self.load) = (load.cost, load);
    }

    fn update_weights(&mut self, mut weights: ServedWeights) {
        if weights.digest.is_empty() {
            weights.digest.clone_from(&self.profile.weights);
        }
        if weights.digest != self.weights.digest {
            if self.former_weights.len() == MAX_FORMER_WEIGHTS {
                self.former_weights.pop_front();
            }
            self.former_weights.push_back(self.weights.digest.clone());
        }
        self.weights = Arc::new(weights);
    }

    /// Reserves `sequences` slots, the pages of the job's context, and the time to compute it from `cached_tokens` on.
    pub(super) fn reserve(
        &mut self,
        demand: &Demand,
        sequences: u32,
        cached_tokens: u32,
        turn: u64,
    ) -> LoadReservation {
        let context = demand.context_tokens();
        let from = cached_tokens.min(context);
        let work = WorkAmount {
            assignments: 1,
            sequences: sequences.max(1),
            tokens: self.footprint(context),
            prefill_tokens: (context - from).into(),
            prefill_micros: (self.load.cost.prefill(from, context).min(1e6) * 1e6) as u64,
        };
        self.work.reserve(demand.tenant, work);
        self.last_turn = turn;
        self.intake += work.prefill_tokens;
        let names =
            if self.arriving.len() < MAX_ARRIVING { demand.names.get(self.profile.arithmetic).cloned() } else { None };
        self.arriving.extend(names.clone());
        LoadReservation { worker: self.id, tenant: demand.tenant.id, work, names }
    }

    pub(super) fn release_prefill(&mut self, reservation: &mut LoadReservation) {
        let prefill = WorkAmount { assignments: 0, sequences: 0, tokens: 0, ..reservation.work };
        reservation.work -= prefill;
        self.work.release(reservation.tenant, prefill);
        if let Some(names) = reservation.names.take() {
            self.arriving.retain(|other| !Arc::ptr_eq(other, &names));
        }
    }

    pub(super) fn release(&mut self, mut reservation: LoadReservation) {
        self.release_prefill(&mut reservation);
        self.work.release(reservation.tenant, reservation.work);
    }

    pub(super) fn halve_intake(&mut self) {
        self.intake /= 2;
    }
}
