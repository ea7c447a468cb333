//! Encoders take the work on media off the other workers, and neither they nor their faults change an answer.

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_fixtures::{Fixture, retrained};
use baton_tests::{Answer, Cluster, Host, Model, Port, Reply, Router, Worker, until};
use baton_wire::Security;
use baton_wire::internal::EncodeRequest;
use baton_wire::internal::encoder_client::EncoderClient;
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use crate::etcd::records;
use crate::images::{about, model, png};
use crate::telemetry::{Receiver, TRACEPARENT};

const SECRET: &str = "--cluster-secret=a secret";
/// The router goes on naming an encoder that is frozen, so the worker has to notice by itself.
const PATIENT: &str = "--worker-timeout-ms=600000";
/// Of a square image in the Idefics fixture, which takes two calls.
const TILES: u64 = 10;

async fn calls(worker: &Worker, result: &str) -> u64 {
    worker.probes.metric(&format!("baton_worker_encoder_calls_total{{result=\"{result}\"}}")).await as u64
}

async fn runs(worker: &Worker, jobs: f64) {
    let running = async || worker.probes.metric("baton_worker_requests_running").await;
    worker.until(&format!("to run {jobs} jobs"), async || running().await == jobs).await;
}

#[tokio::test]
async fn encoders_encode_each_image_once_for_each_salt_and_follow_an_update() {
    let (model, next) = (model(), TempDir::new().unwrap());
    retrained(&model.folder, &next.path().join("next"), 1).unwrap();
    let flags = [SECRET, &format!("--weights-dir={}", next.path().display())];
    let cluster = Cluster::start(&model, &[SECRET, PATIENT, "--disaggregate=always"]).await;
    let (router, (prefill, decode)) = (&cluster.router, cluster.pair(&flags).await);
    let asks = Vec::from_iter((1..=4).map(|seed| about(seed.into(), &[png(60, seed), png(70, 9)])));
    let expected = router.generate_each_alone(&asks).await;
    let (first, second) = tokio::join!(cluster.worker("encoder", &flags), cluster.worker("encoder", &flags));
    let encoded = async || first.prepared("tile").await + second.prepared("tile").await;

    cluster.restart(&prefill).await;
    Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
    assert_eq!((encoded().await, prefill.prepared("image").await, decode.prepared("image").await), (5 * TILES, 0, 0));
    let received = prefill.probes.metric("baton_worker_embedding_bytes_total{direction=\"received\"}").await as u64;
    let sent = async |encoder| router.figure(encoder, "/transfer/bytes_sent").await;
    until("the bytes to add up", async || sent(&first).await + sent(&second).await == received).await;

    // A new worker has nothing cached, and is sent to the encoders that have.
    cluster.restart(&prefill).await;
    let mut with_text = about(5, &[png(60, 1), png(70, 9)]);
    with_text.0.token_ids.extend([7; 40]);
    let answer = router.generate(&with_text).await;
    assert_eq!((encoded().await, calls(&prefill, "done").await), (5 * TILES, 4));
    let lookups = async || {
        calls(&prefill, "done").await as f64 + prefill.probes.metric("baton_worker_embedding_cache_hits_total").await
    };
    router.generate(&with_text).await.assert_same(&answer);
    assert_eq!(lookups().await, 4.0, "an image whose pages were cached was looked up");
    router.generate(&with_text.clone().salted("private")).await.assert_same(&answer);
    assert_eq!(encoded().await, 7 * TILES);

    let id = router.id_of(&first).await;
    // Routers of earlier releases read only the workers' folder.
    let key = BASE64_STANDARD.encode(format!("/baton/workers/{id}"));
    assert!(records(&cluster.etcd).await.iter().all(|[listed, ..]| *listed != key));
    assert_eq!((router.metric("baton_encoders{").await, router.metric("baton_workers{").await), (2.0, 2.0));
    assert_eq!(router.figure(&first, "/pages/total").await, 0);
    assert_eq!(router.post(&format!("/v1/cluster/workers/{id}/role"), &json!({"role": "both"})).await.status, 400);
    assert_eq!(router.try_generate(&asks[0].clone().pinned(&id)).await.err().unwrap().code(), Code::InvalidArgument);
    let mut stranger = EncoderClient::new(Security::default().connect(&first.address.to_string()).unwrap());
    assert_eq!(stranger.encode(EncodeRequest::default()).await.err().unwrap().code(), Code::Unauthenticated);

    router.post("/update_weights_from_disk", &json!({"model_path": "next", "flush_cache": false})).await.ok();
    for encoder in [&first, &second] {
        router.sees(encoder).await;
    }
    let updated = router.generate(&asks[0]).await;
    assert!(updated.difference(&expected[0]).is_some());
    assert_eq!((encoded().await, prefill.prepared("tile").await), (9 * TILES, 0));
    tokio::join!(first.stop(), second.stop());
    router.generate(&asks[0].clone().salted("alone")).await.assert_same(&updated);
    assert_eq!(prefill.prepared("tile").await, 2 * TILES);
    cluster.finish().await;
}

/// This model's tiles also bring features for the decoder's first layers.
#[tokio::test]
async fn an_encoder_that_is_full_dies_hangs_or_has_other_weights_loses_no_request() {
    let (model, other) = (Model::at(Fixture::named("qwen3_vl_moe").folder), TempDir::new().unwrap());
    retrained(&model.folder, other.path(), 1).unwrap();
    let cluster = Cluster::start(&model, &[PATIENT]).await;
    let (router, worker) = (&cluster.router, cluster.worker("both", &[]).await);
    let ask = about(1, &[1, 2, 3].map(|pattern| png(48, pattern)));
    let expected = router.generate(&ask).await;
    let check = async |salt| router.generate(&ask.clone().salted(salt)).await.assert_same(&expected);

    let stranger = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &Model::at(other.path()), "encoder", &[]);
    let small = cluster.worker("encoder", &["--max-running=1", "--encoder-cache=1"]).await;
    stranger.until("to stand by", async || router.view(&stranger).await["state"] == "standby").await;
    assert_eq!(router.view(&stranger).await["reason"], "no worker has its weights");
    check("one place").await;
    assert!(small.prepared("tile").await > 0);
    assert_eq!(small.prepared("tile").await + worker.prepared("tile").await, 6);
    small.stop().await;

    // The encoder that made an image's tile is asked first again, after the caches are flushed.
    let (one, two) = tokio::join!(cluster.worker("encoder", &[]), cluster.worker("encoder", &[]));
    let (own, failed, ask) = (worker.prepared("tile").await, calls(&worker, "failed").await, about(2, &[png(48, 4)]));
    let expected = router.generate(&ask).await;
    let (doomed, heir) = if one.prepared("tile").await == 1 { (one, two) } else { (two, one) };
    router.post("/flush_cache", &json!({})).await;
    runs(&worker, 0.0).await;
    doomed.freeze();
    let kill = async {
        runs(&worker, 1.0).await;
        doomed.kill();
    };
    tokio::join!(router.generate(&ask), kill).0.assert_same(&expected);
    assert_eq!(calls(&worker, "failed").await, failed + 1);
    assert_eq!((heir.prepared("tile").await, worker.prepared("tile").await), (1, own));

    heir.freeze();
    router.generate(&ask.salted("frozen")).await.assert_same(&expected);
    heir.thaw();
    assert!(worker.log().contains("it was silent"));
    assert_eq!((worker.prepared("tile").await, stranger.prepared("tile").await), (own + 1, 0));
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_client_that_leaves_stops_the_encoders_work() {
    let cluster = Cluster::start(&model(), &[PATIENT]).await;
    let (worker, encoder) = tokio::join!(cluster.worker("both", &[]), cluster.worker("encoder", &[]));
    let large = about(1, &[1, 2, 3].map(|pattern| png(4000, pattern)));
    let is_called = async || encoder.probes.metric("baton_worker_requests_running").await > 0.0;
    tokio::select! {
        _ = cluster.router.generate(&large) => panic!("it was answered before the encoder had a call"),
        () = encoder.until("to be called", is_called) => {}
    }
    runs(&encoder, 0.0).await;
    encoder.final_thread_time("images").await;
    assert!(encoder.prepared("image").await < 3, "all its images were decoded");
    assert_eq!(worker.prepared("image").await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn serve_starts_an_encoder_beside_a_group_and_its_work_is_in_the_trace() {
    let (receiver, url) = Receiver::start();
    let flags = ["--prefill=0", "--decode=0", "--both=1", "--tp=2", "--encoders=1", "--otlp-endpoint", &url];
    let router = Router::serve(&model(), &flags).await;
    until("the encoder", async || router.metric("baton_encoders{").await == 1.0).await;
    let body = json!({"input_ids": [1, 256], "image_data": BASE64_STANDARD.encode(png(60, 1)), "sampling_params": {"max_new_tokens": 1}});
    let request = router.request(Method::POST, "/generate").json(&body).header("traceparent", TRACEPARENT);
    Reply::read(request.send().await.unwrap()).await.ok();
    router.process.stop().await;
    assert!(receiver.edges().contains("request > encoder"), "{:?}", receiver.edges());
}

#[tokio::test]
async fn an_encoder_for_a_model_of_text_or_on_several_devices_does_not_start() {
    let etcd = format!("--etcd={}", Host::LOOPBACK.url(&Port::reserve()));
    for (model, flag, cause) in [(Model::tiny(), "--tp=1", "takes images"), (model(), "--tp=2", "one device")] {
        let flags = ["--role=encoder", &etcd, flag];
        let (status, output) = model.served_by("worker").args(&flags).output().await;
        assert!(!status.success() && output.contains(cause), "{output}");
    }
}
