//! Aborting requests, whichever router holds them.
//!
//! Routers do not know of each other, so workers pass an abort on: each tells the routers of its matching jobs.

use std::collections::HashSet;

use baton_wire::internal::Abort;
use baton_wire::internal::admin_request::Kind;
use futures::future::join_all;
use parking_lot::Mutex;

use super::Cluster;
use super::admin::call;

/// What an abort has done on this router, and what it leaves for the others.
pub struct Aborted {
    pub prompts: usize,
    ids: HashSet<String>,
    rest: Abort,
}

impl Aborted {
    pub fn is_complete(&self) -> bool {
        !self.rest.all && self.rest.request_ids.is_empty() && self.rest.owned_ids.is_empty()
    }
}

impl Cluster {
    /// Ends this router's jobs that have one of `ids`, or with `all` every one. With an `owner`, only that tenant's.
    pub fn abort_here(&self, ids: &[String], all: bool, owner: Option<&str>) -> Aborted {
        let wanted: HashSet<&str> = ids.iter().map(String::as_str).collect();
        let found = Mutex::new(HashSet::new());
        let prompts = self.abort_where(|tenant, id| {
            let matches = (all || wanted.contains(id)) && owner.is_none_or(|owner| *owner == *tenant.name);
            found.lock().extend(matches.then(|| id.to_owned()));
            matches
        });
        let found = found.into_inner();
        let left = ids.iter().filter(|id| !found.contains(*id)).cloned().collect();
        let rest = match owner {
            Some(owner) => Abort { owned_ids: left, owner: owner.to_owned(), ..Abort::default() },
            None => Abort { request_ids: left, all, ..Abort::default() },
        };
        Aborted { prompts, ids: found, rest }
    }

    /// Has the other routers end the rest, and says how many prompts that was.
    pub async fn abort_elsewhere(&self, here: &Aborted) -> usize {
        let workers = self.workers();
        let calls = workers.iter().map(|(_, it)| call(&it.card.id, &it.client, Kind::Abort(here.rest.clone())));
        // A worker that does not answer is about to lose its jobs, and must not fail an abort of those on the others.
        let told = join_all(calls).await.into_iter().flatten().flat_map(|reply| reply.aborted);
        told.filter(|id| !here.ids.contains(id)).count()
    }
}
