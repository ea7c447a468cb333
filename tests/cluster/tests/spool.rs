//! Workers take new weights from each other, so that only one of them need see the checkpoint.

use std::fs;
use std::path::{Path, PathBuf};

use baton_tests::{Ask, Cluster, Model, Worker, prompt, single_worker_answers};
use baton_wire::internal::weights_spool_client::WeightsSpoolClient;
use baton_wire::internal::{FillSpoolRequest, ListSpoolRequest, SendSegmentRequest};
use baton_wire::{Security, SecurityArgs};
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

const SECRET: &str = "--cluster-secret=ours";
const SHARD: &str = "model-00002-of-00002.safetensors";

fn copies(worker: &Worker, source: &str) -> usize {
    worker.log().matches(&format!("copied weights from {source}")).count()
}

/// The one copy in a spool that only one worker has used.
fn copy_in(spool: &Path) -> PathBuf {
    let copies: Vec<_> = fs::read_dir(spool.join("baton-v1-0")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(copies.len(), 1, "{copies:?}");
    copies[0].clone()
}

#[tokio::test]
async fn one_worker_reads_a_checkpoint_and_the_others_take_it_from_peers() {
    let (newer, scratch) = (Model::tiny_sibling().sharded(2), TempDir::new().unwrap());
    let (storage, spool) = (scratch.path().join("storage"), |name: &str| scratch.path().join(name));
    for step in ["step-1", "cut"] {
        fs::create_dir_all(storage.join(step)).unwrap();
        for file in fs::read_dir(&newer.folder).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), storage.join(step).join(file.file_name())).unwrap();
        }
    }
    fs::write(storage.join("cut").join(SHARD), "cut").unwrap();

    let (asks, cluster) =
        ([Ask::new(prompt(1, 100))], Cluster::start(&Model::tiny(), &["--disaggregate=always", SECRET]).await);
    let start = async |role: &str, name: &str, flag: &str| {
        cluster.worker(role, &[SECRET, &format!("--weights-spool={}", spool(name).display()), flag]).await
    };
    let [sees_it, sees_nothing] =
        [&*storage, &*cluster.model.folder].map(|dir| format!("--weights-dir={}", dir.display()));
    let (expected, reader, first, second, third) = tokio::join!(
        single_worker_answers(&newer, &asks),
        start("prefill", "reader", &sees_it),
        start("decode", "first", &sees_nothing),
        start("decode", "second", "--transport=auto"),
        start("both", "third", "--transport=tcp"),
    );
    let router = &cluster.router;
    let update = async |path: &str| router.post("/update_weights_from_disk", &json!({"model_path": path})).await;
    let answer_of = async |worker: &Worker| router.generate(&asks[0].clone().pinned(&router.id_of(worker).await)).await;

    let before = router.generate(&asks[0]).await;
    assert!(before.difference(&expected[0]).is_some());
    for (path, cause) in [("cut", "truncated"), ("missing", "--weights-dir")] {
        let refused = update(path).await;
        assert!(refused.status == 400 && refused.text.contains(cause), "{refused:?}");
    }
    router.generate(&asks[0]).await.assert_same(&before);

    update("step-1").await.ok();
    let all = [&reader, &first, &second, &third];
    assert_eq!(all.map(|worker| copies(worker, "storage")), [1, 0, 0, 0]);
    assert_eq!(all.map(|worker| copies(worker, "a peer")), [0, 1, 1, 1]);
    assert!(all.iter().any(|worker| worker.log().lines().any(|line| line.contains("a peer") && line.contains("ucx/"))));
    for worker in [&first, &second, &third] {
        answer_of(worker).await.assert_same(&expected[0]);
    }

    // The trainer has deleted its folder, and the worker that read it is dead.
    fs::remove_dir_all(storage.join("step-1")).unwrap();
    reader.kill();
    let late = start("both", "late", &sees_it).await;
    answer_of(&late).await.assert_same(&expected[0]);
    assert_eq!(copies(&late, "a peer"), 1);
    cluster.restart(&late).await;
    answer_of(&late).await.assert_same(&expected[0]);
    assert_eq!(copies(&late, "a peer"), 1);

    // A dead peer and one with a damaged copy are passed over.
    let digest = copy_in(&spool("late")).file_name().unwrap().to_str().unwrap().to_owned();
    let (mut shard, damaged) = (fs::read(newer.folder.join(SHARD)).unwrap(), copy_in(&spool("first")).join(SHARD));
    *shard.last_mut().unwrap() ^= 1;
    fs::write(damaged, shard).unwrap();
    fs::remove_dir_all(copy_in(&spool("late"))).unwrap();
    let client = |secret: &str| {
        let security = Security::load(&SecurityArgs { cluster_secret: Some(secret.into()), ..SecurityArgs::default() });
        WeightsSpoolClient::new(security.unwrap().connect(&late.address.to_string()).unwrap())
    };
    let fill = async |peers: &[&Worker]| {
        let peers = peers.iter().map(|peer| peer.address.to_string()).collect();
        client("ours").fill(FillSpoolRequest { path: "step-1".into(), digest: Some(digest.clone()), peers }).await
    };
    let refused = fill(&[&reader, &first]).await.unwrap_err();
    assert!(refused.message().contains("other weights") && refused.message().contains("step-1"), "{refused}");
    assert_eq!(fs::read_dir(spool("late").join("baton-v1-0")).unwrap().count(), 0);
    fill(&[&reader, &first, &third]).await.unwrap();
    assert_eq!(fs::read(copy_in(&spool("late")).join(SHARD)).unwrap(), fs::read(newer.folder.join(SHARD)).unwrap());

    let list = ListSpoolRequest { digest: digest.clone() };
    assert_eq!(client("theirs").list(list).await.unwrap_err().code(), Code::Unauthenticated);
    let outside = SendSegmentRequest { digest, name: "../config.json".into(), bytes: 1, ..Default::default() };
    assert!(client("ours").send(outside).await.unwrap_err().message().contains("no file of a checkpoint"));
    cluster.finish().await;
}
