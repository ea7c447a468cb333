//! Subscriptions to the workers' caches.

use std::collections::BTreeSet;

use baton_protocol::{CacheChanges, Role};
use baton_router::cluster::{CacheEvent, CacheSubscription, WorkerLink};
use futures::channel::mpsc;
use futures::{FutureExt, SinkExt};
use rand::prelude::*;

use super::link::InProcessWorker;
use super::*;

/// What a subscriber knows of the one worker.
#[derive(Default)]
struct CacheMirror {
    pages: BTreeSet<u64>,
    is_synced: bool,
    gaps: usize,
}

impl CacheMirror {
    /// Takes up to `count` of the events that are ready. None may repeat what is known, or remove what is not.
    fn read(&mut self, subscription: &mut CacheSubscription, count: usize) {
        for _ in 0..count {
            match tokio::task::unconstrained(subscription.next_event()).now_or_never() {
                None => return,
                Some(CacheEvent::Gap) => *self = Self { gaps: self.gaps + 1, ..Self::default() },
                Some(CacheEvent::Synced) => assert!(!std::mem::replace(&mut self.is_synced, true)),
                Some(CacheEvent::Pages(changes)) => {
                    self.pages.retain(|_| !changes.reset);
                    assert!(changes.removed.iter().all(|name| self.pages.remove(name)));
                    assert!(changes.added.iter().all(|&name| self.pages.insert(name)));
                }
            }
        }
    }
}

#[tokio::test]
async fn every_subscriber_ends_with_the_workers_pages_and_only_a_slow_one_has_a_gap() {
    let (mut reports, changes) = mpsc::channel(0);
    let worker: Arc<dyn WorkerLink> = Arc::new(InProcessWorker::new("w", Role::Both, Some(changes.boxed())));
    let listed = StaticWorkers::new(1);
    let open = move |_: &str| -> anyhow::Result<Arc<dyn WorkerLink>> { Ok(worker.clone()) };
    let cluster = Cluster::with_links(&routing_args(&[]), Box::new(open), Discovery::Static(listed.clone()));
    // The address is only a name here, and nothing connects to it.
    listed.add("127.0.0.1:1".parse().unwrap());
    timeout(TIMEOUT, listed.ready()).await.unwrap();
    let subscribe = || (cluster.subscribe_to_cache(&cluster.resolve(None).unwrap()), CacheMirror::default());

    let (mut random, mut pages, mut subscribers) = (StdRng::seed_from_u64(1), BTreeSet::new(), Vec::new());
    for sequence in 0..5000 {
        if sequence % 500 == 0 {
            subscribers.push(subscribe());
        }
        let name: u64 = random.random_range(0..40);
        let mut changes = CacheChanges { sequence, ..CacheChanges::default() };
        if pages.insert(name) {
            changes.added.push(name);
        } else {
            pages.remove(&name);
            changes.removed.push(name);
        }
        reports.send(changes).await.unwrap();
        // The first subscriber reads nothing until the end, and the others read in bursts.
        for (subscription, mirror) in &mut subscribers[1..] {
            if random.random_ratio(1, 20) {
                mirror.read(subscription, random.random_range(0..80));
            }
        }
    }
    // The router takes one report at a time, so it has applied the last change once it has asked for another.
    for sequence in 5000..5002 {
        reports.send(CacheChanges { sequence, ..CacheChanges::default() }).await.unwrap();
    }
    for (number, (subscription, mirror)) in subscribers.iter_mut().enumerate() {
        mirror.read(subscription, usize::MAX);
        assert_eq!((&mirror.pages, mirror.is_synced, mirror.gaps), (&pages, true, usize::from(number == 0)));
    }
}
