//! A worker dies or freezes, and the client sees the answer that it would have had anyway.

use baton_tests::{Answer, Ask, Cluster, Model, Stream, Worker, prompt, single_worker_answers, until, within};
use futures::future::join_all;
use serde_json::json;
use tonic::Code;

use crate::workload::Workload;

#[tokio::test]
async fn streams_move_to_another_decode_worker_after_a_kill() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (_prefill, doomed) = cluster.pair(&[]).await;
    let running = doomed.crawl(workload.begin(&cluster.router)).await;
    let spare = doomed.crawl(cluster.worker("decode", &[])).await;
    doomed.kill();
    running.finish().await;
    assert!(cluster.router.failovers().await > 0);
    assert!(cluster.router.figure(&spare, "/transfer/bytes_received").await > 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_prefill_worker_decodes_when_the_last_decode_worker_dies() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (_prefill, decode) = cluster.pair(&[]).await;
    let running = decode.crawl(workload.begin(&cluster.router)).await;
    decode.kill();
    running.finish().await;
    assert!(cluster.router.failovers().await > 0);
    workload.pass(&cluster.router).await;
    cluster.finish().await;
}

#[tokio::test]
async fn streams_leave_a_frozen_decode_worker_which_serves_again_once_thawed() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let (_prefill, decode) = cluster.pair(&[]).await;
    decode.crawl(workload.begin(&cluster.router)).await.finish().await;
    assert!(cluster.router.failovers().await > 0);

    decode.thaw();
    cluster.router.sees(&decode).await;
    let before = cluster.router.figure(&decode, "/transfer/bytes_received").await;
    cluster.router.generate(&Ask::new(prompt(99, 100))).await;
    assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > before);
    cluster.finish().await;
}

/// Long prompts, a pool that holds only one of them, and `fault` while the first is on its way.
async fn interrupt_a_transfer(transport: &str, fault: impl Fn(&Worker, &Worker)) {
    let model = Model::tiny();
    let asks = [Ask::new(prompt(1, 6000)).seeded(1), Ask::new(prompt(2, 5000)).tokens(600)];
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let (prefill, decode) = cluster.pair(&["--transport", transport, "--kv-tokens", "6144"]).await;
    let router = &cluster.router;

    let interrupt = async {
        prefill.crawl(router.holds_pages(&prefill)).await;
        fault(&prefill, &decode);
    };
    let ((), first) = tokio::join!(biased; interrupt, router.generate(&asks[0]));
    first.assert_same(&expected[0]);
    assert!(router.failovers().await > 0);

    // The next request takes over the pages that a frozen worker may still mean to write.
    let mut second = router.open(&asks[1]).await;
    second.read(1).await;
    [&prefill, &decode].into_iter().filter(|worker| worker.is_running()).for_each(|worker| worker.thaw());
    second.finish().await.assert_same(&expected[1]);
    Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
    cluster.finish().await;
}

macro_rules! on_each_transport {
    ($($name:ident: $fault:expr;)*) => {$(
        mod $name {
            #[tokio::test]
            async fn tcp() {
                super::interrupt_a_transfer("tcp", $fault).await;
            }

            #[tokio::test]
            async fn ucx() {
                super::interrupt_a_transfer("ucx", $fault).await;
            }
        }
    )*};
}

on_each_transport! {
    the_sender_is_killed: |prefill, _| prefill.kill();
    the_sender_freezes_and_writes_late: |prefill, _| prefill.freeze();
    the_receiver_is_killed: |prefill, decode| { decode.kill(); prefill.thaw() };
    the_receiver_freezes: |prefill, decode| { decode.freeze(); prefill.thaw() };
}

#[tokio::test]
async fn workers_restarted_on_their_ports_pair_again() {
    for transport in ["tcp", "ucx"] {
        let cluster = Cluster::split(&Model::tiny()).await;
        let (prefill, decode) = cluster.pair(&["--transport", transport]).await;
        let ask = Ask::new(prompt(1, 200));
        let expected = cluster.router.generate(&ask).await;
        for (salt, restarted) in [("a", &prefill), ("b", &decode)] {
            let old_id = cluster.router.id_of(restarted).await;
            cluster.restart(restarted).await;
            assert_ne!(cluster.router.id_of(restarted).await, old_id);
            let before = cluster.router.figure(&decode, "/transfer/bytes_received").await;
            cluster.router.generate(&ask.clone().salted(salt)).await.assert_same(&expected);
            assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > before);
        }
        cluster.finish().await;
    }
}

#[tokio::test]
async fn with_no_worker_left_streams_end_in_an_error_and_requests_get_503() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let router = &cluster.router;
    let body = json!({"prompt": "Hello", "max_tokens": 8000, "ignore_eos": true});
    assert_eq!(router.post("/v1/completions", &body).await.status, 503);

    let worker = cluster.worker("both", &[]).await;
    let ask = Ask::new(prompt(1, 10)).tokens(8000);
    let (over_http, over_grpc) =
        worker.crawl(async { tokio::join!(router.events("/v1/completions", &body), router.open(&ask)) }).await;
    worker.kill();
    let events = over_http.rest().await;
    assert!(events.last().unwrap()["error"]["message"].is_string(), "{:?}", events.last());
    assert!(events.iter().all(|event| event["choices"][0]["finish_reason"].is_null()));
    assert_eq!(over_grpc.try_finish().await.unwrap_err().code(), Code::Unavailable);

    let refusal = router.post("/v1/completions", &body).await;
    assert_eq!(refusal.status, 503);
    assert!(refusal.headers.contains_key("retry-after"));
    assert_eq!((router.status("/health").await, router.status("/ready").await), (Some(200), Some(503)));
    cluster.finish().await;
}

#[tokio::test]
async fn a_request_that_kills_each_worker_it_meets_is_given_up() {
    let cluster = Cluster::start(&Model::tiny(), &["--disaggregate", "never"]).await;
    let router = &cluster.router;
    let workers = join_all((0..5).map(|_| cluster.worker("both", &["--max-prefill-tokens", "1"]))).await;
    // Its prompt takes 8,000 steps, so it never gets as far as a token.
    let poisonous = Ask::new(prompt(1, 8000));
    let poison = async {
        loop {
            for entry in router.workers().await.iter().filter(|entry| entry["running"] != 0) {
                workers.iter().filter(|worker| entry["pid"] == worker.pid()).for_each(|worker| worker.kill());
            }
        }
    };
    tokio::select! {
        outcome = router.try_generate(&poisonous) => assert!(outcome.is_err()),
        () = poison => {}
    }
    assert_eq!(workers.iter().filter(|worker| !worker.is_running()).count(), 3);
    router.generate(&Ask::new(prompt(2, 10))).await;
    cluster.finish().await;
}

/// A router that does not mind frozen workers, and a long stream that it has begun on one of `count` of them.
async fn a_stream_among(count: usize, ask: &Ask) -> (Cluster, Vec<Worker>, Stream) {
    let cluster = Cluster::start(&Model::tiny(), &["--disaggregate", "never", "--worker-timeout-ms", "600000"]).await;
    let workers = join_all((0..count).map(|_| cluster.worker("both", &[]))).await;
    let pinned = ask.clone().pinned(&cluster.router.id_of(&workers[0]).await);
    workers.iter().for_each(|worker| worker.freeze());
    let stream = workers[0].crawl(cluster.router.open(&pinned)).await;
    (cluster, workers, stream)
}

/// Finds which of the frozen workers has the stream, lets it add a token, and kills it.
async fn kill_its_worker<'a>(stream: &mut Stream, cluster: &Cluster, workers: &'a [Worker]) -> &'a Worker {
    let received = cluster.router.metric("baton_generated_tokens_total").await as usize;
    let find = async {
        for worker in workers.iter().filter(|worker| worker.is_running()).cycle() {
            if worker.crawl(worker.probes.metric("baton_worker_requests_running")).await > 0.0 {
                return worker;
            }
        }
        panic!("no worker is left");
    };
    let worker = within("a worker to take the stream", find).await;
    worker.crawl(stream.read(received + 1)).await;
    let failovers = cluster.router.failovers().await;
    worker.kill();
    until("the stream to move", async || cluster.router.failovers().await > failovers).await;
    worker
}

#[tokio::test]
async fn a_stream_outlives_three_workers_that_stay_down() {
    let ask = Ask::new(prompt(1, 10)).tokens(4000);
    let expected = single_worker_answers(&Model::tiny(), std::slice::from_ref(&ask)).await;
    let (cluster, workers, mut stream) = a_stream_among(4, &ask).await;
    for _ in 0..3 {
        kill_its_worker(&mut stream, &cluster, &workers).await;
    }
    workers.iter().filter(|worker| worker.is_running()).for_each(|worker| worker.thaw());
    stream.finish().await.assert_same(&expected[0]);
    cluster.finish().await;
}

#[tokio::test]
async fn a_stream_outlives_five_workers_that_come_back() {
    let ask = Ask::new(prompt(1, 10)).tokens(4000);
    let expected = single_worker_answers(&Model::tiny(), std::slice::from_ref(&ask)).await;
    let (cluster, workers, mut stream) = a_stream_among(2, &ask).await;
    for _ in 0..5 {
        let killed = kill_its_worker(&mut stream, &cluster, &workers).await;
        killed.respawn();
        until("it to join", async || cluster.router.metric("baton_workers{").await == 2.0).await;
        killed.freeze();
    }
    workers.iter().for_each(|worker| worker.thaw());
    stream.finish().await.assert_same(&expected[0]);
    assert!(cluster.router.failovers().await >= 5);
    cluster.finish().await;
}

#[tokio::test]
async fn the_work_of_a_dead_or_frozen_router_is_dropped() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (_prefill, decode) = cluster.pair(&[]).await;
    for kill in [true, false] {
        let doomed = cluster.another_router(&["--disaggregate", "always"]).await;
        doomed.sees(&decode).await;
        let _stream = decode.crawl(doomed.open(&Ask::new(prompt(1, 100)).tokens(8000).seeded(1).choices(4))).await;
        if kill {
            doomed.process.kill()
        } else {
            doomed.process.freeze()
        }
        decode.thaw();
        cluster.router.generate(&Ask::new(prompt(2, 100))).await;
        until("the pages to come back", async || cluster.router.view(&decode).await["pages"]["in_use"] == 0).await;
    }
    cluster.finish().await;
}
