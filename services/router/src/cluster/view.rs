//! The cluster as `/v1/cluster` and the status page show it.

use std::time::Duration;

use baton_protocol::{GroupRank, PageCounts, Role, TransferTotals};
use baton_routing::{Presence, Standing, WorkerState};
use futures::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::catalog::Catalog;
use super::hold::HeldRequests;
use super::lineup::{Exclusion, Lineup};
use super::reachability::Reachability;
use super::rollout::RolloutView;
use super::usage::KeyUsage;
use super::worker_set::SetMember;
use super::worker_sets::WorkerSets;

const INSPECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterView {
    pub workers: Vec<WorkerView>,
    /// Workers that discovery lists, but to which the router has no connection.
    pub unreachable: Vec<Unreachable>,
    /// Models that are known, but have no worker that takes requests.
    #[serde(default)]
    pub absent_models: Vec<AbsentModel>,
    /// Why the router cannot reach etcd, while that is so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discovery_error: Option<String>,
    /// Each model's versions and their shares.
    #[serde(default)]
    pub rollouts: Vec<RolloutView>,
    /// Why the router cannot read the rollouts, although etcd answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout_error: Option<String>,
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
    /// known), `paused`, `standby` (its version has no share, or no worker can use this encoder), `refused` (it cannot
    /// pair with the workers of its version) or `incomplete` (the router lacks a rank of its group).
    pub state: String,
    /// Why it is refused, on standby or incomplete, or is paused though no trainer has asked for that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub address: String,
    pub pid: u32,
    pub model: String,
    /// The name of the model's version that it runs.
    #[serde(default)]
    pub weight_version: String,
    pub device: String,
    /// Its KV type, such as `bf16` or `fp8`, as pairing compares it.
    #[serde(default)]
    pub kv_type: String,
    /// What its operator should know, such as why it does not use its machine's GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    pub version: String,
    pub running: u32,
    pub waiting: u32,
    pub pages: PagesView,
    pub transfer: TransferView,
    /// This is absent without a storage tier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub storage: Option<StorageView>,
    pub adapters: Vec<String>,
    /// This is absent unless it is a rank of a group with `--dp-attention`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct GroupView {
    pub id: String,
    pub rank: u32,
    pub ranks: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PagesView {
    pub total: usize,
    pub free: usize,
    pub cached: usize,
    pub in_use: usize,
    pub quarantined: usize,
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
    /// Pages that were evicted before they were written, or whose write failed.
    pub pages_dropped: u64,
    pub failures: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unreachable {
    pub address: String,
    pub error: String,
}

pub(super) fn unreachable(reachability: &Reachability) -> Vec<Unreachable> {
    reachability.errors().into_iter().map(|(address, error)| Unreachable { address, error }).collect()
}

pub(super) fn absent_models(catalog: &Catalog, held: &HeldRequests) -> Vec<AbsentModel> {
    let absent = catalog.names().into_iter().filter(|name| !catalog.has_worker(name));
    absent.map(|name| AbsentModel { held: held.count(&name), name }).collect()
}

pub(super) async fn workers(sets: &WorkerSets) -> Vec<WorkerView> {
    let members = sets.members();
    let views = members.iter().map(|it| inspect(sets.lineup(&it.set.name), it.clone(), misfit(it, &members)));
    join_all(Vec::from_iter(views)).await
}

/// Says why none of its model's workers can use an encoder, if that is so.
fn misfit(encoder: &SetMember, members: &[SetMember]) -> Option<String> {
    if encoder.load.role != Role::Encoder {
        return None;
    }
    let difference = |worker: &SetMember| {
        let [ours, theirs] = [worker, encoder].map(|it| (it.worker.digest(&it.load), &it.worker.info.arithmetic));
        match worker.set.pairing.check(&encoder.set.pairing) {
            Err(mismatch) => Some(mismatch.to_string()),
            Ok(()) if ours.0 != theirs.0 => Some("no worker has its weights".to_owned()),
            Ok(()) => (ours.1 != theirs.1).then(|| format!("arithmetic differs: {} instead of {}", theirs.1, ours.1)),
        }
    };
    let workers = members.iter().filter(|it| it.set.name == encoder.set.name && it.load.role != Role::Encoder);
    // `None` is the least, so this is `Some` only if every worker differs.
    workers.map(difference).min().flatten()
}

fn reason(exclusion: &Exclusion) -> String {
    match exclusion {
        Exclusion::Refused(mismatch) => mismatch.to_string(),
        Exclusion::Standby(Standing::RolledBack) => "its version was rolled back".into(),
        Exclusion::Standby(Standing::Retired) => "its version is retired, and gets only what others cannot take".into(),
        Exclusion::Standby(Standing::Held) => "its version is held; `baton rollout` can give it a share".into(),
        Exclusion::Standby(_) => "its version has a share of 0".into(),
    }
}

async fn inspect(lineup: Lineup, member: SetMember, misfit: Option<String>) -> WorkerView {
    let exclusion = lineup.exclusion(&member);
    let version = lineup.versions.iter().find(|model| model.version.is_run_by(&member.worker, &member.load));
    let weight_version = version.map(|model| model.version.name.to_string()).unwrap_or_default();
    let SetMember { set, worker, presence, load: last_load, .. } = member;
    let (load, answered) = match timeout(INSPECT_TIMEOUT, worker.link.inspect()).await {
        Ok(Ok(load)) => (load, true),
        _ => (last_load, false),
    };
    let info = &worker.info;
    let missing_ranks = set.read(|dispatcher| dispatcher.fleet().find(&info.id).map_or(0, WorkerState::missing_ranks));
    let gap =
        (missing_ranks > 0).then(|| format!("the router has no connection to {missing_ranks} of its group's ranks"));
    let state = match presence {
        _ if !answered => "unresponsive",
        _ if load.cordoned => "cordoned",
        _ if load.draining => "draining",
        _ if matches!(exclusion, Some(Exclusion::Refused(_))) => "refused",
        Presence::Quiet => "unresponsive",
        Presence::Unlisted => "unlisted",
        Presence::Present if gap.is_some() => "incomplete",
        Presence::Present if load.pause.is_some() => "paused",
        Presence::Present if exclusion.is_some() || misfit.is_some() => "standby",
        Presence::Present => "ready",
    };
    let warning = Some(info.warning.clone()).filter(|warning| !warning.is_empty());
    let PageCounts { total, free, cached, in_use, quarantined } = load.pages;
    let TransferTotals { transport, bytes_sent, bytes_received } = load.transfer;
    WorkerView {
        id: info.id.clone(),
        role: load.role.name().into(),
        state: state.into(),
        reason: load.training.behind.or(exclusion.as_ref().map(reason)).or(gap).or(misfit),
        address: info.address.clone(),
        pid: info.pid,
        model: set.name.clone(),
        weight_version,
        device: info.device.clone(),
        kv_type: info.pairing.kv_type.clone(),
        warning,
        version: info.version.clone(),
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
        group: info.group.clone().map(|GroupRank { id, rank, ranks }| GroupView { id, rank, ranks }),
    }
}
