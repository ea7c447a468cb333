//! The cluster as `/v1/cluster` and the status page show it.

use std::sync::Arc;
use std::time::Duration;

use baton_routing::placement::Presence;
use baton_wire::check_pairing;
use baton_wire::internal::{InspectRequest, Pages, Transfer};
use futures::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::member::Member;
use super::{Cluster, KeyUsage, Pool};

const INSPECT_TIMEOUT: Duration = Duration::from_secs(1);
const OUTVOTED: &str = "its chat template or generation settings are not used, because other workers' differ";

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterView {
    pub workers: Vec<WorkerView>,
    /// Workers that discovery lists, but with which the router has no session.
    pub unreachable: Vec<Unreachable>,
    /// Models that are known, but have no worker that takes requests.
    #[serde(default)]
    pub absent_models: Vec<AbsentModel>,
    /// Why the router cannot reach etcd, while that is so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discovery_error: Option<String>,
    /// What each key has used on this router.
    #[serde(default)]
    pub usage: Vec<KeyUsage>,
    /// Why the key file, as it is now, is not in use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AbsentModel {
    pub name: String,
    /// The prompts that this router holds until it has a worker.
    pub held: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WorkerView {
    pub id: String,
    pub role: String,
    /// `ready`, `cordoned`, `draining`, `unlisted` (gone from discovery), `unresponsive` (its figures are the last
    /// known) or `refused` (it cannot pair with the workers that serve its model).
    pub state: String,
    /// Why it is refused.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub address: String,
    pub pid: u32,
    pub model: String,
    pub device: String,
    /// Such as why it does not use its machine's GPU, and what to do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    pub version: String,
    pub running: u32,
    pub waiting: u32,
    pub pages: PagesView,
    pub transfer: TransferView,
    /// Absent without a storage tier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<StorageView>,
    pub adapters: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PagesView {
    pub total: u32,
    pub free: u32,
    pub cached: u32,
    pub in_use: u32,
    pub quarantined: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TransferView {
    pub transport: String,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// Totals since the worker started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct StorageView {
    pub pages_loaded: u64,
    pub pages_written: u64,
    /// Evicted before they were written, or their write failed.
    pub pages_dropped: u64,
    pub failures: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unreachable {
    pub address: String,
    pub error: String,
}

impl Cluster {
    /// Asks every worker, and waits a second at most.
    pub async fn view(&self) -> ClusterView {
        let (pools, serving) = (self.shared.pools.read().clone(), self.shared.serving_pools());
        let workers = pools.iter().flat_map(|pool| {
            let rival = serving.iter().find(|other| other.name == pool.name);
            let rival = rival.filter(|other| !Arc::ptr_eq(other, pool));
            pool.members().into_iter().map(move |(member, presence)| inspect(pool, rival, member, presence))
        });
        let workers = join_all(workers.collect::<Vec<_>>()).await;
        let unreachable = self.shared.unreachable.lock().clone().into_iter();
        let absent = self.shared.catalog.names().into_iter().filter(|name| !self.shared.has_worker(name));
        let discovery_error = self.shared.discovery_error.lock().clone();
        ClusterView {
            workers,
            absent_models: absent.map(|name| AbsentModel { held: self.shared.held.count(&name), name }).collect(),
            discovery_error,
            usage: self.usage().rows(),
            keys_error: None,
            unreachable: unreachable.map(|(address, error)| Unreachable { address, error }).collect(),
        }
    }
}

/// `rival` is the pool that serves the worker's model, if its own does not.
async fn inspect(pool: &Pool, rival: Option<&Arc<Pool>>, mut member: Member, presence: Presence) -> WorkerView {
    let live = timeout(INSPECT_TIMEOUT, member.client.inspect(InspectRequest {})).await.ok().and_then(Result::ok);
    let answered = live.is_some();
    let (card, load) = (&member.card, live.map_or(member.load, |reply| reply.into_inner()));
    let reason = rival.and_then(|rival| check_pairing(&rival.founder, card).err()).map(|mismatch| mismatch.to_string());
    let state = match presence {
        _ if !answered => "unresponsive",
        _ if load.cordoned => "cordoned",
        _ if load.draining => "draining",
        _ if reason.is_some() => "refused",
        Presence::Quiet => "unresponsive",
        Presence::Unlisted => "unlisted",
        Presence::Present => "ready",
    };
    let is_outvoted = !load.draining && member.edition.key != pool.offer().edition.key;
    let warnings = [card.warning.as_str(), if is_outvoted { OUTVOTED } else { "" }];
    let warning = Vec::from_iter(warnings.into_iter().filter(|warning| !warning.is_empty())).join("; ");
    let role = load.role().name().into();
    let Pages { total, free, cached, in_use, quarantined, .. } = load.pages.unwrap_or_default();
    let Transfer { transport, bytes_sent, bytes_received, .. } = load.transfer.unwrap_or_default();
    WorkerView {
        id: card.id.clone(),
        role,
        state: state.into(),
        reason,
        address: card.address.clone(),
        pid: card.pid,
        model: pool.name.clone(),
        device: card.device.clone(),
        warning: Some(warning).filter(|warning| !warning.is_empty()),
        version: card.version.clone(),
        running: load.running,
        waiting: load.waiting,
        pages: PagesView { total, free, cached, in_use, quarantined },
        transfer: TransferView { transport, bytes_sent, bytes_received },
        storage: load.storage.map(|totals| StorageView {
            pages_loaded: totals.pages_loaded,
            pages_written: totals.pages_written,
            pages_dropped: totals.pages_dropped,
            failures: totals.failures,
        }),
        adapters: load.adapters.into_iter().map(|adapter| adapter.name).collect(),
    }
}
