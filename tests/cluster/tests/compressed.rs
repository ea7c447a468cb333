//! Models that make one key of several tokens give the same answers however their pages and states were come by.

use baton_fixtures::Fixture;
use baton_tests::{Answer, Ask, Cluster, Model, prompt, single_worker_answers};
use serde_json::json;
use tempfile::TempDir;

fn tokens(seed: u64, length: usize) -> Vec<u32> {
    prompt(seed, length).into_iter().map(|token| token % 96).collect()
}

/// Prompts end before, at and after the end of an entry and of a page. Few tokens are likely, so some drafts are right.
fn asks() -> Vec<Ask> {
    let ask = |length: usize| {
        let few = (1..4).map(|id| (id, 50.0)).collect();
        let ask = Ask::new([tokens(0, 70), tokens(length as u64, length)].concat());
        ask.tokens(90).seeded(1).sampling(|sampling| sampling.logit_bias = few)
    };
    vec![ask(1), ask(2), ask(11).choices(2), ask(26), ask(29)]
}

#[tokio::test]
async fn handoffs_drafts_storage_and_a_killed_worker_change_no_answer_of_deepseek_v4() {
    assert_no_answer_changes("deepseek_v4", "256").await;
}

#[tokio::test]
async fn handoffs_drafts_storage_and_a_killed_worker_change_no_answer_of_qwen4_or_glm() {
    assert_no_answer_changes("qwen4_exp", "2048").await;
    assert_no_answer_changes("glm5_next", "2048").await;
}

async fn assert_no_answer_changes(fixture: &str, kv_tokens: &str) {
    let (model, asks, folder) = (Model::at(&Fixture::named(fixture).folder), asks(), TempDir::new().unwrap());
    let expected = single_worker_answers(&model, &asks).await;
    let turn = Ask::new([&asks[0].0.token_ids[..], &expected[0].choices[0].ids, &tokens(9, 30)].concat());
    let next = single_worker_answers(&model, std::slice::from_ref(&turn)).await.remove(0);

    let cluster = Cluster::split(&model).await;
    let storage = ["--cache-dir", folder.path().to_str().unwrap(), "--cache-deadline-ms", "60000"];
    let flags = [&storage[..], &["--speculate", "ngram", "--speculate-tokens", "4", "--kv-tokens", kv_tokens]].concat();
    let (router, (_prefill, doomed)) = (&cluster.router, cluster.pair(&flags).await);
    let drafted = router.generate_all(&asks).await;
    Answer::assert_all_same(&drafted, &expected);
    let (accepted, steps) = (drafted[0].usage.accepted_draft_tokens, drafted[0].usage.verify_steps);
    assert!(0 < accepted && accepted < 4 * steps, "{accepted} tokens in {steps} steps");

    router.settle().await;
    router.post("/flush_cache", &json!({})).await.ok();
    let resumed = router.generate(&turn).await;
    resumed.assert_same(&next);
    assert!(resumed.usage.cached_tokens >= 64, "{:?}", resumed.usage);

    let mut stream = router.open(&asks[4]).await;
    doomed.crawl(stream.read(20)).await;
    doomed.kill();
    stream.finish().await.assert_same(&expected[4]);
    assert!(router.failovers().await > 0);
    cluster.finish().await;
}
