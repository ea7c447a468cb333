//! Pages go by RDMA straight out of one GPU and into another. `tests/softroce/check` runs these.

use std::time::Duration;

use baton_tests::{Answer, Ask, Cluster, Host, Model, Router, prompt, single_worker, single_worker_answers};

use crate::cuda::{asks, assert_accurate};
use crate::groups;
use crate::rank_transfers::kill_a_rank_in_mid_transfer;

/// An emulated machine can be silent for longer than a real worker may.
const ROUTER: [&str; 4] = ["--disaggregate", "always", "--worker-timeout-ms", "60000"];
/// So few pages that each is used again and again, and cached pages leave the GPU.
const WORKER: [&str; 8] =
    ["--transport", "rdma", "--kv-tokens", "256", "--cache-host-memory", "1MiB", "--max-prefill-tokens", "40"];

/// For each worker that has moved pages, its role and whether they last took the direct path.
async fn directness(router: &Router) -> Vec<(String, bool)> {
    router.settle().await;
    let mut found = Vec::new();
    for worker in router.workers().await {
        let path = worker["transfer"]["transport"].as_str().unwrap();
        assert!(path.starts_with("ucx/rc_"), "{path}");
        found.push((worker["role"].as_str().unwrap().to_owned(), path.ends_with("+cuda")));
    }
    found.sort();
    found
}

#[tokio::test]
#[ignore = "needs an RDMA device, and UCX built with CUDA"]
async fn gpus_pass_pages_directly_if_the_cards_reach_them() {
    let (model, asks) = (Model::tiny().on_gpu(), asks());
    let expected = single_worker_answers(&model, &asks).await;
    for (setting, is_direct) in [("try", true), ("no", false)] {
        let serve = model.served_by("serve").args(&ROUTER).args(&WORKER).env("UCX_IB_GPU_DIRECT_RDMA", setting);
        let router = Router::spawn(Host::LOOPBACK, serve);
        router.answers("/ready").await;
        Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
        // Requests that are given up at any point must leave no page guarded: the last one needs them all.
        for turn in 0..6 {
            let _stream = router.open(&Ask::new(prompt(10 + turn, 200))).await;
            tokio::time::sleep(Duration::from_millis(10 << turn)).await;
        }
        router.generate(&Ask::new(prompt(20, 250)).tokens(2)).await;

        assert_eq!(directness(&router).await, [("decode".into(), is_direct), ("prefill".into(), is_direct)]);
        assert_eq!(router.process.log().contains("cannot reach GPU memory"), !is_direct);
        assert_eq!(router.failovers().await, 0);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device, and UCX built with CUDA"]
async fn a_gpu_is_direct_at_its_own_end_when_its_peer_is_a_cpu() {
    let (cpu, asks) = (single_worker(&Model::tiny()).await, &asks()[..2]);
    let flags = |gpu: bool| if gpu { WORKER.to_vec() } else { vec!["--transport", "rdma", "--device", "cpu"] };
    for gpu_decodes in [true, false] {
        let cluster = Cluster::start(&Model::tiny().on_gpu(), &ROUTER).await;
        let (prefill, decode) = (flags(!gpu_decodes), flags(gpu_decodes));
        let _workers = tokio::join!(cluster.worker("prefill", &prefill), cluster.worker("decode", &decode));
        assert_accurate(&cpu, asks, &cluster.router.generate_all(asks).await).await;
        let expected = [("decode".into(), gpu_decodes), ("prefill".into(), !gpu_decodes)];
        assert_eq!(directness(&cluster.router).await, expected);
        cluster.finish().await;
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device, and UCX built with CUDA"]
async fn a_peer_that_dies_in_mid_transfer_leaves_no_page_guarded() {
    // The request needs every page of the worker that is left.
    let (model, ask) = (Model::tiny().on_gpu(), Ask::new(prompt(1, 250)).tokens(2));
    let expected = single_worker_answers(&model, std::slice::from_ref(&ask)).await.remove(0);
    let cluster = Cluster::start(&model, &ROUTER).await;
    let (router, (prefill, decode)) = (&cluster.router, cluster.pair(&WORKER).await);
    router.generate(&Ask::new(prompt(2, 20)).tokens(2)).await;
    router.settle().await;

    let interrupt = async {
        prefill.crawl(router.holds_pages(&prefill)).await;
        prefill.kill();
    };
    tokio::join!(router.generate(&ask), interrupt).0.assert_same(&expected);
    assert!(router.failovers().await > 0);
    assert!(router.view(&decode).await["transfer"]["transport"].as_str().unwrap().ends_with("+cuda"));
    cluster.finish().await;
}

#[tokio::test]
#[ignore = "needs an RDMA device, and UCX built with CUDA"]
async fn the_gpus_of_groups_pass_their_slices_directly_and_outlive_a_peers_rank() {
    let flags = ["--transport=rdma", "--kv-tokens=1024"];
    let paths = kill_a_rank_in_mid_transfer(&groups::model().on_gpu(), "prefill", &flags).await;
    assert!(paths.iter().all(|path| path.starts_with("ucx/rc_") && path.ends_with("+cuda")), "{paths:?}");
}
