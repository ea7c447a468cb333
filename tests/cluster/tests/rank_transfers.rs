//! Pages go from the ranks of one group to the ranks of another, and only those for storage pass through a leader.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Ask, Cluster, Host, Model, Port, Router, Worker, prompt, single_worker_answers};
use rustix::process::{Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::groups::{self, ranks_of};

/// Its pages are large beside its steps, and four ranks must share its KV heads.
const SHAPE: GeneratedLlama =
    GeneratedLlama { heads: 4, kv_heads: 2, head_dim: 64, layers: 3, ..GeneratedLlama::tiny(1) };
const PAGE_BYTES: u64 = (16 * 2 * 2 * SHAPE.layers * SHAPE.kv_heads * SHAPE.head_dim) as u64;

/// A group on two hosts, whose ranks all reach their leader through a relay that counts the bytes.
struct WatchedGroup {
    leader: Worker,
    _follower: Worker,
    relayed: Arc<AtomicU64>,
    _port: Port,
}

async fn pass_on(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, relayed: Arc<AtomicU64>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        relayed.fetch_add(count as u64, Ordering::Relaxed);
        if to.write_all(&buffer[..count]).await.is_err() {
            return;
        }
    }
}

async fn relay(listener: TcpListener, leader: SocketAddr, relayed: Arc<AtomicU64>) {
    while let Ok((rank, _)) = listener.accept().await {
        // A rank that comes before its leader asks again.
        let Ok(leader) = TcpStream::connect(leader).await else { continue };
        [&rank, &leader].into_iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        let ((from_rank, to_rank), (from_leader, to_leader)) = (rank.into_split(), leader.into_split());
        tokio::spawn(pass_on(from_rank, to_leader, relayed.clone()));
        tokio::spawn(pass_on(from_leader, to_rank, relayed.clone()));
    }
}

impl WatchedGroup {
    async fn start(cluster: &Cluster, role: &str, flags: &[&str]) -> Self {
        let (port, relayed) = (Port::reserve(), Arc::new(AtomicU64::new(0)));
        // The leader listens on that port of its own address.
        let address = SocketAddr::from((Ipv4Addr::new(127, 0, 0, 2), port.number));
        tokio::spawn(relay(TcpListener::bind(address).await.unwrap(), Host::LOOPBACK.address(&port), relayed.clone()));
        let [leader, _follower] = ["--group-index=0", "--group-index=1"].map(|index| {
            let flags = [flags, &["--group-hosts=2", &format!("--group-leader={address}"), index]].concat().join(" ");
            Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, role, &Vec::from_iter(flags.split(' ')))
        });
        cluster.router.sees(&leader).await;
        Self { leader, _follower, relayed, _port: port }
    }

    /// The bytes that the leader and its ranks have exchanged since the last call.
    fn take_relayed(&self) -> u64 {
        self.relayed.swap(0, Ordering::Relaxed)
    }
}

#[tokio::test]
async fn no_page_of_a_handoff_or_of_a_fetch_passes_through_a_leader() {
    const PAGES: u64 = 100;
    let (model, ask) = (Model::generate(SHAPE), Ask::new(prompt(1, 16 * PAGES as usize + 1)).tokens(4).seeded(1));
    let expected = single_worker_answers(&model, std::slice::from_ref(&ask)).await.remove(0);
    let cluster = Cluster::split(&model).await;
    let router = &cluster.router;
    let (prefill, decode) = tokio::join!(
        WatchedGroup::start(&cluster, "prefill", &["--tp=2", "--pp=2"]),
        WatchedGroup::start(&cluster, "decode", &["--tp=4"]),
    );
    let check = |groups: [&WatchedGroup; 2]| {
        for relayed in groups.map(WatchedGroup::take_relayed) {
            println!("{relayed} bytes crossed a leader, beside {} of pages", PAGES * PAGE_BYTES);
            assert!((1..PAGES * PAGE_BYTES / 20).contains(&relayed), "{relayed} bytes crossed a leader");
        }
    };

    router.generate(&ask).await.assert_same(&expected);
    router.settle().await;
    // Two ranks hold each KV head.
    assert_eq!(router.figure(&decode.leader, "/transfer/bytes_received").await, 2 * PAGES * PAGE_BYTES);
    check([&prefill, &decode]);

    prefill.leader.stop().await;
    let other = WatchedGroup::start(&cluster, "both", &["--pp=2"]).await;
    let fetched = router.generate(&ask.pinned(&router.id_of(&other.leader).await)).await;
    fetched.assert_same(&expected);
    router.settle().await;
    assert_eq!(router.figure(&other.leader, "/transfer/bytes_received").await, PAGES * PAGE_BYTES);
    assert_eq!(router.figure(&decode.leader, "/transfer/bytes_sent").await, PAGES * PAGE_BYTES);
    check([&decode, &other]);
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn what_one_slicing_stores_every_other_loads() {
    let (model, folder) = (Model::generate(SHAPE), TempDir::new().unwrap());
    let ask = Ask::new(prompt(2, 161)).tokens(4).seeded(1);
    let expected = single_worker_answers(&model, std::slice::from_ref(&ask)).await.remove(0);
    let cluster = Cluster::start(&model, &[]).await;
    let storage = ["--cache-dir", folder.path().to_str().unwrap(), "--cache-deadline-ms=60000"];
    for (shape, cached) in [(["--tp=4", "--pp=2"], 0), (["--tp=1", "--pp=1"], 160), (["--tp=3", "--pp=1"], 160)] {
        let worker = cluster.worker("both", &[&storage[..], &shape].concat()).await;
        let answer = cluster.router.generate(&ask).await;
        answer.assert_same(&expected);
        assert_eq!(answer.usage.cached_tokens, cached, "{shape:?}");
        cluster.router.settle().await;
        worker.stop().await;
    }
    cluster.finish().await;
}

/// Hands a prompt from a pipeline to tensor-parallel ranks, and then kills a rank of one side during another handoff.
/// Returns the path that the first handoff took at each end.
pub async fn kill_a_rank_in_mid_transfer(model: &Model, role: &str, flags: &[&str]) -> [String; 2] {
    let asks = [Ask::new(prompt(3, 70)).tokens(4).seeded(1), Ask::new(prompt(4, 400)).tokens(4).seeded(1)];
    // An emulated machine can be silent for longer than a real worker may.
    let patient = "--worker-timeout-ms=60000";
    let alone = ["--prefill=0", "--decode=0", "--both=1", patient];
    let expected = Router::serve(model, &alone).await.generate_each_alone(&asks).await;
    let cluster = Cluster::start(model, &["--disaggregate=always", patient]).await;
    let router = &cluster.router;
    let start = async |role, shape| cluster.worker(role, &[flags, &[shape, "--max-prefill-tokens=16"]].concat()).await;
    let (prefill, decode) = tokio::join!(start("prefill", "--pp=2"), start("decode", "--tp=2"));
    router.generate(&asks[0]).await.assert_same(&expected[0]);
    router.settle().await;
    let path = async |worker| router.view(worker).await["transfer"]["transport"].as_str().unwrap().to_owned();
    let paths = [path(&prefill).await, path(&decode).await];
    assert!(router.figure(&decode, "/transfer/bytes_received").await > 0);

    let (victim, survivor) = if role == "prefill" { (&prefill, &decode) } else { (&decode, &prefill) };
    let steps = async || prefill.probes.metric("baton_worker_step_seconds_count").await;
    let steps_before = steps().await;
    let interrupt = async {
        // Each step's page leaves when the step is complete, and the prompt has 25.
        prefill.crawl(prefill.until("to send some pages", async || steps().await >= steps_before + 3.0)).await;
        kill_process(ranks_of(victim)[1], Signal::KILL).unwrap();
        survivor.until("to miss the rank", async || survivor.log().contains("lost the transfer peer")).await;
        prefill.thaw();
        assert!(!victim.wait().await.success());
        // Nothing else could decode.
        if role == "decode" { Some(start("decode", "--pp=2").await) } else { None }
    };
    let (answer, _heir) = tokio::join!(router.generate(&asks[1]), interrupt);
    answer.assert_same(&expected[1]);
    assert!(router.failovers().await > 0 && survivor.is_running());
    cluster.finish().await;
    paths
}

#[tokio::test]
async fn a_rank_that_dies_in_mid_transfer_changes_no_answer() {
    for (role, transport, path) in [("prefill", "--transport=tcp", "tcp"), ("decode", "--transport=auto", "ucx/sysv")] {
        assert_eq!(kill_a_rank_in_mid_transfer(&groups::model(), role, &[transport]).await, [path; 2]);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn over_rdma_a_rank_that_dies_in_mid_transfer_changes_no_answer() {
    for role in ["prefill", "decode"] {
        let paths =
            kill_a_rank_in_mid_transfer(&groups::model(), role, &["--transport=rdma", "--kv-tokens=1024"]).await;
        assert!(paths.iter().all(|path| path.starts_with("ucx/rc_")), "{paths:?}");
    }
}
