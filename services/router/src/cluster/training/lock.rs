//! The lock that keeps two updates of a model apart. The workers hold it, so it binds every router, without etcd.

use std::time::Duration;

use baton_protocol::{AdminCall, TrainingCall, UPDATE_LOCK_LIFE};
use baton_routing::Refusal;
use futures::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::calls::{ask, ask_all, is_leaving, workers_of};
use crate::cluster::admin::await_report;
use crate::cluster::worker_set::SetMember;
use crate::cluster::worker_sets::WorkerSets;

/// An update waits this long for those before it.
const LOCK_WAIT: Duration = Duration::from_secs(30 * 60);
/// The pause between tries is random, so that two routers do not keep taking half of the workers each.
const RETRY_MS: std::ops::Range<u64> = 20..200;
const RENEWALS_IN_A_LIFE: u32 = 10;

pub struct UpdateLock {
    pub holder: u64,
    pub members: Vec<SetMember>,
    renewals: JoinSet<()>,
}

impl UpdateLock {
    /// It stops waiting once it is no longer wanted, or an update that its caller gave up could undo a later one.
    pub async fn take(sets: &WorkerSets, model: &str, is_wanted: impl Fn() -> bool) -> Result<Self, Refusal> {
        let deadline = Instant::now() + LOCK_WAIT;
        loop {
            let mut members = workers_of(sets, model)?;
            members.retain(|member| !is_leaving(member));
            let lock = Self::new(members);
            match lock.try_to_take().await {
                Ok(true) => return Ok(lock),
                outcome => {
                    lock.release().await;
                    outcome?;
                }
            }
            sleep(Duration::from_millis(rand::random_range(RETRY_MS))).await;
            if !is_wanted() || Instant::now() > deadline {
                return Err(Refusal::Unavailable("another update of the weights is still under way".into()));
            }
        }
    }

    fn new(members: Vec<SetMember>) -> Self {
        let (holder, mut renewals) = (rand::random_range(1..=u64::MAX), JoinSet::new());
        for worker in members.iter().map(|member| member.worker.clone()) {
            renewals.spawn(async move {
                loop {
                    sleep(UPDATE_LOCK_LIFE / RENEWALS_IN_A_LIFE).await;
                    // A lock that has lapsed fails the update's next call.
                    let _ = worker.call(AdminCall::Training(TrainingCall::Renew { holder })).await;
                }
            });
        }
        Self { holder, members, renewals }
    }

    /// The first worker alone settles most races.
    async fn try_to_take(&self) -> Result<bool, Refusal> {
        let (first, others) = self.members.split_at_checked(1).ok_or_else(Refusal::no_worker)?;
        for members in [first, others] {
            let replies = ask_all(members, TrainingCall::Lock { holder: self.holder }).await?;
            if replies.iter().any(|(_, reply)| reply.training.holder != self.holder) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The workers drop what they have prepared, and end the lock's own pause.
    pub async fn release(mut self) {
        self.renewals.abort_all();
        let holder = self.holder;
        let unlock = async |member: &SetMember| {
            // On a worker that misses this, the lock lapses.
            if let Ok(Some(reply)) = ask(member, TrainingCall::Unlock { holder }).await {
                await_report(member, &reply.load).await;
            }
        };
        join_all(self.members.iter().map(unlock)).await;
    }
}
