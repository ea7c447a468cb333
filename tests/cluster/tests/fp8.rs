//! Clusters with `--kv-type fp8`.

use std::path::Path;

use baton_tests::{Answer, Ask, Cluster, Host, Model, Program, Router, Worker, prompt};
use tempfile::TempDir;

use crate::{cuda, tiers};

const FP8: &str = "--kv-type=fp8";
/// The generated model's heads have 32 dimensions, and each takes one more byte for its scale.
const PAGE_BYTES: u64 = Model::TINY_PAGE_BYTES / 64 * 33;

async fn one_worker_answers(model: &Model, asks: &[Ask]) -> Vec<Answer> {
    let router = Router::serve(model, &["--prefill=0", "--decode=0", "--both=1", FP8]).await;
    router.generate_each_alone(asks).await
}

fn bytes_under(path: &Path) -> u64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| bytes_under(&entry.unwrap().path())).sum(),
        Err(_) => path.metadata().unwrap().len(),
    }
}

#[tokio::test]
async fn half_the_bytes_are_moved_and_stored_and_the_two_types_never_meet() {
    let (model, folder, ask) = (Model::tiny(), TempDir::new().unwrap(), Ask::new(prompt(1, 641)).seeded(1).tokens(8));
    let cluster = Cluster::split(&model).await;
    let (router, mut stored, mut costs) = (&cluster.router, 0, Vec::new());
    for kv_type in ["--kv-type=bf16", FP8] {
        let (prefill, decode) = cluster.pair(&[&tiers::tier(&folder)[..], &[kv_type]].concat()).await;
        let cold = router.generate(&ask).await;
        assert_eq!(cold.usage.cached_tokens, 0, "{kv_type}");
        let warm = router.generate(&ask).await;
        router.settle().await;
        let moved = router.figure(&decode, "/transfer/bytes_received").await;
        tokio::join!(prefill.stop(), decode.stop());
        let before = std::mem::replace(&mut stored, bytes_under(folder.path()));

        cluster.restart(&decode).await;
        let loaded = router.generate(&ask).await;
        decode.stop().await;
        for answer in [warm, loaded] {
            answer.assert_same(&cold);
            assert_eq!(answer.usage.cached_tokens, 640, "{kv_type}");
        }
        costs.push((cold, moved, stored - before));
    }
    let [(_, bf16_moved, bf16_stored), (answer, moved, stored)] = &costs[..] else { unreachable!() };
    println!("moved {moved} of {bf16_moved} bytes, and stored {stored} of {bf16_stored}");
    assert_eq!([*bf16_moved, *moved], [40 * Model::TINY_PAGE_BYTES, 40 * PAGE_BYTES]);
    assert!((40 * PAGE_BYTES..=bf16_stored * 56 / 100).contains(stored), "{stored} of {bf16_stored}");
    answer.assert_same(&one_worker_answers(&model, &[ask]).await[0]);
    cluster.finish().await;
}

#[tokio::test]
async fn groups_of_different_shapes_give_one_workers_bits_on_both_back_ends() {
    for model in [Model::tiny(), Model::tiny().on_gpu()] {
        let asks = &cuda::asks()[..3];
        let (expected, cluster) = tokio::join!(one_worker_answers(&model, asks), Cluster::split(&model));
        let (_prefill, decode) = tokio::join!(
            cluster.worker("prefill", &[FP8, "--tp=2", "--max-prefill-tokens=24"]),
            cluster.worker("decode", &[FP8, "--pp=2"])
        );
        Answer::assert_all_same(&cluster.router.generate_all(asks).await, &expected);
        assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
        assert_eq!(cluster.router.failovers().await, 0);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_worker_of_the_other_type_is_refused_by_name() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (router, (_prefill, decode)) = (&cluster.router, cluster.pair(&[FP8]).await);
    let stranger = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &cluster.model, "prefill", &[]);
    stranger.until("to be refused", async || router.view(&stranger).await["state"] == "refused").await;
    let view = router.view(&stranger).await;
    assert_eq!([&view["kv_type"], &view["reason"]], ["bf16", "kv_type differs: bf16 instead of fp8"]);
    assert_eq!(router.view(&decode).await["kv_type"], "fp8");
    let (status, output) = Program::baton("doctor").flag("--etcd", &cluster.etcd.url).output().await;
    let finding = format!("{} cannot pair with ", router.id_of(&stranger).await);
    assert!(status.code() == Some(1) && output.contains(&finding), "{output}");
    cluster.finish().await;
}
