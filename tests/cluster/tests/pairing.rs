//! Workers that must not exchange pages never do.

use baton_tests::{Ask, Cluster, Host, Model, Worker, prompt, until};
use serde_json::json;

#[tokio::test]
async fn a_worker_of_another_version_gets_no_part_of_a_request() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (router, decode) = (&cluster.router, cluster.worker("decode", &[]).await);
    let ask = Ask::new(prompt(1, 200));
    let expected = router.generate(&ask).await;
    router.post("/v1/cluster/rollout", &json!({"step": "hold"})).await.ok();

    let swap_two_tokens = |tokenizer: &mut serde_json::Value| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    };
    let variants = [
        Model::tiny_sibling(),
        Model::tiny().in_f16(),
        Model::tiny().edited("config.json", |config| config["rope_theta"] = json!(500_000.0)),
        Model::tiny().edited("tokenizer.json", swap_two_tokens),
    ];
    for (index, model) in variants.iter().enumerate() {
        let stranger = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, model, "prefill", &[]);
        stranger.until("to be held", async || router.view(&stranger).await["state"] == "standby").await;
        assert_ne!(router.view(&stranger).await["weight_version"], expected.version);
        router.generate(&ask.clone().salted(&index.to_string())).await.assert_same(&expected);
        assert_eq!(stranger.probes.status("/health").await, Some(200));
    }
    assert_eq!(router.figure(&decode, "/transfer/bytes_received").await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_new_chat_template_takes_effect_as_the_workers_are_replaced() {
    let templated = |text: &str| {
        let model = Model::tiny_sibling();
        std::fs::write(model.folder.join("chat_template.jinja"), text).unwrap();
        model
    };
    let cluster = Cluster::start(&templated("a"), &[]).await;
    let (router, old) = (&cluster.router, cluster.worker("both", &[]).await);
    let chat = json!({"messages": [{"role": "user", "content": ""}]});
    let length = async || router.post("/tokenize", &chat).await.ok()["count"].clone();
    assert_eq!(length().await, 1);
    let edited = templated("a!b");
    let new = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &edited, "both", &[]);
    router.sees(&new).await;
    old.stop().await;
    assert_eq!(length().await, 3);
    cluster.finish().await;
}

#[tokio::test]
async fn a_worker_with_another_cluster_secret_gets_no_work() {
    let cluster = Cluster::start(&Model::tiny(), &["--cluster-secret", "ours", "--disaggregate", "always"]).await;
    let router = &cluster.router;
    let flags = ["--cluster-secret", "theirs"];
    let stranger = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "both", &flags);
    let complaint = async || router.get("/v1/cluster").await.ok()["unreachable"][0]["error"].to_string();
    until("the router to give the reason", async || complaint().await.contains("secret")).await;
    assert!(router.view(&stranger).await.is_null());

    let (_prefill, decode) = cluster.pair(&["--cluster-secret", "ours"]).await;
    router.generate(&Ask::new(prompt(1, 200))).await;
    assert!(router.figure(&decode, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}
