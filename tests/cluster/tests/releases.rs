//! Versions of one model side by side, behind two routers.

use std::cell::Cell;
use std::fs;

use baton_tests::{Answer, Ask, Client, Cluster, Host, Model, Program, Reply, Router, Worker, prompt, until};
use baton_wire::v1::admin_client::AdminClient;
use baton_wire::v1::{ChangeRolloutRequest, GetModelInfoRequest, GetRolloutsRequest, change_rollout_request::Step};
use futures::future::join_all;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tonic::Code;

use crate::workload::Workload;

const ROLLOUT: &str = "/v1/cluster/rollout";
const CHAT: &str = "/v1/chat/completions";
const CONVERSATIONS: usize = 40;

/// The template of version `n` gives `n` tokens, and by default so do its answers.
fn numbered(model: Model, n: usize) -> Model {
    fs::write(model.folder.join("chat_template.jinja"), &"a!b"[..n]).unwrap();
    fs::write(model.folder.join("generation_config.json"), json!({"max_new_tokens": n}).to_string()).unwrap();
    model
}

fn spawn(cluster: &Cluster, model: &Model, role: &str, flags: &[&str]) -> Worker {
    Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, model, role, flags)
}

async fn shows(router: &Router, worker: &Worker, state: &str) {
    worker.until(&format!("to be {state}"), async || router.view(worker).await["state"] == state).await;
}

fn chat(conversation: usize) -> Value {
    json!({"messages": [{"role": "user", "content": conversation.to_string()}], "ignore_eos": true})
}

/// Gives the version that a reply names, after checking that its template and its defaults were used.
fn version_of(reply: &Reply) -> String {
    let body = reply.ok();
    let (version, usage) = (body["system_fingerprint"].as_str().unwrap(), &body["usage"]);
    assert_eq!(reply.headers["x-baton-version"], version);
    assert_eq!(["prompt_tokens", "completion_tokens"].map(|count| format!("v{}", usage[count])), [version; 2]);
    version.to_owned()
}

async fn post_with(client: &Client, path: &str, header: &str, value: &str, body: &Value) -> Reply {
    Reply::read(client.request(Method::POST, path).header(header, value).json(body).send().await.unwrap()).await
}

async fn chat_with(router: &Router, header: &str, value: &str, conversation: usize) -> Reply {
    post_with(router, CHAT, header, value, &chat(conversation)).await
}

/// `v1` must be stable, and `v2` held on the worker `held_worker`.
async fn conversions_follow_the_headers(router: &Router, held_worker: &str) {
    for (header, value, version) in
        [("x-baton-session", "one", 1), ("x-baton-version", "v2", 2), ("x-baton-worker", held_worker, 2)]
    {
        assert_eq!(post_with(router, "/tokenize", header, value, &chat(0)).await.ok()["count"], version);
        let counted = post_with(router, "/v1/messages/count_tokens", header, value, &chat(0)).await;
        assert_eq!(counted.ok()["input_tokens"], version);
        let info = router.request(Method::GET, "/model_info").header(header, value).send().await.unwrap();
        assert_eq!(Reply::read(info).await.ok()["weight_version"], format!("v{version}"));
        let mut call = tonic::Request::new(GetModelInfoRequest::default());
        call.metadata_mut().insert(header, value.parse().unwrap());
        let info = router.grpc.clone().get_model_info(call).await.unwrap().into_inner();
        assert_eq!(info.weight_version, format!("v{version}"));
    }
    for (header, status) in [("x-baton-version", 503), ("x-baton-worker", 400)] {
        assert_eq!(post_with(router, "/detokenize", header, "v3", &json!({"tokens": [30]})).await.status, status);
    }
}

/// Checks that the routers give each conversation the same version, and lists those that got `v2`.
async fn on_v2(routers: [&Router; 2]) -> Vec<usize> {
    let rollout = async |router: &Router| router.get(ROLLOUT).await.ok();
    until("the routers to agree", async || rollout(routers[0]).await == rollout(routers[1]).await).await;
    let mut conversations = Vec::new();
    for conversation in 0..CONVERSATIONS {
        let version = version_of(&routers[0].post(CHAT, &chat(conversation)).await);
        assert_eq!(version_of(&routers[1].post(CHAT, &chat(conversation)).await), version);
        conversations.extend((version == "v2").then_some(conversation));
    }
    conversations
}

/// Runs a command, and gives its output with single spaces.
async fn baton(command: Program, succeeds: bool) -> String {
    let (status, output) = command.output().await;
    assert_eq!(status.success(), succeeds, "{output}");
    output.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn a_canary_is_tried_promoted_and_rolled_back_on_every_router() {
    let cluster = Cluster::start(&numbered(Model::tiny(), 1), &[]).await;
    let (router, mut other) = (&cluster.router, cluster.another_router(&["--admin-key", "secret"]).await);
    assert_eq!(other.post(ROLLOUT, &json!({"step": "reset"})).await.status, 403);
    other.client = other.with_key("secret");
    let routers = [router, &other];
    let rollout = |words: &[&str]| Program::baton("rollout").args(words).flag("--url", &router.url);

    let old = cluster.worker("both", &["--weight-version", "v1"]).await;
    baton(rollout(&["hold"]), true).await;
    let second = numbered(Model::tiny_sibling(), 2);
    let new = spawn(&cluster, &second, "both", &["--weight-version", "v2"]);
    shows(router, &new, "standby").await;
    assert!(on_v2(routers).await.is_empty());
    assert_eq!(version_of(&chat_with(router, "x-baton-version", "v2", 0).await), "v2");
    assert_eq!(version_of(&chat_with(router, "x-baton-worker", &router.id_of(&new).await, 0).await), "v2");
    assert_eq!(chat_with(router, "x-baton-version", "v3", 0).await.status, 503);
    conversions_follow_the_headers(router, &router.id_of(&new).await).await;
    let status = baton(Program::baton("status").arg(&router.url), true).await;
    assert!(status.contains("its version is held") && status.contains("stable 100% 1"), "{status}");
    let held = router.get(ROLLOUT).await.ok()["rollouts"][0].clone();
    let version = held["versions"].as_array().unwrap().iter().find(|version| version["name"] == "v2").unwrap();
    let (_, doctor) = Program::baton("doctor").flag("--etcd", &cluster.etcd.url).output().await;
    assert!(doctor.contains(&format!("{} (held)", version["id"].as_str().unwrap())), "{doctor}");

    assert!(baton(rollout(&["canary", "--percent", "25"]), true).await.contains("canary 25% 1"));
    let quarter = on_v2(routers).await;
    assert!((4..=17).contains(&quarter.len()), "{quarter:?}");
    let session = async |conversation| version_of(&chat_with(router, "x-baton-session", "one", conversation).await);
    let elsewhere = (0..).find(|conversation| !quarter.contains(conversation)).unwrap();
    assert_eq!(session(quarter[0]).await, session(elsewhere).await);
    let served = router.metric(r#"baton_version_requests_total{model="test-model",version="v2",outcome="done"}"#).await;
    assert!(served >= quarter.len() as f64 + 2.0);
    assert_eq!(router.metric(r#"baton_version_share{model="test-model",version="v2""#).await, 0.25);

    // Each of these is refused, and changes nothing.
    for (body, cause) in [
        (json!({"step": "promote", "if_revision": held["revision"]}), "is at revision"),
        (json!({"step": "promote", "verison": "v1"}), "verison"),
        (json!({"step": "canary", "percent": 101}), "from 0 to 100"),
        (json!({"step": "promote", "percent": 5}), "only a canary"),
    ] {
        let reply = router.post(ROLLOUT, &body).await;
        assert!(reply.status == 400 && reply.text.contains(cause), "{reply:?}");
    }
    assert!(baton(rollout(&["promote", "v9"]), false).await.contains("no version `v9`"));

    // The restarted router can meet only the canary at first.
    old.freeze();
    other.process.respawn();
    other.answers("/health").await;
    old.thaw();
    other.answers("/ready").await;
    assert_eq!(version_of(&other.post(CHAT, &chat(elsewhere)).await), "v1");
    assert_eq!(on_v2(routers).await, quarter);

    let mut admin = AdminClient::connect(format!("http://{}", router.grpc_address)).await.unwrap();
    let step = ChangeRolloutRequest { step: Step::Canary.into(), percent: Some(60.0), ..Default::default() };
    let changed = admin.change_rollout(step).await.unwrap().into_inner();
    assert_eq!(admin.get_rollouts(GetRolloutsRequest::default()).await.unwrap().into_inner().rollouts, [changed]);
    let more = on_v2(routers).await;
    assert!(more.len() > quarter.len() && quarter.iter().all(|conversation| more.contains(conversation)), "{more:?}");

    other.post(ROLLOUT, &json!({"step": "promote"})).await.ok();
    assert_eq!(on_v2(routers).await.len(), CONVERSATIONS);
    assert_eq!(router.get("/model_info").await.ok()["weight_version"], "v2");
    assert!(baton(rollout(&["rollback"]), true).await.contains("rolled_back 0% 1"));
    assert!(on_v2(routers).await.is_empty());

    // Routers give etcd back what it has lost.
    let revision = async || router.get(ROLLOUT).await.ok()["rollouts"][0]["revision"].clone();
    let before = revision().await;
    cluster.etcd.restart_empty().await;
    until("the record to be restored", async || revision().await != before).await;
    assert_eq!(version_of(&other.post(CHAT, &chat(quarter[0])).await), "v1");

    old.stop().await;
    let refused = router.post(CHAT, &chat(0)).await;
    assert!(refused.status == 503 && refused.text.contains("was rolled back"), "{refused:?}");
    baton(rollout(&["reset"]), true).await;
    assert_eq!(version_of(&router.post(CHAT, &chat(0)).await), "v2");
    every_dialect_names(router, "v2").await;
    cluster.finish().await;
}

async fn every_dialect_names(router: &Router, version: &str) {
    let spans = |end: usize| json!([{"version": version, "start": 0, "end": end}]);
    let sampling = json!({"max_new_tokens": 2, "ignore_eos": true});
    let reply = router.post("/generate", &json!({"input_ids": [30, 31, 32], "sampling_params": sampling})).await.ok();
    let meta = &reply["meta_info"];
    assert_eq!(meta["weight_version"], version);
    assert_eq!([&meta["weight_versions"], &meta["prefill_weight_versions"]], [&spans(2), &spans(3)]);
    let body = json!({"token_ids": [30], "sampling_params": {"max_tokens": 2, "ignore_eos": true}});
    assert_eq!(router.post("/inference/v1/generate", &body).await.ok()["choices"][0]["weight_versions"], spans(2));
    let misplaced =
        router.post("/inference/v1/generate", &json!({"token_ids": [30], "return_routed_experts": true})).await;
    assert!(misplaced.status == 400 && misplaced.text.contains("belongs in"), "{misplaced:?}");

    let body = json!({"prompt": "a", "max_tokens": 2, "ignore_eos": true, "return_weight_versions": true});
    let events = router.events("/v1/completions", &body).await.rest().await;
    assert!(events.iter().all(|event| event["system_fingerprint"] == version));
    let of_events: Vec<_> = events.iter().map(|event| event["choices"][0]["weight_versions"].clone()).collect();
    assert_eq!(of_events, [Value::Null, spans(2)]);
    let messages = json!({"model": Model::NAME, "messages": chat(0)["messages"], "max_tokens": 2});
    for (path, mut body) in [("/v1/messages", messages), ("/v1/responses", json!({"input": "a"}))] {
        assert_eq!(router.post(path, &body).await.ok()["system_fingerprint"], version);
        body["return_weight_versions"] = true.into();
        let refused = router.post(path, &body).await;
        assert!(refused.status == 400 && refused.text.contains("return_weight_versions"), "{refused:?}");
    }
    assert_eq!(router.post("/v1/embeddings", &json!({"input": "a"})).await.headers["x-baton-version"], version);

    let info = router.grpc.clone().get_model_info(GetModelInfoRequest::default()).await.unwrap().into_inner();
    assert_eq!(info.weight_version, version);
    assert_eq!(router.get("/v1/cluster/requests").await.ok()["requests"][0]["weight_version"], version);
    assert!(router.process.log().lines().any(|line| line.contains("request ended") && line.contains(version)));
}

#[tokio::test]
async fn a_rolling_update_fails_no_request_and_streams_end_on_the_weights_that_began_them() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (router, other) = (&cluster.router, cluster.another_router(&["--disaggregate", "always"]).await);
    let (old_prefill, old_decode) = cluster.pair(&["--worker-drain-seconds", "600"]).await;
    other.sees(&old_decode).await;
    let asks: Vec<Ask> = (0..4).map(|seed| Ask::new(prompt(seed, 40)).tokens(8)).collect();
    let before = router.generate_all(&asks).await;
    let running = old_decode.crawl(workload.begin(router)).await;

    let (sibling, replaced) = (Model::tiny_sibling(), Cell::new(false));
    let replace = async {
        let new = ["prefill", "decode"].map(|role| spawn(&cluster, &sibling, role, &[]));
        join_all(new.iter().flat_map(|worker| [router.sees(worker), other.sees(worker)])).await;
        old_prefill.stop().await;
        old_decode.signal(Signal::TERM);
        shows(router, &old_decode, "draining").await;
        replaced.set(true);
        new
    };
    let load = async {
        let mut rounds = Vec::new();
        while !replaced.get() {
            rounds.extend(join_all([router, &other].map(|router| router.generate_all(&asks))).await);
        }
        rounds
    };
    let (mut rounds, _new) = tokio::join!(load, async {
        let new = old_decode.crawl(replace).await;
        assert!(router.metric("baton_requests_open").await > 0.0, "the streams ended before the update did");
        old_decode.thaw();
        new
    });
    running.finish().await;
    assert!(old_decode.wait().await.success());

    let after = other.generate_all(&asks).await;
    assert!(after[0].version != before[0].version && after[0].difference(&before[0]).is_some());
    rounds.push(router.generate_all(&asks).await);
    for (index, answer) in rounds.iter().flat_map(|round| round.iter().enumerate()) {
        let expected: Option<&Answer> =
            [&before[index], &after[index]].into_iter().find(|it| it.version == answer.version);
        answer.assert_same(expected.unwrap());
    }
    cluster.finish().await;
}

#[tokio::test]
async fn when_a_version_is_gone_its_streams_say_so_and_its_queue_is_prepared_anew() {
    let lenient = "--worker-timeout-ms=60000";
    let cluster = Cluster::start(&numbered(Model::tiny(), 1), &[lenient]).await;
    let (router, second) = (&cluster.router, numbered(Model::tiny_sibling(), 2));
    let old = cluster.worker("both", &["--weight-version", "früh", "--max-running", "1"]).await;
    router.post(ROLLOUT, &json!({"step": "hold"})).await.ok();
    let new = spawn(&cluster, &second, "both", &["--weight-version", "v2"]);
    shows(router, &new, "standby").await;
    assert_eq!(router.post(CHAT, &chat(0)).await.headers["x-baton-version"].as_bytes(), "früh".as_bytes());

    // A key with one request a minute would be refused if the second preparation counted too.
    let keys = NamedTempFile::new().unwrap();
    let entries = "- {name: ops, key: secret-ops, admin: true}\n- {name: a, key: secret-team, requests_per_minute: 1}";
    fs::write(&keys, entries).unwrap();
    let mut other = cluster.another_router(&[lenient, "--keys", keys.path().to_str().unwrap()]).await;
    other.client = other.with_key("secret-ops");
    other.sees(&old).await;
    shows(&other, &new, "standby").await;
    let team = other.with_key("secret-team");
    assert_eq!(post_with(&team, "/tokenize", "x-baton-version", "v2", &chat(0)).await.status, 403);

    let begin = async {
        let mut stream = router.open(&Ask::new(prompt(1, 20)).tokens(2000)).await;
        stream.read(2).await;
        stream
    };
    let (stream, body) = (old.crawl(begin).await, chat(0));
    let open = async |router: &Router| router.metric("baton_requests_open").await;
    let (queued, limited, ()) = tokio::join!(router.post(CHAT, &body), team.post(CHAT, &body), async {
        // The worker stays frozen, or the other key's fair share would get it the stream's slot.
        until("two more requests", async || open(router).await + open(&other).await == 3.0).await;
        old.kill();
    });
    assert_eq!([version_of(&queued), version_of(&limited)], ["v2"; 2]);
    let error = stream.try_finish().await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert!(error.message().contains("the weights that began this answer (früh) are no longer served"), "{error}");
    assert_eq!(router.metric(r#"baton_requests_total{model="test-model",outcome="unavailable"}"#).await, 1.0);
    cluster.finish().await;
}
