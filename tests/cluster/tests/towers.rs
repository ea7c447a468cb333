//! Chats with Qwen3-ASR, LLaVA-NeXT and Yi-VL. `families.rs` also runs their fixtures, as token ids.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_fixtures::{Case, Fixture};
use baton_tests::{Answer, Cluster, Model, Router, single_worker_answers};
use serde_json::{Value, json};

use crate::families::{assert_was_split, serve};
use crate::images::{about, png};

const CHAT: &str = "/v1/chat/completions";

fn transcription(fixture: &Fixture, case: &Case) -> Value {
    let file = fs::read(fixture.folder.join(&case.image.as_ref().unwrap().file)).unwrap();
    let part = json!({"type": "input_audio", "input_audio": {"data": BASE64_STANDARD.encode(file), "format": "wav"}});
    // The reference chose among the tokens below the placeholder.
    let bias: Value = (256..272).map(|id| (id.to_string(), -100)).collect();
    json!({
        "messages": [{"role": "system", "content": "Two tones glide. "}, {"role": "user", "content": [part]}],
        "temperature": 0, "max_tokens": case.tokens.len() - case.prompt_length, "logit_bias": bias,
        "logprobs": true, "return_token_ids": true,
    })
}

#[tokio::test]
async fn an_audio_part_is_answered_as_in_transformers_through_the_split_path_and_then_from_cache() {
    let fixture = &Fixture::named("qwen3_asr");
    let router = serve(fixture, &["--max-prefill-tokens=9"]).await;
    let (mut errors, mut decoded) = (Vec::new(), 0);
    for case in &fixture.cases {
        let (plain, (prompt, answer)) = (transcription(fixture, case), case.tokens.split_at(case.prompt_length));
        let mut scoring = plain.clone();
        scoring["prompt_logprobs"] = json!(0);
        let reply = router.post(CHAT, &scoring).await.ok();
        assert_eq!(reply["prompt_token_ids"], json!(prompt));

        // The first token that leaves the reference counts too, since the two logprobs are close only at a near tie.
        let choice = &reply["choices"][0];
        let agreeing = answer.iter().zip(0..).take_while(|&(token, at)| choice["token_ids"][at] == *token).count();
        let of_prompt = (1..prompt.len()).map(|at| &reply["prompt_logprobs"][at][prompt[at].to_string()]);
        let of_answer = choice["logprobs"]["content"].as_array().unwrap().iter().take(agreeing + 1);
        let logprobs = of_prompt.chain(of_answer).map(|score| score["logprob"].as_f64().unwrap() as f32);
        errors.extend(logprobs.zip(&case.logprobs).map(|(ours, exact)| (ours - exact).abs()));
        decoded += agreeing;

        let cached = router.post(CHAT, &plain).await.ok();
        assert!(cached["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > prompt.len() as u64 - 17);
        assert_eq!(cached["choices"][0]["logprobs"], choice["logprobs"]);
    }
    let (mean, max) = (errors.iter().sum::<f32>() / errors.len() as f32, errors.iter().copied().fold(0.0, f32::max));
    println!("{}: mean {mean:.4}, max {max:.4}, and {decoded} greedy tokens agree", fixture.name);
    assert!(mean <= 2.0 * fixture.bfloat16.mean && max <= 2.0 * fixture.bfloat16.max && decoded > fixture.cases.len());
    assert_was_split(&router, fixture).await;
}

#[tokio::test]
async fn llava_nexts_interleaved_tiles_keep_their_bits_in_small_chunks_and_are_encoded_once() {
    let fixture = Fixture::named("llava_next");
    let files = ["wide.png", "tall.png"].map(|name| fs::read(fixture.folder.join(name)).unwrap());
    let (model, asks) = (Model::at(&fixture.folder), [about(1, &files), about(2, &files[..1])]);
    let expected = single_worker_answers(&model, &asks).await;
    let cluster = Cluster::start(&model, &[]).await;
    let worker = cluster.worker("both", &["--max-prefill-tokens=3"]).await;
    Answer::assert_all_same(&cluster.router.generate_all(&asks).await, &expected);
    assert_eq!(worker.prepared("tile").await, (1 + 4) + (1 + 3));
    cluster.finish().await;
}

#[tokio::test]
async fn yi_vl_takes_images_although_their_placeholder_is_not_among_its_tokens() {
    const VOCABULARY: u32 = 272;
    let folder = tempfile::TempDir::new().unwrap();
    baton_fixtures::retrained(&Fixture::named("yi_vl").folder, folder.path(), 1).unwrap();
    // As in the published model, the tokenizer now fills the vocabulary.
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (256..VOCABULARY).for_each(|id| tokenizer["model"]["vocab"][format!("unused{id}")] = id.into());
    fs::write(path, tokenizer.to_string()).unwrap();
    let router = Router::serve(&Model::at(folder.path()), &[]).await;

    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png(40, 1)));
    let text = json!({"type": "text", "text": "Is this <image_placeholder>?"});
    let user = json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]});
    let messages = [json!({"role": "system", "content": "Look."}), user];
    let body = json!({"messages": messages, "max_tokens": 1, "return_prompt_text": true});
    let reply = router.post(CHAT, &body).await.ok();
    let (before, after) = ("Look.\n\n### Human: ", "\nIs this <image_placeholder>?\n### Assistant:");
    assert_eq!(reply["prompt_text"], format!("{before}<image_placeholder>{after}"));
    assert_eq!(reply["usage"]["prompt_tokens"], before.len() + 16 + after.len());

    let mut ask = about(1, &[png(40, 1)]);
    *ask.0.token_ids.last_mut().unwrap() = VOCABULARY;
    assert_eq!(router.generate(&ask).await.usage.prompt_tokens, 3 + 16);
    let bare = router.post("/v1/completions", &json!({"prompt": "<image_placeholder>", "max_tokens": 1})).await;
    assert_eq!(bare.status, 400, "{}", bare.text);
    router.settle().await;
}
