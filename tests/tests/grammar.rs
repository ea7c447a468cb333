//! What a grammar costs its own request, and nobody else's.

use baton_tests::{Ask, Cluster, Model, prompt, single_worker_answers};
use baton_wire::v1::constraint::Kind;
use tonic::Code;

#[tokio::test]
async fn forced_tokens_share_a_step() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let _workers = cluster.pair(&[]).await;
    let ask = Ask::new(prompt(1, 20)).tokens(200).until_eos().matching("[ab]( and so it goes on){8}");
    let answer = cluster.router.generate(&ask).await;
    assert!(answer.usage.accepted_draft_tokens > 4 * answer.usage.verify_steps, "{:?}", answer.usage);
    cluster.finish().await;
}

#[tokio::test]
async fn a_costly_grammar_changes_no_answer_and_costs_no_failover() {
    let model = Model::real();
    // Ambiguous, so that each mask takes tens of milliseconds.
    let costly = Kind::Grammar("start: s\ns: s s | s s s | /[a-z ]/".into());
    let asks =
        [Ask::new(prompt(1, 8)).tokens(6).seeded(1).choices(8).constrained(costly), Ask::new(prompt(2, 8)).tokens(24)];
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::start(&model, &[]).await;
    let _worker = cluster.worker("both", &[]).await;
    baton_tests::Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);

    let explosive = Kind::Grammar("start: /([a-z ]*[aeiou ][a-z ]{200})+Q/".into());
    let refusal =
        cluster.router.try_generate(&Ask::new(prompt(3, 8)).tokens(200).seeded(1).constrained(explosive)).await;
    assert_eq!(refusal.err().map(|status| status.code()), Some(Code::InvalidArgument));
    assert_eq!(cluster.router.failovers().await, 0);
    cluster.finish().await;
}
