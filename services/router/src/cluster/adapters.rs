//! Loading and unloading adapters, and keeping every worker in step with those calls.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_protocol::{AdapterRecord, AdapterRegistry, AdminCall, Role};
use baton_routing::Refusal;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;

use super::admin::{administer, administer_all};
use super::worker::RemoteWorker;
use super::worker_set::{SetMember, WorkerSet};
use super::worker_sets::WorkerSets;

pub const MAX_NAME_BYTES: usize = 256;
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Retries become this rare, because each one holds up the worker's steps while it reads the files.
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AdapterLoad {
    /// It is refused if the model already has an adapter of that name.
    Add,
    Replace,
    /// A request has named the adapter, which may be evicted later.
    OnDemand,
}

pub async fn load(
    sets: &WorkerSets,
    set: &Arc<WorkerSet>,
    name: &str,
    path: &str,
    kind: AdapterLoad,
) -> Result<(), Refusal> {
    let invalid = |message| Refusal::Invalid { field: Some("lora_name"), message };
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(invalid(format!("an adapter's name has 1 to {MAX_NAME_BYTES} bytes")));
    }
    let is_loaded = set.info().adapter(name).is_some();
    if is_loaded && kind == AdapterLoad::Add {
        return Err(invalid(format!(
            "a model named `{name}` is already served; `load_inplace`, or gRPC's `replace`, replaces it"
        )));
    }
    if !is_loaded && sets.models().iter().any(|other| other.name() == name) {
        return Err(invalid(format!("a model named `{name}` is already served")));
    }
    let members = accepting(set);
    let (first, others) = members.split_first().ok_or_else(Refusal::no_worker)?;

    // One worker goes first, so that the others, and all later ones, are held to the contents that it found.
    let record = AdapterRecord { on_demand: kind == AdapterLoad::OnDemand, ..new_record(set, name, Some(path)) };
    let loaded = match administer(first, AdminCall::SetAdapter(record.clone())).await {
        Ok(load) => {
            let adapter = load.adapters.into_iter().find(|adapter| adapter.name == name);
            let adapter = adapter.ok_or_else(|| invalid("another call has just unloaded it".into()))?;
            publish(set, others, AdapterRecord { digest: adapter.digest, ..record }).await
        }
        Err(refusal @ Refusal::Invalid { .. }) => return Err(refusal),
        // The worker may yet load the adapter, so this failure too must be undone.
        Err(refusal) => Err(refusal),
    };
    // A replacement stands once one worker has it, since the old files may be gone.
    if loaded.is_err() && !is_loaded {
        // A worker that misses this is told again later.
        let _ = unload_from(set, name).await;
    }
    loaded
}

pub async fn unload(sets: &WorkerSets, name: &str) -> Result<(), Refusal> {
    let mut sets = sets.all();
    sets.retain(|set| set.registry.borrow().is_loaded(name) || set.info().adapter(name).is_some());
    if sets.is_empty() {
        return Err(Refusal::NotFound(format!("no adapter `{name:.MAX_NAME_BYTES$}` is loaded")));
    }
    join_all(sets.iter().map(|set| unload_from(set, name))).await.into_iter().collect()
}

/// Requests lose the name at once. The future waits until the workers have let go of it too.
pub fn unload_from(set: &Arc<WorkerSet>, name: &str) -> impl Future<Output = Result<(), Refusal>> + use<> {
    let (members, record) = (accepting(set), new_record(set, name, None));
    set.record_adapters([&record]);
    async move { administer_all(&members, AdminCall::SetAdapter(record)).await }
}

/// Enters the record in the registry, and waits until these workers have taken it.
async fn publish(set: &WorkerSet, members: &[SetMember], record: AdapterRecord) -> Result<(), Refusal> {
    set.record_adapters([&record]);
    administer_all(members, AdminCall::SetAdapter(record)).await
}

/// The time as records' versions count it.
pub fn clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

fn new_record(set: &WorkerSet, name: &str, path: Option<&str>) -> AdapterRecord {
    let version = set.registry.borrow().next_version(clock());
    AdapterRecord { name: name.into(), version, path: path.map(String::from), ..AdapterRecord::default() }
}

/// No adapter applies to an encoder, so those are left out.
pub fn accepting(set: &Arc<WorkerSet>) -> Vec<SetMember> {
    set.members().into_iter().filter(|member| !member.load.draining && member.load.role != Role::Encoder).collect()
}

/// Syncs whenever the set's registry or the worker's adapter `epoch` changes, and again after a failure.
pub async fn keep_in_sync(set: &WorkerSet, worker: &RemoteWorker, mut epoch: watch::Receiver<u64>) -> Infallible {
    let (mut registry, mut pause) = (set.registry.subscribe(), FIRST_RETRY);
    loop {
        registry.mark_unchanged();
        epoch.mark_unchanged();
        let is_in_sync = sync_once(set, worker).await;
        tokio::select! {
            Ok(()) = registry.changed() => {}
            Ok(()) = epoch.changed() => {}
            () = sleep(pause), if !is_in_sync => {}
        }
        pause = if is_in_sync { FIRST_RETRY } else { SLOWEST_RETRY.min(pause * 2) };
    }
}

/// Exchanges records between the set's registry and the worker's, and says whether nothing is left to send.
pub async fn sync_once(set: &WorkerSet, worker: &RemoteWorker) -> bool {
    if !worker.info.capabilities.admin {
        return true;
    }
    // If the worker does not answer, its connection will notice and say so.
    let Ok(reply) = worker.call(AdminCall::ListAdapterRecords).await else { return false };
    let theirs = AdapterRegistry::from_iter(reply.adapter_records);
    set.record_adapters(theirs.records());
    let missing = set.registry.borrow().missing_from(&theirs);

    let mut is_in_sync = true;
    for record in missing {
        let adapter = record.name.clone();
        if let Err(refusal) = worker.call(AdminCall::SetAdapter(record)).await {
            tracing::warn!(adapter, "cannot bring an adapter up to date: {refusal}");
            if !matches!(refusal, Refusal::Invalid { .. }) {
                return false;
            }
            is_in_sync = false;
        }
    }
    is_in_sync
}
