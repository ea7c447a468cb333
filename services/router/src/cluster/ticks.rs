//! The task that tells every worker set the time, so that its retries and timeouts come due.

use std::sync::Arc;

use baton_routing::limits::TICK;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval};

use super::admin::change_role;
use super::catalog::Catalog;
use super::worker_sets::WorkerSets;

pub async fn run(sets: Arc<WorkerSets>, catalog: Arc<Catalog>) {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut role_changes = JoinSet::new();
    loop {
        ticks.tick().await;
        while role_changes.try_join_next().is_some() {}
        catalog.update();
        for set in sets.all() {
            // A job whose version or adapter has lost its workers goes to the one that has taken its place.
            let lineup = sets.lineup(&set.name);
            set.withdraw(|job| {
                let has_successor = lineup.serves(job.adapter().map(|adapter| adapter.name.as_str()));
                has_successor && !lineup.takes(&set, job.version(), job.adapter())
            });
            for change in set.tick() {
                let Some(member) = set.members().into_iter().find(|member| member.id == change.worker) else {
                    continue;
                };
                role_changes.spawn(async move {
                    // A refusal most likely means that another router was first.
                    if let Err(refusal) = change_role(&member, change.role, Some(change.if_epoch)).await {
                        tracing::debug!("the balancer's change was refused: {refusal}");
                    }
                });
            }
        }
    }
}
