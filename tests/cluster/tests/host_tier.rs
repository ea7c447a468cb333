//! A GPU worker keeps the pages that its pool has no room for in host memory.

use baton_fixtures::generated::GeneratedLlama;
use baton_tests::{Ask, Cluster, Model, Router, prompt};
use serde_json::json;
use tempfile::TempDir;

const ONE: [&str; 8] = ["--prefill", "0", "--decode", "0", "--both", "1", "--kv-tokens", "128"];
const TIER: [&str; 2] = ["--cache-host-memory", "1MiB"];

/// Each of these nearly fills the pool.
fn ask(seed: u64) -> Ask {
    Ask::new(prompt(seed, 97)).tokens(2)
}

/// Repeats a request after two others, and gives how many of its tokens were cached.
async fn cached_after_others(router: &Router) -> u32 {
    let cold = router.generate(&ask(1)).await;
    router.generate(&ask(2)).await;
    router.generate(&ask(3)).await;
    let again = router.generate(&ask(1)).await;
    again.assert_same(&cold);
    router.settle().await;
    again.usage.cached_tokens
}

#[tokio::test]
async fn the_host_tier_keeps_what_the_gpu_has_no_room_for_until_a_flush() {
    let model = Model::tiny().on_gpu();
    assert_eq!(cached_after_others(&Router::serve(&model, &ONE).await).await, 0);
    let router = Router::serve(&model, &[&ONE[..], &TIER].concat()).await;
    assert_eq!(cached_after_others(&router).await, 96);
    let total = 8 + (1 << 20) / Model::TINY_PAGE_BYTES;
    assert_eq!(router.workers().await[0]["pages"]["total"], total);

    router.post("/flush_cache", &json!({})).await.ok();
    assert_eq!(router.generate(&ask(2)).await.usage.cached_tokens, 0);
}

#[tokio::test]
async fn windows_states_and_a_groups_slices_come_back_from_the_host_tier() {
    let group = ["--tp", "2", "--pp", "2"];
    for (shape, flags) in [(GeneratedLlama::alternating(1, 40), &[][..]), (GeneratedLlama::recurrent(1), &group)] {
        let router = Router::serve(&Model::generate(shape).on_gpu(), &[&ONE[..], &TIER, flags].concat()).await;
        assert_eq!(cached_after_others(&router).await, 96, "{:?}", shape.pattern);
    }
}

/// The router names a prefix's source only if its index has the pages.
#[tokio::test]
async fn a_peer_fetches_a_prefix_that_only_the_host_tier_has() {
    let cluster = Cluster::start(&Model::tiny().on_gpu(), &["--disaggregate", "never"]).await;
    let flags = [&["--kv-tokens", "128"][..], &TIER].concat();
    let (holder, other) = tokio::join!(cluster.worker("both", &flags), cluster.worker("both", &flags));
    let (router, id) = (&cluster.router, cluster.router.id_of(&holder).await);
    let cold = router.generate(&ask(1).pinned(&id)).await;
    router.generate(&ask(2).pinned(&id)).await;
    router.generate(&ask(3).pinned(&id)).await;
    router.settle().await;
    let fetched = router.generate(&ask(1).pinned(&router.id_of(&other).await)).await;
    fetched.assert_same(&cold);
    assert_eq!(fetched.usage.cached_tokens, 96);

    assert_eq!(router.generate(&ask(2).pinned(&id)).await.usage.cached_tokens, 96);
    router.settle().await;
    assert_eq!(holder.probes.metric("baton_worker_cache_hit_tokens_total{tier=\"pool\"}").await, 96.0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_clean_stop_writes_the_host_tiers_pages_to_storage() {
    let (model, folder) = (Model::tiny().on_gpu(), TempDir::new().unwrap());
    let storage =
        ["--kv-tokens", "128", "--cache-dir", folder.path().to_str().unwrap(), "--cache-deadline-ms", "60000"];
    let cluster = Cluster::start(&model, &["--disaggregate", "never"]).await;
    let first = cluster.worker("both", &[&storage[..], &TIER, &["--cache-write", "eviction"]].concat()).await;
    let cold = cluster.router.generate(&ask(1)).await;
    cluster.router.generate(&ask(2)).await;
    cluster.router.generate(&ask(3)).await;
    cluster.router.settle().await;
    assert_eq!(cluster.router.figure(&first, "/storage/pages_written").await, 0);
    first.stop().await;

    let _second = cluster.worker("both", &storage).await;
    let warm = cluster.router.generate(&ask(1)).await;
    warm.assert_same(&cold);
    assert_eq!(warm.usage.cached_tokens, 96);
    cluster.finish().await;
}

#[tokio::test]
async fn a_host_tier_is_refused_on_the_cpu() {
    let (status, output) = Model::tiny().served_by("serve").args(&ONE).args(&TIER).output().await;
    assert!(!status.success() && output.contains("a host tier needs a GPU"), "{output}");
}
