//! A model outlives its workers, and requests can wait for the next one.

use std::time::Duration;

use baton_tests::{Ask, Cluster, Host, Model, Program, Reply, Worker, prompt, until};
use reqwest::Method;
use serde_json::json;

#[tokio::test]
async fn a_restarted_router_knows_a_model_without_workers_and_holds_a_request_for_it() {
    let cluster = Cluster::start(&Model::tiny(), &["--known-models", "planned"]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let _other = cluster.worker("both", &["--served-model-name", "other"]).await;
    worker.stop().await;

    router.process.respawn();
    router.answers("/ready").await;
    let body = |model| json!({"model": model, "prompt": prompt(1, 20), "max_tokens": 2});
    let status = async |model| router.post("/v1/completions", &body(model)).await.status;
    until("the model to be known", async || status(Model::NAME).await == 503).await;
    assert_eq!((status("planned").await, status("misspelt").await), (503, 404));
    let listed = router.get("/v1/models").await.ok();
    assert_eq!((&listed["data"][1]["id"], &listed["data"][1]["max_model_len"]), (&json!("planned"), &json!(null)));

    let request = router.request(Method::POST, "/v1/completions").header("x-baton-queue-timeout-ms", 200_000);
    let scale_up = async {
        let held = format!("baton_requests_held{{model=\"{}\"}}", Model::NAME);
        until("the demand to show", async || router.metric(&held).await == 1.0).await;
        Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "both", &[])
    };
    let (response, _worker) = tokio::join!(request.json(&body(Model::NAME)).send(), scale_up);
    Reply::read(response.unwrap()).await.ok();
    cluster.finish().await;
}

#[tokio::test]
async fn a_router_without_workers_says_why_and_tells_a_deadline_from_a_hang_up() {
    let cluster = Cluster::start(&Model::tiny(), &["--known-models", Model::NAME, "--wait-for-workers"]).await;
    let router = &cluster.router;
    assert_eq!((router.status("/ready").await, router.status("/health_generate").await), (Some(200), Some(503)));
    assert_eq!(router.post("/v1/completions", &json!({"model": "misspelt", "prompt": [1]})).await.status, 404);
    let count = async |outcome| {
        router.metric(&format!("baton_requests_total{{model=\"{}\",outcome=\"{outcome}\"}}", Model::NAME)).await
    };
    // A call that is slow to arrive seems to hang up before its deadline, so it may take several.
    let times_out = async || {
        let mut call = tonic::Request::new(Ask::new(prompt(1, 20)).0);
        call.set_timeout(Duration::from_millis(300));
        router.grpc.clone().generate(call).await.unwrap_err();
        count("timed_out").await > 0.0
    };
    until("a call to be counted as timed out", times_out).await;
    assert_eq!(count("unavailable").await, 0.0, "the probe is no demand");

    cluster.etcd.kill();
    let router = cluster.another_router(&[]).await;
    until("the cause to show", async || router.get("/ready").await.text.contains("cannot reach etcd")).await;
    let (_, output) = Program::baton("status").arg(&router.url).output().await;
    assert!(output.contains("The router cannot reach etcd: "), "{output}");
    cluster.finish().await;
}
