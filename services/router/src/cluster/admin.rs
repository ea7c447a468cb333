//! Calls that change workers: flushing caches, roles and adapters.

use std::sync::Arc;
use std::time::Duration;

use baton_sched::recovery::TICK;
use baton_wire::internal::admin_request::Kind;
use baton_wire::internal::{AdminRequest, FlushCache, Load, LoadAdapter, Role, SetRole, UnloadAdapter};
use baton_wire::root_cause;
use futures::future::join_all;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tonic::Code;

use super::member::Member;
use super::{Cluster, Pool, Refusal, Shared};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const ADAPTER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long to wait for a session's reports to show a change that its worker has confirmed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_POLL: Duration = Duration::from_millis(5);

/// Gives every pool its ticks, and makes the role changes that their balancers want.
pub(super) async fn keep_time(shared: Arc<Shared>) {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let pools = shared.pools.read().clone();
        for pool in pools {
            for (member, change) in pool.tick() {
                let pool = pool.clone();
                shared.spawn(async move {
                    // Most likely another router was first.
                    if let Err(refusal) = change_role(&pool, &member, change).await {
                        tracing::debug!("the balancer's change was refused: {refusal}");
                    }
                });
            }
        }
    }
}

impl Cluster {
    pub async fn flush_cache(&self) -> Result<(), Refusal> {
        administer_all(&self.workers(), &Kind::FlushCache(FlushCache {})).await.into_iter().collect()
    }

    pub async fn set_role(&self, worker_id: &str, role: Role) -> Result<(), Refusal> {
        let worker = self.workers().into_iter().find(|(_, member)| member.card.id == worker_id);
        let (pool, member) =
            worker.ok_or_else(|| Refusal::NotFound(format!("there is no worker `{worker_id:.64}`")))?;
        change_role(&pool, &member, SetRole { role: role.into(), if_epoch: None }).await
    }

    /// Loads it on every worker of the base `model` that lacks it, or on none. `path` is relative to their adapter folder.
    pub async fn load_adapter(&self, model: Option<&str>, name: &str, path: &str) -> Result<(), Refusal> {
        let base = self.resolve(model)?;
        let invalid = |message| Err(Refusal::Invalid { field: Some("lora_name"), message });
        if name.is_empty() || name.len() > 256 {
            return invalid("an adapter's name has 1 to 256 bytes".into());
        }
        let mut workers = self.workers();
        workers.retain(|(pool, member)| {
            Arc::ptr_eq(pool, &base.pool) && !member.load.draining && !has_adapter(&member.load, name)
        });
        let elsewhere = |other: &super::ServedModel| other.adapter.is_none() || !Arc::ptr_eq(&other.pool, &base.pool);
        if self.models().iter().any(|other| other.name() == name && (workers.is_empty() || elsewhere(other))) {
            return invalid(format!("a model named `{name}` is already served"));
        }
        if workers.is_empty() {
            return Err(Refusal::no_worker());
        }
        let results =
            administer_all(&workers, &Kind::LoadAdapter(LoadAdapter { name: name.into(), path: path.into() })).await;
        if results.iter().any(Result::is_err) {
            let loaded: Vec<_> = workers
                .into_iter()
                .zip(&results)
                .filter(|(_, result)| result.is_ok())
                .map(|(worker, _)| worker)
                .collect();
            administer_all(&loaded, &Kind::UnloadAdapter(UnloadAdapter { name: name.into() })).await;
        }
        results.into_iter().collect()
    }

    pub async fn unload_adapter(&self, name: &str) -> Result<(), Refusal> {
        let mut workers = self.workers();
        workers.retain(|(_, member)| has_adapter(&member.load, name));
        if workers.is_empty() {
            return Err(Refusal::NotFound(format!("no adapter `{name:.256}` is loaded")));
        }
        administer_all(&workers, &Kind::UnloadAdapter(UnloadAdapter { name: name.into() })).await.into_iter().collect()
    }

    fn workers(&self) -> Vec<(Arc<Pool>, Member)> {
        let pools = self.shared.pools.read().clone();
        pools.iter().flat_map(|pool| pool.members().into_iter().map(|(member, _)| (pool.clone(), member))).collect()
    }
}

fn has_adapter(load: &Load, name: &str) -> bool {
    load.adapters.iter().any(|adapter| adapter.name == name)
}

async fn change_role(pool: &Pool, member: &Member, change: SetRole) -> Result<(), Refusal> {
    administer(pool, member, Kind::SetRole(change)).await?;
    pool.metrics.role_changes.inc();
    tracing::info!(worker = member.card.id, role = change.role().name(), "role changed");
    Ok(())
}

async fn administer_all(workers: &[(Arc<Pool>, Member)], kind: &Kind) -> Vec<Result<(), Refusal>> {
    join_all(workers.iter().map(|(pool, member)| administer(pool, member, kind.clone()))).await
}

/// Returns once routing has seen the change, so that the caller's next request does too.
async fn administer(pool: &Pool, member: &Member, kind: Kind) -> Result<(), Refusal> {
    let (id, mut client) = (&member.card.id, member.client.clone());
    let patience = if matches!(kind, Kind::LoadAdapter(_)) { ADAPTER_TIMEOUT } else { CALL_TIMEOUT };
    let reply = timeout(patience, client.administer(AdminRequest { kind: Some(kind) })).await;
    let reply = reply.map_err(|_| Refusal::Unavailable(format!("worker {id} did not answer")))?.map_err(|status| {
        let message = format!("worker {id}: {}", root_cause(&status));
        match status.code() {
            Code::InvalidArgument | Code::FailedPrecondition | Code::AlreadyExists => {
                Refusal::Invalid { field: None, message }
            }
            Code::NotFound => Refusal::NotFound(message),
            Code::Internal => Refusal::Failed(message),
            _ => Refusal::Unavailable(message),
        }
    })?;
    let confirmed = reply.into_inner().load.unwrap_or_default();
    let lags = |load: &Load| load.role_epoch < confirmed.role_epoch || load.adapters != confirmed.adapters;
    let caught_up = async {
        while pool.load_of(id).as_ref().is_some_and(lags) {
            sleep(REPORT_POLL).await;
        }
    };
    // It can time out only if someone else has changed the worker since.
    let _ = timeout(REPORT_TIMEOUT, caught_up).await;
    Ok(())
}
