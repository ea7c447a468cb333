//! Loading and unloading adapters, and keeping every worker in step with those calls.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_wire::internal::admin_request::Kind;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{AdapterRecord, ListAdapterRecords, Load};
use baton_wire::{AdapterLedger, Link};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use super::admin::{administer, call};
use super::member::Member;
use super::{Cluster, Pool, Refusal};

const MAX_NAME_BYTES: usize = 256;
/// Past this many, the ledgers of models that have no pool are dropped.
const MAX_LEDGERS: usize = 256;
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Each try holds up the worker's steps while it reads the files.
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

/// This router's copy of a model's ledger. Clones share it.
pub(super) type Ledger = watch::Sender<AdapterLedger>;

/// By served name and weights. A ledger outlives its pool, since all of a model's workers may be replaced at once.
#[derive(Default)]
pub(super) struct Ledgers(Mutex<BTreeMap<(String, String), Ledger>>);

impl Ledgers {
    pub fn of(&self, served_name: &str, weights: &str) -> Ledger {
        let mut ledgers = self.0.lock();
        if ledgers.len() >= MAX_LEDGERS {
            ledgers.retain(|_, ledger| ledger.sender_count() > 1);
        }
        ledgers.entry((served_name.to_owned(), weights.to_owned())).or_default().clone()
    }
}

impl Cluster {
    /// Loads it on every worker of the base `model`, or on none. `path` is relative to their adapter folder.
    pub async fn load_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> {
        self.set_adapter(model, name, path, false).await
    }

    /// Like [`load_adapter`](Self::load_adapter), but an adapter of that name gives way, with no gap between the two.
    pub async fn replace_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> {
        self.set_adapter(model, name, path, true).await
    }

    async fn set_adapter(&self, model: Option<&str>, name: &str, path: &str, may_replace: bool) -> Result<(), Refusal> {
        let pool = self.resolve(model)?.pool;
        let invalid = |message| Refusal::Invalid { field: Some("lora_name"), message };
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(invalid(format!("an adapter's name has 1 to {MAX_NAME_BYTES} bytes")));
        }
        let is_loaded = pool.offer().adapters.iter().any(|adapter| adapter.name == name);
        if is_loaded && !may_replace {
            return Err(invalid(format!("a model named `{name}` is already served; `load_inplace` replaces it")));
        }
        if !is_loaded && self.models().iter().any(|other| other.name() == name) {
            return Err(invalid(format!("a model named `{name}` is already served")));
        }
        let members = accepting(&pool);
        let (first, others) = members.split_first().ok_or_else(Refusal::no_worker)?;

        // One worker goes first, so that the others, and all later ones, are held to the contents that it found.
        let mut record = new_record(&pool, name, Some(path));
        let loaded = match administer(&pool, first, Kind::SetAdapter(record.clone())).await {
            Ok(load) => {
                let overtaken = || invalid("another call has just unloaded it".into());
                record.digest = digest(&load, name).ok_or_else(overtaken)?.to_vec();
                publish(&pool, others, record).await
            }
            Err(refusal @ Refusal::Invalid { .. }) => return Err(refusal),
            // It may yet load the adapter.
            Err(refusal) => Err(refusal),
        };
        // A replacement stands once one worker has it, since the old files may be gone.
        if loaded.is_err() && !is_loaded {
            // A worker that misses this is told again later.
            let _ = unload(&pool, name).await;
        }
        loaded
    }

    pub async fn unload_adapter(&self, name: &str) -> Result<(), Refusal> {
        let mut pools = self.shared.pools.read().clone();
        pools.retain(|pool| {
            pool.ledger.borrow().is_loaded(name) || pool.offer().adapters.iter().any(|adapter| adapter.name == name)
        });
        if pools.is_empty() {
            return Err(Refusal::NotFound(format!("no adapter `{name:.MAX_NAME_BYTES$}` is loaded")));
        }
        join_all(pools.iter().map(|pool| unload(pool, name))).await.into_iter().collect()
    }
}

async fn unload(pool: &Pool, name: &str) -> Result<(), Refusal> {
    publish(pool, &accepting(pool), new_record(pool, name, None)).await
}

/// Enters the record in the ledger, and waits until these workers have taken it.
async fn publish(pool: &Pool, members: &[Member], record: AdapterRecord) -> Result<(), Refusal> {
    pool.record([&record]);
    let calls = members.iter().map(|member| administer(pool, member, Kind::SetAdapter(record.clone())));
    join_all(calls).await.into_iter().try_for_each(|result| result.map(drop))
}

fn new_record(pool: &Pool, name: &str, path: Option<&str>) -> AdapterRecord {
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    let version = pool.ledger.borrow().next_version(clock);
    AdapterRecord { name: name.into(), version, path: path.map(String::from), digest: Vec::new() }
}

fn accepting(pool: &Pool) -> Vec<Member> {
    pool.members().into_iter().map(|(member, _)| member).filter(|member| !member.load.draining).collect()
}

fn digest<'a>(load: &'a Load, name: &str) -> Option<&'a [u8]> {
    load.adapters.iter().find(|adapter| adapter.name == name).map(|adapter| &*adapter.digest)
}

/// Exchanges records between the router's ledger and one worker's.
pub(super) struct Exchange {
    pub pool: Arc<Pool>,
    pub worker: String,
    pub client: WorkerClient<Link>,
}

impl Exchange {
    /// Runs whenever the ledger or the worker's `Load.adapter_epoch` changes, and again after a failure.
    pub async fn repeat(self, mut epoch: watch::Receiver<u64>) -> Infallible {
        let (mut ledger, mut pause) = (self.pool.ledger.subscribe(), FIRST_RETRY);
        loop {
            ledger.mark_unchanged();
            epoch.mark_unchanged();
            let is_in_step = self.once().await;
            tokio::select! {
                Ok(()) = ledger.changed() => {}
                Ok(()) = epoch.changed() => {}
                () = sleep(pause), if !is_in_step => {}
            }
            pause = if is_in_step { FIRST_RETRY } else { SLOWEST_RETRY.min(pause * 2) };
        }
    }

    /// Says whether the worker now has every record.
    pub async fn once(&self) -> bool {
        // A worker that does not answer is its session's business.
        let Ok(reply) = call(&self.worker, &self.client, Kind::ListAdapterRecords(ListAdapterRecords {})).await else {
            return false;
        };
        let (ours, theirs) = (&self.pool.ledger, AdapterLedger::from_iter(reply.adapter_records));
        self.pool.record(theirs.records());
        let mut news: Vec<_> = ours.borrow().records().filter(|record| theirs.is_news(record)).cloned().collect();
        // Unloading comes first, to make room.
        news.sort_by_key(|record| record.path.is_some());

        let mut is_in_step = true;
        for record in news {
            let adapter = record.name.clone();
            if let Err(refusal) = call(&self.worker, &self.client, Kind::SetAdapter(record)).await {
                tracing::warn!(adapter, "cannot bring an adapter up to date: {refusal}");
                if !matches!(refusal, Refusal::Invalid { .. }) {
                    return false;
                }
                is_in_step = false;
            }
        }
        is_in_step
    }
}
