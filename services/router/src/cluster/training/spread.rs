//! Has one worker read a checkpoint from storage, and the others take it from each other.
//!
//! Only workers with `--weights-spool` take part. The rest read storage themselves when they prepare.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use baton_routing::{Refusal, WorkerId};
use futures::future::{join_all, try_join_all};
use rand::seq::SliceRandom;
use tokio::time::sleep;

use super::calls::unless_gone;
use crate::cluster::link::SpoolFill;
use crate::cluster::worker::RemoteWorker;
use crate::cluster::worker_set::{SetMember, WorkerSet};

/// In each round, this many workers fetch from each one that has a copy.
const FETCHERS_OF_HOLDER: usize = 2;
const PEERS_NAMED: usize = 8;
const INTRODUCTION_INTERVAL: Duration = Duration::from_secs(1);

pub async fn spread(members: &[SetMember], path: &str) -> Result<(), Refusal> {
    let mut waiting = with_spools(members).await?;
    // If none of them can see the folder, preparing says why.
    let Some((reader, digest)) = read_once(&waiting, path).await? else { return Ok(()) };
    let mut holders = vec![waiting.remove(reader).worker.info.address.clone()];
    while !waiting.is_empty() {
        let round: Vec<&SetMember> = waiting.drain(..waiting.len().min(FETCHERS_OF_HOLDER * holders.len())).collect();
        let fills = round.iter().enumerate().map(|(index, member)| {
            let peers = holders.iter().cycle().skip(index).take(PEERS_NAMED.min(holders.len())).cloned().collect();
            fill(member, SpoolFill { path: path.into(), digest: Some(digest.clone()), peers })
        });
        let filled = try_join_all(fills.collect::<Vec<_>>()).await?;
        let new_holders = round.iter().zip(filled).filter(|(_, digest)| digest.is_some());
        holders.extend(new_holders.map(|(member, _)| member.worker.info.address.clone()));
    }
    Ok(())
}

async fn with_spools(members: &[SetMember]) -> Result<Vec<&SetMember>, Refusal> {
    let asked = members.iter().map(|member| unless_gone(member, member.worker.introduce_peers(Vec::new())));
    let mut spooling = Vec::new();
    for (member, has_spool) in members.iter().zip(join_all(asked.collect::<Vec<_>>()).await) {
        spooling.extend((has_spool? == Some(true)).then_some(member));
    }
    Ok(spooling)
}

/// Gives the position of the first worker that could read the checkpoint, and the digest that it found.
async fn read_once(members: &[&SetMember], path: &str) -> Result<Option<(usize, String)>, Refusal> {
    for (index, member) in members.iter().enumerate() {
        if let Some(digest) = fill(member, SpoolFill { path: path.into(), digest: None, peers: Vec::new() }).await? {
            return Ok(Some((index, digest)));
        }
    }
    Ok(None)
}

async fn fill(member: &SetMember, order: SpoolFill) -> Result<Option<String>, Refusal> {
    Ok(unless_gone(member, member.worker.fill_spool(order)).await?.flatten())
}

/// Tells the worker which others have the latest update, in case it has missed that.
pub async fn introduce_peers(set: &Arc<WorkerSet>, worker: &RemoteWorker) {
    let mut peers = set.members();
    peers.retain(|peer| peer.load.weights.epoch > 0 && peer.worker.info.id != worker.info.id);
    peers.shuffle(&mut rand::rng());
    peers.sort_by_key(|peer| Reverse(peer.load.weights.epoch));
    let addresses: Vec<String> = peers.iter().take(PEERS_NAMED).map(|peer| peer.worker.info.address.clone()).collect();
    if !addresses.is_empty() {
        // If the worker does not answer, its connection will notice and say so.
        let _ = worker.introduce_peers(addresses).await;
    }
}

/// Peers come and go, so a worker that is behind hears of them again and again.
pub async fn keep_introducing_peers(set: &Arc<WorkerSet>, id: WorkerId, worker: &RemoteWorker) -> Infallible {
    loop {
        sleep(INTRODUCTION_INTERVAL).await;
        if set.read(|dispatcher| dispatcher.fleet().get(id).is_some_and(|it| it.load().training.behind.is_some())) {
            introduce_peers(set, worker).await;
        }
    }
}
