//! Updates that race each other, or whose router or worker dies.

use baton_tests::{Cluster, Router, Worker, until};
use baton_wire::Security;
use baton_wire::internal::training_call::{Kind, Lock, Prepare, Quiet, SyncRecord};
use baton_wire::internal::{AdminRequest, TrainingCall, TrainingRecord, TrainingReply, WeightsUpdate, admin_request};

use super::{STEPS, TrainingRun, ask, assert_serves, fresh, spans, update};

/// Makes a call as a router would, which lets the test stop between any two.
async fn as_router(worker: &Worker, kind: Kind) -> TrainingReply {
    let mut client = Security::default().worker_client(&worker.address.to_string()).unwrap();
    let call = admin_request::Kind::Training(TrainingCall { holder: 7, kind: Some(kind) });
    client.administer(AdminRequest { kind: Some(call) }).await.unwrap().into_inner().training.unwrap()
}

/// Takes an update up to its point of no return, and gives its record.
async fn prepare_by_hand(worker: &Worker, step: usize) -> TrainingRecord {
    as_router(worker, Kind::Lock(Lock {})).await;
    as_router(worker, Kind::Prepare(Prepare { path: STEPS[step].into() })).await;
    let TrainingReply { origin, prepared: digest, .. } = as_router(worker, Kind::Quiet(Quiet::default())).await;
    let (label, path) = (STEPS[step].into(), STEPS[step].into());
    let update = WeightsUpdate { epoch: 1, digest, label, path, origins: vec![origin], continues: Vec::new() };
    TrainingRecord { update: Some(update), ..TrainingRecord::default() }
}

async fn comes_back_with(router: &Router, worker: &Worker, step: usize) {
    let is_back = async || {
        let view = router.view(worker).await;
        view["state"] == "ready" && view["weight_version"] == STEPS[step]
    };
    worker.until(&format!("to serve {}", STEPS[step]), is_back).await;
}

#[tokio::test]
async fn an_update_whose_router_dies_is_completed_or_undone() {
    let run = TrainingRun::new();
    let after_death = async |has_committed: bool| {
        let cluster = Cluster::split(&run.model(0)).await;
        let (prefill, decode) = cluster.pair(&[&run.flag(), "--weight-version=step-0"]).await;
        let (record, _) = tokio::join!(prepare_by_hand(&prefill, 1), prepare_by_hand(&decode, 1));
        if has_committed {
            as_router(&prefill, Kind::Sync(SyncRecord { record: Some(record), ..SyncRecord::default() })).await;
        }
        let step = usize::from(has_committed);
        for worker in [&prefill, &decode] {
            comes_back_with(&cluster.router, worker, step).await;
        }
        assert_serves(&cluster.router, step).await;
        cluster.finish().await;
    };
    tokio::join!(after_death(false), after_death(true));
}

#[tokio::test]
async fn updates_through_two_routers_take_turns_and_outlive_a_worker() {
    let run = TrainingRun::new();
    let cluster = Cluster::start(&run.model(0), &["--disaggregate=always", "--worker-timeout-ms=60000"]).await;
    let (router, other) = (&cluster.router, cluster.another_router(&["--disaggregate=always"]).await);
    let (prefill, decode) = cluster.pair(&[&run.flag(), "--weight-version=step-0"]).await;
    tokio::join!(other.sees(&prefill), other.sees(&decode));

    let requests = async {
        for _ in 0..8 {
            let answer = other.generate(&ask()).await;
            let [(version, _)] = spans(&answer)[..] else { panic!("it mixes versions: {:?}", spans(&answer)) };
            answer.assert_same(fresh(STEPS.iter().position(|step| *step == version).unwrap()).await);
        }
    };
    let (first, second, ()) = tokio::join!(update(router, 1), update(&other, 2), requests);
    let _ = (first.ok(), second.ok());
    let version = router.get("/weight_info").await.ok();
    assert_eq!(other.get("/weight_info").await.ok(), version);
    let last = STEPS.iter().position(|step| version["weight_version"] == *step).unwrap();
    assert_ne!(last, 0);
    tokio::join!(assert_serves(router, last), assert_serves(&other, last));

    // Workers are locked in the order of their ids, so the update gets as far as the frozen one.
    let is_in_order = router.id_of(&prefill).await < router.id_of(&decode).await;
    let (survivor, victim) = if is_in_order { (&prefill, &decode) } else { (&decode, &prefill) };
    victim.freeze();
    let death = async {
        until("the lock", async || as_router(survivor, Kind::Sync(SyncRecord::default())).await.holder != 0).await;
        victim.kill();
    };
    let next = 3 - last;
    tokio::join!(update(router, next), death).0.ok();
    assert_serves(router, next).await;
    victim.respawn();
    comes_back_with(router, victim, next).await;
    cluster.finish().await;
}
