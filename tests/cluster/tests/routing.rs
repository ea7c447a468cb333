//! Where requests go, and that each prefix is computed once.

use baton_tests::{Ask, Cluster, Model, Router, prompt, single_worker_answers};
use serde_json::Value;

/// The router's record of the request that ended last.
pub async fn last_request(router: &Router) -> Value {
    router.get("/v1/cluster/requests").await.ok()["requests"][0].clone()
}

#[tokio::test]
async fn prompts_return_to_their_caches_which_round_robin_misses() {
    for (policy, expected) in [("predicted-time", 1984), ("round-robin", 0)] {
        let cluster = Cluster::start(&Model::tiny(), &["--policy", policy]).await;
        let _workers = tokio::join!(cluster.worker("both", &[]), cluster.worker("both", &[]));
        for (round, cached) in [0, expected].into_iter().enumerate() {
            for topic in 0..3 {
                let answer = cluster.router.generate(&Ask::new(prompt(topic, 2000)).tokens(2)).await;
                assert_eq!(answer.usage.cached_tokens, cached, "{policy}, round {round}, topic {topic}");
            }
        }
        cluster.finish().await;
    }
}

#[tokio::test]
async fn a_pinned_worker_fetches_the_prefix_from_its_peer() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let (router, ask) = (&cluster.router, Ask::new(prompt(1, 6000)));
    let (first, second) = tokio::join!(cluster.worker("both", &[]), cluster.worker("both", &[]));
    let cold = router.generate(&ask.clone().pinned(&router.id_of(&first).await)).await;
    let fetched = router.generate(&ask.pinned(&router.id_of(&second).await)).await;
    fetched.assert_same(&cold);
    assert_eq!((cold.usage.cached_tokens, fetched.usage.cached_tokens), (0, 5984));
    assert_eq!(last_request(router).await["decode_worker"], router.id_of(&second).await);
    assert_eq!(router.figure(&second, "/transfer/bytes_received").await, 374 * Model::TINY_PAGE_BYTES);
    cluster.finish().await;
}

#[tokio::test]
async fn the_next_turn_reuses_the_last_answer() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (router, _workers) = (&cluster.router, cluster.pair(&[]).await);
    let question = prompt(1, 3000);
    let answer = router.generate(&Ask::new(question.clone()).tokens(1000)).await;
    let next = [Ask::new([question, answer.choices[0].ids.clone(), prompt(2, 100)].concat())];
    let second = router.generate(&next[0]).await;
    assert_eq!(second.usage.cached_tokens, 3984, "only the decode worker had the answer's pages");
    second.assert_same(&single_worker_answers(&cluster.model, &next).await[0]);
    cluster.finish().await;
}

#[tokio::test]
async fn auto_splits_only_what_would_break_the_token_gap_target() {
    for (target, splits) in [("1", true), ("600000", false)] {
        let cluster = Cluster::start(&Model::tiny(), &["--token-gap-target-ms", target]).await;
        let (router, (_prefill, decode)) = (&cluster.router, cluster.pair(&[]).await);
        if !splits {
            // A worker that started on a busy machine thinks itself slow until it has run some steps.
            router.generate(&Ask::new(prompt(2, 1)).tokens(500)).await;
        }
        router.generate(&Ask::new(prompt(1, if splits { 6000 } else { 2 }))).await;
        assert_eq!(router.figure(&decode, "/transfer/bytes_received").await > 0, splits);
        assert_eq!(last_request(router).await["decode_worker"], router.id_of(&decode).await);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn requests_without_max_tokens_are_shared_by_unequal_pools() {
    let cluster = Cluster::start(&Model::tiny(), &["--policy", "round-robin"]).await;
    let _workers =
        [cluster.worker("both", &["--kv-tokens", "80"]).await, cluster.worker("both", &["--kv-tokens", "64"]).await];
    let ask = Ask::new(prompt(1, 10)).sampling(|sampling| sampling.max_tokens = None);
    let mut lengths =
        [cluster.router.generate(&ask).await.token_count(), cluster.router.generate(&ask).await.token_count()];
    lengths.sort();
    assert_eq!(lengths, [54, 70]);
    cluster.finish().await;
}
