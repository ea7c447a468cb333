//! Calls that change workers: flushing caches, changing roles and cordoning.

use std::sync::Arc;
use std::time::Duration;

use baton_routing::recovery::TICK;
use baton_wire::internal::admin_request::Kind;
use baton_wire::internal::worker_client::WorkerClient;
use baton_wire::internal::{AdminReply, AdminRequest, FlushCache, Load, Role, SetCordon, SetRole};
use baton_wire::{Link, root_cause};
use futures::future::join_all;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tonic::{Code, Response};

use super::member::Member;
use super::{Cluster, Pool, Refusal, ServedModel, Shared};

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
        shared.update_catalog();
        let (pools, serving) = (shared.pools.read().clone(), shared.serving_pools());
        for pool in pools {
            serving.iter().filter(|other| other.name == pool.name).for_each(|other| pool.hand_over(other));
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
    /// Flushes the workers of `model`, or without one every worker.
    pub async fn flush_cache(&self, model: Option<&ServedModel>) -> Result<(), Refusal> {
        let mut workers = self.workers();
        workers.retain(|(pool, _)| model.is_none_or(|model| model.info().served_name == pool.name));
        let calls = workers.iter().map(|(pool, member)| administer(pool, member, Kind::FlushCache(FlushCache {})));
        join_all(calls).await.into_iter().try_for_each(|result| result.map(drop))
    }

    pub async fn set_role(&self, worker_id: &str, role: Role) -> Result<(), Refusal> {
        let (pool, member) = self.worker(worker_id)?;
        change_role(&pool, &member, SetRole { role: role.into(), if_epoch: None }).await
    }

    /// The worker keeps the state, so every router learns of it.
    pub async fn set_cordon(&self, worker_id: &str, cordoned: bool) -> Result<(), Refusal> {
        let (pool, member) = self.worker(worker_id)?;
        administer(&pool, &member, Kind::SetCordon(SetCordon { cordoned })).await?;
        tracing::info!(worker = worker_id, cordoned, "cordon changed");
        Ok(())
    }

    fn worker(&self, id: &str) -> Result<(Arc<Pool>, Member), Refusal> {
        let worker = self.workers().into_iter().find(|(_, member)| member.card.id == id);
        worker.ok_or_else(|| Refusal::NotFound(format!("there is no worker `{id:.64}`")))
    }

    pub(super) fn workers(&self) -> Vec<(Arc<Pool>, Member)> {
        let pools = self.shared.pools.read().clone();
        pools.iter().flat_map(|pool| pool.members().into_iter().map(|(member, _)| (pool.clone(), member))).collect()
    }
}

async fn change_role(pool: &Pool, member: &Member, change: SetRole) -> Result<(), Refusal> {
    administer(pool, member, Kind::SetRole(change)).await?;
    pool.metrics.role_changes.inc();
    tracing::info!(worker = member.card.id, role = change.role().name(), "role changed");
    Ok(())
}

/// Gives the worker's load once routing has seen the change, so that the caller's next request does too.
pub(super) async fn administer(pool: &Pool, member: &Member, kind: Kind) -> Result<Load, Refusal> {
    let id = &member.card.id;
    let confirmed = call(id, &member.client, kind).await?.load.unwrap_or_default();
    let lags = |load: &Load| load.role_epoch < confirmed.role_epoch || load.adapter_epoch < confirmed.adapter_epoch;
    let caught_up = async {
        while pool.load_of(id).as_ref().is_some_and(lags) {
            sleep(REPORT_POLL).await;
        }
    };
    // The change is made either way.
    let _ = timeout(REPORT_TIMEOUT, caught_up).await;
    Ok(confirmed)
}

pub(super) async fn call(id: &str, client: &WorkerClient<Link>, kind: Kind) -> Result<AdminReply, Refusal> {
    let patience = if matches!(kind, Kind::SetAdapter(_)) { ADAPTER_TIMEOUT } else { CALL_TIMEOUT };
    let reply = timeout(patience, client.clone().administer(AdminRequest { kind: Some(kind) })).await;
    let reply = reply.map_err(|_| Refusal::Unavailable(format!("worker {id} did not answer")))?;
    reply.map(Response::into_inner).map_err(|status| {
        let message = format!("worker {id}: {}", root_cause(&status));
        match status.code() {
            Code::InvalidArgument | Code::FailedPrecondition => Refusal::Invalid { field: None, message },
            Code::Internal => Refusal::Failed(message),
            _ => Refusal::Unavailable(message),
        }
    })
}
