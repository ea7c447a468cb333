//! Groups whose ranks hold whole experts, and with `--dp-attention` also their own sequences.

use std::path::Path;
use std::time::Duration;

use baton_fixtures::Fixture;
use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{
    Answer, Ask, Cluster, Host, Model, Port, Router, Stream, Worker, crawl, prompt, single_worker_answers, until,
};
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, serialize_to_file};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::groups::is_running;

pub const DP: &str = "--dp-attention";

fn model() -> Model {
    Model::generate(GeneratedLlama::deepseek(1))
}

fn asks() -> Vec<Ask> {
    vec![
        Ask::new(prompt(1, 70)).tokens(20).scoring_prompt(),
        Ask::new(prompt(2, 33)).tokens(8).seeded(3).choices(2),
        Ask::new(prompt(3, 50)).tokens(12).seeded(4).matching("[a-z]{40}"),
        Ask::new(prompt(4, 20)).tokens(30).output(|output| output.routed_experts = true),
    ]
}

/// Writes an adapter of the attention's output, and gives the flag that loads it.
fn adapter_flag(folder: &Path) -> String {
    let GeneratedLlama { layers, hidden, heads, head_dim, .. } = GeneratedLlama::deepseek(1);
    let bytes = Vec::from_iter((0..hidden * heads).flat_map(|index| (index as f32).sin().to_le_bytes()));
    let tensors = (0..layers).flat_map(|layer| {
        [("A", vec![1, heads * head_dim]), ("B", vec![hidden, 1])].map(|(side, shape)| {
            let values = &bytes[..4 * shape[0] * shape[1]];
            let name = format!("base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight");
            (name, TensorView::new(Dtype::F32, shape, values).unwrap())
        })
    });
    serialize_to_file(tensors, None, &folder.join("adapter_model.safetensors")).unwrap();
    let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["o_proj"]});
    std::fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
    format!("--adapters=tuned={}", folder.display())
}

fn spawn(cluster: &Cluster, role: &str, flags: &[&str]) -> Worker {
    Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, role, &[&[DP], flags].concat())
}

fn id(rank: &Value) -> &str {
    rank["id"].as_str().unwrap()
}

fn pid(rank: &Value) -> Pid {
    Pid::from_raw(rank["pid"].as_i64().unwrap() as i32).unwrap()
}

/// Counts how often a rank's engine thread has been put on a core.
fn engine_wakeups(rank: &Value) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", rank["pid"])).unwrap().flatten().map(|it| it.path());
    let engines =
        threads.filter(|path| std::fs::read_to_string(path.join("comm")).is_ok_and(|name| name == "engine\n"));
    let statuses: String = engines.filter_map(|path| std::fs::read_to_string(path.join("status")).ok()).collect();
    let switches = statuses.lines().filter(|line| line.contains("ctxt_switches"));
    switches.map(|line| line.split_whitespace().last().unwrap().parse::<u64>().unwrap()).sum()
}

/// Starts a stream on one rank, and leaves the group unable to go on until `held`, another rank, gets SIGCONT.
async fn begin_stream(router: &Router, ask: &Ask, held: Pid) -> Stream {
    let begin = async {
        let mut stream = router.open(ask).await;
        stream.read(3).await;
        stream
    };
    crawl(held, begin).await
}

#[tokio::test]
async fn each_rank_has_its_own_sequences_and_cache_and_an_idle_group_sleeps() {
    let (model, mut asks, folder) = (model(), asks(), TempDir::new().unwrap());
    let (cluster, adapter) = (Cluster::start(&model, &[]).await, adapter_flag(folder.path()));
    asks[1].0.model = "tuned".into();
    let (router, group) = (&cluster.router, spawn(&cluster, "both", &["--tp=4", "--spare-experts=1", &adapter]));
    let single = Router::serve(&model, &["--prefill=0", "--decode=0", "--both=1", &adapter]).await;
    let (expected, ranks) = (single.generate_each_alone(&asks).await, router.sees_ranks(&[&group], 4).await);
    for (number, rank) in ranks.iter().enumerate() {
        assert_eq!((&rank["group"]["id"], &rank["group"]["rank"]), (&ranks[0]["group"]["id"], &number.into()));
    }

    assert!(ranks[0]["device"].as_str().unwrap().ends_with("/dp4/spare1"), "{}", ranks[0]);

    // One rank works while the others idle, and then all work at once.
    router.generate(&asks[0].clone().salted("alone").pinned(id(&ranks[2]))).await.assert_same(&expected[0]);
    let holders =
        router.sees_ranks(&[&group], 4).await.into_iter().map(|it| it["pages"]["free"] != it["pages"]["total"]);
    assert_eq!(Vec::from_iter(holders), [false, false, true, false]);
    let pinned = Vec::from_iter(asks.iter().zip(&ranks).map(|(ask, rank)| ask.clone().pinned(id(rank))));
    Answer::assert_all_same(&router.generate_all(&pinned).await, &expected);

    // The router finds the rank that has a prompt.
    let long = Ask::new(prompt(9, 600)).tokens(2);
    let first = router.generate(&long.clone().pinned(id(&ranks[3]))).await;
    let again = router.generate(&long).await;
    again.assert_same(&first);
    assert_eq!(again.usage.cached_tokens, 592);
    assert_eq!(router.get("/v1/cluster/requests").await.ok()["requests"][0]["decode_worker"], id(&ranks[3]));

    let has_decoded = async |rank| {
        group.probes.metric(&format!("baton_worker_tokens_total{{dp_rank=\"{rank}\",phase=\"decode\"")).await > 0.0
    };
    until("the leader to show every rank", async || join_all((0..4).map(has_decoded)).await == [true; 4]).await;
    assert_eq!(group.probes.status("/ready").await, Some(200));

    // Meetings without end would switch threads thousands of times a second.
    router.settle().await;
    let before = engine_wakeups(&ranks[0]);
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(engine_wakeups(&ranks[0]) - before < 30, "{before} and then {}", engine_wakeups(&ranks[0]));
    assert_eq!(router.failovers().await, 0);
    group.stop().await;
    cluster.finish().await;
}

#[tokio::test]
async fn groups_of_different_shapes_hand_over_and_one_on_two_hosts_drains_as_one() {
    let (model, asks, port) = (model(), asks(), Port::reserve());
    let (cluster, leader) = (Cluster::split(&model).await, Host::LOOPBACK.address(&port).to_string());
    let router = &cluster.router;
    let host = |index| spawn(&cluster, "decode", &["--tp=2", "--group-hosts=2", "--group-leader", &leader, index]);
    let (first, second) = (host("--group-index=0"), host("--group-index=1"));
    let (expected, prefill) = tokio::join!(
        single_worker_answers(&model, &asks),
        cluster.worker("prefill", &["--tp=3", "--expert-parallel", "--spare-experts=1"])
    );
    let ranks = router.sees_ranks(&[&first, &second], 2).await;
    let pinned = asks.iter().zip(ranks.iter().cycle()).map(|(ask, rank)| ask.clone().pinned(id(rank)));
    Answer::assert_all_same(&router.generate_all(&Vec::from_iter(pinned)).await, &expected);
    for rank in router.sees_ranks(&[&first, &second], 2).await {
        assert!(rank["transfer"]["bytes_received"].as_u64() > Some(0), "{rank}");
    }

    // The rank without a stream stops at once, and must still run its experts for the other.
    let long = Ask::new(prompt(5, 40)).tokens(150).seeded(1);
    let whole = router.generate(&long).await;
    prefill.stop().await;
    let stream = begin_stream(router, &long.pinned(id(&ranks[1])), pid(&ranks[0])).await;
    kill_process(pid(&ranks[1]), Signal::TERM).unwrap();
    let is_draining = async || router.workers().await.iter().filter(|it| it["state"] == "draining").count() == 2;
    crawl(pid(&ranks[0]), until("both ranks to drain", is_draining)).await;
    kill_process(pid(&ranks[0]), Signal::CONT).unwrap();
    stream.finish().await.assert_same(&whole);
    assert!(first.wait().await.success() && second.wait().await.success());
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_killed_rank_ends_its_group_on_every_host_and_the_stream_fails_over_once() {
    let (model, ask, port) = (model(), Ask::new(prompt(5, 40)).tokens(200).seeded(1), Port::reserve());
    let (cluster, leader) = (Cluster::start(&model, &[]).await, Host::LOOPBACK.address(&port).to_string());
    let router = &cluster.router;
    let host = |index| spawn(&cluster, "both", &["--tp=4", "--group-hosts=2", "--group-leader", &leader, index]);
    let hosts = [host("--group-index=0"), host("--group-index=1")];
    let spare = cluster.worker("both", &[]).await;
    let expected = router.generate(&ask.clone().salted("alone").pinned(&router.id_of(&spare).await)).await;
    let ranks = router.sees_ranks(&[&hosts[0], &hosts[1]], 4).await;

    let stream = begin_stream(router, &ask.pinned(id(&ranks[0])), pid(&ranks[3])).await;
    kill_process(pid(&ranks[3]), Signal::KILL).unwrap();
    stream.finish().await.assert_same(&expected);
    assert_eq!(router.failovers().await, 1);
    for host in hosts {
        assert!(!host.wait().await.success());
        assert!(host.log().lines().any(|line| line.starts_with("error: ") && line.contains("rank")), "{}", host.log());
    }
    until("every rank to end", async || !ranks.iter().any(|rank| is_running(&pid(rank)))).await;
    cluster.finish().await;
}

#[tokio::test]
async fn serve_starts_a_group_again_and_its_stream_goes_on_with_drafts() {
    let (model, ask) = (Model::trained("deepseek_v3"), crate::drafters::letters(1, 50).tokens(300).seeded(2));
    let flags = ["--prefill=0", "--decode=0", "--both=1", "--tp=2", DP, "--speculate=mtp", "--speculate-tokens=3"];
    let asks = [ask.clone(), ask.clone().seeded(3).tokens(40)];
    let (router, expected) = tokio::join!(Router::serve(&model, &flags), single_worker_answers(&model, &asks));
    let ranks = router.workers().await;
    let pinned = Vec::from_iter(asks.iter().zip(&ranks).map(|(ask, rank)| ask.clone().pinned(id(rank))));
    let answers = router.generate_all(&pinned).await;
    Answer::assert_all_same(&answers, &expected);
    assert!(answers.iter().all(|answer| answer.usage.accepted_draft_tokens > 0));

    let stream = begin_stream(&router, &pinned[0], pid(&ranks[1])).await;
    kill_process(pid(&ranks[1]), Signal::KILL).unwrap();
    stream.finish().await.assert_same(&expected[0]);
    assert_eq!(router.failovers().await, 1);
}

#[tokio::test]
async fn a_rank_encodes_its_own_images() {
    let model = Model::at(Fixture::named("qwen3_vl_moe").folder);
    let ask = crate::images::about(1, &[crate::images::png(50, 4)]);
    let (asks, flags) = ([ask, Ask::new(prompt(2, 30))], ["--prefill=0", "--decode=0", "--both=1", "--tp=2", DP]);
    let (router, expected) = tokio::join!(Router::serve(&model, &flags), single_worker_answers(&model, &asks));
    Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
}

#[tokio::test]
async fn a_model_without_experts_is_refused_once() {
    let (dense, flags) = (Model::tiny(), ["--tp=2", DP, "--port=0", "--grpc-port=0"]);
    let (status, output) = dense.served_by("serve").args(&flags).output().await;
    let errors = Vec::from_iter(output.lines().filter(|line| line.starts_with("error: ")));
    assert!(!status.success() && errors.len() == 1 && errors[0].contains("experts"), "{output}");
}
