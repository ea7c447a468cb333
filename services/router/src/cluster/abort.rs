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
    /// Ids need not be unique, so those that were found here go on too.
    order: Abort,
    pub found_all: bool,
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
        let order = match owner {
            Some(owner) => Abort { owned_ids: ids.to_vec(), owner: owner.to_owned(), ..Abort::default() },
            None => Abort { request_ids: ids.to_vec(), all, ..Abort::default() },
        };
        Aborted { prompts, found_all: !all && found.len() == wanted.len(), ids: found, order }
    }

    /// Has the other routers end the rest, and says how many prompts that was.
    pub async fn abort_elsewhere(&self, here: &Aborted) -> usize {
        let workers = self.workers();
        let calls = workers.iter().map(|(_, it)| call(&it.card.id, &it.client, Kind::Abort(here.order.clone())));
        // A worker that does not answer is about to lose its jobs, and must not fail an abort of those on the others.
        let told = join_all(calls).await.into_iter().flatten().flat_map(|reply| reply.aborted);
        told.filter(|id| !here.ids.contains(id)).count()
    }
}
