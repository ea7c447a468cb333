//! MTP layers and EAGLE-3 heads change no answer, and their KV travels with the model's.

use baton_tests::{Answer, Ask, Cluster, Host, Model, Router, Worker, prompt, single_worker_answers};
use futures::future::join_all;
use serde_json::json;

/// A model and the flags that give it a drafter.
struct Drafting {
    model: Model,
    drafter: String,
}

impl Drafting {
    fn mtp() -> Self {
        Self { model: Model::trained("deepseek_v3"), drafter: "mtp".into() }
    }

    fn eagle3(head: &str) -> Self {
        let drafter = baton_fixtures::path("drafters").join(head).display().to_string();
        Self { model: Model::trained("llama"), drafter }
    }

    fn flags<'a>(&'a self, more: &[&'a str]) -> Vec<&'a str> {
        [&["--speculate", &self.drafter, "--speculate-tokens", "3"], more].concat()
    }
}

/// The models know only lower-case letters.
pub fn letters(seed: u64, length: usize) -> Ask {
    Ask::new(prompt(seed, length).into_iter().map(|id| u32::from(b'a') + id % 26).collect())
}

fn mixed_asks(tokens: u32) -> Vec<Ask> {
    let asks = [
        letters(1, 50),
        letters(2, 33).seeded(2).penalized(),
        letters(3, 41).seeded(3).choices(3),
        letters(4, 16).seeded(4).scoring_prompt(),
        letters(5, 20).seeded(5).matching("([a-z]{9}--){90}"),
    ];
    asks.into_iter().map(|ask| ask.tokens(tokens)).collect()
}

/// Returns the accepted draft tokens for each step that verified some.
fn acceptance(answers: &[Answer]) -> f64 {
    let sum = |count: fn(&Answer) -> u32| f64::from(answers.iter().map(count).sum::<u32>());
    sum(|answer| answer.usage.accepted_draft_tokens) / sum(|answer| answer.usage.verify_steps)
}

async fn check_answers(router: &Router, asks: &[Ask], expected: &[Answer]) {
    // The second time, the prompts come from the cache.
    for _ in 0..2 {
        let answers = router.generate_all(asks).await;
        Answer::assert_all_same(&answers, expected);
        for answer in answers {
            assert!(answer.usage.accepted_draft_tokens > answer.token_count() as u32 / 8, "{:?}", answer.usage);
        }
    }
}

#[tokio::test]
async fn answers_hold_from_one_worker_to_a_group() {
    for (drafting, group) in [(Drafting::mtp(), ["--tp", "2"]), (Drafting::eagle3("speculators"), ["--pp", "2"])] {
        let asks = mixed_asks(60);
        let expected = single_worker_answers(&drafting.model, &asks).await;
        let cluster = Cluster::split(&drafting.model).await;
        let [alone, grouped] = [&[][..], &group].map(|more| drafting.flags(more));
        let (_prefill, decode) = tokio::join!(cluster.worker("prefill", &alone), cluster.worker("decode", &grouped));
        check_answers(&cluster.router, &asks, &expected).await;
        for result in ["accepted", "rejected"] {
            let series = format!("baton_worker_speculated_tokens_total{{result=\"{result}\"");
            assert!(decode.probes.metric(&series).await > 0.0, "{series}");
        }
        cluster.finish().await;
    }
}

#[tokio::test]
async fn answers_hold_in_a_pool_too_small_for_them() {
    let mut windowed = Drafting::eagle3("specforge");
    windowed.model = windowed.model.edited("config.json", |config| {
        (config["model_type"], config["architectures"]) = (json!("mistral"), json!(["MistralForCausalLM"]));
        config["sliding_window"] = json!(24);
    });
    // Without a window the streams preempt each other, and with one each is longer than the pool.
    for (drafting, tokens, preempts) in [(Drafting::mtp(), 100, true), (windowed, 200, false)] {
        let asks = mixed_asks(tokens);
        let expected = single_worker_answers(&drafting.model, &asks).await;
        let cluster = Cluster::start(&drafting.model, &[]).await;
        let worker = cluster.worker("both", &drafting.flags(&["--kv-tokens", "192"])).await;
        check_answers(&cluster.router, &asks, &expected).await;
        assert!(!preempts || worker.probes.metric("baton_worker_preemptions_total").await > 0.0);
        cluster.finish().await;
    }
}

/// In the models' language a letter follows from the eighth before it, so these short answers are drafted from the
/// prompt's KV alone.
#[tokio::test]
async fn acceptance_after_a_hit_or_a_handoff_is_as_on_a_cold_worker() {
    for drafting in [Drafting::mtp(), Drafting::eagle3("specforge")] {
        let asks: Vec<Ask> = (0..48).map(|seed| letters(seed, 33 + seed as usize % 16).tokens(9)).collect();
        let (single, split) = tokio::join!(Cluster::start(&drafting.model, &[]), Cluster::split(&drafting.model));
        let flags = drafting.flags(&[]);
        let _workers = tokio::join!(single.worker("both", &flags), split.pair(&flags));
        let cold = single.router.generate_all(&asks).await;
        let hit = single.router.generate_all(&asks).await;
        let handed_over = split.router.generate_all(&asks).await;
        assert!(hit.iter().all(|answer| answer.usage.cached_tokens == 32));
        Answer::assert_all_same(&hit, &cold);
        Answer::assert_all_same(&handed_over, &cold);

        let [cold, hit, handed_over] = [cold, hit, handed_over].map(|answers| acceptance(&answers));
        println!(
            "{}: {cold:.2} a step when cold, {hit:.2} after a hit, {handed_over:.2} after a handoff",
            drafting.drafter
        );
        assert!(cold > 1.0 && hit.min(handed_over) > 0.9 * cold, "{cold} {hit} {handed_over}");
        tokio::join!(single.finish(), split.finish());
    }
}

#[tokio::test]
async fn a_stream_that_fails_over_keeps_its_answer() {
    let (drafting, asks) = (Drafting::mtp(), mixed_asks(900));
    let expected = single_worker_answers(&drafting.model, &asks).await;
    let cluster = Cluster::split(&drafting.model).await;
    let (_heir, doomed) = cluster.pair(&drafting.flags(&[])).await;
    let begin = async |ask| {
        let mut stream = cluster.router.open(ask).await;
        stream.read(5).await;
        stream
    };
    let streams = doomed.crawl(join_all(asks.iter().map(begin))).await;
    doomed.kill();
    Answer::assert_all_same(&join_all(streams.into_iter().map(|stream| stream.finish())).await, &expected);
    assert!(cluster.router.failovers().await > 0);
    cluster.finish().await;
}

#[tokio::test]
async fn a_worker_without_the_drafter_is_refused_by_name() {
    let (model, asks) = (Drafting::mtp().model, [letters(1, 50).tokens(40)]);
    let cluster = Cluster::split(&model).await;
    let (router, _pair) = (&cluster.router, cluster.pair(&["--speculate", "mtp"]).await);
    let stranger = Worker::spawn(Host::LOOPBACK, &cluster.etcd.url, &model, "prefill", &[]);
    stranger.until("to be refused", async || router.view(&stranger).await["state"] == "refused").await;
    let view = router.view(&stranger).await;
    assert!(view["reason"].as_str().unwrap().contains("bf16+mtp"), "{view}");
    Answer::assert_all_same(&router.generate_all(&asks).await, &single_worker_answers(&model, &asks).await);
    cluster.finish().await;
}
