//! What a grammar costs its own request, and nobody else's.

use std::time::Duration;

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

#[tokio::test]
async fn long_forced_text_is_served_a_draft_at_a_time() {
    let cluster = Cluster::split(&Model::tiny()).await;
    let _workers = cluster.pair(&[]).await;
    let answer = cluster.router.generate(&Ask::new(prompt(1, 2)).tokens(40).matching("a{200000}")).await;
    assert_eq!((&answer.choices[0].text, answer.usage.verify_steps), (&"a".repeat(40), 3));
    cluster.finish().await;
}

#[tokio::test]
async fn equal_grammars_are_built_once_for_each_salt() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let worker = cluster.worker("both", &[]).await;
    let ask = |seed| Ask::new(prompt(seed, 8)).seeded(seed).choices(16).matching("[a-z]{3}-[0-9]{3}");
    let together = cluster.router.generate_all(&[1, 2, 3].map(ask)).await;
    assert_eq!(worker.prepared("grammar").await, 1);
    cluster.router.generate(&ask(3).salted("private")).await.assert_same(&together[2]);
    assert_eq!(worker.prepared("grammar").await, 2);
    cluster.finish().await;
}

/// After eight `z`, which only its bias leads to, the grammar forces a gigabyte of text.
fn endless() -> Ask {
    let doublings: String = (0..20).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)).collect();
    let grammar = format!("start: /[a-z]{{0,7}}[a-y]/ | \"zzzzzzzz\" r0\n{doublings}r20: /a{{1000}}b/");
    let ask = Ask::new(prompt(1, 8)).constrained(Kind::Grammar(grammar));
    ask.sampling(|sampling| sampling.logit_bias = [(b'z'.into(), 100.0)].into())
}

#[tokio::test]
async fn a_mask_without_end_holds_up_nobody_and_stops_at_a_hang_up_or_its_deadline() {
    let cluster = Cluster::start(&Model::tiny(), &[]).await;
    let worker = cluster.worker("both", &[]).await;
    let mut stream = cluster.router.open(&endless()).await;
    stream.read(8).await;
    drop(stream);
    cluster.router.settle().await;
    assert!(worker.final_thread_time("masks").await < Duration::from_secs(1), "it ran to its deadline");

    let mut stream = cluster.router.open(&endless()).await;
    stream.read(8).await;
    cluster.router.generate_all(&[Ask::new(prompt(2, 8)), Ask::new(prompt(3, 8)).matching("yes|no")]).await;
    assert_eq!(worker.probes.metric("baton_worker_requests_running").await, 1.0, "the others came after it");
    let refusal = stream.try_finish().await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    assert!(refusal.message().contains("1 s of processor time"), "{refusal}");
    cluster.finish().await;
}
