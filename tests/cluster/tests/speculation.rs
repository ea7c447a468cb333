//! Speculation changes how many steps an answer takes, and nothing else.

use baton_tests::{Answer, Ask, Cluster, Model, prompt, single_worker_answers};

use crate::workload::Workload;

/// Left to itself a worker drafts only while that pays, which on a loaded machine may be never.
const FIXED: [&str; 2] = ["--speculate-tokens", "4"];

/// Checks `asks` against a worker that does not speculate, and returns each one's accepted draft tokens.
async fn accepted_tokens(model: &Model, asks: &[Ask], drafter: &str) -> Vec<u32> {
    let expected = single_worker_answers(model, asks).await;
    let cluster = Cluster::split(model).await;
    let flags = ["--speculate", drafter, FIXED[0], FIXED[1]];
    let _workers = tokio::join!(cluster.worker("prefill", &[]), cluster.worker("decode", &flags));
    let answers = cluster.router.generate_each_alone(asks).await;
    Answer::assert_all_same(&answers, &expected);
    Answer::assert_all_same(&cluster.router.generate_all(asks).await, &expected);
    cluster.finish().await;
    assert!(answers.iter().any(|answer| answer.usage.verify_steps > 0), "it never speculated");
    answers.iter().map(|answer| answer.usage.accepted_draft_tokens).collect()
}

fn greedy_and_sampled(prompt: Vec<u32>, length: u32) -> [Ask; 3] {
    let ask = Ask::new(prompt).tokens(length);
    [ask.clone(), ask.clone().seeded(1), ask.seeded(2).penalized().choices(2)]
}

#[tokio::test]
async fn ngram_drafts_leave_the_real_models_output_unchanged() {
    let asks = greedy_and_sampled(prompt(1, 12).repeat(6), 24);
    let accepted = accepted_tokens(&Model::real(), &asks, "ngram").await;
    assert!(accepted[0] > 0 && accepted[1] > 0, "{accepted:?}");
}

#[tokio::test]
async fn a_good_draft_model_leaves_the_output_unchanged() {
    let (model, drafter) = (Model::tiny_deepened(), Model::tiny());
    let mut asks = greedy_and_sampled(prompt(1, 50), 200).to_vec();
    asks.push(Ask::new(prompt(2, 50)).tokens(200).seeded(3).matching("([a-m]{5}[0-9]{5}){15}"));
    let accepted = accepted_tokens(&model, &asks, drafter.path()).await;
    assert!(accepted[0] > 50 && accepted[1] > 50, "{accepted:?}");
}

#[tokio::test]
async fn a_bad_draft_model_leaves_the_output_unchanged() {
    let (model, drafter) = (Model::tiny(), Model::tiny_sibling());
    accepted_tokens(&model, &greedy_and_sampled(prompt(1, 50), 200), drafter.path()).await;
}

#[tokio::test]
async fn grammars_and_failover_hold_under_speculation() {
    let (workload, cluster) = (Workload::get().await, Cluster::split(&Model::tiny()).await);
    let drafter = Model::tiny_deepened();
    let (_heir, doomed) = cluster.pair(&["--speculate", drafter.path(), FIXED[0], FIXED[1]]).await;
    let running = doomed.crawl(workload.begin(&cluster.router)).await;
    doomed.kill();
    running.finish().await;
    assert!(cluster.router.failovers().await > 0);
    cluster.finish().await;
}
