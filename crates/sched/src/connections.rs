//! The routers that are connected. Each gets at most one report for each turn of the worker's loop.

use std::collections::BTreeMap;

use baton_kv::{NameChanges, PageName};
use baton_protocol::{AssignmentId, CacheChanges, Event, Load, Report};
use rustc_hash::FxHashMap;

use crate::ids::{Address, ConnectionId, WorkerJobId};

#[derive(Default)]
struct RouterConnection {
    jobs: FxHashMap<AssignmentId, WorkerJobId>,
    events: Vec<(AssignmentId, Event)>,
    /// How many messages about the cache it has been sent. The first is a snapshot.
    cache_messages: u64,
}

#[derive(Default)]
pub struct RouterConnections {
    open: BTreeMap<ConnectionId, RouterConnection>,
    reported_load: Load,
}

impl RouterConnections {
    pub fn open(&mut self, id: ConnectionId) {
        self.open.insert(id, RouterConnection::default());
    }

    /// Returns the connection's jobs, oldest first.
    pub fn close(&mut self, id: ConnectionId) -> Vec<WorkerJobId> {
        let mut jobs = Vec::from_iter(self.open.remove(&id).unwrap_or_default().jobs.into_values());
        jobs.sort_unstable();
        jobs
    }

    /// Returns false if the connection is closed, or already has this assignment.
    pub fn bind(&mut self, address: Address, job: WorkerJobId) -> bool {
        let Some(connection) = self.open.get_mut(&address.connection) else { return false };
        *connection.jobs.entry(address.assignment).or_insert(job) == job
    }

    pub fn job(&self, address: Address) -> Option<WorkerJobId> {
        self.open.get(&address.connection)?.jobs.get(&address.assignment).copied()
    }

    pub fn reported_load(&self) -> &Load {
        &self.reported_load
    }

    /// Gives a report for each router that has something to hear. A new one is told all the `cached` names.
    pub fn reports(
        &mut self,
        events: Vec<(Address, Event)>,
        load: Load,
        changes: NameChanges,
        cached: impl Fn() -> Vec<PageName>,
    ) -> Vec<(ConnectionId, Report)> {
        for (address, event) in events {
            let Some(connection) = self.open.get_mut(&address.connection) else { continue };
            if matches!(event, Event::Ended(..)) {
                connection.jobs.remove(&address.assignment);
            }
            connection.events.push((address.assignment, event));
        }
        let load_has_changed = load != self.reported_load;
        let mut reports = Vec::new();
        for (&id, connection) in &mut self.open {
            let (sequence, is_first) = (connection.cache_messages + 1, connection.cache_messages == 0);
            let mut report = Report { events: std::mem::take(&mut connection.events), load: None, cache: None };
            if is_first {
                let added = cached().iter().map(PageName::short).collect();
                report.cache = Some(CacheChanges { sequence, reset: true, added, removed: Vec::new() });
            } else if !changes.added.is_empty() || !changes.removed.is_empty() {
                let (added, removed) = (changes.added.clone(), changes.removed.clone());
                report.cache = Some(CacheChanges { sequence, reset: false, added, removed });
            }
            connection.cache_messages += u64::from(report.cache.is_some());
            if is_first || load_has_changed {
                report.load = Some(load.clone());
            }
            if report != Report::default() {
                reports.push((id, report));
            }
        }
        self.reported_load = load;
        reports
    }
}
