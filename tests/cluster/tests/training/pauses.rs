//! What each kind of pause does with a stream that has begun, and with a request that comes meanwhile.

use baton_tests::{Answer, Ask, Cluster, Router, Stream, Worker, single_worker, until};
use baton_wire::v1::FinishReason;
use serde_json::json;

use super::{STEPS, TrainingRun, ask, assert_serves, call, spans, update};

const LENGTH: usize = 700;

fn long_ask() -> Ask {
    ask().tokens(LENGTH as u32)
}

/// Asks for what follows the first `count` tokens of the answer.
fn continuation(answer: &Answer, count: usize, tokens: usize) -> Ask {
    Ask::new([&ask().0.token_ids[..], &answer.choices[0].ids[..count]].concat()).tokens(tokens as u32)
}

/// Begins a stream, and leaves its worker frozen.
async fn begin(router: &Router, decode: &Worker) -> Stream {
    let begin = async {
        let mut stream = router.open(&long_ask()).await;
        stream.read(20).await;
        stream
    };
    decode.crawl(begin).await
}

/// Pauses in the middle of a stream, updates to `step`, and goes on.
async fn interrupted(router: &Router, decode: &Worker, path: &str, mode: &str, step: usize) -> Answer {
    let stream = begin(router, decode).await;
    let has_paused = async {
        let is_paused = async || decode.probes.metric("baton_worker_paused").await == 1.0;
        decode.crawl(until("the pause to begin", is_paused)).await;
        decode.thaw();
    };
    let body = json!({"mode": mode});
    tokio::join!(router.post(path, &body), has_paused).0.ok();
    assert_eq!(router.get("/is_paused").await.ok(), json!({"is_paused": true}));
    if mode == "retract" {
        // A later pause that only waits must not cost the retracted stream its way across.
        call(router, "/pause?mode=wait").await.ok();
    }
    let resume = async {
        update(router, step).await.ok();
        assert_eq!(router.get("/is_paused").await.ok(), json!({"is_paused": true}));
        call(router, "/continue_generation").await.ok();
    };
    // This request comes during the pause, so it must wait, and get the new weights.
    tokio::join!(assert_serves(router, step), resume);
    stream.finish().await
}

#[tokio::test]
async fn each_pause_treats_a_stream_as_its_mode_says() {
    let run = TrainingRun::new();
    let cluster = Cluster::start(&run.model(0), &["--disaggregate=always", "--worker-timeout-ms=60000"]).await;
    let (router, models) = (&cluster.router, [run.model(0), run.model(1)]);
    let (_prefill, decode) = cluster.pair(&[&run.flag(), "--weight-version=step-0"]).await;
    let references = <[Router; 2]>::from(tokio::join!(single_worker(&models[0]), single_worker(&models[1])));
    let whole = [references[0].generate(&long_ask()).await, references[1].generate(&long_ask()).await];
    let assert_begins_like = |answer: &Answer, step: usize, count: usize| {
        assert_eq!(answer.choices[0].logprobs[..count], whole[step].choices[0].logprobs[..count]);
    };
    let crossing = |answer: &Answer, from: usize, to: usize| {
        let count = spans(answer)[0].1;
        assert_eq!(spans(answer), [(STEPS[from], count), (STEPS[to], LENGTH)]);
        assert_begins_like(answer, from, count);
        count
    };

    let waited = interrupted(router, &decode, "/pause?mode=wait", "", 1).await;
    waited.assert_same(&whole[0]);
    assert_eq!(spans(&waited), [(STEPS[0], LENGTH)]);

    let aborted = interrupted(router, &decode, "/pause_generation", "abort", 0).await;
    assert_eq!(aborted.choices[0].finish, FinishReason::Abort);
    assert_eq!(spans(&aborted), [(STEPS[1], aborted.token_count())]);
    assert_begins_like(&aborted, 1, aborted.token_count());

    let retracted = interrupted(router, &decode, "/pause_generation", "retract", 1).await;
    let count = crossing(&retracted, 0, 1);
    let rest = references[1].generate(&continuation(&retracted, count, LENGTH - count)).await;
    assert_eq!(retracted.choices[0].logprobs[count..], rest.choices[0].logprobs);

    let kept = interrupted(router, &decode, "/pause?mode=keep", "", 0).await;
    let count = crossing(&kept, 1, 0);
    let recomputed = references[0].generate(&continuation(&kept, count, 1)).await;
    assert_ne!(kept.choices[0].logprobs[count], recomputed.choices[0].logprobs[0], "its KV was not kept");
    // Its pages mix two versions, so no later request may find them.
    let follower = continuation(&kept, LENGTH, 8);
    router.generate(&follower).await.assert_same(&references[0].generate(&follower).await);

    // Without a pause, a stream ends on the weights that it began with.
    let stream = begin(router, &decode).await;
    decode.thaw();
    update(router, 1).await.ok();
    stream.finish().await.assert_same(&whole[0]);
    assert_serves(router, 1).await;
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_split_cluster_sleeps_and_wakes_in_parts() {
    let run = TrainingRun::new();
    let cluster = Cluster::split(&run.model(0)).await;
    let (prefill, decode) = cluster.pair(&[&run.flag(), "--weight-version=step-0", "--speculate=ngram"]).await;
    let router = &cluster.router;
    let is_sleeping = async || router.get("/is_sleeping").await.ok()["is_sleeping"] == true;
    assert_serves(router, 0).await;

    call(router, "/release_memory_occupation").await.ok();
    for worker in [&prefill, &decode] {
        assert_eq!(worker.probes.metric("baton_worker_asleep").await, 1.0);
    }
    let wake = async {
        router.post("/resume_memory_occupation", &json!({"tags": ["weights"]})).await.ok();
        update(router, 1).await.ok();
        assert!(is_sleeping().await);
        router.post("/resume_memory_occupation", &json!({"tags": ["kv_cache"]})).await.ok();
    };
    tokio::join!(assert_serves(router, 1), wake);
    assert!(!is_sleeping().await);

    // The weights come back without their checkpoint, and the pages come back empty.
    std::fs::remove_dir_all(run.folder(STEPS[1])).unwrap();
    call(router, "/sleep?level=2").await.ok();
    call(router, "/wake_up").await.ok();
    let received = router.figure(&decode, "/transfer/bytes_received").await;
    assert_eq!(assert_serves(router, 1).await.usage.cached_tokens, 0);
    assert!(router.figure(&decode, "/transfer/bytes_received").await > received, "the transport did not come back");
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}
