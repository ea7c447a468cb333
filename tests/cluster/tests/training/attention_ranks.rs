//! Ranks with their own sequences run each other's experts, so they must change weights and memory together.

use std::fs;

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Answer, Cluster, Host, Model, Port, Worker, single_worker_answers};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{TrainingRun, UPDATE, ask, call};
use crate::attention_ranks::DP;

#[tokio::test]
async fn no_rank_changes_its_weights_before_all_can_and_all_sleep_together() {
    // Each host has a folder of its own, so that one can lack a checkpoint.
    let runs = [(); 2].map(|()| TrainingRun(TempDir::new().unwrap()));
    let save = |host: usize, name: &str, seed| Model::at(runs[host].save(name, GeneratedLlama::deepseek(seed)));
    let models = [save(0, "old", 1), save(0, "new", 2)];
    save(1, "new", 2);
    let (asks, port) = ([ask()], Port::reserve());
    let (cluster, old, new) = tokio::join!(
        Cluster::start(&models[0], &[]),
        single_worker_answers(&models[0], &asks),
        single_worker_answers(&models[1], &asks)
    );
    let (router, leader) = (&cluster.router, Host::LOOPBACK.address(&port).to_string());
    let hosts = [0, 1].map(|host| {
        let own = [runs[host].flag(), format!("--group-index={host}")];
        let flags = ["--tp=2", DP, "--spare-experts=1", "--group-hosts=2", "--group-leader", &leader, &own[0], &own[1]];
        Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &models[0], "both", &flags)
    });
    let assert_all_give = async |expected: &Answer| {
        for rank in router.sees_ranks(&[&hosts[0], &hosts[1]], 2).await {
            router.generate(&ask().pinned(rank["id"].as_str().unwrap())).await.assert_same(expected);
        }
    };
    assert_all_give(&old[0]).await;
    call(router, "/sleep").await.ok();
    router.post(UPDATE, &json!({"model_path": "new"})).await.ok();
    call(router, "/wake_up").await.ok();
    assert_all_give(&new[0]).await;

    // The group starts again from the old weights, and only its first host can read the new ones.
    fs::remove_dir_all(runs[1].folder("new")).unwrap();
    hosts.iter().for_each(|host| host.kill());
    hosts.iter().for_each(|host| host.respawn());
    let is_stuck = |rank: &Value| rank["reason"].as_str().is_some_and(|it| it.contains("cannot read"));
    let is_waiting = |rank: &Value| rank["state"] == "paused" && rank["reason"].is_null();
    let has_parted = async || {
        let ranks = router.workers().await;
        ranks.iter().any(is_stuck) && ranks.iter().any(is_waiting)
    };
    hosts[0].until("to wait for the other host", has_parted).await;
    // The probe follows the ranks' heartbeats, so it may learn of this after the router.
    hosts[0].until("to be unready", async || hosts[0].probes.status("/ready").await == Some(503)).await;
    assert_eq!(hosts[0].log().matches("the weights have changed").count(), 1);
    fs::rename(save(1, "whole", 2).folder, runs[1].folder("new")).unwrap();
    assert_all_give(&new[0]).await;
    cluster.finish().await;
}
