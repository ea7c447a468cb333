//! Where workers' addresses come from. Each address gets one task that keeps a connection to it.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_foreign::{EngineListing, ForeignEngines};
use baton_wire::Etcd;
use futures::{StreamExt, stream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_stream::wrappers::WatchStream;
use tokio_util::sync::CancellationToken;

use super::catalog::Catalog;
use super::connection::Connector;
use super::reachability::Reachability;

/// A running router also learns of models from their workers, so this need not be short.
const MODELS_INTERVAL: Duration = Duration::from_secs(60);
const MODELS_RETRY: Duration = Duration::from_secs(1);

pub enum Discovery {
    Etcd(Box<Etcd>),
    Static(StaticWorkers),
    /// Foreign engines, beside the workers of an etcd if there is one.
    Engines(Box<ForeignEngines>, Option<Box<Etcd>>),
}

impl Discovery {
    pub(super) fn etcd(&self) -> Option<&Etcd> {
        match self {
            Self::Etcd(etcd) => Some(etcd),
            Self::Static(_) => None,
            Self::Engines(_, etcd) => etcd.as_deref(),
        }
    }

    pub(super) fn engines(&self) -> Option<&ForeignEngines> {
        if let Self::Engines(engines, _) = self { Some(engines) } else { None }
    }

    /// Gives how many workers make the cluster ready, and the token to cancel once they do.
    pub(super) fn readiness(&self) -> (usize, CancellationToken) {
        match self {
            Self::Etcd(_) | Self::Engines(..) => (1, CancellationToken::new()),
            Self::Static(workers) => (workers.expected.max(1), workers.became_ready.clone()),
        }
    }
}

/// Worker addresses that a supervisor adds and removes. It is cheap to clone.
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

async fn learn_models(catalog: Arc<Catalog>, etcd: Etcd) {
    loop {
        let models = etcd.known_models().await;
        for (name, seen) in models.iter().flatten() {
            catalog.remember(name, *seen);
        }
        sleep(if models.is_ok() { MODELS_INTERVAL } else { MODELS_RETRY }).await;
    }
}

/// A source of engines that cannot be read is shown among the unreachable workers.
fn note_troubles(reachability: &Reachability, before: &EngineListing, now: &EngineListing) {
    let mended = before.troubles.iter().filter(|(source, _)| now.troubles.iter().all(|(other, _)| other != source));
    mended.for_each(|(source, _)| reachability.clear_error(source));
    now.troubles.iter().for_each(|(source, reason)| reachability.set_error(source, reason.clone()));
}

pub(super) async fn follow(connector: Arc<Connector>, discovery: Discovery) {
    let mut tasks = JoinSet::new();
    let mut listings = match (&discovery, discovery.etcd()) {
        (Discovery::Static(workers), _) => WatchStream::new(workers.addresses.subscribe()).boxed(),
        (_, None) => stream::empty().boxed(),
        (_, Some(etcd)) => {
            tasks.spawn(learn_models(connector.catalog.clone(), etcd.clone()));
            let listings = WatchStream::new(etcd.watch()).map(|listing| {
                let ids = listing.members.iter().map(|member| member.id.clone()).collect();
                connector.reachability.set_listing(ids, listing.outage);
                listing.members.into_iter().map(|member| member.address).collect()
            });
            listings.boxed()
        }
    };
    let mut engine_listings = discovery
        .engines()
        .map_or_else(|| stream::empty().boxed(), |engines| engines.listings(discovery.etcd()))
        .fuse();
    // Each connection's task watches whether its address is listed, and ends some time after it no longer is.
    let mut flags = HashMap::<String, watch::Sender<bool>>::new();
    let (mut workers, mut engines) = (BTreeSet::<String>::new(), EngineListing::default());
    loop {
        tokio::select! {
            Some(listing) = listings.next() => workers = listing,
            Some(listing) = engine_listings.next() => {
                note_troubles(&connector.reachability, &engines, &listing);
                engines = listing;
            }
            // A task's address may have come back just as the task ended.
            Some(_) = tasks.join_next() => {}
            else => return,
        }
        let listed = &workers | &engines.addresses;
        flags.retain(|address, flag| flag.send(listed.contains(address)).is_ok());
        for address in &listed {
            flags.entry(address.clone()).or_insert_with(|| {
                let (flag, is_listed) = watch::channel(true);
                tasks.spawn(connector.clone().keep_connected(address.clone(), is_listed));
                flag
            });
        }
    }
}
