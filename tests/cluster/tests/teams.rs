//! Named keys across routers and reloads. `tests/clients/test_teams.py` has their limits on each route.

use std::fs;
use std::os::unix::fs::symlink;

use baton_tests::{Client, Cluster, Etcd, Events, Host, Model, Program, Router, prompt, until};
use baton_wire::v1::AbortRequest;
use serde_json::{Value, json};
use tempfile::TempDir;

const COMPLETIONS: &str = "/v1/completions";
const ADMIN: &str = "- {name: ops, key: secret-ops, admin: true}\n";

/// Laid out as Kubernetes mounts a secret, and changed in the same way.
struct KeyFile(TempDir);

impl KeyFile {
    fn new(entries: &str) -> Self {
        let file = Self(TempDir::new().unwrap());
        symlink("..data/keys.yaml", file.0.path().join("keys.yaml")).unwrap();
        file.write(entries);
        file
    }

    fn write(&self, entries: &str) {
        let (folder, version) = (self.0.path(), TempDir::new_in(&self.0).unwrap().keep());
        fs::write(version.join("keys.yaml"), format!("\u{feff}{ADMIN}{entries}")).unwrap();
        symlink(version, folder.join("..next")).unwrap();
        fs::rename(folder.join("..next"), folder.join("..data")).unwrap();
    }

    fn flag(&self) -> String {
        format!("--keys={}", self.0.path().join("keys.yaml").display())
    }
}

/// The harness itself uses the admin key.
async fn start(file: &KeyFile, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(&Model::tiny(), &[&[file.flag().as_str()], flags].concat()).await;
    cluster.router.client = cluster.router.with_key("secret-ops");
    cluster
}

async fn another_router(cluster: &Cluster, file: &KeyFile) -> Router {
    let mut router = cluster.another_router(&[&file.flag()]).await;
    router.client = router.with_key("secret-ops");
    router
}

async fn gets(client: &Client, status: u16) {
    until("the key file to be read again", async || client.status("/v1/models").await == Some(status)).await;
}

fn short() -> Value {
    json!({"prompt": prompt(1, 40), "max_tokens": 2, "ignore_eos": true})
}

/// A stream of 1,000 tokens that has begun.
async fn open(client: &Client, id: &str) -> Events {
    let mut body = json!({"prompt": prompt(2, 20), "max_tokens": 1000, "ignore_eos": true, "request_id": id});
    body["cache_salt"] = id.into();
    client.events(COMPLETIONS, &body).await
}

async fn finish_reason(events: Events) -> Value {
    events.rest().await.pop().unwrap()["choices"][0]["finish_reason"].take()
}

async fn remaining(client: &Client, what: &str) -> u64 {
    let headers = client.get("/v1/models").await.headers;
    headers[format!("x-ratelimit-remaining-{what}")].to_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_reload_keeps_streams_and_counters_and_a_bad_file_changes_nothing() {
    let file = KeyFile::new("- {name: a, key: secret-old, max_concurrent_requests: 1}\n- {name: b, key: secret-b}");
    let cluster = start(&file, &["--worker-timeout-ms=120000"]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let [old, new, b] = ["secret-old", "secret-new", "secret-b"].map(|key| router.with_key(key));
    old.post(COMPLETIONS, &short()).await.ok();
    b.post(COMPLETIONS, &short()).await.ok();
    let streams = worker.crawl(async { tokio::join!(open(&old, "a"), open(&b, "b")) }).await;

    file.write("- {name: a, key: [secret-old, secret-new], max_concurrent_requests: 1}");
    gets(&new, 200).await;
    assert_eq!((old.status("/v1/models").await, b.status("/v1/models").await), (Some(200), Some(401)));
    let refused = new.post(COMPLETIONS, &short()).await;
    assert!(refused.status == 429 && refused.text.contains("max_concurrent_requests"), "{refused:?}");
    worker.thaw();
    assert_eq!([finish_reason(streams.0).await, finish_reason(streams.1).await], ["length", "length"]);
    new.post(COMPLETIONS, &short()).await.ok();
    let generated = async |key| router.metric(&format!("baton_key_generated_tokens_total{{key=\"{key}\"")).await;
    assert_eq!([generated("a").await, generated("b").await, generated("(removed)").await], [1004.0, 0.0, 1000.0]);

    file.write("- {name: a, key: secret-new, weight: secret-misplaced}");
    until("the file to be refused", async || router.metric("baton_keys_file_refused").await == 1.0).await;
    old.post(COMPLETIONS, &short()).await.ok();
    let (_, status) = Program::baton("status").arg(&router.url).flag("--admin-key", "secret-ops").output().await;
    assert!(status.contains("entry 2 (`a`): `weight` must be"), "{status}");
    let row = status.lines().find(|line| line.starts_with("a ")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace()), ["a", Model::NAME, "5", "1", "140", "64", "1006", "42"]);

    file.write("- {name: a, key: secret-new}");
    gets(&old, 401).await;
    assert_eq!(router.metric("baton_keys_file_refused").await, 0.0);
    let (log, metrics) = (router.process.log(), router.get("/metrics").await.text);
    assert!(log.contains("`weight` must be") && log.contains("rate_limited") && log.contains("key=\"b\""), "{log}");
    assert!([log, metrics, status].iter().all(|text| !text.contains("secret-")));
    cluster.finish().await;
}

#[tokio::test]
async fn a_bad_file_stops_the_start_and_an_empty_list_lets_nobody_in() {
    let file = KeyFile::new("- {name: a, key: 735735}");
    let etcd = Etcd::start(Host::LOOPBACK).await;
    let program = || Program::baton("router").flag("--etcd", &etcd.url);
    let (status, output) = program().args(&["--port=0", "--grpc-port=0", &file.flag()]).output().await;
    assert!(!status.success() && output.contains("(`a`): `key` is read as a number"), "{output}");
    assert!(!output.contains("735735"), "{output}");

    let (status, output) = program().args(&["--port=0", "--grpc-port=0", "--keys=secret-a"]).output().await;
    assert!(!status.success() && output.contains("a file's path") && !output.contains("secret-a"), "{output}");

    let path = file.0.path().join("none.json");
    fs::write(&path, "[]").unwrap();
    let router = Router::spawn(Host::LOOPBACK, program().env("BATON_KEYS", path));
    router.answers("/health").await;
    assert_eq!([router.status("/v1/models").await, router.status("/v1/cluster").await], [Some(401); 2]);
}

#[tokio::test]
async fn a_key_aborts_only_its_own_requests_through_any_router() {
    let file = KeyFile::new("- {name: a, key: secret-a}\n- {name: b, key: secret-b}\n- {name: c, key: secret-c}");
    let cluster = start(&file, &["--disaggregate=always", "--worker-timeout-ms=120000"]).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    let (here, there) = (&cluster.router, another_router(&cluster, &file).await);
    tokio::join!(there.sees(&prefill), there.sees(&decode));
    let [a, b] = ["secret-a", "secret-b"].map(|key| here.with_key(key));
    let abort = async |router: &Router, key, id| {
        router.with_key(key).post("/abort_requests", &json!({"request_ids": [id]})).await.ok()
    };

    let aborts = async {
        let (near, far, admins) = tokio::join!(open(&a, "near"), open(&a, "far"), open(&a, "admin's"));
        let twin = open(&there.with_key("secret-a"), "near").await;
        let bystanders = tokio::join!(open(&b, "near"), open(&b, "far"));
        abort(here, "secret-c", "near").await;
        abort(&there, "secret-c", "far").await;
        abort(here, "secret-a", "near").await;
        abort(&there, "secret-a", "far").await;
        abort(&there, "secret-ops", "admin's").await;
        assert_eq!(a.post("/abort_request", &json!({"abort_all": true})).await.status, 403);
        for stream in [near, twin, far, admins] {
            assert_eq!(finish_reason(stream).await, "abort");
        }
        bystanders
    };
    let bystanders = decode.crawl(aborts).await;
    decode.thaw();
    assert_eq!([finish_reason(bystanders.0).await, finish_reason(bystanders.1).await], ["length", "length"]);
    cluster.finish().await;
}

#[tokio::test]
async fn a_private_cache_follows_its_name_and_no_salt_reaches_it() {
    let entries = "- {name: a, key: [secret-old, secret-new], private_cache: true}\n\
                   - {name: b, key: secret-b, private_cache: true}\n- {name: c, key: secret-c}";
    let file = KeyFile::new(entries);
    let cluster = start(&file, &[]).await;
    let (worker, other) = tokio::join!(cluster.worker("both", &[]), another_router(&cluster, &file));
    other.sees(&worker).await;
    let cached = async |router: &Router, key, salt: &str| {
        let mut body = short();
        body["cache_salt"] = salt.into();
        router.with_key(key).post(COMPLETIONS, &body).await.ok()["usage"]["prompt_tokens_details"]["cached_tokens"]
            .take()
    };

    assert_eq!(cached(&cluster.router, "secret-old", "").await, 0);
    assert_eq!(cached(&other, "secret-new", "").await, 32);
    assert_eq!(cached(&other, "secret-new", "mine").await, 0);
    for (key, salt) in [("secret-b", ""), ("secret-c", ""), ("secret-c", "a"), ("secret-c", "key(a)")] {
        assert_eq!(cached(&other, key, salt).await, 0, "{key} {salt}");
    }
    assert_eq!(cached(&other, "secret-ops", "").await, 32);
    cluster.finish().await;
}

#[tokio::test]
async fn a_hang_up_gives_back_what_it_did_not_use() {
    let file = KeyFile::new("- {name: a, key: secret-a, tokens_per_minute: 1100, max_concurrent_requests: 2}");
    let cluster = start(&file, &["--worker-timeout-ms=120000"]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let a = router.with_key("secret-a");
    let stream = worker.crawl(open(&a, "left")).await;

    // A reservation does not refill, so this holds however slow the machine is.
    let generated = router.metric("baton_generated_tokens_total").await as u64;
    assert!(remaining(&a, "tokens").await <= 100 + generated + 64);
    let refused = a.post(COMPLETIONS, &json!({"prompt": prompt(3, 100), "max_tokens": 900})).await;
    assert!(refused.status == 429 && refused.text.contains("tokens_per_minute"), "{refused:?}");

    drop(stream);
    until("the hang-up to be counted", async || router.metric("baton_key_generated_tokens_total").await > 0.0).await;
    let used = 20 + router.metric("baton_key_generated_tokens_total").await as u64;
    assert!(used < 500 && remaining(&a, "tokens").await >= 1100 - used);
    worker.thaw();
    a.post(COMPLETIONS, &json!({"prompt": [5], "n": 2, "max_tokens": 1})).await.ok();
    cluster.finish().await;
}

#[tokio::test]
async fn a_key_neither_sees_nor_wakes_another_keys_model_that_has_no_worker() {
    let file = KeyFile::new(
        "- {name: a, key: secret-a, models: [mine], max_concurrent_requests: 1}\n- {name: b, key: secret-b}",
    );
    let cluster = start(&file, &["--wait-for-workers", "--known-models=mine,theirs"]).await;
    let (router, a) = (&cluster.router, cluster.router.with_key("secret-a"));
    let listed = a.get("/v1/models").await;
    assert!(listed.text.contains("mine") && !listed.text.contains("theirs"), "{listed:?}");
    assert_eq!(a.get("/v1/models/theirs").await.status, 404);
    assert_eq!(a.post(COMPLETIONS, &json!({"model": "theirs", "prompt": [5]})).await.status, 404);

    let body = json!({"prompt": [5], "request_id": "held"});
    let abort = async |key: &str| {
        let mut call = tonic::Request::new(AbortRequest { request_ids: vec!["held".into()], all: false });
        call.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
        router.grpc.clone().abort(call).await.map(|reply| reply.into_inner().aborted).map_err(|status| status.code())
    };
    let (held, ()) = tokio::join!(a.post(COMPLETIONS, &body), async {
        until("it to be held", async || router.metric("baton_requests_held{model=\"mine\"").await == 1.0).await;
        // To this key the request does not exist here, and with no worker the router cannot ask any other.
        assert_eq!(abort("secret-b").await, Err(tonic::Code::Unavailable));
        assert_eq!(a.post(COMPLETIONS, &body).await.status, 429);
        let refusals = r#"baton_key_requests_total{key="a",model="mine",outcome="rate_limited"}"#;
        assert_eq!(router.metric(refusals).await, 1.0);
        assert_eq!(abort("secret-a").await, Ok(1));
    });
    assert!(held.text.contains("aborted"), "{held:?}");
    cluster.finish().await;
}
