//! One key's backlog beside another key's requests. `benchmarks/fairness.py` measures the times.

use std::cell::Cell;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_tests::{Client, Cluster, Model, Reply, Router, Worker, prompt, until};
use futures::StreamExt;
use futures::future::{join_all, maybe_done};
use futures::stream::FuturesUnordered;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

const KEYS: &str = "
- {name: ops, key: secret-ops, admin: true}
- {name: heavy, key: secret-heavy, weight: 3}
- {name: light, key: secret-light}
";

/// A cluster whose workers may stand still for long, and its flags for another router.
async fn start(flags: &[&str]) -> (Cluster, Vec<String>, NamedTempFile) {
    start_with(&Model::tiny(), flags).await
}

async fn start_with(model: &Model, flags: &[&str]) -> (Cluster, Vec<String>, NamedTempFile) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(KEYS.as_bytes()).unwrap();
    let common = vec![format!("--keys={}", file.path().display()), "--worker-timeout-ms=60000".into()];
    let all: Vec<&str> = common.iter().map(String::as_str).chain(flags.iter().copied()).collect();
    let mut cluster = Cluster::start(model, &all).await;
    cluster.router.client = cluster.router.with_key("secret-ops");
    (cluster, common, file)
}

/// The worker that decodes, and a prefill worker if the cluster is split.
async fn workers(cluster: &Cluster, split: bool, flags: &[&str]) -> (Worker, Option<Worker>) {
    if !split {
        return (cluster.worker("both", flags).await, None);
    }
    let (prefill, decode) = cluster.pair(flags).await;
    (decode, Some(prefill))
}

async fn complete(client: &Client, key: &str, seed: u64, length: usize, max_tokens: u32) -> Reply {
    let body = json!({"prompt": prompt(seed, length), "max_tokens": max_tokens, "ignore_eos": true, "seed": seed, "logprobs": 0});
    client.with_key(&format!("secret-{key}")).post("/v1/completions", &body).await
}

async fn has(router: &Router, worker: &Worker, running: u32, waiting: u32) {
    let is_so = |view: Value| view["running"] == running && view["waiting"] == waiting;
    until("the worker to fill up", async || is_so(router.view(worker).await)).await;
}

#[tokio::test]
async fn a_request_gets_past_the_streams_and_the_full_queue_of_another_key_through_any_router() {
    for split in [false, true] {
        let (cluster, flags, _file) = start(&["--disaggregate=always"]).await;
        let (worker, _prefill) = workers(&cluster, split, &["--max-running=2", "--max-waiting=40"]).await;
        let mut other = cluster.another_router(&[&flags[0], &flags[1], "--disaggregate=always"]).await;
        other.client = other.with_key("secret-ops");
        other.sees(&worker).await;

        let (served, refused) = (Cell::new(0), Cell::new(0));
        let backlog = join_all((0..100).map(async |seed| {
            let reply = complete(&cluster.router, "heavy", seed, 20, 8000).await;
            assert!(matches!(reply.status, 200 | 429), "{reply:?}");
            if reply.status == 200 { &served } else { &refused }.update(|count| count + 1);
        }));
        let quiet = async {
            until("the queue to overflow", async || refused.get() >= 58).await;
            until("streams in both slots", async || other.view(&worker).await["running"] == 2).await;
            for router in [&cluster.router, &other] {
                complete(router, "light", 1000, 20, 4).await.ok();
            }
        };
        tokio::select! {
            _ = backlog => panic!("the whole backlog was served first"),
            () = worker.crawl(quiet) => assert_eq!(served.get(), 0),
        }
        worker.thaw();
        cluster.finish().await;
    }
}

#[tokio::test]
async fn two_backlogs_are_served_by_weight() {
    for split in [false, true] {
        let (cluster, _, _file) = start(&["--disaggregate=always"]).await;
        let (worker, _prefill) = workers(&cluster, split, &["--max-running=4"]).await;
        let router = &cluster.router;
        worker.freeze();
        let ask = async |seed| {
            let key = if seed < 60 { "light" } else { "heavy" };
            complete(router, key, seed, 30, 10).await.ok();
            key
        };
        let mut replies: FuturesUnordered<_> = (0..120).map(ask).collect();
        tokio::select! {
            _ = replies.next() => panic!("a frozen worker answered"),
            () = until("all to be sent", async || router.metric("baton_requests_open").await == 120.0) => {}
        }
        let first: Vec<&str> = worker.crawl(replies.by_ref().take(60).collect()).await;
        let heavy = first.iter().filter(|&&key| key == "heavy").count();
        assert!((41..=49).contains(&heavy), "{first:?}");
        drop(replies);
        worker.thaw();
        cluster.finish().await;
    }
}

#[tokio::test]
async fn streams_that_hold_every_page_give_way_and_keep_their_answers() {
    for split in [false, true] {
        let (cluster, _, _file) = start(&["--disaggregate=always"]).await;
        let (worker, _prefill) = workers(&cluster, split, &["--kv-tokens=2048"]).await;
        let router = &cluster.router;
        let long = async |seed| complete(router, "light", seed, 520, 500).await.ok()["choices"].take();

        let mut backlog = Box::pin(maybe_done(join_all((0..4).map(long))));
        let quiet = async {
            has(router, &worker, 3, 1).await;
            complete(router, "heavy", 9, 1000, 2).await.ok();
            router.figure(&worker, "/running").await + router.figure(&worker, "/waiting").await
        };
        worker.freeze();
        tokio::select! {
            () = &mut backlog => panic!("the whole backlog was served first"),
            left = worker.crawl(quiet) => assert_eq!(left, 4),
        }
        worker.thaw();
        (&mut backlog).await;
        for (seed, answer) in (0..).zip(backlog.as_mut().take_output().unwrap()) {
            assert_eq!(answer, long(seed).await);
        }
        drop(backlog);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn an_image_gets_past_the_images_of_another_key() {
    let (cluster, _, _file) = start_with(&crate::images::model(), &[]).await;
    let (worker, router) = (cluster.worker("both", &[]).await, &cluster.router);
    let ask = async |key: &str, pattern| {
        let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(crate::images::png(200, pattern)));
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
        router.with_key(key).post("/v1/chat/completions", &body).await.ok();
    };
    let served = Cell::new(0);
    let backlog = join_all((1..=60).map(async |pattern| {
        ask("secret-heavy", pattern).await;
        served.update(|count| count + 1);
    }));
    let quiet = async {
        until("the backlog", async || router.figure(&worker, "/running").await + served.get() >= 60).await;
        let before = served.get();
        ask("secret-light", 0).await;
        assert!(before < 20 && served.get() < before + 20, "{before} were served before it, and {served:?} by its end");
    };
    worker.freeze();
    tokio::select! {
        _ = backlog => panic!("the whole backlog was served first"),
        () = worker.crawl(quiet) => {}
    }
    worker.thaw();
    cluster.finish().await;
}
