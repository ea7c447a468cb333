//! Which weights a job's next attempt runs under. All the workers of one attempt have the same.

use std::sync::Arc;

use baton_protocol::ServedWeights;

use super::demand::{AttemptHistory, Demand, VersionKey};
use super::fleet::Fleet;
use super::worker::WorkerState;
use crate::ids::WorkerId;
use crate::planted::RouterBug;

/// Where the weights that a job may use are to be had.
pub enum Whereabouts {
    /// Workers that take jobs have this version.
    Serving(VersionKey),
    /// Only workers that are finishing their streams have them, of which this one has the most room.
    LastResort(VersionKey, WorkerId),
    /// Only paused workers have them.
    Paused,
    Nowhere,
}

/// A job that `has_begun` keeps to the `wanted` weights, unless a trainer has asked for their streams to go on under
/// others. Any other job also follows an update in place.
pub fn locate_weights(
    fleet: &Fleet,
    wanted: &VersionKey,
    has_begun: bool,
    demand: &Demand,
    history: &AttemptHistory,
) -> Whereabouts {
    let mut pinned = demand.pins.workers().filter_map(|id| fleet.get(id));
    if pinned.clone().any(WorkerState::is_paused) {
        return Whereabouts::Paused;
    }
    if let Some(worker) = pinned.next() {
        return Whereabouts::Serving(VersionKey::of(worker.weights()));
    }

    let holds = |worker: &WorkerState| worker.weights().digest == *wanted.weights;
    let inherits = |worker: &WorkerState| {
        worker.weights().continues.iter().any(|digest| *digest == *wanted.weights)
            || !has_begun && (wanted.weights.is_empty() || worker.once_ran(&wanted.weights))
            || has_begun && RouterBug::ResumesOnAnyWeights.is_planted()
    };
    let able = fleet.workers().iter().filter(|worker| worker.missing_ranks() == 0);
    let fit = able.filter(|worker| {
        (holds(worker) || inherits(worker)) && worker.has_settings(wanted) && worker.is_equipped_for(demand)
    });
    let version = |weights: &ServedWeights| VersionKey { settings: wanted.settings, ..VersionKey::of(weights) };
    let serving = fit.clone().filter(|worker| worker.takes_jobs());
    if serving.clone().any(holds) {
        return Whereabouts::Serving(wanted.clone());
    }
    if let Some(weights) = commonest_weights(serving) {
        return Whereabouts::Serving(version(weights));
    }
    let mut others = fit.filter(|worker| !worker.is_draining() || has_begun && !history.stopped.contains(&worker.id()));
    match others.clone().filter(|worker| has_begun && worker.runs_streams()).max_by_key(|worker| worker.free_slots()) {
        Some(worker) => Whereabouts::LastResort(version(worker.weights()), worker.id()),
        None if others.next().is_some() => Whereabouts::Paused,
        None => Whereabouts::Nowhere,
    }
}

/// The digest breaks a tie, so that routers agree in whatever order they met the workers.
pub fn commonest_weights<'a>(workers: impl Iterator<Item = &'a WorkerState>) -> Option<&'a Arc<ServedWeights>> {
    let mut counts: Vec<(usize, &Arc<ServedWeights>)> = Vec::new();
    for weights in workers.map(WorkerState::weights) {
        match counts.iter_mut().find(|(_, known)| known.digest == weights.digest) {
            Some((count, _)) => *count += 1,
            None => counts.push((1, weights)),
        }
    }
    counts.into_iter().max_by_key(|&(count, weights)| (count, &weights.digest)).map(|(_, weights)| weights)
}
