//! An update gives what a fresh cluster on its checkpoint would, or else changes nothing.

use std::fs;
use std::os::unix::fs::symlink;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Cluster, Host, Model, Router, Worker, single_worker_answers, until};
use reqwest::Method;
use serde_json::json;
use tempfile::TempDir;

use super::{STEPS, TrainingRun, UPDATE, ask, assert_refused, assert_serves, call, fresh, spans, update};
use crate::images;

const ROLLOUT: &str = "/v1/cluster/rollout";
const WEIGHTS: &str = "model.safetensors";
const FIRST_NAME: &str = "--weight-version=step-0";

/// Saves checkpoints that must be refused, and gives the path of each with a part of the reason.
fn bad_checkpoints(run: &TrainingRun, elsewhere: &Model) -> Vec<(String, &'static str)> {
    let good = GeneratedLlama::tiny(9);
    let edit = |name: &str, file: &str, change: fn(&mut Vec<u8>)| {
        let file = run.save(name, good).join(file);
        let mut bytes = fs::read(&file).unwrap();
        change(&mut bytes);
        fs::write(file, bytes).unwrap();
    };
    edit("cut", WEIGHTS, |bytes| bytes.truncate(bytes.len() / 2));
    edit("diverged", WEIGHTS, |bytes| bytes.iter_mut().rev().take(64).for_each(|byte| *byte = 0xff));
    edit("other-tokens", "tokenizer.json", |bytes| {
        let mut tokenizer: serde_json::Value = serde_json::from_slice(bytes).unwrap();
        (tokenizer["model"]["vocab"]["a"], tokenizer["model"]["vocab"]["b"]) = (json!(98), json!(97));
        *bytes = tokenizer.to_string().into_bytes();
    });
    run.save("wider", GeneratedLlama { intermediate: 256, ..good });
    fs::copy(run.folder("wider").join(WEIGHTS), run.save("misshapen", good).join(WEIGHTS)).unwrap();
    symlink(&elsewhere.folder, run.folder("link")).unwrap();
    let linked = run.save("linked-file", good).join(WEIGHTS);
    fs::remove_file(&linked).unwrap();
    symlink(elsewhere.folder.join(WEIGHTS), linked).unwrap();
    let (outside, sibling) = ("within --weights-dir", elsewhere.folder.file_name().unwrap().to_str().unwrap());
    let paths = [
        ("cut", WEIGHTS),
        ("diverged", "NaN"),
        ("other-tokens", "another vocabulary"),
        ("wider", "intermediate"),
        ("misshapen", "shape"),
        ("absent", "No such file"),
        ("link", outside),
        ("linked-file", outside),
        (elsewhere.path(), outside),
        (&format!("step-1/../../{sibling}"), outside),
        ("../absent", outside),
        ("", "a path has"),
    ];
    paths.map(|(path, cause)| (path.to_owned(), cause)).into()
}

#[tokio::test]
async fn an_update_of_a_split_cluster_is_all_or_none_and_leaves_no_old_page() {
    let (run, storage) = (TrainingRun::new(), TempDir::new().unwrap());
    let cluster = Cluster::split(&run.model(0)).await;
    let (router, storage) = (&cluster.router, format!("--cache-dir={}", storage.path().display()));
    let (_prefill, decode) = cluster.pair(&[&run.flag(), FIRST_NAME, &storage]).await;
    assert_serves(router, 0).await;
    assert!(fresh(0).await.difference(fresh(1).await).is_some());

    let elsewhere = Model::tiny_sibling();
    for (path, cause) in bad_checkpoints(&run, &elsewhere) {
        assert_refused(&router.post(UPDATE, &json!({"model_path": path})).await, cause);
    }
    let refuser = cluster.worker("both", &[FIRST_NAME]).await;
    let cause = format!("worker {}: it was started without --weights-dir", router.id_of(&refuser).await);
    assert_refused(&update(router, 1).await, &cause);
    refuser.stop().await;
    assert!(assert_serves(router, 0).await.usage.cached_tokens > 0, "a refused update emptied the cache");

    let received = router.figure(&decode, "/transfer/bytes_received").await;
    assert_eq!(update(router, 1).await.ok()["success"], true);
    assert_eq!(assert_serves(router, 1).await.usage.cached_tokens, 0);
    assert!(router.figure(&decode, "/transfer/bytes_received").await > received, "the workers no longer pair");
    assert!(assert_serves(router, 1).await.usage.cached_tokens > 0);

    // Nothing reads a checkpoint after its update, and a trainer may save the next one in its place.
    fs::copy(run.folder(STEPS[2]).join(WEIGHTS), run.folder(STEPS[1]).join(WEIGHTS)).unwrap();
    fs::remove_file(run.folder(STEPS[1]).join("tokenizer.json")).unwrap();
    call(router, "/flush_cache").await.ok();
    router.generate(&ask().salted("computed again")).await.assert_same(fresh(1).await);
    symlink(STEPS[1], run.folder("latest")).unwrap();
    router.post(UPDATE, &json!({"model_path": run.folder("latest"), "weight_version": STEPS[2]})).await.ok();
    assert_serves(router, 2).await;

    let count = async |outcome: &str| {
        router.metric(&format!("baton_weight_updates_total{{model=\"{}\",outcome=\"{outcome}\"}}", Model::NAME)).await
    };
    assert_eq!([count("done").await, count("refused").await, count("failed").await], [2.0, 12.0, 0.0]);
    assert_eq!(router.failovers().await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_late_worker_serves_only_the_current_weights() {
    let run = TrainingRun::new();
    let (cluster, folder) = (Cluster::start(&run.model(0), &[]).await, run.flag());
    let (router, flags) = (&cluster.router, [folder.as_str(), FIRST_NAME]);
    let first = cluster.worker("both", &flags).await;
    update(router, 1).await.ok();

    // Only etcd knows of the update now.
    first.kill();
    router.process.respawn();
    router.answers("/health").await;
    let late = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "both", &flags);
    until("the first answer", async || {
        router.try_generate(&ask()).await.inspect(|answer| assert_eq!(spans(answer), [(STEPS[1], 16)])).is_ok()
    })
    .await;
    assert_serves(router, 1).await;

    let is_stuck = async || {
        let has_failed = router.view(&late).await["reason"].as_str().is_some_and(|it| it.contains("cannot read"));
        has_failed && late.probes.status("/ready").await == Some(503)
    };
    fs::rename(run.folder(STEPS[1]), run.folder("moved")).unwrap();
    late.respawn();
    late.until("to say that it lacks the weights", is_stuck).await;
    assert_eq!(late.probes.metric("baton_worker_behind").await, 1.0);
    router.post(UPDATE, &json!({"model_path": "moved", "weight_version": STEPS[1]})).await.ok();
    assert_serves(router, 1).await;

    fs::remove_dir_all(run.folder("moved")).unwrap();
    late.respawn();
    late.until("to say that it lacks the weights", is_stuck).await;
    let forgotten = router.request(Method::DELETE, "/v1/cluster/update").send().await.unwrap();
    assert_eq!(forgotten.status(), 200);
    assert_serves(router, 0).await;
    cluster.finish().await;
}

#[tokio::test]
async fn an_update_heeds_the_rollout_and_a_stuck_worker_draws_no_requests() {
    let run = TrainingRun::new();
    let (cluster, folder) = (Cluster::start(&run.model(0), &[]).await, run.flag());
    let (router, flags) = (&cluster.router, [folder.as_str(), FIRST_NAME]);
    let _first = cluster.worker("both", &flags).await;
    let take = async |step: serde_json::Value| router.post(ROLLOUT, &step).await.ok();
    take(json!({"step": "hold"})).await;
    assert_refused(&update(router, 1).await, "a hold or a canary");
    take(json!({"step": "reset"})).await;
    update(router, 1).await.ok();

    fs::remove_dir_all(run.folder(STEPS[1])).unwrap();
    let late = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "both", &flags);
    let is_stuck = async || router.view(&late).await["reason"].as_str().is_some_and(|it| it.contains("cannot read"));
    late.until("to say that it lacks the weights", is_stuck).await;
    let rollouts = router.get(ROLLOUT).await.ok();
    let versions = rollouts["rollouts"][0]["versions"].as_array().unwrap();
    let percent = |name: &str| versions.iter().find(|version| version["name"] == name).unwrap()["percent"].as_f64();
    assert_eq!([percent(STEPS[0]), percent(STEPS[1])], [Some(0.0), Some(100.0)]);

    take(json!({"step": "rollback", "version": STEPS[0]})).await;
    assert_refused(&update(router, 0).await, "were rolled back");
    assert_serves(router, 1).await;
    update(router, 2).await.ok();
    assert_serves(router, 2).await;
    cluster.finish().await;
}

#[tokio::test]
async fn every_rank_of_a_group_is_updated_and_sleeps() {
    let run = TrainingRun::new();
    let flags = ["--prefill=0", "--decode=0", "--both=1", "--tp=2", "--pp=2", &run.flag(), FIRST_NAME];
    let router = Router::serve(&run.model(0), &flags).await;
    assert_serves(&router, 0).await;
    update(&router, 1).await.ok();
    assert_serves(&router, 1).await;
    call(&router, "/sleep").await.ok();
    update(&router, 2).await.ok();
    call(&router, "/wake_up").await.ok();
    assert_serves(&router, 2).await;
    router.settle().await;
}

#[tokio::test]
async fn images_are_encoded_again_after_an_update() {
    let (run, model) = (TrainingRun::new(), images::model());
    baton_fixtures::retrained(&model.folder, &run.folder("next"), 1).unwrap();
    let (next, asks) = (Model::at(run.folder("next")), [images::about(1, &[images::png(50, 4)])]);
    let flags = ["--disaggregate=always", &run.flag()];
    let (router, expected) = tokio::join!(Router::serve(&model, &flags), single_worker_answers(&next, &asks));
    assert!(router.generate(&asks[0]).await.difference(&expected[0]).is_some());
    router.post(UPDATE, &json!({"model_path": "next"})).await.ok();
    router.generate(&asks[0]).await.assert_same(&expected[0]);
}
