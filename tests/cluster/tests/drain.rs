//! Neither SIGTERM nor a cordon loses a request.

use std::cell::Cell;

use baton_tests::{Answer, Ask, Cluster, Model, prompt, single_worker_answers, until};
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::workload::Workload;

#[tokio::test]
async fn a_draining_worker_hands_its_streams_over_with_their_pages() {
    let (workload, cluster) = (Workload::get().await, Cluster::start(&Model::tiny(), &[]).await);
    let leaving = cluster.worker("both", &[]).await;
    let running = leaving.crawl(workload.begin(&cluster.router)).await;
    let heir = leaving.crawl(cluster.worker("both", &[])).await;
    leaving.signal(Signal::TERM);
    leaving.crawl(cluster.router.holds_pages(&heir)).await;
    leaving.thaw();
    running.finish().await;
    assert!(leaving.wait().await.success());
    assert!(cluster.router.figure(&heir, "/transfer/bytes_received").await > 0, "the heir computed it all again");
    cluster.finish().await;
}

#[tokio::test]
async fn a_cordon_moves_streams_and_holds_on_every_router_until_it_is_lifted() {
    let (workload, cluster) = (Workload::get().await, Cluster::start(&Model::tiny(), &[]).await);
    let (router, other) = (&cluster.router, cluster.another_router(&[]).await);
    let worker = cluster.worker("both", &[]).await;
    other.sees(&worker).await;
    let id = router.id_of(&worker).await;
    let call = async |id: &str, verb| other.post(&format!("/v1/cluster/workers/{id}/{verb}"), &json!({})).await;

    let running = worker.crawl(workload.begin(router)).await;
    let heir = worker.crawl(cluster.worker("both", &[])).await;
    assert_eq!(worker.crawl(call(&id, "cordon")).await.ok(), json!({"cordoned": true}));
    worker.crawl(router.holds_pages(&heir)).await;
    worker.thaw();
    running.finish().await;
    assert_eq!(router.view(&worker).await["state"], "cordoned");
    assert_eq!(router.metric("baton_workers_cordoned").await, 1.0);

    // With no worker left, routers must stay in their load balancer, so that the cordon can be lifted.
    heir.stop().await;
    let ask = Ask::new(prompt(1, 10));
    for router in [router, &other] {
        assert!(router.try_generate(&ask).await.is_err());
        assert_eq!(router.status("/ready").await, Some(200));
    }
    call(&id, "uncordon").await.ok();
    other.generate(&ask).await;
    until("the first router to use it again", async || router.try_generate(&ask).await.is_ok()).await;
    assert_eq!(call("nobody", "cordon").await.status, 404);
    cluster.finish().await;
}

#[tokio::test]
async fn the_last_worker_finishes_its_streams_and_takes_no_more() {
    let (workload, cluster) = (Workload::get().await, Cluster::start(&Model::tiny(), &[]).await);
    let (router, worker) = (&cluster.router, cluster.worker("both", &["--worker-drain-seconds", "600"]).await);
    let running = worker.crawl(workload.begin(router)).await;
    worker.signal(Signal::TERM);
    worker.crawl(until("it to drain", async || router.status("/ready").await == Some(503))).await;
    worker.thaw();
    assert!(router.try_generate(&Ask::new(prompt(1, 10))).await.is_err());
    running.finish().await;
    assert!(worker.wait().await.success());
    cluster.finish().await;
}

#[tokio::test]
async fn a_router_finishes_its_streams() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (_prefill, decode) = cluster.pair(&[]).await;
    let leaving = cluster.another_router(&["--shutdown-timeout-seconds", "600"]).await;
    leaving.sees(&decode).await;
    let running = decode.crawl(workload.begin(&leaving)).await;
    leaving.process.signal(Signal::TERM);
    decode.crawl(until("it to turn away", async || leaving.status("/ready").await != Some(200))).await;
    decode.thaw();
    running.finish().await;
    assert!(leaving.process.wait().await.success());
    cluster.finish().await;
}

#[tokio::test]
async fn replacing_every_worker_under_load_fails_no_request() {
    let model = Model::tiny();
    let asks: Vec<Ask> = (0..4).map(|seed| Ask::new(prompt(seed, 300)).tokens(200).seeded(seed)).collect();
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let roles = ["prefill", "decode", "decode"];
    let workers = join_all(roles.map(|role| cluster.worker(role, &[]))).await;

    let replaced = Cell::new(false);
    let replace = async {
        for worker in &workers {
            worker.stop().await;
            cluster.restart(worker).await;
        }
        replaced.set(true);
    };
    let load = async {
        for round in (0..).take_while(|_| !replaced.get()) {
            let cold: Vec<Ask> = asks.iter().map(|ask| ask.clone().salted(&round.to_string())).collect();
            Answer::assert_all_same(&cluster.router.generate_all(&cold).await, &expected);
        }
    };
    tokio::join!(biased; load, replace);
    cluster.finish().await;
}
