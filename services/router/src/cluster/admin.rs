//! Calls that change workers: flushing caches, changing roles and cordoning.

use std::time::Duration;

use baton_protocol::{AdminCall, Load, Role};
use baton_routing::{Refusal, WorkerState};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::worker_set::SetMember;
use super::worker_sets::WorkerSets;

/// A call waits this long for the worker's reports to show a change that the worker has confirmed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_POLL: Duration = Duration::from_millis(5);

pub fn find_worker(sets: &WorkerSets, id: &str) -> Result<SetMember, Refusal> {
    let member = sets.members().into_iter().find(|member| member.worker.info.id == id);
    member.ok_or_else(|| Refusal::NotFound(format!("there is no worker `{id:.64}`")))
}

pub async fn change_role(member: &SetMember, role: Role, if_epoch: Option<u64>) -> Result<(), Refusal> {
    administer(member, AdminCall::SetRole { role, if_epoch }).await?;
    member.set.metrics.role_changes.inc();
    tracing::info!(worker = member.worker.info.id, role = role.name(), "role changed");
    Ok(())
}

/// Makes the call on all of these workers, even if it fails on some, and gives the first refusal.
pub async fn administer_all(members: &[SetMember], call: AdminCall) -> Result<(), Refusal> {
    let calls = members.iter().map(|member| administer(member, call.clone()));
    join_all(calls).await.into_iter().try_for_each(|result| result.map(drop))
}

/// Gives the worker's load once placement has seen the change, so that the caller's next request does too.
pub async fn administer(member: &SetMember, call: AdminCall) -> Result<Load, Refusal> {
    let confirmed = member.worker.call(call).await?.load;
    await_report(member, &confirmed).await;
    Ok(confirmed)
}

/// Waits until the worker's reports show what it has `confirmed` in a reply.
pub async fn await_report(member: &SetMember, confirmed: &Load) {
    let lags = |worker: &WorkerState| {
        let load = worker.load();
        load.role_epoch < confirmed.role_epoch
            || load.adapter_epoch < confirmed.adapter_epoch
            || load.training.revision < confirmed.training.revision
    };
    let caught_up = async {
        while member.set.read(|dispatcher| dispatcher.fleet().find(&member.worker.info.id).is_some_and(lags)) {
            sleep(REPORT_POLL).await;
        }
    };
    // The change has been made even if no report shows it in time.
    let _ = timeout(REPORT_TIMEOUT, caught_up).await;
}
