//! A worker's record outlasts deletion, a failed member of etcd, and a change to its authentication.

use base64::prelude::*;
use baton_tests::{Ask, Client, Cluster, Etcd, Host, Model, Port, Program, Router, Worker, prompt};
use serde_json::{Value, json};

const HOST: Host = Host::LOOPBACK;

/// The keys under `/baton/workers/`, in Base64.
fn worker_keys() -> Value {
    json!({"key": "L2JhdG9uL3dvcmtlcnMv", "range_end": "L2JhdG9uL3dvcmtlcnMw"})
}

async fn call(etcd: &Etcd, path: &str, body: &Value) -> Value {
    Client::new(&etcd.url).post(&format!("/v3/{path}"), body).await.ok()
}

/// Each worker's key, value and lease, as this member has them even while etcd has no leader.
pub async fn records(etcd: &Etcd) -> Vec<[Value; 3]> {
    let mut range = worker_keys();
    range["serializable"] = true.into();
    let found = call(etcd, "kv/range", &range).await["kvs"].as_array().cloned().unwrap_or_default();
    found.iter().map(|entry| ["key", "value", "lease"].map(|field| entry[field].clone())).collect()
}

async fn registered(urls: &str, model: &Model, flags: &[&str]) -> Worker {
    let worker = Worker::spawn(HOST, urls, model, "both", flags);
    worker.until("to register", async || worker.probes.status("/ready").await == Some(200)).await;
    worker
}

fn key(id: &str) -> String {
    BASE64_STANDARD.encode(format!("/baton/workers/{id}"))
}

/// The checked-in record, for this worker.
fn record(id: &str, worker: &Worker) -> String {
    let stored = include_str!("record-v1.json").replace("0123456789abcdef", id);
    BASE64_STANDARD.encode(stored.replace("192.0.2.1:7000", &worker.address.to_string()).trim_end())
}

/// A worker that registers elsewhere, and that the router finds through a record that the test writes.
async fn listed_as(id: &str, cluster: &Cluster) -> Worker {
    let worker = registered(&cluster.etcd.url, &cluster.model, &["--etcd-prefix", "/other"]).await;
    call(&cluster.etcd, "kv/put", &json!({"key": key(id), "value": record(id, &worker)})).await;
    cluster.router.sees(&worker).await;
    worker
}

#[tokio::test]
async fn a_record_that_is_deleted_or_overwritten_is_written_again() {
    let (etcd, model) = (Etcd::start(HOST).await, Model::tiny());
    let worker = registered(&etcd.url, &model, &[]).await;
    let [[key, value, _]] = &records(&etcd).await[..] else { panic!("a ready worker is registered") };
    for (change, body) in [("kv/deleterange", worker_keys()), ("kv/put", json!({"key": key, "value": "eA=="}))] {
        call(&etcd, change, &body).await;
        worker.until("to mend its record", async || records(&etcd).await.iter().any(|it| it[1] == *value)).await;
    }
    assert!(worker.log().contains("writing it again"));
}

#[tokio::test]
async fn a_worker_that_cannot_write_its_record_again_is_kept_and_a_stranger_is_not() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let (router, (ours, stranger)) =
        (&cluster.router, tokio::join!(listed_as("ours", &cluster), listed_as("gone", &cluster)));
    let id = router.id_of(&ours).await;
    call(&cluster.etcd, "kv/put", &json!({"key": key("ours"), "value": record(&id, &ours)})).await;
    // A router applies changes in order, so once it knows of a later worker it has seen that record.
    let later = listed_as("later", &cluster).await;
    router.generate(&Ask::new(prompt(1, 20)).pinned(&id)).await;
    call(&cluster.etcd, "kv/deleterange", &worker_keys()).await;
    for worker in [&stranger, &later] {
        worker.until("to be dropped", async || router.view(worker).await.is_null()).await;
    }
    router.generate(&Ask::new(prompt(1, 20))).await;
    assert_eq!(router.view(&ours).await["state"], "unlisted");
    cluster.finish().await;
}

#[tokio::test]
async fn the_version_1_record_is_still_read_and_is_what_we_write() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let _old = listed_as("old", &cluster).await;

    let worker = cluster.worker("both", &[]).await;
    let id = cluster.router.id_of(&worker).await;
    let written = call(&cluster.etcd, "kv/range", &json!({"key": key(&id)})).await;
    assert_eq!(written["kvs"][0]["value"], record(&id, &worker));
    cluster.finish().await;
}

#[tokio::test]
async fn a_frozen_or_dead_member_is_passed_over() {
    let (members, model) = (Etcd::members::<3>(HOST).await, Model::tiny());
    let (urls, healthy) = (members.each_ref().map(|member| &*member.url).join(","), &members[2]);
    let router = Router::start(HOST, &urls, &[]).await;
    let worker = registered(&urls, &model, &[]).await;
    router.sees(&worker).await;
    worker.until("to be known to every member", async || records(healthy).await.len() == 1).await;
    let before = records(healthy).await;

    // Clients turn to the first URL first, so this is the member that they use.
    members[0].freeze();
    worker.until("to take a new lease", async || records(healthy).await.iter().any(|it| *it != before[0])).await;
    let newcomer = registered(&urls, &model, &[]).await;
    router.sees(&newcomer).await;
    assert!(!router.process.log().contains("no longer lists"));

    members[0].kill();
    for _ in 0..8 {
        let (_, output) = Program::baton("doctor").flag("--etcd", &urls).flag("--etcd-prefix", "/other").output().await;
        assert!(output.contains("answers, and lists no worker"), "{output}");
    }
    newcomer.stop().await;
    assert!(!newcomer.log().contains("could not deregister"));
}

#[tokio::test]
async fn credentials_can_be_rolled_out_before_authentication_is_turned_on() {
    let (etcd, model) = (Etcd::start(HOST).await, Model::tiny());
    let login = |user| ["--etcd-user", user, "--etcd-password", "horse"];
    let router = Router::start(HOST, &etcd.url, &login("root")).await;
    let worker = registered(&etcd.url, &model, &login("root")).await;
    router.sees(&worker).await;

    let mut write_only = worker_keys();
    write_only["permType"] = "WRITE".into();
    for name in ["root", "writer"] {
        call(&etcd, "auth/user/add", &json!({"name": name, "password": "horse"})).await;
        call(&etcd, "auth/role/add", &json!({"name": name})).await;
        call(&etcd, "auth/user/grant", &json!({"user": name, "role": name})).await;
    }
    call(&etcd, "auth/role/grant", &json!({"name": "writer", "perm": write_only})).await;
    call(&etcd, "auth/enable", &json!({})).await;
    let writer = registered(&etcd.url, &model, &login("writer")).await;
    router.sees(&writer).await;
    worker.until("to log in", async || worker.log().contains("etcd is back")).await;
    assert!(!writer.log().contains("permission denied"));
}

#[tokio::test]
async fn a_worker_on_every_interface_warns_when_it_can_only_advertise_loopback() {
    // In a network of its own, "every interface" is loopback alone.
    let isolated = ["unshare", "-rn", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];
    let (model, port) = (Model::tiny(), Port::reserve());
    let program = model.served_by("worker").flag("--etcd", format!("http://127.0.1.1:{port}"));
    let worker = program.flag("--host", "0.0.0.0").under(&isolated).start("worker");
    worker.until("to warn", async || worker.log().contains("loopback address; set --advertise")).await;
}
