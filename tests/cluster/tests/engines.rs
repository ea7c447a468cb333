//! A router in front of stand-ins for vLLM and SGLang. `tests/engines/check` does the same with the real ones.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::RawQuery;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_engine_stand_in::{StandIn, answer};
use baton_tests::{Ask, Client, Etcd, Host, Model, Program, Router, prompt, until};
use baton_wire::v1::FinishReason;
use futures::StreamExt;
use futures::channel::mpsc;
use serde_json::{Value, json};

/// No worker of Baton's could run this model.
fn model() -> Model {
    Model::tiny().edited("config.json", |config| config["model_type"] = "invented_tomorrow".into())
}

fn program(model: &Model, flags: &[&str]) -> Program {
    // A loaded machine must not make an engine look frozen.
    let lenient = if flags.contains(&"--worker-timeout-ms") { &[][..] } else { &["--worker-timeout-ms", "60000"] };
    Program::baton("router").flag("--tokenizer", model.path()).args(lenient).args(flags)
}

async fn router(model: &Model, engines: &[(&str, &StandIn)], flags: &[&str]) -> Router {
    let list = Vec::from_iter(engines.iter().map(|(role, engine)| format!("{role}={}", engine.url)));
    let router = Router::spawn(Host::LOOPBACK, program(model, flags).flag("--engines", list.join(",")));
    router.answers("/ready").await;
    until("the engines to join", async || router.workers().await.len() == engines.len()).await;
    router
}

async fn view(router: &Router, engine: &StandIn) -> Value {
    router.workers().await.into_iter().find(|worker| worker["address"] == engine.url).unwrap_or_default()
}

async fn idle(engines: &[&StandIn]) {
    until("the engines to be idle", async || engines.iter().all(|engine| engine.totals().running == 0)).await;
}

fn letters(ids: &[u32]) -> String {
    ids.iter().map(|&id| char::from(id as u8)).collect()
}

async fn handoffs_move_kv_and_a_failed_leg_ends_the_other(kind: &str) {
    let prefill = StandIn::with(&format!("--kind {kind} --role prefill")).await;
    let decode = StandIn::with(&format!("--kind {kind} --role decode")).await;
    let model = model();
    let router = router(&model, &[("prefill", &prefill), ("decode", &decode)], &["--disaggregate", "always"]).await;

    // Each choice has a handoff of its own, and the prompt's scores come from the prefill server.
    let tokens = prompt(1, 100);
    let got = router.generate(&Ask::new(tokens.clone()).choices(3).scoring_prompt()).await;
    assert_eq!((got.choices.len(), got.usage.completion_tokens, got.usage.cached_tokens), (3, 48, 0));
    for choice in &got.choices {
        assert_eq!(choice.ids, answer(&tokens, 16));
        let (own, next) = (choice.ids[5], choice.ids[5] + 1);
        let scores = &choice.logprobs[5];
        assert_eq!((scores.logprob, scores.rank), (own as f32 / -128.0, 1));
        assert_eq!(Vec::from_iter(scores.top.iter().map(|top| top.token_id)), [own, next]);
    }
    let scores = Vec::from_iter(got.prompt.unwrap().logprobs.iter().map(|scores| scores.logprob));
    assert_eq!(scores, Vec::from_iter(tokens[1..].iter().map(|&id| id as f32 / -128.0)));
    assert_eq!((decode.totals().computed_tokens, decode.totals().imported_tokens), (0, 300));
    // vLLM refuses a prefill leg that keeps `min_tokens`.
    let least = Ask::new(tokens.clone()).sampling(|sampling| sampling.min_tokens = 3);
    assert_eq!(router.generate(&least.output(|output| output.logprobs = None)).await.usage.cached_tokens, 96);

    // These are never split for Baton's own workers, and SGLang's servers take them only as a pair.
    assert_eq!(router.generate(&Ask::new(vec![50]).tokens(1)).await.choices[0].ids, answer(&[50], 1));
    let scored = router.generate(&Ask::new(tokens.clone()).tokens(0).scoring_prompt()).await;
    assert_eq!((scored.token_count(), scored.prompt.unwrap().logprobs.len()), (0, 99));

    // The engine reports the failure inside a stream whose status is 200.
    decode.change(|faults| faults.failing_imports = 1);
    assert_eq!(router.generate(&Ask::new(tokens.clone())).await.choices[0].ids, answer(&tokens, 16));
    prefill.change(|faults| faults.failing_exports = 1);
    assert_eq!(router.generate(&Ask::new(tokens.clone())).await.choices[0].ids, answer(&tokens, 16));
    assert_eq!(router.metric(r#"baton_failovers_total{model="test-model",cause="handoff_failed"}"#).await, 2.0);
    assert_eq!(prefill.totals().spent_tickets, 0);
    idle(&[&prefill, &decode]).await;

    // A client that hangs up ends both legs.
    prefill.change(|faults| faults.holds_exports = true);
    let (ask, legs) = (Ask::new(prompt(2, 100)), if kind == "sglang" { 2 } else { 1 });
    let aborted = || prefill.totals().aborted + decode.totals().aborted;
    let before = aborted();
    tokio::select! {
        _ = router.generate(&ask) => panic!("the export is held"),
        () = until("the legs", async || prefill.totals().running + decode.totals().running == legs) => {}
    }
    idle(&[&prefill, &decode]).await;
    assert_eq!(aborted() - before, if kind == "sglang" { 2 } else { 0 });
    prefill.change(|faults| faults.holds_exports = false);

    // Handoffs that keep failing end in a whole job where that is possible, and in an error where it is not.
    decode.change(|faults| faults.failing_imports = 100);
    match router.try_generate(&Ask::new(tokens.clone())).await {
        Ok(got) => assert_eq!((kind, &got.choices[0].ids), ("vllm", &answer(&tokens, 16))),
        Err(status) => assert!(kind == "sglang" && status.message().contains("failed in 5 attempts"), "{status}"),
    }
    idle(&[&prefill, &decode]).await;
}

#[tokio::test]
async fn vllm_hands_off_by_ticket() {
    handoffs_move_kv_and_a_failed_leg_ends_the_other("vllm").await;
}

#[tokio::test]
async fn sglang_hands_off_by_room() {
    handoffs_move_kv_and_a_failed_leg_ends_the_other("sglang").await;
}

#[tokio::test]
async fn an_export_that_fails_between_two_choices_leaves_neither_waiting() {
    let check = async |kind: &str| {
        let prefill = StandIn::with(&format!("--kind {kind} --role prefill")).await;
        let decode = StandIn::with(&format!("--kind {kind} --role decode")).await;
        let (model, tokens) = (model(), prompt(1, 100));
        let engines = [("prefill", &prefill), ("decode", &decode)];
        let router = router(&model, &engines, &["--disaggregate", "always"]).await;
        prefill.change(|faults| (faults.holds_exports, faults.unheld_exports) = (true, 1));
        let ask = Ask::new(tokens.clone()).choices(2);
        let (got, ()) = tokio::join!(router.generate(&ask), async {
            let count = r#"baton_generated_tokens_total{model="test-model"}"#;
            until("one choice to reach the router", async || router.metric(count).await == 16.0).await;
            prefill.change(|faults| (faults.holds_exports, faults.failing_exports) = (false, 1));
        });
        assert_eq!(got.usage.completion_tokens, 32);
        assert!(got.choices.iter().all(|choice| choice.ids == answer(&tokens, 16)));
        assert_eq!(router.metric(r#"baton_failovers_total{model="test-model",cause="handoff_failed"}"#).await, 1.0);
        idle(&[&prefill, &decode]).await;
    };
    tokio::join!(check("vllm"), check("sglang"));
}

#[tokio::test]
async fn pairs_form_within_a_kind_and_a_frozen_engine_is_left() {
    let (prefill, other) = (StandIn::with("--kind vllm").await, StandIn::with("--kind sglang --role prefill").await);
    let decode = StandIn::with("--kind sglang --role decode --incremental").await;
    let (model, flags) = (model(), ["--disaggregate", "always", "--worker-timeout-ms", "2000"]);
    let router = router(&model, &[("prefill", &prefill), ("prefill", &other), ("decode", &decode)], &flags).await;
    for seed in 0..4 {
        assert_eq!(router.generate(&Ask::new(prompt(seed, 70))).await.choices[0].ids, answer(&prompt(seed, 70), 16));
    }
    assert_eq!((prefill.totals().requests, decode.totals().imported_tokens), (0, 280));

    decode.change(|faults| faults.hold_at = Some(75));
    let mut stream = router.open(&Ask::new(prompt(9, 70))).await;
    stream.read(5).await;
    decode.change(|faults| faults.is_frozen = true);
    assert_eq!(stream.finish().await.choices[0].ids, answer(&prompt(9, 70), 16));
    assert_eq!(prefill.totals().generated_tokens, 11);
}

async fn streams_survive_an_engines_death(kind: &str) {
    let flags = format!("--kind {kind}");
    let (doomed, heir) = (StandIn::with(&flags).await, StandIn::with(&flags).await);
    let model = model();
    let router = router(&model, &[("both", &doomed), ("both", &heir)], &[]).await;
    let (id, tokens) = (view(&router, &doomed).await["id"].as_str().unwrap().to_owned(), prompt(3, 100));
    let whole = answer(&tokens, 40);
    let ask = Ask::new(tokens.clone()).tokens(40).output(|output| (output.text, output.logprobs) = (true, None));
    let stop = letters(&whole[8..13]);
    let asks = [
        ask.clone().choices(2),
        // The first two letters of the stop string come before the cut, and the others after it.
        ask.clone().sampling(|sampling| sampling.stop = vec![stop.clone()]),
        ask.clone().sampling(|sampling| (sampling.min_tokens, sampling.stop_token_ids) = (15, (97..122).collect())),
        ask.clone().matching("[a-z]*"),
        ask.clone().sampling(|sampling| sampling.presence_penalty = Some(0.5)),
    ];
    let undisturbed = router.generate(&asks[2].clone().pinned(&id).salted("apart")).await;
    assert!((16..40).contains(&undisturbed.token_count()) && undisturbed.choices[0].finish == FinishReason::Stop);

    doomed.change(|faults| faults.hold_at = Some(110));
    let mut streams = Vec::new();
    for (ask, count) in asks.iter().zip([20, 8, 10, 10, 10]) {
        let mut stream = router.open(&ask.clone().pinned(&id)).await;
        stream.read(count).await;
        streams.push(stream);
    }
    drop(doomed);
    let mut streams = streams.into_iter();
    let mut finish = async || streams.next().unwrap().try_finish().await;

    let both = finish().await.unwrap();
    assert!(both.choices.iter().all(|choice| choice.ids == whole && choice.finish == FinishReason::Length));
    assert_eq!((both.usage.prompt_tokens, both.usage.completion_tokens, both.usage.cached_tokens), (100, 80, 0));
    let stopped = finish().await.unwrap();
    assert_eq!((&stopped.choices[0].text, stopped.usage.completion_tokens), (&letters(&whole[..8]), 13));
    finish().await.unwrap().assert_same(&undisturbed);
    for obstacle in ["a grammar that has begun", "presence_penalty"] {
        let status = finish().await.unwrap_err();
        assert!(status.message().contains(&format!("cannot resume an answer under {obstacle}")), "{status}");
    }
    idle(&[&heir]).await;
    assert_eq!(heir.totals().requests, 4);
    assert_eq!(router.workers().await.len(), 1);
}

#[tokio::test]
async fn streams_survive_vllm() {
    streams_survive_an_engines_death("vllm").await;
}

#[tokio::test]
async fn streams_survive_sglang() {
    streams_survive_an_engines_death("sglang").await;
}

#[tokio::test]
async fn a_stream_outlasts_a_failed_poll_and_resumes_with_its_frequency_penalty() {
    let (doomed, heir, model) = (StandIn::with("--kind sglang").await, StandIn::with("--kind sglang").await, model());
    let router = router(&model, &[("both", &doomed), ("both", &heir)], &[]).await;
    let (id, tokens) = (view(&router, &doomed).await["id"].as_str().unwrap().to_owned(), prompt(3, 100));
    let ask = Ask::new(tokens.clone()).tokens(40).output(|output| output.logprobs = None);
    doomed.change(|faults| faults.hold_at = Some(130));
    let mut stream = router.open(&ask.sampling(|sampling| sampling.frequency_penalty = Some(0.5)).pinned(&id)).await;
    stream.read(30).await;

    doomed.change(|faults| faults.failing_reads = 2);
    until("two polls to fail", async || doomed.faults().failing_reads == 0).await;
    assert_eq!((doomed.totals().running, heir.totals().requests), (1, 0));

    drop(doomed);
    stream.finish().await;
    let sent = heir.totals().last_request["sampling_params"].clone();
    let before = answer(&tokens, 30);
    let penalty = |id: &u32| -0.5 * before.iter().filter(|other| *other == id).count() as f64;
    let biases = Value::from_iter(before.iter().map(|id| (id.to_string(), penalty(id))));
    assert_eq!((&sent["frequency_penalty"], &sent["logit_bias"]), (&json!(0.5), &biases));
}

#[tokio::test]
async fn short_prompts_are_split_once_the_engines_are_known_to_be_slow() {
    let flags = "--kind vllm --prefill-token-us 5000";
    let (prefill, decode, model) = (StandIn::with(flags).await, StandIn::with(flags).await, model());
    let router = router(&model, &[("prefill", &prefill), ("decode", &decode)], &[]).await;
    let mut whole = 0;
    loop {
        router.generate(&Ask::new(prompt(whole, 40)).tokens(2)).await;
        if prefill.totals().requests > 0 {
            break;
        }
        whole += 1;
        assert!(whole < 30, "the router has learnt nothing");
    }
    assert!(whole > 0, "it was split by the first estimate");
    assert_eq!(decode.totals().imported_tokens, 40);
}

#[tokio::test]
async fn prompts_go_where_events_or_history_say_that_they_are_cached() {
    let vllm = StandIn::with("--kind vllm --page-tokens 32 --kv-tokens 8192").await;
    let sglang = StandIn::with("--kind sglang --page-tokens 1").await;
    let silent = StandIn::with("--kind vllm --no-events").await;
    // The router can learn of these prompts only by replaying the events.
    for (engine, seed) in [(&vllm, 1), (&sglang, 2)] {
        Client::new(&engine.url).post("/v1/completions", &json!({"prompt": prompt(seed, 3201)})).await.ok();
    }
    let model = model();
    let router = router(&model, &[("both", &vllm), ("both", &sglang), ("both", &silent)], &[]).await;
    let indexed = async |pages: f64| {
        until("the index", async || router.metric("baton_cache_index_pages").await == pages).await;
    };
    indexed(100.0).await;
    let ask = |seed| Ask::new(prompt(seed, 3201)).tokens(2);
    let pinned = async |ask: Ask, engine| ask.pinned(view(&router, engine).await["id"].as_str().unwrap());
    router.generate(&pinned(ask(3), &silent).await).await;
    router.generate(&pinned(ask(4).salted("a/b@c"), &vllm).await).await;
    router.generate(&pinned(ask(5).salted("a/b@c"), &sglang).await).await;
    indexed(250.0).await;
    for ask in [ask(1), ask(2), ask(3), ask(4).salted("a/b@c"), ask(5).salted("a/b@c")] {
        assert_eq!(router.generate(&ask).await.usage.cached_tokens, 3200);
    }
    // The usage has the engine's own count, which is finer than the router's pages and comes at the stream's end.
    assert_eq!(
        router.generate(&pinned(Ask::new(prompt(1, 3201)[..100].to_vec()), &vllm).await).await.usage.cached_tokens,
        96
    );
    assert!(view(&router, &silent).await["warning"].as_str().unwrap().contains("no KV events"));

    // The third prompt evicts a part of the first, and the pool then holds 128 pages.
    router.generate(&pinned(ask(6), &vllm).await).await;
    indexed(278.0).await;
    let refusal = router.post("/flush_cache", &json!({})).await;
    assert!(refusal.status == 400 && refusal.text.contains("VLLM_SERVER_DEV_MODE"), "{refusal:?}");
    indexed(178.0).await;
}

#[tokio::test]
async fn options_are_passed_on_or_refused_by_name() {
    let vllm = StandIn::with("--kind vllm --model v --api-key secret").await;
    let sglang = StandIn::with("--kind sglang --model s").await;
    let model = model();
    let router = router(&model, &[("both", &vllm), ("both", &sglang)], &["--engine-api-key", "secret"]).await;
    let complete = async |name: &str, mut body: Value| {
        (body["model"], body["prompt"], body["max_tokens"]) = (name.into(), "hello".into(), 40.into());
        router.post("/v1/completions", &body).await
    };

    complete("v", json!({"top_k": 5, "logit_bias": {"7": 2}, "guided_choice": ["a.b", "c"]})).await.ok();
    let sent = vllm.totals().last_request["sampling_params"].clone();
    assert_eq!((&sent["top_k"], &sent["logit_bias"], &sent["seed"]), (&json!(5), &json!({"7": 2.0}), &Value::Null));
    assert_eq!(sent["structured_outputs"], json!({"regex": r"(a\.b|c)"}));
    let seeded = complete("v", json!({"seed": 7, "n": 2})).await.ok();
    assert_ne!(seeded["choices"][0]["text"], seeded["choices"][1]["text"]);
    assert_eq!(complete("v", json!({"seed": 7})).await.ok()["choices"][0]["text"], seeded["choices"][0]["text"]);
    complete("s", json!({"response_format": {"type": "json_object"}})).await.ok();
    assert_eq!(sglang.totals().last_request["sampling_params"]["json_schema"], r#"{"type":"object"}"#);
    // With `ignore_eos` SGLang passes over stop ids too.
    let stopped = complete("s", json!({"ignore_eos": true, "stop_token_ids": Vec::from_iter(97..123)})).await.ok();
    assert_eq!(
        (&stopped["choices"][0]["finish_reason"], &stopped["usage"]["completion_tokens"]),
        (&json!("stop"), &json!(1))
    );

    for (name, body, reason) in [
        ("v", json!({"bad_words": ["no"]}), "bad_words"),
        ("v", json!({"temperature": 3}), "vLLM: temperature must be in [0, 2]"),
        ("s", json!({"seed": 1, "temperature": 1}), "--enable-deterministic-inference"),
        ("s", json!({"logprobs": 1, "temperature": 0.5}), "logprobs: SGLang gives them only after"),
    ] {
        let reply = complete(name, body).await;
        assert!(reply.status == 400 && reply.text.contains(reason), "{reply:?}");
    }
    let chat =
        |content: Value| json!({"model": "v", "max_tokens": 4, "messages": [{"role": "user", "content": content}]});
    assert_eq!(router.post("/v1/chat/completions", &chat("hi".into())).await.ok()["usage"]["completion_tokens"], 4);
    let mut forced = chat("hi".into());
    (forced["tools"], forced["tool_choice"]) =
        (json!([{"type": "function", "function": {"name": "f"}}]), "required".into());
    let id = view(&router, &vllm).await["id"].as_str().unwrap().to_owned();
    for (path, body, reason) in [
        ("/v1/chat/completions", forced, "tool_choice: forced, strict and limited tool calls need Baton's own workers"),
        ("/v1/embeddings", json!({"model": "s", "input": "a"}), "embeddings and scores need Baton's own workers"),
        ("/pause_generation?model=s", json!({"mode": "abort"}), "can neither pause nor change its weights"),
        (&format!("/v1/cluster/workers/{id}/role"), json!({"role": "decode"}), "vLLM cannot change its role"),
    ] {
        let reply = router.post(path, &body).await;
        assert!(reply.status == 400 && reply.text.contains(reason), "{path}: {reply:?}");
    }

    vllm.change(|faults| faults.other_requests = 7);
    let running = r#"vllm:num_requests_running{model_name="v"}"#;
    until("other clients' load to show", async || router.metric(running).await == 7.0).await;
    let (_, status) = Program::baton("status").arg(&router.client.url).output().await;
    assert!(status.contains("vLLM") && status.contains("SGLang") && status.contains(&sglang.url), "{status}");

    for (program, reason) in [
        (Program::baton("router").flag("--engines", &vllm.url), "--tokenizer"),
        (program(&model, &["--engines", "localhost:8000"]), "ROLE=URL"),
        (program(&model, &["--engines", &vllm.url, "--balance"]), "--balance"),
    ] {
        let (exit, output) = program.output().await;
        assert!(!exit.success() && output.contains(reason), "{output}");
    }
}

#[tokio::test]
async fn a_full_engine_queues_in_the_router_and_then_refuses() {
    let (engine, model) = (StandIn::with("--kind vllm").await, model());
    let router = router(&model, &[("both", &engine)], &["--engine-slots", "1", "--engine-queue", "1"]).await;
    engine.change(|faults| faults.hold_at = Some(12));
    let ask = Ask::new(prompt(1, 10));
    let mut first = router.open(&ask).await;
    first.read(2).await;
    let (second, ()) = tokio::join!(router.generate(&ask), async {
        until("the second to wait", async || view(&router, &engine).await["waiting"] == 1).await;
        assert_eq!(router.try_generate(&ask).await.unwrap_err().code(), tonic::Code::ResourceExhausted);
        assert_eq!(engine.totals().requests, 1);
        engine.change(|faults| faults.hold_at = None);
    });
    second.assert_same(&first.finish().await);
}

fn pod(name: &str, engine: &StandIn, is_ready: bool) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"llm-d.ai/role": "decode"}},
        "spec": {"containers": [{}, {"ports": [{"name": "http", "containerPort": engine.port}]}]},
        "status": {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]}
    })
}

#[tokio::test]
async fn engines_are_found_in_etcd_and_by_label() {
    let [recorded, listed, late] = [(); 3].map(|()| StandIn::with("--kind vllm"));
    let (recorded, listed, late) = tokio::join!(recorded, listed, late);
    let list =
        json!({"metadata": {"resourceVersion": "7"}, "items": [pod("a", &listed, true), pod("b", &late, false)]});
    let (changes, watched) = mpsc::unbounded::<Value>();
    let watched = Arc::new(Mutex::new(Some(watched)));
    let pods = move |headers: HeaderMap, RawQuery(query): RawQuery| async move {
        let query = query.unwrap_or_default();
        if headers["authorization"] != "Bearer pod-token" || !query.starts_with("labelSelector=app%3Dvllm") {
            return (StatusCode::FORBIDDEN, r#"{"message": "pods is forbidden", "code": 403}"#).into_response();
        }
        if !query.contains("watch=true&resourceVersion=7") {
            return list.to_string().into_response();
        }
        let changes = futures::stream::iter(watched.lock().unwrap().take()).flatten();
        Body::from_stream(changes.map(|change| Ok::<_, Infallible>(format!("{change}\n")))).into_response()
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let api = format!("http://{}", listener.local_addr().unwrap());
    let routes = axum::Router::new().route("/api/v1/namespaces/serving/pods", axum::routing::get(pods));
    tokio::spawn(axum::serve(listener, routes).into_future());
    let account = tempfile::TempDir::new().unwrap();
    std::fs::write(account.path().join("namespace"), "serving\n").unwrap();
    std::fs::write(account.path().join("token"), "expired").unwrap();

    let (etcd, model) = (Etcd::start(Host::LOOPBACK).await, model());
    let flags = ["--etcd", &etcd.url, "--engine-selector", "app=vllm", "--kubernetes-api", &api];
    let program = program(&model, &flags).flag("--kubernetes-account", account.path().display());
    let router = Router::spawn(Host::LOOPBACK, program);
    router.answers("/health").await;
    until("the refusal to show", async || router.get("/v1/cluster").await.text.contains("pods is forbidden")).await;
    std::fs::write(account.path().join("token"), "pod-token\n").unwrap();
    let key = BASE64_STANDARD.encode("/baton/engines/one");
    let record = json!({"version": 1, "url": recorded.url, "role": "prefill"}).to_string();
    Client::new(&etcd.url).post("/v3/kv/put", &json!({"key": key, "value": BASE64_STANDARD.encode(record)})).await.ok();
    let shows = async |engine: &StandIn, field: &str, value: &str| {
        until(value, async || view(&router, engine).await[field] == value).await;
    };
    shows(&recorded, "role", "prefill").await;
    shows(&listed, "role", "decode").await;
    assert_eq!(router.get("/v1/cluster").await.ok()["unreachable"], json!([]));
    assert_eq!(view(&router, &late).await, Value::Null);

    changes.unbounded_send(json!({"type": "MODIFIED", "object": pod("b", &late, true)})).unwrap();
    changes.unbounded_send(json!({"type": "DELETED", "object": pod("a", &listed, true)})).unwrap();
    Client::new(&etcd.url).post("/v3/kv/deleterange", &json!({"key": key})).await.ok();
    shows(&late, "state", "ready").await;
    shows(&listed, "state", "unlisted").await;
    shows(&recorded, "state", "unlisted").await;
    router.generate(&Ask::new(prompt(1, 10))).await;
    assert_eq!([&recorded, &listed, &late].map(|engine| engine.totals().requests), [0, 0, 1]);
}
