//! Workers and routers come and go in any order, and etcd is never on a request's path.

use std::time::Duration;

use baton_tests::{Ask, Cluster, Host, Model, Worker, prompt, until};
use tokio::time::sleep;

use crate::workload::Workload;

/// Three times the lease that a worker asks for.
const LONG_OUTAGE: Duration = Duration::from_secs(18);

#[tokio::test]
async fn any_worker_alone_serves_and_a_second_one_splits_the_work() {
    for [first_role, second_role] in [["prefill", "decode"], ["decode", "prefill"]] {
        let cluster = Cluster::split(&Model::tiny()).await;
        let router = &cluster.router;
        assert_eq!(router.status("/ready").await, Some(503));
        let ask = Ask::new(prompt(1, 200));

        let first = cluster.worker(first_role, &[]).await;
        assert_eq!(router.status("/ready").await, Some(200));
        let alone = router.generate(&ask).await;

        let second = cluster.worker(second_role, &[]).await;
        router.generate(&ask.clone().salted("split")).await.assert_same(&alone);
        let decode = if first_role == "decode" { &first } else { &second };
        assert!(router.figure(decode, "/transfer/bytes_received").await > 0);

        first.stop().await;
        until("the worker to leave the view", async || router.workers().await.len() == 1).await;
        router.generate(&ask).await.assert_same(&alone);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_router_and_a_worker_may_start_before_etcd() {
    let cluster = Cluster::split(&Model::tiny()).await;
    cluster.etcd.kill();
    let router = cluster.another_router(&[]).await;
    let worker = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "both", &[]);
    worker.until("to load and try etcd", async || worker.log().contains("etcd is unavailable")).await;
    assert_eq!(worker.probes.status("/health").await, Some(200));
    assert_eq!(worker.probes.status("/ready").await, Some(503), "no router can find it yet");
    cluster.etcd.restart().await;
    router.sees(&worker).await;
    worker.until("to be ready", async || worker.probes.status("/ready").await == Some(200)).await;
    router.generate(&Ask::new(prompt(1, 20))).await;
    cluster.finish().await;
}

#[tokio::test]
async fn serving_goes_on_while_etcd_is_frozen_dead_compacted_and_wiped() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (prefill, decode) = cluster.pair(&[]).await;
    let (router, etcd) = (&cluster.router, &cluster.etcd);

    etcd.freeze();
    tokio::join!(workload.pass(router), sleep(LONG_OUTAGE / 2));
    etcd.kill();
    tokio::join!(workload.pass(router), sleep(LONG_OUTAGE / 2));
    assert_eq!(router.status("/ready").await, Some(200));
    assert_eq!(decode.probes.status("/health").await, Some(200));
    assert_eq!(decode.probes.status("/ready").await, Some(200));

    // The router sleeps through a change that is then compacted away.
    router.process.freeze();
    etcd.restart().await;
    let newcomer = Worker::spawn(Host::LOOPBACK, &etcd.url, &cluster.model, "prefill", &[]);
    until("the newcomer to load", async || newcomer.probes.status("/ready").await == Some(200)).await;
    etcd.compact().await;
    router.process.thaw();
    tokio::join!(router.sees(&newcomer), router.sees(&prefill), router.sees(&decode));

    let running = decode.crawl(workload.begin(router)).await;
    newcomer.kill();
    decode.crawl(etcd.restart_empty()).await;
    decode.thaw();
    running.finish().await;

    // A router that never saw the old etcd finds the workers only if they registered again.
    let late = cluster.another_router(&[]).await;
    let last = cluster.worker("decode", &[]).await;
    for router in [router, &late] {
        tokio::join!(router.sees(&prefill), router.sees(&decode), router.sees(&last));
        assert_eq!(router.workers().await.len(), 3);
    }
    cluster.finish().await;
}

#[tokio::test]
async fn several_routers_share_the_workers() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (prefill, decode) = cluster.pair(&[]).await;
    let other = cluster.another_router(&["--disaggregate", "always"]).await;
    tokio::join!(other.sees(&prefill), other.sees(&decode));
    tokio::join!(workload.pass(&cluster.router), workload.pass(&other));
    cluster.finish().await;
}

#[tokio::test]
async fn everything_works_over_ipv6() {
    let workload = Workload::get().await;
    let cluster = Cluster::start_on(Host::LOOPBACK_V6, &Model::tiny(), &["--disaggregate", "always"]).await;
    let (_prefill, decode) = cluster.pair(&["--transport", "tcp"]).await;
    workload.pass(&cluster.router).await;
    assert_eq!(cluster.router.view(&decode).await["address"], format!("[::1]:{}", decode.address.port()));
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}
