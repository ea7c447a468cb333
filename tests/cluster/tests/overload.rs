//! Too many requests, and clients that stop reading or go away.

use baton_tests::{Ask, Cluster, Model, Router, prompt, until};
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

fn completion(max_tokens: u32) -> Value {
    json!({"prompt": prompt(1, 20), "max_tokens": max_tokens, "ignore_eos": true, "temperature": 0})
}

#[tokio::test]
async fn a_burst_beyond_the_queue_is_turned_away_and_the_rest_is_served() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let worker = cluster.worker("both", &["--max-running", "1", "--max-waiting", "3"]).await;
    let body = completion(500);
    let expected = cluster.router.post("/v1/completions", &body).await.ok();

    let burst = join_all((0..40).map(|_| cluster.router.post("/v1/completions", &body)));
    let (replies, health) = tokio::join!(burst, worker.probes.status("/health"));
    assert_eq!(health, Some(200));
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert!(served.len() >= 3 && refused.len() >= 10, "{} served, {} refused", served.len(), refused.len());
    assert!(served.iter().all(|reply| reply.json()["choices"] == expected["choices"]));
    for reply in refused {
        assert!(reply.status == 429 && reply.headers.contains_key("retry-after"), "{reply:?}");
    }
    cluster.finish().await;
}

#[tokio::test]
async fn what_can_never_fit_is_refused_at_entry() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let _workers = cluster.pair(&["--kv-tokens", "512"]).await;
    let ask = async |length| {
        cluster.router.post("/v1/completions", &json!({"prompt": prompt(1, length), "max_tokens": 12})).await
    };
    ask(500).await.ok();
    let refusal = ask(501).await;
    assert_eq!(refusal.status, 400);
    assert!(refusal.text.contains("512"), "{refusal:?}");
    cluster.finish().await;
}

#[tokio::test]
async fn a_more_urgent_request_leaves_the_queue_first() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &["--max-running", "1"]).await);
    let ask = |seed, priority| Ask::new(prompt(seed, 20)).tokens(8000).priority(priority);
    let waiting = async |count: u32| until("a queue", async || router.view(&worker).await["waiting"] == count).await;
    let race = async {
        let blocker = router.open(&ask(0, 0)).await;
        let early = async { router.open(&ask(1, 5)).await.read(1).await };
        let urgent = async {
            waiting(1).await;
            let release = async {
                waiting(2).await;
                drop(blocker);
            };
            tokio::join!(async { router.open(&ask(2, 1)).await.read(1).await }, release);
        };
        tokio::select! {
            biased;
            () = early => panic!("the earlier request ran first"),
            () = urgent => {}
        }
    };
    worker.crawl(race).await;
    worker.thaw();
    cluster.finish().await;
}

#[tokio::test]
async fn a_request_that_waits_past_its_deadline_is_turned_away() {
    let cluster = Cluster::start(&Model::tiny(), &["--queue-timeout-ms", "300"]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &["--max-running", "1"]).await);
    let blocker = router.open(&Ask::new(prompt(0, 20)).tokens(8000).seeded(1).choices(4)).await;
    let refusal = worker.crawl(router.post("/v1/completions", &completion(5))).await;
    assert!(refusal.status == 429 && refusal.headers.contains_key("retry-after"), "{refusal:?}");
    drop(blocker);
    worker.thaw();
    cluster.finish().await;
}

/// Sends a request from a socket with next to no buffer.
async fn send(router: &Router, body: &Value) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(2048).unwrap();
    let mut connection = socket.connect(router.url.trim_start_matches("http://").parse().unwrap()).await.unwrap();
    let body = body.to_string();
    let head = "POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-type: application/json";
    connection.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes()).await.unwrap();
    connection
}

#[tokio::test]
async fn clients_that_stop_reading_or_go_away_hold_up_no_one() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (_prefill, _decode) = cluster.pair(&[]).await;
    let router = &cluster.router;
    let bystander = Ask::new(prompt(2, 100)).tokens(300).seeded(1);
    let expected = router.generate(&bystander).await;

    let mut wordy = completion(400);
    (wordy["stream"], wordy["logprobs"]) = (true.into(), 20.into());
    let mut stalled = join_all((0..50).map(|_| send(router, &wordy))).await;
    for connection in &mut stalled {
        connection.read_u8().await.unwrap();
    }
    router.generate(&bystander).await.assert_same(&expected);
    // The workers finish although nobody reads.
    router.settle().await;

    let leavers = stream::iter(0..2000).for_each_concurrent(16, async |index| {
        let mut body = completion(8000);
        body["stream"] = (index % 4 != 0).into();
        let mut connection = send(router, &body).await;
        if index % 2 == 1 {
            connection.read_u8().await.unwrap();
        }
    });
    let ((), answer) = tokio::join!(leavers, router.generate(&bystander));
    answer.assert_same(&expected);
    assert_eq!(router.failovers().await, 0, "a session with a worker broke");
    cluster.finish().await;
}
