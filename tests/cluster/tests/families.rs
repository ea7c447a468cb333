//! Each family's tiny checkpoint against transformers, through a prefill and a decode worker.

use std::fs;

use baton_fixtures::{Case, Fixture, Outcome};
use baton_tests::{Answer, Ask, Cluster, Model, Router};
use baton_wire::v1::embed_request::Input;
use baton_wire::v1::{Audio, EmbedRequest, Image};

pub async fn serve(fixture: &Fixture, flags: &[&str]) -> Router {
    let model = Model::at(&fixture.folder);
    let model = if flags.contains(&"--device=cuda") { model.on_gpu() } else { model };
    let mut names: Vec<_> = fixture.cases.iter().filter_map(|case| case.adapter.as_ref()).collect();
    names.dedup();
    let adapter = |name| format!("--adapters={name}={}/adapters/{name}", fixture.folder.display());
    let adapters: Vec<_> = names.into_iter().map(adapter).collect();
    let adapters: Vec<_> = adapters.iter().map(String::as_str).collect();
    Router::serve(&model, &[&["--disaggregate", "always"], flags, &adapters].concat()).await
}

fn model_name(case: &Case) -> String {
    case.adapter.as_deref().unwrap_or(Model::NAME).to_owned()
}

/// As a client sends it: an image or a clip is one placeholder.
fn ask(fixture: &Fixture, case: &Case) -> Ask {
    const PLACEHOLDER: u32 = 256;
    let mut ask = Ask::new(case.tokens[..case.prompt_length].to_vec());
    ask.0.model = model_name(case);
    if let Some(image) = &case.image {
        ask.0.token_ids.splice(image.start..image.end, [PLACEHOLDER]);
        let data = fs::read(fixture.folder.join(&image.file)).unwrap();
        if image.file.ends_with(".wav") {
            ask.0.audio.push(Audio { data });
        } else {
            ask.0.images.push(Image { data });
        }
        // The reference chose among the tokens below the placeholder.
        ask = ask.sampling(|sampling| sampling.logit_bias = (PLACEHOLDER..272).map(|id| (id, -100.0)).collect());
    }
    ask.tokens((case.tokens.len() - case.prompt_length) as u32)
}

/// The prompt's logprobs, and the answer's up to the token at which it leaves the reference, if it does.
///
/// That token counts too. Both sides chose their likeliest, so the two logprobs are close only at a near tie.
fn logprobs(case: &Case, answer: &Answer) -> Vec<f32> {
    let scores = answer.prompt.as_ref().unwrap().logprobs.iter().chain(&answer.choices[0].logprobs);
    let agreeing = scores.clone().zip(&case.tokens[1..]).take_while(|(score, token)| score.token_id == **token).count();
    scores.take(agreeing + 1).map(|score| score.logprob).collect()
}

async fn embedding(router: &Router, case: &Case, answer: &Answer) -> Vec<f32> {
    if case.image.is_some() {
        return answer.prompt.as_ref().unwrap().hidden_states.last().unwrap().values.clone();
    }
    let inputs = vec![Input { token_ids: case.tokens[..case.prompt_length].to_vec() }];
    let request = EmbedRequest { inputs, model: model_name(case), ..Default::default() };
    router.grpc.clone().embed(request).await.unwrap().into_inner().embeddings.remove(0).values
}

pub async fn check(fixture: &Fixture, flags: &[&str]) {
    check_on(&serve(fixture, flags).await, fixture).await;
}

/// Sends all of a fixture's cases at once, so that adapters mix in a batch, and then again, to be served from cache.
async fn check_on(router: &Router, fixture: &Fixture) {
    let plain: Vec<_> = fixture.cases.iter().map(|case| ask(fixture, case)).collect();
    let scoring = |ask: &Ask| ask.clone().scoring_prompt().output(|output| output.hidden_states = true);
    let answers = router.generate_all(&plain.iter().map(scoring).collect::<Vec<_>>()).await;

    let (mut outcomes, mut decoded) = (Vec::new(), 0);
    for (case, answer) in fixture.cases.iter().zip(&answers) {
        let logprobs = logprobs(case, answer);
        // The first token of an answer comes from the prefill worker.
        decoded += logprobs.len() - case.prompt_length;
        outcomes.push(Outcome { logprobs, embedding: embedding(router, case, answer).await });
    }
    println!("{}", fixture.judge(&outcomes).unwrap());
    assert!(decoded >= fixture.cases.len(), "{}: only {decoded} decoded tokens were compared", fixture.name);

    for (cached, first) in router.generate_all(&plain).await.iter().zip(&answers) {
        assert!(cached.usage.cached_tokens > 0, "{}", fixture.name);
        assert_eq!(cached.choices, first.choices, "{}", fixture.name);
    }
    assert_was_split(router, fixture).await;
}

pub async fn assert_was_split(router: &Router, fixture: &Fixture) {
    let received =
        router.workers().await.into_iter().filter_map(|worker| worker["transfer"]["bytes_received"].as_u64());
    assert!(received.sum::<u64>() > 0, "{}", fixture.name);
    router.settle().await;
}

#[tokio::test]
async fn every_family_matches_transformers_through_the_split_path() {
    for fixture in Fixture::all() {
        check(&fixture, &[]).await;
    }
}

/// No process here starts another, so `tests/arm/emulate` can run each under an emulator.
#[tokio::test]
async fn separate_workers_match_transformers() {
    let fixture = Fixture::named("qwen3");
    let cluster = Cluster::split(&Model::at(&fixture.folder)).await;
    let _workers = cluster.pair(&[]).await;
    check_on(&cluster.router, &fixture).await;
    cluster.finish().await;
}

#[tokio::test]
async fn every_family_matches_transformers_on_two_ranks() {
    for fixture in Fixture::all() {
        check(&fixture, &["--tp", "2"]).await;
    }
}

#[tokio::test]
async fn another_image_shares_no_page_past_its_start() {
    let fixture = Fixture::named("llava");
    let [first, other] = [0, 1].map(|index| ask(&fixture, &fixture.cases[index]));
    assert_eq!(first.0.token_ids, other.0.token_ids);
    let whole_pages = |tokens: usize| (tokens / 16 * 16) as u32;
    let (image_start, prompt_length) = (fixture.cases[0].image.as_ref().unwrap().start, fixture.cases[0].prompt_length);

    let router = serve(&fixture, &[]).await;
    assert_eq!(router.generate(&first).await.usage.cached_tokens, 0);
    assert_eq!(router.generate(&other).await.usage.cached_tokens, whole_pages(image_start));
    assert_eq!(router.generate(&first).await.usage.cached_tokens, whole_pages(prompt_length - 1));
    router.settle().await;
}

#[tokio::test]
async fn an_adapter_shares_no_page_with_its_base_model() {
    let fixture = Fixture::named("llama3");
    let router = serve(&fixture, &[]).await;
    let mut ask = ask(&fixture, &fixture.cases[0]);
    for name in [Model::NAME, "attention", "everything"] {
        ask.0.model = name.to_owned();
        assert_eq!(router.generate(&ask).await.usage.cached_tokens, 0, "{name}");
    }
    router.settle().await;
}
