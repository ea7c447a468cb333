//! Tensor and pipeline parallelism, with every rank a process.

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Ask, Cluster, Host, Model, Port, Worker, prompt, single_worker_answers, until};
use rustix::process::{Pid, Signal, kill_process};

/// Two KV heads, so that four ranks must share them.
pub fn model() -> Model {
    Model::generate(GeneratedLlama { heads: 4, kv_heads: 2, layers: 3, ..GeneratedLlama::tiny(1) })
}

fn asks(seed: u64) -> Vec<Ask> {
    vec![
        Ask::new(prompt(seed, 70)).tokens(20).scoring_prompt(),
        Ask::new(prompt(seed + 100, 33)).tokens(8).seeded(3).choices(2),
    ]
}

pub fn ranks_of(worker: &Worker) -> Vec<Pid> {
    worker.children().into_iter().map(|pid| Pid::from_raw(pid as i32).unwrap()).collect()
}

pub fn is_running(pid: &Pid) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn every_pair_of_shapes_gives_the_single_workers_bits() {
    let model = model();
    let cluster = Cluster::split(&model).await;
    let mut sides = [Vec::new(), Vec::new()];
    for (role, side) in ["prefill", "decode"].into_iter().zip(&mut sides) {
        for (tp, pp) in ["1", "2", "4"].into_iter().flat_map(|tp| [(tp, "1"), (tp, "2")]) {
            let worker = cluster.worker(role, &["--tp", tp, "--pp", pp, "--max-prefill-tokens", "24"]).await;
            side.push((cluster.router.id_of(&worker).await, worker));
        }
    }
    assert_eq!(cluster.router.workers().await.len(), 12, "a group registers as one worker");
    assert_eq!(ranks_of(&sides[0][5].1).len(), 8);

    let expected = single_worker_answers(&model, &asks(1)).await;
    for (prefill_id, prefill) in &sides[0] {
        for (decode_id, decode) in &sides[1] {
            let before = cluster.router.figure(decode, "/transfer/bytes_received").await;
            let pin = |ask: Ask| ask.salted(&format!("{prefill_id} {decode_id}")).pinned(prefill_id).pinned(decode_id);
            let answers = cluster.router.generate_all(&asks(1).into_iter().map(pin).collect::<Vec<_>>()).await;
            baton_tests::Answer::assert_all_same(&answers, &expected);
            assert!(cluster.router.figure(decode, "/transfer/bytes_received").await > before);
        }
        assert!(cluster.router.figure(prefill, "/transfer/bytes_sent").await > 0);
    }
    assert_eq!(cluster.router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn ranks_take_the_path_that_the_transport_flag_allows() {
    let (model, asks) = (model(), asks(3));
    let expected = single_worker_answers(&model, &asks).await;
    for (transport, path) in [("auto", "ucx/sysv"), ("tcp", "tcp")] {
        let cluster = Cluster::start(&model, &[]).await;
        let group = cluster.worker("both", &["--tp", "2", "--pp", "2", "--transport", transport]).await;
        baton_tests::Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
        assert!(group.log().contains(&format!("1:{path} 2:{path}")), "{}", group.log());
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_group_fails_as_one_and_its_stream_goes_on_elsewhere() {
    let (model, ask) = (model(), Ask::new(prompt(5, 40)).tokens(400).seeded(1));
    let expected = single_worker_answers(&model, std::slice::from_ref(&ask)).await.remove(0);
    for signal in [Signal::KILL, Signal::STOP] {
        let cluster = Cluster::start(&model, &[]).await;
        let group = cluster.worker("both", &["--tp", "2", "--pp", "2"]).await;
        let _spare = cluster.worker("both", &[]).await;
        let (ranks, pinned) = (ranks_of(&group), ask.clone().pinned(&cluster.router.id_of(&group).await));
        let begin = async {
            let mut stream = cluster.router.open(&pinned).await;
            stream.read(3).await;
            stream
        };
        let stream = group.crawl(begin).await;
        kill_process(ranks[2], signal).unwrap();
        group.thaw();
        stream.finish().await.assert_same(&expected);
        assert!(!group.wait().await.success());
        until("every rank has ended", async || !ranks.iter().any(is_running)).await;
        let log = group.log();
        let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(errors.len() == 1 && errors[0].contains("rank"), "{log}");
        assert_eq!(cluster.router.failovers().await, 1);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_group_spans_hosts_and_stops_together() {
    let (model, port) = (model(), Port::reserve());
    let cluster = Cluster::start(&model, &["--cluster-secret", "right"]).await;
    let leader = Host::LOOPBACK.address(&port).to_string();
    let host = |index, secret| {
        let flags = ["--tp", "2", "--pp", "2", "--group-hosts", "2", "--group-leader", &leader];
        let flags = [&flags[..], &["--group-index", index, "--cluster-secret", secret]].concat();
        Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &model, "both", &flags)
    };
    let (stranger, first) = (host("1", "wrong"), host("0", "right"));
    stranger.until("is refused", async || stranger.log().contains("its cluster secret or")).await;
    stranger.kill();
    let second = host("1", "right");
    cluster.router.sees(&first).await;
    assert_eq!([ranks_of(&first).len(), ranks_of(&second).len()], [2, 2]);

    let answers = cluster.router.generate_all(&asks(2)).await;
    baton_tests::Answer::assert_all_same(&answers, &single_worker_answers(&model, &asks(2)).await);
    cluster.router.settle().await;
    first.stop().await;
    assert!(second.wait().await.success());
    cluster.finish().await;
}

#[tokio::test]
async fn an_upgraded_host_waits_until_its_leader_is_upgraded_too() {
    let model = model();
    let old = [["--tp=2", "--group-revision=new"], ["--pp=2", "--group-revision=old"]];
    for (old, reason) in old.into_iter().zip(["its --tp, --pp or flags", "--group-revision differs"]) {
        let (cluster, port) = (Cluster::start(&model, &[]).await, Port::reserve());
        let leader = Host::LOOPBACK.address(&port).to_string();
        let host = |index, release: [&str; 2]| {
            let flags = ["--group-hosts=2", "--group-leader", &leader, "--group-index", index, release[0], release[1]];
            Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &model, "both", &flags)
        };
        let new = ["--pp=2", "--group-revision=new"];
        let (old_first, second) = (host("0", old), host("1", new));
        second.until("is refused", async || second.log().contains(reason)).await;
        old_first.kill();
        let first = host("0", new);
        cluster.router.sees(&first).await;
        let answers = cluster.router.generate_all(&asks(4)).await;
        baton_tests::Answer::assert_all_same(&answers, &single_worker_answers(&model, &asks(4)).await);
        assert_eq!(second.log().matches(reason).count(), 1, "{}", second.log());
        cluster.finish().await;
    }
}

#[tokio::test]
async fn every_host_of_a_group_says_why_it_failed() {
    let model = model();
    let cluster = Cluster::start(&model, &[]).await;
    for (flag, [first, second]) in [("--max-model-len", ["128", "64"]), ("--kv-type", ["fp8", "bf16"])] {
        let port = Port::reserve();
        let leader = Host::LOOPBACK.address(&port).to_string();
        let hosts = [("0", first), ("1", second)].map(|(index, value)| {
            let flags = ["--tp=2", "--group-hosts=2", "--group-leader", &leader, "--group-index", index, flag, value];
            Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &model, "both", &flags)
        });
        for host in hosts {
            assert!(!host.wait().await.success());
            assert_eq!(host.log().matches(&format!("rank 1 has another {flag}")).count(), 1, "{}", host.log());
        }
    }
    cluster.finish().await;
}

#[tokio::test]
async fn a_shape_that_cannot_work_is_refused_with_the_reason() {
    let model = model();
    for (flag, reason) in [("--tp", "the model's 4 attention heads"), ("--pp", "the model's 3 layers")] {
        let (status, output) =
            model.served_by("serve").args(&[flag, "5", "--port", "0", "--grpc-port", "0"]).output().await;
        assert!(!status.success() && output.contains(reason), "{output}");
    }
    let open = ["--etcd", "http://127.0.0.1:1", "--host", "0.0.0.0", "--tp", "2", "--group-hosts", "2"];
    let (status, output) = model.served_by("worker").args(&open).output().await;
    assert!(!status.success() && output.contains("needs --cluster-secret"), "{output}");
}

#[tokio::test]
async fn a_group_with_fewer_transfer_ports_than_ranks_still_takes_handoffs() {
    let (cluster, port) = (Cluster::split(&model()).await, Port::reserve());
    let flags = ["--tp", "2", "--transport", "tcp", "--transfer-ports", &port.to_string()];
    let (_prefill, decode) = tokio::join!(cluster.worker("prefill", &[]), cluster.worker("decode", &flags));
    cluster.router.generate(&Ask::new(prompt(1, 70))).await;
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}
