//! Aborting requests, whichever router holds them and however far they have come.
//!
//! Routers do not know of each other, so a few workers relay an abort to all of them. Older routers and workers know
//! no relay. For their sake every worker also tells the routers of its own matching jobs.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Weak};

use baton_protocol::{AbortScope, AdminCall, Tenant};
use baton_request::UnsubmittedPrompts;
use baton_routing::Presence;
use futures::future::join_all;
use parking_lot::Mutex;
use rand::seq::SliceRandom;

use super::hold::RouterAdmission;
use super::link::promptly;
use super::worker_sets::WorkerSets;

/// An abort goes through this many workers, in case one has died or some router has no connection to it.
const RELAYS: usize = 3;
/// The copies of an abort come within seconds of each other, so only this many ids are kept.
const REMEMBERED_ABORTS: usize = 4096;

/// What an abort has done on this router, and what it leaves for the others.
pub struct Aborted {
    pub prompts: usize,
    /// Every id that the abort named was found on this router.
    pub found_all: bool,
    found: HashSet<String>,
    /// Ids need not be unique, so those that were found here go on to the workers too.
    scope: AbortScope,
}

pub struct Aborter {
    sets: Arc<WorkerSets>,
    admission: Arc<RouterAdmission>,
    open_requests: Mutex<Vec<Weak<UnsubmittedPrompts>>>,
    /// The ids of the latest aborts. A second copy could hit a new request that has the id of an aborted one.
    seen: Mutex<VecDeque<u64>>,
}

impl Aborter {
    pub fn new(sets: Arc<WorkerSets>, admission: Arc<RouterAdmission>) -> Self {
        Self { sets, admission, open_requests: Mutex::default(), seen: Mutex::default() }
    }

    /// Lets aborts find a request's prompts before they are submitted, for as long as the result lives.
    pub fn track(&self, tenant: Tenant, request_ids: &[&str]) -> Arc<UnsubmittedPrompts> {
        let prompts = Arc::new(UnsubmittedPrompts::new(tenant, request_ids));
        let mut open = self.open_requests.lock();
        if open.len() == open.capacity() {
            open.retain(|request| request.strong_count() > 0);
            // As many requests as were kept can come before the next sweep, so each pays a constant part of it.
            let kept = open.len();
            open.reserve(kept);
        }
        open.push(Arc::downgrade(&prompts));
        prompts
    }

    pub fn abort_here(&self, scope: AbortScope) -> Aborted {
        let aborted = self.end_matching(&scope);
        let (prompts, found) = (aborted.len(), HashSet::<String>::from_iter(aborted));
        let found_all = !scope.all && scope.request_ids.iter().all(|id| found.contains(id));
        Aborted { prompts, found_all, found, scope }
    }

    /// Gives `None` if this router has no worker, and so no way to the others.
    pub async fn abort_elsewhere(&self, here: &Aborted) -> Option<usize> {
        let mut members = self.sets.members();
        if members.is_empty() {
            return None;
        }
        members.shuffle(&mut rand::rng());
        members.sort_by_key(|member| (member.presence != Presence::Present, member.load.draining));
        let id = rand::random();
        // The relays bring the abort back here too, and those copies must not count as the first.
        self.is_first_copy(id);

        let (mut relays, mut calls) = (Vec::new(), Vec::new());
        for member in &members {
            if relays.len() < RELAYS {
                relays.push(promptly(member.worker.link.relay_abort(id, here.scope.clone())));
            }
            calls.push(member.worker.call(AdminCall::Abort(here.scope.clone())));
        }
        let (receipts, replies) = tokio::join!(join_all(relays), join_all(calls));
        // A worker that does not answer is about to lose its jobs, and must not fail an abort of those on the others.
        let relayed = Vec::from_iter(receipts.into_iter().flatten().flatten().flatten());
        let counted = HashSet::<&String>::from_iter(relayed.iter().chain(&here.found));
        let told = replies.into_iter().flatten().flat_map(|reply| reply.aborted);
        Some(relayed.len() + told.filter(|id| !counted.contains(id)).count())
    }

    /// Carries out another router's abort, and gives the request id of each prompt that it ended.
    pub fn take_relayed(&self, id: u64, scope: &AbortScope) -> Vec<String> {
        if self.is_first_copy(id) { self.end_matching(scope) } else { Vec::new() }
    }

    fn is_first_copy(&self, id: u64) -> bool {
        let mut seen = self.seen.lock();
        let is_first = !seen.contains(&id);
        if is_first {
            seen.truncate(REMEMBERED_ABORTS - 1);
            seen.push_front(id);
        }
        is_first
    }

    /// It looks at the stages in the order in which a prompt passes them, so that none slips between two.
    fn end_matching(&self, scope: &AbortScope) -> Vec<String> {
        let wanted: HashSet<&str> = scope.request_ids.iter().map(String::as_str).collect();
        let matches = |tenant: &Tenant, id: &str| {
            let is_owned = scope.owner.as_ref().is_none_or(|owner| **owner == *tenant.name);
            is_owned && (scope.all || wanted.contains(id))
        };
        let mut aborted = Vec::new();
        let open = Vec::from_iter(self.open_requests.lock().iter().filter_map(Weak::upgrade));
        for request in open {
            request.abort(matches, &mut aborted);
        }
        // Held requests were among those, but they must also stop waiting.
        self.admission.held().abort(matches);
        for set in self.sets.all() {
            set.abort(|job| {
                let is_match = matches(job.tenant(), job.request_id());
                if is_match {
                    aborted.push(job.request_id().to_owned());
                }
                is_match
            });
        }
        aborted
    }
}
