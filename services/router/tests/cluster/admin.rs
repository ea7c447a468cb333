//! Changing roles and adapters through the cluster.

use super::*;

#[tokio::test]
async fn a_role_change_applies_to_the_very_next_request() {
    let router = Router::start(ALWAYS);
    let workers = [router.add(Role::Decode).await, router.add(Role::Decode).await];
    router.cluster.set_role(&workers[1].id, Role::Prefill.into()).await.unwrap();
    router.submit(&job(40, 1, 4)).finish().await;
    assert_eq!(router.cluster.recent_requests()[0].prefill_worker, workers[1].id);
    assert!(matches!(router.cluster.set_role("nobody", Role::Both.into()).await, Err(Refusal::NotFound(_))));
}

#[tokio::test]
async fn two_balancers_move_one_worker_once() {
    let routers = [Router::start(&["--balance"]), Router::start(&["--balance"])];
    let mut workers = Vec::new();
    for role in [Role::Prefill, Role::Decode, Role::Decode] {
        workers.push(routers[1].connect(routers[0].add(role).await).await);
    }
    workers[0].controls().load.prefill_backlog = 100_000;
    let changes = || workers.iter().map(|worker| worker.controls().load.role_epoch).sum::<u64>();
    for router in &routers {
        eventually(async || router.cluster.metrics().contains(r#"baton_workers{model="m",role="prefill"} 2.0"#)).await;
    }
    assert_eq!(changes(), 1);
}

#[tokio::test]
async fn an_adapter_is_a_model_on_every_worker_or_on_none() {
    let router = Router::start(&[]);
    let workers = [router.add(Role::Both).await, router.add(Role::Both).await];
    let names = || router.cluster.models().iter().map(|model| model.name().to_owned()).collect::<Vec<_>>();

    workers[1].controls().lacks_adapter_files = true;
    assert!(router.cluster.load_adapter(None, "poet", "v1").await.is_err());
    assert_eq!(names(), ["m"]);

    workers[1].controls().lacks_adapter_files = false;
    router.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    assert_eq!(names(), ["m", "poet"]);
    for taken in ["m", "poet"] {
        assert!(matches!(router.cluster.load_adapter(None, taken, "v2").await, Err(Refusal::Invalid { .. })));
    }
    let poet = router.cluster.resolve(Some("poet")).unwrap();
    router.submit_to(&poet, &job(9, 1, 2), SubmitOptions::default()).unwrap().finish().await;
    assert_eq!(workers[0].starts().remove(0).job.unwrap().adapter.unwrap().digest, b"v1");

    router.cluster.unload_adapter("poet").await.unwrap();
    assert_eq!(names(), ["m"]);
    assert!(matches!(router.cluster.unload_adapter("poet").await, Err(Refusal::NotFound(_))));
}

fn serves(router: &Router, name: &str) -> bool {
    router.cluster.resolve(Some(name)).is_ok()
}

#[tokio::test]
async fn a_router_that_missed_an_unloading_does_not_bring_the_adapter_back() {
    let (stale, current) = (Router::start(&[]), Router::start(&[]));
    let old = current.connect(stale.add(Role::Both).await).await;
    stale.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    let new = current.add(Role::Both).await;
    eventually(async || new.controls().registry.is_loaded("poet") && serves(&current, "poet")).await;
    drop(old);
    eventually(async || current.cluster.view().await.workers.len() == 1).await;
    current.cluster.unload_adapter("poet").await.unwrap();

    let new = stale.connect(new).await;
    assert!(matches!(stale.cluster.resolve(Some("poet")), Err(Refusal::NotFound(_))));
    assert_eq!(new.controls().load.adapters, []);
}

#[tokio::test]
async fn a_worker_that_cannot_load_an_adapter_serves_the_base_model_and_tries_again() {
    let router = Router::start(&[]);
    let old = router.add(Role::Both).await;
    router.cluster.load_adapter(None, "poet", "v1").await.unwrap();
    drop(old);
    eventually(async || !router.cluster.ready()).await;
    // Making another model's worker set drops the empty one.
    let _other = router.connect(Worker::start(mock::worker_info("other", Role::Both), "127.0.0.1:0")).await;

    let new = Worker::start(mock::worker_info("m", Role::Both), "127.0.0.1:0");
    new.controls().lacks_adapter_files = true;
    let new = router.connect(new).await;
    assert!(serves(&router, "m"));
    assert!(matches!(router.cluster.resolve(Some("poet")), Err(Refusal::Unavailable(_))));
    new.controls().lacks_adapter_files = false;
    eventually(async || serves(&router, "poet")).await;
}
