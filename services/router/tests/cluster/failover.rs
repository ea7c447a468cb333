//! Streams whose workers die, freeze, drain or leave discovery.

use baton_router::cluster::FailoverView;
use baton_wire::internal::Outcome;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// Gives a stream that has had three tokens of each choice on the returned worker, and stands still.
async fn held_stream(router: &Router, choices: u32) -> (Worker, Reader) {
    let decode = router.add(Role::Decode).await;
    decode.controls().hold_at = Some(3);
    let mut reader = router.submit(&job(40, choices, 10));
    reader.read(3).await;
    (decode, reader)
}

#[tokio::test]
async fn a_killed_decode_workers_stream_ends_on_the_prefill_worker() {
    let router = Router::start(ALWAYS);
    let prefill = router.add(Role::Prefill).await;
    let (decode, mut reader) = held_stream(&router, 2).await;
    let lost = FailoverView { worker: decode.id.clone(), cause: "worker_lost".into() };
    drop(decode);
    assert_eq!(reader.finish().await.failovers, 1);
    assert_eq!(router.cluster.recent_requests()[0].failed_over_from, [lost]);
    let resumed = prefill.starts().remove(1);
    assert_eq!((resumed.route, resumed.job.unwrap().choices[1].generated.len()), (None, 3));
    router.assert_metric(r#"baton_failovers_total{model="m",cause="worker_lost"} 1"#);
}

#[tokio::test]
async fn a_frozen_worker_is_left_and_used_again_once_it_thaws() {
    let router = Router::start(&["--worker-timeout-ms", "3000"]);
    let (frozen, mut reader) = held_stream(&router, 1).await;
    let _spare = router.add(Role::Decode).await;
    frozen.controls().frozen = true;
    assert!(reader.finish().await.failovers > 0);
    frozen.controls().frozen = false;
    eventually(async || router.state_of(&frozen).await.as_deref() == Some("ready")).await;
}

/// Passes on a worker's bytes at 400 kB/s at most, for one connection.
async fn slow_link(listener: TcpListener, worker: SocketAddr) -> std::io::Result<()> {
    let (mut near, mut far) = (listener.accept().await?.0, TcpStream::connect(worker).await?);
    let ((mut orders, mut to_router), (mut reports, mut to_worker)) = (near.split(), far.split());
    let trickle = async {
        let mut piece = vec![0; 8000];
        while let length @ 1.. = reports.read(&mut piece).await? {
            to_router.write_all(&piece[..length]).await?;
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    tokio::try_join!(copy(&mut orders, &mut to_worker), trickle).map(drop)
}

#[tokio::test]
async fn a_report_that_outlasts_the_worker_timeout_is_not_silence() {
    let router = Router::start(&["--worker-timeout-ms", "1500"]);
    let mut worker = Worker::start(mock::worker_info("m", Role::Both), "127.0.0.1:0");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = std::mem::replace(&mut worker.address, listener.local_addr().unwrap());
    tokio::spawn(slow_link(listener, address));
    let _worker = router.connect(worker).await;
    // Each score takes seven bytes, so the report is on its way for over two seconds.
    let scoring = Job { prompt_logprobs: Some(Default::default()), ..job(130_000, 0, 0) };
    let mut reader = router.submit(&scoring);
    assert_eq!(reader.finish().await.failovers, 0);
    assert_eq!(reader.prompt.unwrap().logprobs.len(), 129_999);
}

#[tokio::test]
async fn a_draining_worker_hands_over_its_stream_and_is_the_prefix_source() {
    let router = Router::start(&[]);
    let (draining, mut reader) = held_stream(&router, 1).await;
    draining.controls().load.draining = true;
    eventually(async || !router.cluster.ready()).await;
    let successor = router.add(Role::Decode).await;
    reader.finish().await;
    let source = successor.starts().remove(0).prefix_source.unwrap();
    assert_eq!((&source.id, source.tokens), (&draining.id, 32));
}

#[tokio::test]
async fn a_new_worker_at_an_old_address_is_a_new_worker() {
    let router = Router::start(&[]);
    let old = router.add(Role::Both).await;
    let address = old.address.to_string();
    drop(old);
    let new = router.connect(Worker::start(mock::worker_info("m", Role::Both), &address)).await;
    router.submit(&job(40, 1, 4)).finish().await;
    assert_eq!((router.cluster.view().await.workers.len(), new.starts().len()), (1, 1));
}

#[tokio::test]
async fn with_no_worker_left_a_stream_ends_in_an_error() {
    let router = Router::start(&[]);
    let (decode, mut reader) = held_stream(&router, 1).await;
    drop(decode);
    assert!(matches!(reader.end().await, Err(Refusal::Unavailable(_))));
    assert!(matches!(router.cluster.resolve(None), Err(Refusal::Unavailable(_))));
}

#[tokio::test]
async fn a_request_that_always_fails_is_given_up_with_the_workers_words() {
    let router = Router::start(&[]);
    let worker = router.add(Role::Both).await;
    worker.controls().refusals = vec![Outcome::Failed; 9];
    let end = router.submit(&job(40, 1, 4)).end().await;
    assert!(matches!(end, Err(Refusal::Failed(message)) if message.ends_with("OUTCOME_FAILED")));
    assert_eq!(worker.starts().len(), 3);
}

#[tokio::test]
async fn leaving_discovery_stops_new_work_but_no_stream() {
    let router = Router::start(&[]);
    let (unlisted, mut reader) = held_stream(&router, 1).await;
    let _other = router.add(Role::Decode).await;
    router.listed.remove(unlisted.address);
    eventually(async || router.state_of(&unlisted).await.unwrap() == "unlisted").await;
    unlisted.controls().hold_at = None;
    assert_eq!(reader.finish().await.failovers, 0);
    for _ in 0..3 {
        router.submit(&job(40, 1, 4)).finish().await;
    }
    assert_eq!(unlisted.starts().len(), 1);
}
