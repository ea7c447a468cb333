//! Models with sliding windows or a recurrent state give the same answers however their pages were come by.
//!
//! Several of these tests are faults that other engines have had with such models.

use baton_fixtures::generated::{GeneratedLlama, LayerPattern};
use baton_tests::{Answer, Ask, Cluster, Model, Router, prompt, single_worker, single_worker_answers};
use serde_json::json;
use tempfile::TempDir;

const WINDOW: usize = 40;
const BOTH: [&str; 6] = ["--prefill", "0", "--decode", "0", "--both", "1"];

fn windowed() -> Model {
    Model::generate(GeneratedLlama::windowed(1, WINDOW))
}

fn alternating() -> Model {
    Model::generate(GeneratedLlama::alternating(1, WINDOW))
}

fn recurrent() -> Model {
    Model::generate(GeneratedLlama::recurrent(1))
}

/// Its state takes 206 pages, as those of published models take hundreds.
fn delta_net() -> Model {
    let pattern = LayerPattern::DeltaNet { interval: 4, heads: 4, dim: 128 };
    Model::generate(GeneratedLlama { layers: 4, pattern, ..GeneratedLlama::tiny(1) })
}

/// Prompts that end before, at and after a page's end, with every kind of output.
fn mixed_asks() -> Vec<Ask> {
    let ask = |seed, length| Ask::new([prompt(0, 100), prompt(seed, length)].concat()).tokens(70);
    vec![
        ask(1, 59),
        ask(2, 60).seeded(2).penalized(),
        ask(3, 61).seeded(3).choices(3),
        ask(4, 150).seeded(4).matching("([a-m]{5}[0-9]{5}){6}"),
        ask(5, 20).scoring_prompt(),
        Ask::new(prompt(6, 5)).tokens(70).seeded(6).choices(2),
    ]
}

/// The prompt of the turn after `answer`.
fn next_turn(ask: &Ask, answer: &Answer) -> Ask {
    Ask::new([&ask.0.token_ids[..], &answer.choices[0].ids, &prompt(99, 30)].concat())
}

#[tokio::test]
async fn a_window_of_40_runs_480_tokens_in_a_pool_of_192() {
    let (model, asks) =
        (windowed(), [Ask::new(prompt(1, 401)).tokens(79), Ask::new(prompt(2, 1)).tokens(479).seeded(1)]);
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::split(&model).await;
    let (_prefill, decode) = cluster.pair(&["--kv-tokens", "192"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    cluster.router.settle().await;
    // Of the prompt's 25 pages, only the three in the window are sent.
    assert_eq!(cluster.router.figure(&decode, "/transfer/bytes_received").await, 3 * Model::TINY_PAGE_BYTES);
    cluster.finish().await;
}

#[tokio::test]
async fn every_transport_hands_over_windows_and_states() {
    for model in [alternating(), recurrent(), delta_net()] {
        let asks = mixed_asks();
        let expected = single_worker_answers(&model, &asks).await;
        for transport in ["tcp", "ucx"] {
            let router = Router::serve(&model, &["--disaggregate", "always", "--transport", transport]).await;
            Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
            let cached = router.generate_all(&asks).await;
            Answer::assert_all_same(&cached, &expected);
            assert_eq!(cached[0].usage.cached_tokens, 144);
            assert_eq!(router.failovers().await, 0);
            router.settle().await;
        }
    }
}

#[tokio::test]
async fn preemption_and_a_killed_worker_change_no_answer() {
    for model in [windowed(), alternating(), recurrent(), delta_net()] {
        let asks: Vec<Ask> = mixed_asks().into_iter().map(|ask| ask.tokens(200)).collect();
        let expected = single_worker_answers(&model, &asks).await;
        let cluster = Cluster::split(&model).await;
        let (_prefill, doomed) = cluster.pair(&["--kv-tokens", "512"]).await;
        let kill = async {
            let mut witness = cluster.router.open(&Ask::new(prompt(9, 10)).tokens(400).priority(-1)).await;
            doomed.crawl(witness.read(100)).await;
            doomed.kill();
            witness.finish().await
        };
        let (_, answers) = tokio::join!(kill, cluster.router.generate_all(&asks));
        Answer::assert_all_same(&answers, &expected);
        assert!(cluster.router.failovers().await > 0);
        cluster.finish().await;
    }
}

/// The first request's snapshot lies past the shared prefix, so the second takes one where the two part.
#[tokio::test]
async fn requests_that_share_a_prefix_find_a_snapshot_at_its_end_and_nowhere_else() {
    let model = recurrent();
    let asks: Vec<Ask> = (1..=64).map(|seed| Ask::new([prompt(0, 170), prompt(seed, 50)].concat()).tokens(2)).collect();
    let router = single_worker(&model).await;
    let expected = router.generate_each_alone(&asks).await;
    let mut hits = Vec::new();
    for (ask, expected) in asks.iter().zip(&expected) {
        let answer = router.generate(ask).await;
        answer.assert_same(expected);
        hits.push(answer.usage.cached_tokens);
    }
    // The second request finds the attention layers' pages, which are of no use without a state.
    assert_eq!((&hits[..2], &hits[2..]), (&[0, 0][..], &[160; 62][..]));
    router.settle().await;
}

#[tokio::test]
async fn the_next_turn_resumes_from_an_answer_that_had_rejected_drafts() {
    for model in [alternating(), recurrent(), delta_net()] {
        // A small alphabet makes repeats common, so that drafts are sometimes right.
        let few = (97..100).map(|id| (id, 50.0)).collect();
        let ask = Ask::new(prompt(1, 50)).tokens(150).seeded(1).sampling(|sampling| sampling.logit_bias = few);
        let first = single_worker_answers(&model, std::slice::from_ref(&ask)).await.remove(0);
        let turn = next_turn(&ask, &first);
        let second = single_worker_answers(&model, std::slice::from_ref(&turn)).await.remove(0);

        let router =
            Router::serve(&model, &[&BOTH[..], &["--speculate", "ngram", "--speculate-tokens", "4"]].concat()).await;
        let drafted = router.generate(&ask).await;
        drafted.assert_same(&first);
        let (accepted, steps) = (drafted.usage.accepted_draft_tokens, drafted.usage.verify_steps);
        assert!(0 < accepted && accepted < 4 * steps, "{accepted} tokens in {steps} steps");
        let resumed = router.generate(&turn).await;
        resumed.assert_same(&second);
        assert_eq!(resumed.usage.cached_tokens, 192);
        router.settle().await;
    }
}

#[tokio::test]
async fn a_prefix_that_is_part_in_the_pool_and_part_in_storage_gives_the_same_answer() {
    for model in [windowed(), alternating(), recurrent(), delta_net()] {
        let (folder, tokens) = (TempDir::new().unwrap(), prompt(1, 401));
        let storage = ["--cache-dir", folder.path().to_str().unwrap(), "--cache-deadline-ms", "60000"];
        let router = Router::serve(&model, &[&BOTH[..], &storage].concat()).await;
        let (short, long) = (Ask::new(tokens[..161].to_vec()).tokens(1), Ask::new(tokens).seeded(1));
        let cold = router.generate(&long).await;
        router.settle().await;
        router.post("/flush_cache", &json!({})).await.ok();
        router.generate(&short).await;
        let warm = router.generate(&long).await;
        warm.assert_same(&cold);
        assert_eq!(warm.usage.cached_tokens, 400);
        router.settle().await;
    }
}

#[tokio::test]
async fn a_pool_that_is_full_of_snapshots_still_admits_requests() {
    let (model, asks) = (recurrent(), Vec::from_iter((0..60).map(|seed| Ask::new(prompt(seed, 17)).tokens(20))));
    let expected = single_worker_answers(&model, &asks).await;
    let router = Router::serve(&model, &[&BOTH[..], &["--kv-tokens", "96"]].concat()).await;
    Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
    router.settle().await;
}

#[tokio::test]
async fn a_worker_fetches_a_window_or_a_snapshot_from_the_peer_that_can_resume() {
    for model in [windowed(), alternating(), recurrent(), delta_net()] {
        let cluster = Cluster::start(&model, &["--disaggregate", "never"]).await;
        let (router, ask) = (&cluster.router, Ask::new(prompt(1, 4001)).seeded(1));
        let (holder, other) = tokio::join!(cluster.worker("both", &[]), cluster.worker("both", &[]));
        let cold = router.generate(&ask.clone().pinned(&router.id_of(&holder).await)).await;
        router.settle().await;
        let fetched = router.generate(&ask.pinned(&router.id_of(&other).await)).await;
        fetched.assert_same(&cold);
        assert_eq!(fetched.usage.cached_tokens, 4000);
        cluster.finish().await;
    }
}

/// On a GPU the next step is queued before the host knows that a sequence has stopped, while transfers reuse its pages.
#[tokio::test]
async fn overlapping_steps_beside_handoffs_change_no_answer() {
    for model in [alternating().on_gpu(), recurrent().on_gpu()] {
        let stops = |sampling: &mut baton_wire::v1::Sampling| sampling.stop_token_ids = (20..50).collect();
        let ask = |seed| Ask::new(prompt(seed, 45 + seed as usize)).tokens(24).seeded(seed).sampling(stops);
        let asks: Vec<Ask> = (0..8).map(ask).collect();
        // Speculation turns the overlap off.
        let flags = [&BOTH[..], &["--speculate", "ngram"]].concat();
        let expected = Router::serve(&model, &flags).await.generate_each_alone(&asks).await;
        assert!(expected.iter().any(|answer| (2..24).contains(&answer.token_count())));
        let router = Router::serve(&model, &["--disaggregate", "always", "--kv-tokens", "256"]).await;
        Answer::assert_all_same(&router.generate_all(&asks).await, &expected);
        router.settle().await;
    }
}
