//! A request's time is accounted for, and a worker's work shows while it is done.

use baton_tests::{Ask, Cluster, Model, Reply, prompt, until};
use reqwest::Method;
use serde_json::{Value, json};

fn assert_adds_up(timings: &Value) {
    let millis = |name: &str| timings[format!("{name}_ms")].as_f64().unwrap_or_else(|| panic!("no {name}: {timings}"));
    let sum: f64 = ["queue", "prefill", "transfer", "other"].map(millis).iter().sum();
    assert!(millis("prefill") > 0.0 && (sum - millis("first_token")).abs() < 1e-6, "{timings}");
}

#[tokio::test]
async fn phases_add_up_in_the_reply_the_log_and_the_recent_requests() {
    let cluster = Cluster::start(&Model::tiny(), &["--disaggregate", "always", "--log-format", "json"]).await;
    let (router, (prefill, _decode)) = (&cluster.router, cluster.pair(&[]).await);
    let request = router.request(Method::POST, "/v1/completions").header("x-baton-queue-timeout-ms", 0);
    let request = request.header("x-request-id", "hurried").json(&json!({"prompt": prompt(1, 200), "max_tokens": 2}));
    let reply = Reply::read(request.send().await.unwrap()).await.ok();
    let recent = &router.get("/v1/cluster/requests").await.ok()["requests"][0];
    let find_line = || router.process.log().lines().find(|line| line.contains("request ended")).map(String::from);
    until("the log line", async || find_line().is_some()).await;
    let line: Value = serde_json::from_str(&find_line().unwrap()).unwrap();
    for timings in [&reply["timings"], recent, &line] {
        assert_adds_up(timings);
        assert_eq!(timings["first_token_ms"], recent["first_token_ms"]);
    }
    assert_eq!((&line["model"], &line["prefill_worker"]), (&json!(Model::NAME), &json!(router.id_of(&prefill).await)));

    let batch = json!({"prompt": [prompt(2, 300), prompt(3, 20), prompt(4, 100)], "max_tokens": 2});
    assert_adds_up(&router.post("/v1/completions", &batch).await.ok()["timings"]);
    cluster.finish().await;
}

#[tokio::test]
async fn a_long_step_shows_as_running_and_is_queue_for_the_next_prompt() {
    let cluster = Cluster::start(&Model::tiny(), &["--worker-timeout-ms", "60000"]).await;
    let (router, worker) = (&cluster.router, cluster.worker("prefill", &["--max-prefill-tokens", "8192"]).await);
    let (long, short) = (Ask::new(prompt(1, 8000)).tokens(1), Ask::new(prompt(2, 4)).tokens(1));
    let meanwhile = async {
        let is_running = async || router.metric("baton_requests_running").await == 1.0;
        worker.crawl(until("the prompt to show as running", is_running)).await;
        assert_eq!(router.metric("vllm:num_requests_running").await, 1.0);
        let thaw = async {
            until("both prompts to be sent", async || router.metric("baton_requests_open").await == 2.0).await;
            worker.thaw();
        };
        tokio::join!(router.generate(&short), thaw).0.timings
    };
    let (_, timings) = tokio::join!(router.generate(&long), meanwhile);
    assert!(timings.queue_ms > timings.prefill_ms, "{timings:?}");
    cluster.finish().await;
}
