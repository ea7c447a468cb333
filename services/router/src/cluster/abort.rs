//! Aborting requests, whichever router holds them.
//!
//! Routers do not know of each other, so workers pass an abort on: each tells the routers of its matching jobs.

use std::collections::HashSet;

use baton_protocol::{AbortScope, AdminCall, Tenant};
use futures::future::join_all;

use super::hold::HeldRequests;
use super::worker_sets::WorkerSets;

/// What an abort has done on this router, and what it leaves for the others.
pub struct Aborted {
    pub prompts: usize,
    /// Every id that the abort named was found on this router.
    pub found_all: bool,
    found: HashSet<String>,
    /// Ids need not be unique, so those that were found here go on to the workers too.
    scope: AbortScope,
}

pub fn abort_here(sets: &WorkerSets, held: &HeldRequests, scope: AbortScope) -> Aborted {
    let wanted: HashSet<&str> = scope.request_ids.iter().map(String::as_str).collect();
    let mut found = HashSet::new();
    let mut matches = |tenant: &Tenant, id: &str| {
        let is_owned = scope.owner.as_ref().is_none_or(|owner| **owner == *tenant.name);
        let matches = is_owned && (scope.all || wanted.contains(id));
        if matches {
            found.insert(id.to_owned());
        }
        matches
    };
    let mut prompts = 0;
    for set in sets.all() {
        prompts += set.abort(|job| matches(job.tenant(), job.request_id()));
    }
    prompts += held.abort(matches);
    Aborted { prompts, found_all: !scope.all && found.len() == wanted.len(), found, scope }
}

pub async fn abort_elsewhere(sets: &WorkerSets, here: &Aborted) -> usize {
    let members = sets.members();
    let calls = members.iter().map(|member| member.worker.call(AdminCall::Abort(here.scope.clone())));
    // A worker that does not answer is about to lose its jobs, and must not fail an abort of those on the others.
    let told = join_all(calls).await.into_iter().flatten().flat_map(|reply| reply.aborted);
    told.filter(|id| !here.found.contains(id)).count()
}
