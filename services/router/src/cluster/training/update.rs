//! The steps of an update, while it has the lock: prepare, quiet, record and commit.
//!
//! Entering the record is the point of no return. Before it a failure changes nothing, and after it the workers reach
//! the new weights with or without this router.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::{AdminReply, AwaitedPart, PauseMode, TrainingCall, WeightsUpdate};
use baton_routing::{Refusal, Release, Standing};
use futures::future::join_all;

use super::calls::{WorkerReply, ask, ask_all, sync_all};
use super::lock::UpdateLock;
use super::records::TrainingRecords;
use super::spread::spread;
use crate::cluster::model_settings::version_id;
use crate::cluster::releases::Releases;
use crate::cluster::worker_set::SetMember;

/// The most digests in each list of a record. The latest are kept.
const MAX_DIGESTS: usize = 64;

pub struct UpdateRequest {
    /// Without it, only the label changes.
    pub path: Option<String>,
    /// Without it, the weights are known by a digest.
    pub label: Option<String>,
    pub aborts_requests: bool,
    pub keeps_pause: bool,
}

#[derive(Default)]
pub struct UpdateOutcome {
    /// How many workers run the new weights.
    pub workers: usize,
    /// How many requests the workers and this router held during the pause.
    pub paused_requests: u32,
    pub warnings: Vec<String>,
    /// How long it took to prepare, to become quiet, and to commit.
    pub times: [Duration; 3],
}

pub async fn update(
    records: &TrainingRecords,
    releases: &Releases,
    model: &str,
    lock: &UpdateLock,
    request: UpdateRequest,
) -> Result<UpdateOutcome, Refusal> {
    let (began, holder, mut outcome) = (Instant::now(), lock.holder, UpdateOutcome::default());
    let everyone = sync_all(records, model, &lock.members, AwaitedPart::Nothing).await?;
    let (count, last) = (everyone.len(), records.get(model).update);
    let (mut update, followers) = lineage(last, everyone)?;
    if followers.len() < count {
        outcome.warnings.push(format!("workers of another release that were left alone: {}", count - followers.len()));
    }
    let members: Vec<SetMember> = followers.iter().map(|(member, _)| (*member).clone()).collect();

    let earlier = update.digest.clone();
    if let Some(path) = &request.path {
        update.digest = prepare(&members, holder, path, &mut outcome.warnings).await?;
        if update.digest != earlier {
            check_standing(&releases.get(model).0, &members, &update.digest)?;
        }
        update.path.clone_from(path);
        followers.iter().for_each(|(_, reply)| remember(&mut update.origins, &reply.training.origin));
    }
    outcome.times[0] = began.elapsed();

    if request.path.is_some() || request.aborts_requests {
        let mode = if request.aborts_requests { PauseMode::Abort } else { PauseMode::Wait };
        let quiet = ask_all(&members, TrainingCall::Quiet { holder, mode }).await?;
        outcome.paused_requests =
            quiet.iter().map(|(_, reply)| held_requests(reply)).sum::<u32>() + waiting_here(&members);
        if update.digest != earlier && quiet.iter().any(|(_, reply)| carries_streams_over(reply)) {
            remember(&mut update.continues, &earlier);
        } else if update.digest != earlier {
            update.continues.clear();
        }
    }
    outcome.times[1] = began.elapsed() - outcome.times[0];

    update.label = request.label.unwrap_or_default();
    if request.keeps_pause {
        records.change_suspension(model, |suspension| _ = suspension.pause.get_or_insert(PauseMode::Wait));
    }
    records.enter_update(model, update);
    commit(records, model, &members, &mut outcome).await?;
    outcome.times[2] = began.elapsed() - outcome.times[0] - outcome.times[1];
    Ok(outcome)
}

/// Picks the workers to update, and describes the weights that they run, or are about to.
fn lineage(last: WeightsUpdate, mut workers: Vec<WorkerReply>) -> Result<(WeightsUpdate, Vec<WorkerReply>), Refusal> {
    let follows = |(_, reply): &WorkerReply| last.applies_to(&reply.training.origin, &reply.load.weights.digest);
    if workers.iter().any(follows) {
        workers.retain(follows);
        return Ok((last, workers));
    }
    let digest = workers.first().ok_or_else(Refusal::no_worker)?.1.load.weights.digest.clone();
    if workers.iter().any(|(_, reply)| reply.load.weights.digest != digest) {
        let message = "the model's workers run different weights; finish that release or roll it back first".into();
        return Err(Refusal::Invalid { field: None, message });
    }
    Ok((WeightsUpdate { digest, ..WeightsUpdate::default() }, workers))
}

/// Gives the checkpoint's digest.
async fn prepare(
    members: &[SetMember],
    holder: u64,
    path: &str,
    warnings: &mut Vec<String>,
) -> Result<String, Refusal> {
    spread(members, path).await?;
    let replies = ask_all(members, TrainingCall::Prepare { holder, path: path.into() }).await?;
    let (first, AdminReply { training: prepared, .. }) = replies.first().ok_or_else(Refusal::no_worker)?;
    if let Some((other, _)) = replies.iter().find(|(_, reply)| reply.training.prepared != prepared.prepared) {
        let (one, other) = (&first.worker.info.id, &other.worker.info.id);
        let message = format!("workers {one} and {other} found different weights there; is it still being written?");
        return Err(Refusal::Invalid { field: None, message });
    }
    warnings.extend(prepared.warnings.iter().cloned());
    Ok(prepared.prepared.clone())
}

/// An update makes a new version, which the model's rollout may deny any requests.
fn check_standing(release: &Release, members: &[SetMember], digest: &str) -> Result<(), Refusal> {
    for member in members {
        let cause = match release.standing(&version_id(digest, &member.worker.settings.key)) {
            Standing::RolledBack => "these weights were rolled back, so they would get no requests",
            Standing::Held => "the model has a hold or a canary, so new weights would be held back",
            _ => continue,
        };
        return Err(Refusal::Invalid { field: None, message: format!("{cause}; `baton rollout reset` ends that") });
    }
    Ok(())
}

async fn commit(
    records: &TrainingRecords,
    model: &str,
    members: &[SetMember],
    outcome: &mut UpdateOutcome,
) -> Result<(), Refusal> {
    let call = TrainingCall::Sync { record: Box::new(records.get(model)), awaited: AwaitedPart::Update };
    for reply in join_all(members.iter().map(|member| ask(member, call.clone()))).await {
        match reply {
            Ok(reply) => outcome.workers += usize::from(reply.is_some()),
            Err(refusal) => outcome.warnings.push(format!("{refusal}; it gets no requests until it has caught up")),
        }
    }
    if outcome.workers == 0 {
        let causes = outcome.warnings.join("; ");
        return Err(Refusal::Failed(format!("the update stands, but no worker has taken it yet: {causes}")));
    }
    Ok(())
}

fn remember(digests: &mut Vec<String>, digest: &str) {
    digests.retain(|known| known != digest);
    digests.push(digest.into());
    digests.drain(..digests.len().saturating_sub(MAX_DIGESTS));
}

fn carries_streams_over(reply: &AdminReply) -> bool {
    reply.load.pause.is_some_and(|pause| matches!(pause.mode, PauseMode::Retract | PauseMode::Keep))
}

fn waiting_here(members: &[SetMember]) -> u32 {
    let mut sets: Vec<_> = members.iter().map(|member| &member.set).collect();
    sets.sort_by_key(|set| Arc::as_ptr(set));
    sets.dedup_by_key(|set| Arc::as_ptr(set));
    sets.iter().map(|set| set.read(|dispatcher| dispatcher.paused_jobs()) as u32).sum()
}

fn held_requests(AdminReply { load, .. }: &AdminReply) -> u32 {
    (load.running + load.waiting).saturating_sub(load.running_exports + load.waiting_exports)
}
