//! No grammar, template or prompt can kill, hang or hog the router.

use std::fs;

use baton_fixtures::Fixture;
use baton_tests::{Ask, Model, Reply, Router, prompt, until};
use baton_wire::v1::Image;
use baton_wire::v1::constraint::Kind;
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

/// Under these, only a hang-up ends a costly task while a test runs.
const GENEROUS: [&str; 2] = ["--sandbox-cpu-ms=60000", "--sandbox-memory-mib=1024"];
const CYCLE: &str = "{% set n=namespace(s=1) %}{% set n.s=n %}{{ n }}";

async fn start(model: &Model, flags: &[&str]) -> Router {
    Router::serve(model, &[&["--prefill=0", "--decode=0", "--both=1"], flags].concat()).await
}

async fn tasks(router: &Router, task: &str, outcome: &str) -> u64 {
    router.metric(&format!("baton_sandbox_tasks_total{{task=\"{task}\",outcome=\"{outcome}\"}}")).await as u64
}

fn sandboxes(router: &Router) -> Vec<u32> {
    let is_sandbox = |pid: &u32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == b"baton\0sandbox\0");
    router.process.children().into_iter().filter(is_sandbox).collect()
}

/// In hundredths of a second. `None` once it has ended.
fn processor_time(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<&str> = stat.rsplit_once(") ")?.1.split(' ').collect();
    (fields[0] != "Z").then(|| fields[11].parse().unwrap())
}

/// Waits until this many children have each worked for half a second.
async fn busy_children(router: &Router, count: usize) -> Vec<u32> {
    let busy = || Vec::from_iter(sandboxes(router).into_iter().filter(|&pid| processor_time(pid) > Some(50)));
    until("children to be busy", async || busy().len() >= count).await;
    busy()
}

fn optional_keys(count: usize, prefix: &str, value: Value) -> Value {
    let properties: Value = (0..count).map(|key| (format!("{prefix}{key}"), value.clone())).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

/// Takes many seconds to compile, and little memory.
fn slow_schema(variant: usize) -> Value {
    let parts = ["a", "b", "c", "d"].map(|prefix| optional_keys(4000 - variant, prefix, json!(true)));
    json!({"type": "array", "prefixItems": parts})
}

async fn complete(router: &Router, field: &str, constraint: impl Into<Value>) -> Reply {
    router.post("/v1/completions", &json!({"prompt": "hi", "max_tokens": 8, field: constraint.into()})).await
}

async fn batch(router: &Router, sampling: Value) -> Reply {
    router.post("/generate", &json!({"text": vec!["hi"; 2048], "sampling_params": sampling})).await
}

async fn chat(router: &Router, mut body: Value) -> Reply {
    (body["messages"], body["max_tokens"]) = (json!([{"role": "user", "content": "hi"}]), json!(1));
    router.post("/v1/chat/completions", &body).await
}

#[track_caller]
fn assert_refused(reply: &Reply, words: &[&str]) {
    assert!(reply.status == 400 && words.iter().all(|word| reply.text.contains(word)), "{reply:?}");
}

#[tokio::test]
async fn a_grammar_that_takes_too_much_memory_is_refused_once_and_costs_the_router_none() {
    let router = start(&Model::tiny(), &["--sandbox-cpu-ms=60000", "--sandbox-memory-mib=64"]).await;
    complete(&router, "guided_regex", "yes|no").await.ok();
    let before = router.process.resident_bytes();
    for _ in 0..2 {
        let reply = complete(&router, "guided_grammar", format!("start: /{}/", "a?".repeat(60_000))).await;
        assert_refused(&reply, &["guided_grammar", "64 MiB", "--sandbox-memory-mib"]);
    }
    assert_eq!(tasks(&router, "grammar", "too_costly").await, 1);
    assert!(router.process.resident_bytes() < before + (32 << 20));
    complete(&router, "guided_regex", "no|yes").await.ok();
}

#[tokio::test]
async fn equal_grammars_are_compiled_once_and_so_are_those_that_take_too_long() {
    let router = start(&Model::tiny(), &["--sandbox-cpu-ms=500"]).await;
    for (sampling, words) in [
        (json!({"regex": "a{1000000000}"}), &["regex"][..]),
        (json!({"json_schema": slow_schema(0).to_string()}), &["json_schema", "500ms", "--sandbox-cpu-ms"]),
    ] {
        let replies = join_all((0..4).map(|_| batch(&router, sampling.clone()))).await;
        replies.iter().for_each(|reply| assert_refused(reply, words));
    }
    let each = vec![json!({"regex": "yes|no", "max_new_tokens": 1}); 16];
    let body = json!({"text": vec!["hi"; 16], "sampling_params": each});
    join_all((0..4).map(|_| router.post("/generate", &body))).await.iter().for_each(|reply| _ = reply.ok());
    assert_eq!(router.metric("baton_sandbox_tasks_total").await, 3.0);
}

#[tokio::test]
async fn costly_grammars_leave_room_for_others_and_end_with_their_clients() {
    let router = start(&Model::tiny(), &GENEROUS).await;
    let batches = (0..4).map(|variant| batch(&router, json!({"json_schema": slow_schema(variant).to_string()})));
    let asks = [4, 5].map(|it| Ask::new(prompt(1, 4)).constrained(Kind::JsonSchema(slow_schema(it).to_string())));
    let costly = async { tokio::join!(join_all(batches), join_all(asks.iter().map(|ask| router.try_generate(ask)))) };
    let others = async {
        until("four to be put off", async || tasks(&router, "grammar", "postponed").await == 4).await;
        complete(&router, "guided_regex", "yes|no").await.ok();
        chat(&router, json!({})).await.ok();
        busy_children(&router, 2).await
    };
    let busy = tokio::select! { _ = costly => panic!("they were not costly"), busy = others => busy };
    until("the work to stop", async || busy.iter().all(|&pid| processor_time(pid).is_none())).await;
    until("it to be counted", async || tasks(&router, "grammar", "abandoned").await >= 2).await;
    assert_eq!([tasks(&router, "grammar", "done").await, tasks(&router, "grammar", "too_costly").await], [1, 0]);
}

#[tokio::test]
async fn a_cancelled_grpc_call_stops_its_grammar() {
    let router = start(&Model::tiny(), &GENEROUS).await;
    let ask = Ask::new(prompt(1, 4)).constrained(Kind::JsonSchema(slow_schema(0).to_string()));
    tokio::select! { _ = router.try_generate(&ask) => panic!("it was not costly"), _ = busy_children(&router, 1) => {} }
    until("the work to stop", async || tasks(&router, "grammar", "abandoned").await == 1).await;
}

#[tokio::test]
async fn a_hang_up_ends_a_batch_between_two_prompts() {
    let router = start(&Model::tiny(), &[]).await;
    let each = (0..2048).map(|index| json!({"json_schema": optional_keys(40, &format!("{index}_"), json!(true))}));
    let each = each.map(|it| json!({"json_schema": it["json_schema"].to_string()})).collect();
    let begun = until("the batch to begin", async || tasks(&router, "grammar", "done").await > 2);
    tokio::select! { _ = batch(&router, each) => panic!("it was not costly"), () = begun => {} }
    // While the batch goes on, its grammars alternate with these.
    let mut probes = 0;
    until("the batch to stop", async || {
        let before = tasks(&router, "grammar", "done").await;
        for _ in 0..5 {
            probes += 1;
            complete(&router, "guided_regex", format!("yes|no|{probes}")).await.ok();
        }
        tasks(&router, "grammar", "done").await == before + 5
    })
    .await;
    assert!(tasks(&router, "grammar", "done").await < 1024);
}

#[tokio::test]
async fn no_template_kills_the_router_whoever_wrote_it() {
    let model = Model::tiny();
    let deep =
        "{% set n=namespace(s=1) %}{% for _ in range(depth|default(0)) %}{% set n.s=[n.s] %}{% endfor %}{{ n.s }}";
    let own = format!("{{% if not safe %}}{CYCLE}{{% endif %}}{deep}");
    fs::write(model.folder.join("chat_template.jinja"), own).unwrap();
    let router = start(&model, &["--trust-request-chat-template"]).await;
    let long_sum = format!("{{{{ x{} }}}}", "+x".repeat(100_000));
    for (body, words) in [
        (json!({"chat_template": CYCLE}), &["chat_template", "stack"][..]),
        (json!({"chat_template": long_sum}), &["chat_template"]),
        (json!({"chat_template": "{{ 'x' * 50000000 }}"}), &["writes more than"]),
        (json!({"chat_template": "{{ raise_exception('x' * 5000000) }}"}), &["writes more than"]),
        (json!({}), &["messages", "stack"]),
    ] {
        assert_refused(&chat(&router, body).await, words);
    }
    chat(&router, json!({"chat_template": "{{ messages[0].content }}"})).await.ok();

    fs::write(model.folder.join("chat_template.jinja"), deep).unwrap();
    let router = start(&model, &[]).await;
    assert_refused(&chat(&router, json!({"chat_template_kwargs": {"depth": 100_000}})).await, &["template"]);
    chat(&router, json!({"chat_template_kwargs": {"depth": 3}})).await.ok();
}

#[tokio::test]
async fn children_start_when_needed_are_reused_and_replaced_and_end_with_the_router() {
    let router = start(&Model::tiny(), &GENEROUS).await;
    router.post("/v1/completions", &json!({"prompt": "hi", "max_tokens": 1})).await.ok();
    assert!(sandboxes(&router).is_empty());
    chat(&router, json!({})).await.ok();
    let first = sandboxes(&router);
    chat(&router, json!({})).await.ok();
    assert_eq!((first.len(), &first), (1, &sandboxes(&router)));
    assert!(!fs::read_to_string(format!("/proc/{}/environ", first[0])).unwrap().contains("BATON_"));

    kill_process(Pid::from_raw(first[0] as i32).unwrap(), Signal::KILL).unwrap();
    chat(&router, json!({})).await.ok();

    let mut costly = Box::pin(complete(&router, "guided_json", slow_schema(0)));
    tokio::select! { _ = &mut costly => panic!("it was not costly"), _ = busy_children(&router, 1) => {} }
    // Frozen, they could not end by finishing their work.
    let children = sandboxes(&router);
    children.iter().for_each(|&pid| kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::STOP).unwrap());
    router.process.kill();
    until("the children to end", async || children.iter().all(|&pid| processor_time(pid).is_none())).await;
}

#[tokio::test]
async fn a_grammar_is_served_to_its_end_or_refused_before_any_token() {
    let router = start(&Model::real(), &["--sandbox-cpu-ms=60000"]).await;
    let body = |field: &str, constraint| json!({"prompt": "hi", "max_tokens": 24, "stream": true, field: constraint});
    let nulls = body("guided_json", optional_keys(500, "k", json!({"type": "null"})));
    let events = router.events("/v1/completions", &nulls).await.rest().await;
    assert!(events.iter().all(|event| event["error"].is_null()), "{events:?}");
    assert!(events.last().unwrap()["choices"][0]["finish_reason"].is_string());

    let nested = (0..126).fold(json!({}), |items, _| json!({"items": items}));
    for (field, constraint, words) in [
        ("guided_json", optional_keys(5000, "k", json!(true)), "4000 optional keys"),
        ("guided_json", json!({"type": "string", "pattern": "^([a-z ]*[aeiou ][a-z ]{200})+Q$"}), "would fail"),
        ("guided_regex", "a?".repeat(60_000).into(), "1000 optional parts"),
        ("guided_json", nested.to_string().into(), "nested too deeply"),
        ("guided_regex", format!("{}a{}", "(".repeat(50_000), ")".repeat(50_000)).into(), "guided_regex"),
        ("guided_grammar", format!("root ::= {}\"a\"{}", "(".repeat(40_000), ")".repeat(40_000)).into(), "grammar"),
        ("guided_grammar", "start: s\ns: s s | s s s | /[a-z ]/".into(), "less ambiguous"),
    ] {
        let mut body = body(field, constraint);
        body["max_tokens"] = 200.into();
        assert_refused(&router.post("/v1/completions", &body).await, &[field, words]);
    }
}

#[tokio::test]
async fn huge_texts_are_tokenized_in_a_child_and_within_its_limits() {
    let router = start(&Model::real(), &["--sandbox-cpu-ms=60000", "--sandbox-memory-mib=32"]).await;
    let tokenize = async |text: String| router.post("/tokenize", &json!({"prompt": text})).await;
    let word = tokenize(" something".into()).await.ok()["tokens"][0].clone();
    assert_eq!(tokenize(" something".repeat(30_000)).await.ok()["tokens"], json!(vec![word; 30_000]));
    assert_eq!(tasks(&router, "text", "done").await, 1);

    let far_too_long = json!({"prompt": "word ".repeat(1 << 20)});
    assert_refused(&router.post("/v1/completions", &far_too_long).await, &["context_length_exceeded"]);
    // Few tokens, but one word.
    assert_refused(&tokenize("-".repeat(1 << 20)).await, &["tokenizing", "64 MiB"]);
}

#[tokio::test]
async fn equal_images_are_decoded_once_and_a_damaged_one_is_named() {
    const PLACEHOLDER: u32 = 256;
    let folder = Fixture::named("idefics3").folder;
    let (router, file) = (start(&Model::at(&folder), &[]).await, fs::read(folder.join("wide.png")).unwrap());
    let with = |second: &[u8]| {
        let mut ask = Ask::new(vec![PLACEHOLDER, 20, PLACEHOLDER, 21]).tokens(1);
        ask.0.images = [&file, second].map(|data| Image { data: data.to_vec() }).into();
        ask
    };
    router.generate_all(&[with(&file), with(&file)]).await;
    assert_eq!(tasks(&router, "image", "done").await, 1);
    let refusal = router.try_generate(&with(&file[..file.len() / 2])).await.unwrap_err();
    assert!(refusal.message().starts_with("images: image 1: the image cannot be decoded"), "{refusal}");
}

#[tokio::test]
async fn what_a_child_takes_is_paid_from_the_budget_of_all_requests() {
    let router = start(&Model::tiny(), &[&GENEROUS[..], &["--request-memory-bytes=67108864"]].concat()).await;
    let reply = complete(&router, "guided_grammar", format!("start: /{}/", "a?".repeat(60_000))).await;
    assert!(reply.status == 413 && reply.text.contains("--request-memory-bytes"), "{reply:?}");
    assert_eq!(tasks(&router, "grammar", "out_of_budget").await, 1);
    until("the memory to be given back", async || router.metric("baton_request_memory_bytes").await < 1e6).await;
}
