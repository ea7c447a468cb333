//! Workers change role without a restart, a drain or a lost cache.

use baton_tests::{Ask, Cluster, Model, Reply, Router, prompt, until};
use serde_json::json;

use crate::routing::last_request;

async fn set_role(router: &Router, id: &str, role: &str) -> Reply {
    router.post(&format!("/v1/cluster/workers/{id}/role"), &json!({"role": role})).await
}

#[tokio::test]
async fn two_workers_swap_roles_under_a_stream_and_keep_their_caches() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (router, (first, second)) = (&cluster.router, cluster.pair(&[]).await);
    let ids = [router.id_of(&first).await, router.id_of(&second).await];
    let ask = Ask::new(prompt(1, 500)).tokens(1500);

    let mut stream = router.open(&ask).await;
    stream.read(1).await;
    set_role(router, &ids[1], "prefill").await.ok();
    set_role(router, &ids[0], "decode").await.ok();
    let during = stream.finish().await;

    let after = router.generate(&ask).await;
    after.assert_same(&during);
    let last = last_request(router).await;
    assert_eq!([&last["decode_worker"], &last["prefill_worker"]], [&json!(ids[0]), &json!(ids[1])]);
    assert_eq!((after.usage.cached_tokens, router.failovers().await), (496, 0));

    assert_eq!(set_role(router, &ids[0], "chef").await.status, 400);
    assert_eq!(set_role(router, "nobody", "both").await.status, 404);
    cluster.finish().await;
}

#[tokio::test]
async fn two_balancers_answer_a_run_of_long_prompts_with_one_more_prefill_worker() {
    let flags = ["--balance", "--first-token-target-ms", "10", "--queue-timeout-ms", "100000000"];
    let cluster = Cluster::start(&Model::tiny(), &flags).await;
    let (router, other) = (&cluster.router, cluster.another_router(&flags).await);
    let _workers = tokio::join!(cluster.pair(&[]), cluster.worker("decode", &[]));

    let prompts = async |client: u64| {
        for turn in 0.. {
            router.generate(&Ask::new(prompt(client << 32 | turn, 2000)).tokens(1)).await;
        }
    };
    let changes = async || router.metric("baton_role_changes").await + other.metric("baton_role_changes").await;
    tokio::select! {
        _ = futures::future::join_all((0..8).map(prompts)) => {}
        () = until("a role change", async || changes().await > 0.0) => {}
    }
    let prefill_workers = router.workers().await.iter().filter(|worker| worker["role"] == "prefill").count();
    assert_eq!((prefill_workers, changes().await), (2, 1.0));
    cluster.finish().await;
}
