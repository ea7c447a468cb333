//! Makes a training call on several workers, any of which may die meanwhile.

use std::time::Duration;

use baton_protocol::{AdminCall, AdminReply, AwaitedPart, TrainingCall};
use baton_routing::Refusal;
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::records::TrainingRecords;
use crate::cluster::admin::await_report;
use crate::cluster::worker_set::SetMember;
use crate::cluster::worker_sets::WorkerSets;

const DEPARTURE_POLL: Duration = Duration::from_millis(50);
/// A call can break a moment before the connection shows that its worker is gone.
const DEPARTURE_WAIT: Duration = Duration::from_secs(2);

pub type WorkerReply<'a> = (&'a SetMember, AdminReply);

/// Lists the model's workers in an order that all routers share. It refuses if one could not obey.
pub fn workers_of(sets: &WorkerSets, model: &str) -> Result<Vec<SetMember>, Refusal> {
    let mut members = sets.members();
    members
        .retain(|member| member.set.name == model && (member.worker.info.capabilities.training || !is_leaving(member)));
    members.sort_by(|one, other| one.worker.info.id.cmp(&other.worker.info.id));
    match members.iter().map(|member| &member.worker.info).find(|info| !info.capabilities.training) {
        Some(info) => Err(Refusal::Invalid {
            field: None,
            message: format!(
                "worker {} can neither pause nor change its weights: it is an older or another engine",
                info.id
            ),
        }),
        None => Ok(members),
    }
}

pub fn is_leaving(member: &SetMember) -> bool {
    member.load.draining && !member.load.cordoned
}

/// Gives `None` if the worker has gone. Should it come back, the record brings it up to date.
pub async fn ask(member: &SetMember, call: TrainingCall) -> Result<Option<AdminReply>, Refusal> {
    unless_gone(member, member.worker.call(AdminCall::Training(call))).await
}

pub async fn unless_gone<T>(
    member: &SetMember,
    call: impl Future<Output = Result<T, Refusal>>,
) -> Result<Option<T>, Refusal> {
    let departure = async || {
        while member.set.read(|dispatcher| dispatcher.fleet().get(member.id).is_some()) {
            sleep(DEPARTURE_POLL).await;
        }
    };
    let reply = tokio::select! {
        reply = call => reply,
        () = departure() => return Ok(None),
    };
    match reply {
        Err(Refusal::Unavailable(_)) if timeout(DEPARTURE_WAIT, departure()).await.is_ok() => Ok(None),
        reply => reply.map(Some),
    }
}

/// Gives the replies of those that are still there, or the first refusal as soon as there is one.
pub async fn ask_all(members: &[SetMember], call: TrainingCall) -> Result<Vec<WorkerReply<'_>>, Refusal> {
    let replies = try_join_all(members.iter().map(|member| ask(member, call.clone()))).await?;
    Ok(members.iter().zip(replies).filter_map(|(member, reply)| Some((member, reply?))).collect())
}

/// Exchanges records with the workers, and waits until placement has seen what they replied.
pub async fn sync_all<'a>(
    records: &TrainingRecords,
    model: &str,
    members: &'a [SetMember],
    awaited: AwaitedPart,
) -> Result<Vec<WorkerReply<'a>>, Refusal> {
    let replies = ask_all(members, TrainingCall::Sync { record: Box::new(records.get(model)), awaited }).await?;
    for (member, reply) in &replies {
        records.merge(model, &reply.training.record);
        await_report(member, &reply.load).await;
    }
    Ok(replies)
}
