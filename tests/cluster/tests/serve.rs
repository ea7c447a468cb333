//! `baton serve` and its children.

use std::fs;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Ask, Host, Model, Program, Router, prompt, until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::workload::Workload;

pub async fn pids(serve: &Router) -> Vec<u32> {
    serve.workers().await.iter().map(|worker| worker["pid"].as_u64().unwrap() as u32).collect()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// An orphan stays a zombie where nothing reaps it.
fn has_ended(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).map_or(true, |status| status.contains("State:\tZ"))
}

#[tokio::test]
async fn children_get_their_roles_and_the_flags_and_variables_meant_for_them() {
    let model = Model::tiny();
    let program = model.served_by("serve").args(&["--decode", "2", "--both", "1", "--kv-tokens", "1024"]);
    // Four workers could not share these ports.
    let program = program.env("BATON_PORT", "1").env("BATON_METRICS_PORT", "1").env("BATON_TRANSPORT", "tcp");
    let serve = Router::spawn(Host::LOOPBACK, program.flag("--disaggregate", "always"));
    serve.answers("/ready").await;
    serve.generate(&Ask::new(prompt(1, 100))).await;

    let workers = serve.workers().await;
    let mut roles: Vec<&str> = workers.iter().map(|worker| worker["role"].as_str().unwrap()).collect();
    roles.sort();
    assert_eq!(roles, ["both", "decode", "decode", "prefill"]);
    for worker in &workers {
        assert_eq!((&worker["pages"]["total"], &worker["model"]), (&json!(64), &json!(Model::NAME)));
        assert_eq!(worker["transfer"]["transport"], "tcp");
    }
    serve.settle().await;
}

#[tokio::test]
async fn workers_share_the_default_memory() {
    // Pages of 2 MiB, so that memory bounds the pool and the cap on its pages does not.
    let shape =
        GeneratedLlama { hidden: 16, layers: 32, heads: 8, kv_heads: 8, head_dim: 128, ..GeneratedLlama::tiny(1) };
    let model = Model::generate(shape);
    let mut totals = Vec::new();
    for decode_workers in ["1", "3"] {
        let program =
            Program::baton("serve").arg(model.path()).flag("--decode", decode_workers).flag("--device", "cpu");
        let serve = Router::spawn(Host::LOOPBACK, program);
        serve.answers("/ready").await;
        totals.push(serve.workers().await.iter().map(|worker| worker["pages"]["total"].as_u64().unwrap()).sum::<u64>());
    }
    assert!(totals[0].abs_diff(totals[1]) < totals[0] / 10, "{totals:?}");
}

#[tokio::test]
async fn children_are_locked_by_a_secret_and_nothing_private_is_shown() {
    let model = Model::tiny();
    let flags = ["--api-key", "key-of-the-test", "--log-level", "debug", "--disaggregate", "always"];
    let mut serve = Router::serve(&model, &flags).await;
    let chat = json!({"messages": [{"role": "user", "content": "words-of-the-user"}], "max_tokens": 4});
    assert_eq!(serve.post("/v1/chat/completions", &chat).await.status, 401);
    serve.client = serve.with_key("key-of-the-test");
    serve.post("/v1/chat/completions", &chat).await.ok();

    for worker in serve.workers().await {
        let command_line = fs::read_to_string(format!("/proc/{}/cmdline", worker["pid"])).unwrap();
        assert!(!command_line.contains("key") && !command_line.contains("secret"), "{command_line}");
        let mut stranger = baton_wire::Security::default().worker_client(worker["address"].as_str().unwrap()).unwrap();
        let refusal = stranger.describe(baton_wire::internal::DescribeRequest {}).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::Unauthenticated);
    }
    let log = serve.process.log();
    assert!(!log.contains("key-of-the-test") && !log.contains("words-of-the-user"));
    serve.settle().await;
}

#[tokio::test]
async fn a_dead_child_is_replaced_and_its_streams_go_on() {
    let (workload, model) = (Workload::get().await, Model::tiny());
    let serve = Router::serve(&model, &["--disaggregate", "always"]).await;
    for role in ["decode", "prefill", "decode"] {
        let workers = serve.workers().await;
        let victim = workers.iter().find(|worker| worker["role"] == role).unwrap()["pid"].as_u64().unwrap() as u32;
        let running = workload.begin(&serve).await;
        signal(victim, Signal::KILL);
        running.finish().await;
        until("a successor", async || pids(&serve).await.iter().filter(|&&pid| pid != victim).count() == 2).await;
        serve.answers("/ready").await;
    }
    serve.settle().await;
}

#[tokio::test]
async fn sigterm_finishes_the_streams_and_then_ends_the_children() {
    let (workload, model) = (Workload::get().await, Model::tiny());
    let serve = Router::serve(&model, &["--shutdown-timeout-seconds", "600"]).await;
    let children = pids(&serve).await;
    let running = workload.begin(&serve).await;
    tokio::join!(serve.process.stop(), running.finish());
    assert!(children.into_iter().all(has_ended));
}

#[tokio::test]
async fn children_end_when_serve_is_killed_even_if_they_are_frozen() {
    let model = Model::tiny();
    let serve = Router::serve(&model, &[]).await;
    let children = pids(&serve).await;
    signal(children[0], Signal::STOP);
    serve.process.kill();
    until("the children to end", async || children.iter().copied().all(has_ended)).await;
}

#[tokio::test]
async fn the_open_file_limit_is_raised() {
    let model = Model::tiny();
    let serve = Router::spawn(Host::LOOPBACK, model.served_by("serve").under(&["prlimit", "--nofile=256:4096"]));
    serve.answers("/ready").await;
    let limits = fs::read_to_string(format!("/proc/{}/limits", serve.process.pid())).unwrap();
    let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    assert_eq!(line.matches("4096").count(), 2, "{line}");
}

#[tokio::test]
async fn a_frozen_child_is_replaced() {
    let model = Model::tiny();
    let serve = Router::serve(&model, &["--prefill", "0"]).await;
    let (frozen, ask) = (pids(&serve).await[0], Ask::new(prompt(1, 20)));
    let expected = serve.generate(&ask).await;
    signal(frozen, Signal::STOP);
    until("the frozen worker is killed", async || has_ended(frozen)).await;
    serve.answers("/ready").await;
    serve.generate(&ask.salted("again")).await.assert_same(&expected);
    serve.settle().await;
}
