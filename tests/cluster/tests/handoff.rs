//! What crosses from prefill to decode, and what is left behind.

use baton_fixtures::generated::EOS_ID;
use baton_tests::{Answer, Ask, Cluster, Model, Router, Worker, prompt, single_worker_answers, until};
use baton_wire::v1::FinishReason;
use baton_wire::v1::constraint::Kind;
use serde_json::json;

async fn pages_received(router: &Router, worker: &Worker) -> u64 {
    router.settle().await;
    router.figure(worker, "/transfer/bytes_received").await.div_ceil(Model::TINY_PAGE_BYTES)
}

#[tokio::test]
async fn only_missing_pages_move_and_only_cached_tokens_count_as_cached() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    let router = &cluster.router;

    // Decode runs the last token itself, so 641 tokens move as 40 pages.
    let first = Ask::new(prompt(1, 641));
    let cold = router.generate(&first).await;
    assert_eq!(cold.usage.cached_tokens, 0);
    assert_eq!(pages_received(router, &decode).await, 40);
    assert_eq!(router.figure(&prefill, "/transfer/bytes_sent").await, 40 * Model::TINY_PAGE_BYTES);

    let warm = router.generate(&first).await;
    warm.assert_same(&cold);
    assert_eq!(warm.usage.cached_tokens, 640);
    assert_eq!(pages_received(router, &decode).await, 40);

    let longer = router.generate(&Ask::new([prompt(1, 640), prompt(2, 161)].concat())).await;
    assert_eq!(longer.usage.cached_tokens, 640);
    assert_eq!(pages_received(router, &decode).await, 50);
    cluster.finish().await;
}

#[tokio::test]
async fn several_choices_share_one_transfer() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (_prefill, decode) = cluster.pair(&[]).await;
    let answer = cluster.router.generate(&Ask::new(prompt(1, 161)).seeded(1).choices(4)).await;
    assert_ne!(answer.choices[0].ids, answer.choices[3].ids);
    assert_eq!(pages_received(&cluster.router, &decode).await, 10);
    cluster.finish().await;
}

#[tokio::test]
async fn nothing_moves_when_disaggregation_is_off() {
    let cluster = Cluster::start(&Model::tiny(), &["--disaggregate", "never"]).await;
    let (prefill, decode) = cluster.pair(&[]).await;
    cluster.router.generate(&Ask::new(prompt(1, 2000))).await;
    assert_eq!(pages_received(&cluster.router, &decode).await, 0);
    assert_eq!(cluster.router.figure(&prefill, "/pages/cached").await, 0);
    cluster.finish().await;
}

#[tokio::test]
async fn the_first_token_is_treated_like_every_other() {
    let model = Model::tiny();
    let ask = |length| Ask::new(prompt(1, length));
    let first_token = single_worker_answers(&model, &[ask(40)]).await[0].choices[0].ids[0];
    let mut asks = vec![
        ask(40).sampling(|sampling| sampling.stop_token_ids = vec![first_token]),
        ask(40).matching("abc").sampling(|sampling| sampling.stop = vec!["ab".into()]),
        ask(40).until_eos().sampling(|sampling| sampling.logit_bias = [(EOS_ID, 100.0)].into()),
        ask(40).tokens(1),
        ask(40).seeded(1).choices(3).penalized(),
        ask(40).seeded(1).tokens(100).constrained(Kind::JsonSchema(json!({"type": "boolean"}).to_string())),
        ask(40).scoring_prompt(),
    ];
    asks.extend([1, 2, 15, 16, 17, 32, 33].map(ask));
    let expected = single_worker_answers(&model, &asks).await;
    for stopped in &expected[..3] {
        assert_eq!(stopped.choices[0].finish, FinishReason::Stop);
        assert!(stopped.token_count() <= 2, "{stopped:?}");
    }

    let cluster = Cluster::split(&model).await;
    let _workers = cluster.pair(&[]).await;
    for _cold_then_warm in 0..2 {
        Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    }
    cluster.finish().await;
}

/// Two routers give no common order of arrival, and workers that do both jobs could wait for each other.
#[tokio::test]
async fn pools_that_fit_one_request_do_not_deadlock() {
    let model = Model::tiny();
    let mut asks: Vec<Ask> = (0..12).map(|seed| Ask::new(prompt(seed, 192)).tokens(40)).collect();
    asks.push(Ask::new(prompt(12, 64)).seeded(1).choices(6));
    let expected = single_worker_answers(&model, &asks).await;

    for roles in [["prefill", "decode"], ["both", "both"]] {
        let cluster = Cluster::split(&model).await;
        let other = cluster.another_router(&["--disaggregate", "always"]).await;
        let flags = ["--kv-tokens", "256", "--max-running", "4"];
        let workers = [cluster.worker(roles[0], &flags).await, cluster.worker(roles[1], &flags).await];
        tokio::join!(other.sees(&workers[0]), other.sees(&workers[1]));
        let (ours, theirs) = tokio::join!(cluster.router.generate_all(&asks[..6]), other.generate_all(&asks[6..]));
        Answer::assert_all_same(&[ours, theirs].concat(), &expected);
        cluster.finish().await;
    }
}

#[tokio::test]
async fn hanging_up_while_decoding_ends_the_work() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let (_prefill, decode) = cluster.pair(&[]).await;
    let router = &cluster.router;
    let body = json!({"prompt": prompt(1, 100), "max_tokens": 8000, "ignore_eos": true});
    let clients = async {
        let mut over_grpc = router.open(&Ask::new(prompt(2, 100)).tokens(8000)).await;
        over_grpc.read(3).await;
        let mut streamed = router.events("/v1/completions", &body).await;
        streamed.next().await;
        tokio::select! {
            reply = router.post("/v1/completions", &body) => panic!("it ended early: {reply:?}"),
            () = until("three to run", async || router.view(&decode).await["running"] == 3) => {}
        }
    };
    decode.crawl(clients).await;
    decode.crawl(router.settle()).await;
    decode.thaw();
    // Any one of them would have left 500 pages in the cache by running to its end.
    assert!(router.figure(&decode, "/pages/cached").await < 500);
    cluster.finish().await;
}

#[tokio::test]
async fn hanging_up_during_the_transfer_frees_both_workers() {
    for transport in ["tcp", "ucx"] {
        let cluster = Cluster::split(&Model::tiny()).await;
        let (prefill, decode) = cluster.pair(&["--transport", transport]).await;
        let router = &cluster.router;
        let ask = Ask::new(prompt(1, 8000));
        let hang_up = async {
            tokio::select! {
                _ = router.generate(&ask) => panic!("it ended early"),
                () = router.holds_pages(&prefill) => {}
            }
        };
        prefill.crawl(hang_up).await;
        prefill.crawl(router.settle()).await;
        prefill.thaw();
        assert_eq!(router.figure(&decode, "/pages/cached").await, 0, "half a transfer was published");
        cluster.finish().await;
    }
}
