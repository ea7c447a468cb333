//! Where workers' addresses come from. Each gets one task that keeps a session with it.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_wire::Etcd;
use futures::StreamExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;

use super::{Shared, session};

/// A running router also learns of models from their workers, so this need not be short.
const MODELS_INTERVAL: Duration = Duration::from_secs(60);
const MODELS_RETRY: Duration = Duration::from_secs(1);

pub enum Discovery {
    Etcd(Box<Etcd>),
    Static(StaticWorkers),
}

impl Discovery {
    /// How many workers make the cluster ready, and whom to tell.
    pub(super) fn readiness(&self) -> (usize, CancellationToken) {
        match self {
            Self::Etcd(_) => (1, CancellationToken::new()),
            Self::Static(workers) => (workers.expected.max(1), workers.became_ready.clone()),
        }
    }
}

/// Worker addresses that a supervisor adds and removes. Cheap to clone.
#[derive(Clone)]
pub struct StaticWorkers {
    expected: usize,
    addresses: watch::Sender<BTreeSet<String>>,
    became_ready: CancellationToken,
}

impl StaticWorkers {
    /// The cluster is ready while `expected` workers are.
    pub fn new(expected: usize) -> Self {
        Self { expected, addresses: watch::Sender::default(), became_ready: CancellationToken::new() }
    }

    /// Resolves once the cluster has been ready.
    pub async fn ready(&self) {
        self.became_ready.cancelled().await;
    }

    pub fn add(&self, address: SocketAddr) {
        self.addresses.send_if_modified(|addresses| addresses.insert(address.to_string()));
    }

    pub fn remove(&self, address: SocketAddr) {
        self.addresses.send_if_modified(|addresses| addresses.remove(&address.to_string()));
    }
}

async fn learn_models(shared: Arc<Shared>, etcd: Etcd) {
    loop {
        let models = etcd.known_models().await;
        models.iter().flatten().for_each(|(name, seen)| shared.remember(name, *seen));
        sleep(if models.is_ok() { MODELS_INTERVAL } else { MODELS_RETRY }).await;
    }
}

pub(super) async fn follow(shared: Arc<Shared>, discovery: Discovery) {
    let mut listings = match &discovery {
        Discovery::Static(workers) => WatchStream::new(workers.addresses.subscribe()).boxed(),
        Discovery::Etcd(etcd) => {
            shared.spawn(learn_models(shared.clone(), (**etcd).clone()));
            let listings = WatchStream::new(etcd.watch()).map(|listing| {
                *shared.discovery_error.lock() = listing.outage;
                *shared.registered.lock() = listing.members.iter().map(|member| member.id.clone()).collect();
                listing.members.into_iter().map(|member| member.address).collect()
            });
            listings.boxed()
        }
    };
    // Each task watches whether its address is listed, and ends some time after it no longer is.
    let (mut tasks, mut flags) = (JoinSet::new(), HashMap::<String, watch::Sender<bool>>::new());
    let mut listed = BTreeSet::new();
    loop {
        tokio::select! {
            Some(listing) = listings.next() => listed = listing,
            // Its address may have come back just as it ended.
            Some(_) = tasks.join_next() => {}
            else => return,
        }
        flags.retain(|address, flag| flag.send(listed.contains(address)).is_ok());
        for address in &listed {
            flags.entry(address.clone()).or_insert_with(|| {
                let (flag, is_listed) = watch::channel(true);
                tasks.spawn(session::attend(shared.clone(), address.clone(), is_listed));
                flag
            });
        }
    }
}
