//! Clients that read or send slowly, and more connections than there are files.

use std::net::SocketAddr;
use std::time::Duration;

use baton_tests::Protocol::{Grpc, Http1, Http2 as OverHttp2};
use baton_tests::{Ask, Cluster, Exchange, Host, Http2, Model, Program, Router, grpc_body, prompt, until, within};
use baton_wire::v1::{EmbedRequest, embed_request};
use bytes::Bytes;
use futures::future::join_all;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tonic::Code;

const COMPLETIONS: &str = "/v1/completions";
const GENERATE: &str = "/baton.v1.Inference/Generate";
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
const DROPPED: &str = "did not take its reply";
const WINDOW: u32 = 65_535;

/// A stream that would go on for minutes.
fn endless_stream() -> Bytes {
    let body = json!({"prompt": "a", "n": 32, "max_tokens": 8000, "ignore_eos": true, "logprobs": 5, "stream": true});
    body.to_string().into()
}

/// A whole reply of about 2.5 MB, which is more than a socket takes unread.
fn large_reply() -> Bytes {
    json!({"prompt": prompt(1, 2400), "max_tokens": 0, "echo": true, "logprobs": 128}).to_string().into()
}

#[tokio::test]
async fn slow_readers_are_dropped_alike_and_their_jobs_end() {
    let cluster = Cluster::start(&Model::tiny(), &["--write-timeout-seconds", "1"]).await;
    let (router, _worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let embed = EmbedRequest { inputs: vec![embed_request::Input { token_ids: vec![5] }], ..Default::default() };
    let cases = [
        (Http1, COMPLETIONS, endless_stream(), 0),
        (Http1, COMPLETIONS, large_reply(), 0),
        (OverHttp2, COMPLETIONS, endless_stream(), WINDOW),
        (OverHttp2, COMPLETIONS, large_reply(), WINDOW),
        (OverHttp2, COMPLETIONS, r#"{"prompt": "a", "max_tokens": 1}"#.into(), 0),
        (Grpc, GENERATE, grpc_body(&Ask::new(vec![5]).choices(32).tokens(8000).0), 0),
        (Grpc, "/baton.v1.Inference/Embed", grpc_body(&embed), 0),
    ];
    let open = cases.map(|(protocol, path, body, window)| Exchange::open(router, protocol, path, body, window));
    let unread: Vec<_> = join_all(open).await.into_iter().map(Result::unwrap).collect();
    router.process.until("to drop them", async || router.process.log().matches(DROPPED).count() == unread.len()).await;

    for mut exchange in unread {
        assert_eq!(exchange.status, 200);
        until("the connection to close", async || exchange.connection.as_ref().is_none_or(Http2::is_closed)).await;
        assert_eq!(within("the reply to end", exchange.rest()).await.unwrap_err().code(), Code::Unknown);
    }
    let cancelled = format!("baton_requests_total{{model=\"{}\",outcome=\"cancelled\"", Model::NAME);
    until("the three streams to be cancelled", async || router.metric(&cancelled).await == 3.0).await;
    cluster.finish().await;
}

#[tokio::test]
async fn only_the_stalled_stream_is_dropped_and_a_steady_reader_may_take_long() {
    let cluster = Cluster::start(&Model::tiny(), &["--write-timeout-seconds", "3"]).await;
    let (router, _worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let shared = Http2::connect(router.http_address, WINDOW).await;
    let mut stalled = shared.post(COMPLETIONS, large_reply()).await.unwrap();
    let read_steadily = async |opened: Result<Exchange, tonic::Status>| {
        let (mut exchange, mut all) = (opened.unwrap(), Vec::new());
        while let Some(bytes) = exchange.chunk().await.unwrap() {
            all.extend_from_slice(&bytes);
            sleep(Duration::from_micros(2) * bytes.len() as u32).await;
        }
        // At two microseconds a byte, this is longer than the timeout.
        assert!(all.len() > 2_000_000, "{}", all.len());
        serde_json::from_slice::<serde_json::Value>(&all).unwrap();
    };
    let beside = async { read_steadily(shared.post(COMPLETIONS, large_reply()).await).await };
    let alone = async { read_steadily(Exchange::open(router, Http1, COMPLETIONS, large_reply(), 0).await).await };
    tokio::join!(beside, alone);

    router.process.until("to drop one", async || router.process.log().matches(DROPPED).count() == 1).await;
    assert!(stalled.rest().await.is_err());
    cluster.finish().await;
}

#[tokio::test]
async fn slow_senders_on_http2_and_grpc_are_told_so() {
    let cluster = Cluster::start(&Model::tiny(), &["--read-timeout-seconds", "2"]).await;
    let outcome = async |address, path| {
        let connection = Http2::connect(address, WINDOW).await;
        let (reply, mut body) = connection.begin(path).await;
        body.send_data(Bytes::from_static(&[0, 0, 0, 0, 9]), false).unwrap();
        within(path, Exchange::of_stream(reply)).await.map(|exchange| exchange.status).map_err(|status| status.code())
    };
    let Router { http_address: http, grpc_address: grpc, .. } = cluster.router;
    let outcomes = tokio::join!(outcome(http, COMPLETIONS), outcome(grpc, GENERATE), outcome(grpc, HEALTH_CHECK));
    assert_eq!(outcomes, (Ok(408), Err(Code::DeadlineExceeded), Err(Code::Internal)));
    cluster.finish().await;
}

async fn idle_connections(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(TcpStream::connect(address).await.expect("this test needs about 7,000 open files"));
    }
    connections
}

#[tokio::test]
async fn health_answers_at_the_limit_of_open_files() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let program = Program::baton("router").flag("--etcd", &cluster.etcd.url).under(&["prlimit", "--nofile=256:1024"]);
    let router = Router::spawn(Host::LOOPBACK, program);
    router.answers("/health").await;
    assert!(router.process.log().contains("the limit of 1024 open files leaves room for 640 client connections"));

    let early = Http2::connect(router.http_address, WINDOW).await;
    early.post("/tokenize", "{}".into()).await.unwrap();
    let mut idle = Vec::new();
    for more in [1100, 3900] {
        idle.extend(idle_connections(router.http_address, more).await);
        idle.extend(idle_connections(router.grpc_address, 200).await);
        assert_eq!(router.status("/health").await, Some(200));
        let refusal = router.get("/v1/models").await;
        assert!(refusal.status == 503 && refusal.text.contains("limit of open files"), "{refusal:?}");
        let call = async |path| Exchange::open(&router, Grpc, path, grpc_body(&()), WINDOW).await?.rest().await;
        call(HEALTH_CHECK).await.unwrap();
        assert_eq!(call(GENERATE).await.unwrap_err().code(), Code::Unavailable);
    }

    // The router still has files with which to reach a new worker.
    let _worker = cluster.worker("both", &[]).await;
    let is_served = async || early.post(COMPLETIONS, r#"{"prompt": "a"}"#.into()).await.unwrap().status == 200;
    until("the new worker to serve", is_served).await;
    assert!(!router.process.log().contains("cannot accept"));
    drop(idle);
    router.answers("/ready").await;
    cluster.finish().await;
}

#[tokio::test]
async fn idle_connections_do_not_starve_a_workers_probes() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let worker = cluster.worker("both", &[]).await;
    let limit = Rlimit { current: Some(1024), maximum: Some(1024) };
    prlimit(Pid::from_raw(worker.pid() as i32), Resource::Nofile, limit).unwrap();
    let _idle = idle_connections(worker.probes.url.trim_start_matches("http://").parse().unwrap(), 1100).await;
    assert_eq!(worker.probes.status("/health").await, Some(200));
    cluster.another_router(&[]).await.sees(&worker).await;
    cluster.finish().await;
}
