//! The routers' streams. Each gets at most one report for each turn of the loop.

use baton_kv::{PageName, PagePool};
use baton_sched::JobId;
use baton_wire::internal::{CacheChanges, Event, Load, Report, event};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use crate::inbox::SessionId;

/// A job as its router knows it.
#[derive(Clone, Copy)]
pub struct Address {
    pub session: SessionId,
    pub leg: u64,
}

struct Session {
    reports: mpsc::Sender<Report>,
    jobs: FxHashMap<u64, JobId>,
    events: Vec<Event>,
    /// Messages about the cache so far. The first is a snapshot.
    cache_messages: u64,
}

#[derive(Default)]
pub struct Sessions {
    open: FxHashMap<SessionId, Session>,
    reported_load: Load,
}

impl Sessions {
    pub fn open(&mut self, id: SessionId, reports: mpsc::Sender<Report>) {
        self.open.insert(id, Session { reports, jobs: FxHashMap::default(), events: Vec::new(), cache_messages: 0 });
    }

    /// Returns the session's jobs.
    pub fn close(&mut self, id: SessionId) -> Vec<JobId> {
        self.open.remove(&id).map(|session| session.jobs.into_values().collect()).unwrap_or_default()
    }

    /// Fails if the session is closed or already has this leg.
    pub fn bind(&mut self, address: Address, job: JobId) -> bool {
        let session = self.open.get_mut(&address.session);
        session.is_some_and(|session| *session.jobs.entry(address.leg).or_insert(job) == job)
    }

    pub fn job(&self, address: Address) -> Option<JobId> {
        self.open.get(&address.session)?.jobs.get(&address.leg).copied()
    }

    pub fn tell(&mut self, Address { session, leg }: Address, kind: event::Kind) {
        let Some(session) = self.open.get_mut(&session) else { return };
        if matches!(kind, event::Kind::Ended(_)) {
            session.jobs.remove(&leg);
        }
        session.events.push(Event { assignment: leg, kind: Some(kind) });
    }

    pub fn have_news(&self) -> bool {
        self.open.values().any(|session| !session.events.is_empty())
    }

    /// Sends what is new, and returns the sessions that could not take it.
    pub fn flush(&mut self, load: Load, pool: &PagePool) -> Vec<SessionId> {
        let changes = pool.take_changes();
        let load_changed = load != self.reported_load;
        let mut broken = Vec::new();
        for (&id, session) in &mut self.open {
            let (sequence, first) = (session.cache_messages + 1, session.cache_messages == 0);
            let cache = if first {
                let added = pool.names().iter().map(PageName::short).collect();
                Some(CacheChanges { sequence, reset: true, added, removed: Vec::new() })
            } else {
                let (added, removed) = (changes.added.clone(), changes.removed.clone());
                (added.len() + removed.len() > 0).then_some(CacheChanges { sequence, reset: false, added, removed })
            };
            session.cache_messages += u64::from(cache.is_some());
            let load = (first || load_changed).then(|| load.clone());
            let report = Report { events: std::mem::take(&mut session.events), load, cache };
            if report != Report::default() && session.reports.try_send(report).is_err() {
                broken.push(id);
            }
        }
        self.reported_load = load;
        broken
    }
}
