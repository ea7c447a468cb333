//! What a checkpoint's small files say reaches the answers, or stops the start.

use std::fs;

use baton_fixtures::Fixture;
use baton_tests::{Ask, Model, Router, prompt};
use baton_wire::v1::EmbedRequest;
use baton_wire::v1::embed_request::Input;
use serde_json::{Value, json};

use crate::command_line::{fails_with, serve};

const ONE_WORKER: [&str; 3] = ["--prefill=0", "--decode=0", "--both=1"];
const GENERATION: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

fn with_file(model: Model, name: &str, contents: impl ToString) -> Model {
    let path = model.folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents.to_string()).unwrap();
    model
}

async fn start(model: &Model, flags: &[&str]) -> Router {
    Router::serve(model, &[&ONE_WORKER, flags].concat()).await
}

async fn chat(router: &Router, options: Value) -> Value {
    let mut body = json!({"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": true});
    body.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    router.post("/v1/chat/completions", &body).await.ok()["choices"][0].take()
}

async fn ids(router: &Router, options: Value) -> Vec<u32> {
    serde_json::from_value(chat(router, options).await["token_ids"].take()).unwrap()
}

#[tokio::test]
async fn the_generation_config_and_the_tokenizers_eos_shape_answers_however_the_files_were_saved() {
    let plain = Model::tiny();
    let clean = start(&plain, &[]).await;
    let first = ids(&clean, json!({"temperature": 0, "max_tokens": 1})).await[0];
    let expected =
        ids(&clean, json!({"temperature": 0, "max_tokens": 5, "logit_bias": {first.to_string(): -100}})).await;
    assert_eq!(expected.len(), 5);

    let model =
        Model::tiny().edited(TOKENIZER_CONFIG, |config| config["eos_token"] = json!({"content": "<|endoftext|>"}));
    let settings = json!({"do_sample": false, "temperature": 50, "max_new_tokens": 3.0, "suppress_tokens": [first]});
    let model = with_file(model, GENERATION, settings).sharded(2);
    for name in ["config.json", GENERATION, TOKENIZER_CONFIG, "tokenizer.json", "model.safetensors.index.json"] {
        let path = model.folder.join(name);
        let opening = if name == "tokenizer.json" { "{" } else { "{\r\n\"unused\": [Infinity, NaN],\r\n" };
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replacen('{', opening, 1))).unwrap();
    }
    let router = start(&model, &[]).await;
    assert_eq!(ids(&router, json!({})).await, expected[..3]);
    assert_eq!(ids(&router, json!({"max_tokens": 5})).await, expected);
    for eos in ["256", "258"] {
        assert_eq!(chat(&router, json!({"logit_bias": {eos: 100}})).await["finish_reason"], "stop", "{eos}");
    }
    let forced = chat(&router, json!({"logit_bias": {first.to_string(): 100}})).await;
    assert_eq!(forced["token_ids"][0], first);

    let flag = r#"--override-generation-config={"temperature": 5, "top_p": 0, "max_new_tokens": 4}"#;
    let overridden = start(&model, &[flag]).await;
    assert_eq!(ids(&overridden, json!({"max_tokens": 100_000})).await, expected[..4]);
}

#[tokio::test]
async fn a_file_that_cannot_be_used_ends_serve_with_one_line() {
    let newer = Model::tiny().edited("tokenizer.json", |file| file["version"] = json!("2.0"));
    let repeats = with_file(Model::tiny(), GENERATION, json!({"no_repeat_ngram_size": 3}));
    for (model, words) in [
        (with_file(Model::tiny(), TOKENIZER_CONFIG, r#"{"eos_token": "#), &[TOKENIZER_CONFIG][..]),
        (with_file(Model::tiny(), "preprocessor_config.json", "{"), &["preprocessor_config.json"]),
        (newer, &["tokenizer.json", "version \"2.0\""]),
        (repeats, &["no_repeat_ngram_size", "--override-generation-config"]),
        (with_file(Model::tiny(), "chat_template.jinja", "\n{% if %}"), &["chat template", "line 2"]),
        (Model::at(Fixture::named("llama3").folder.join("adapters/attention")), &["base model", "--adapters"]),
    ] {
        fails_with(serve(&model).args(&ONE_WORKER), words).await;
    }
}

#[tokio::test]
async fn another_template_replaces_a_broken_one_and_is_said_to_ignore_tools() {
    let model = with_file(Model::tiny(), "chat_template.jinja", "{% if %}");
    let model = with_file(model, "other.jinja", "{{ messages[0].content }}");
    let router = start(&model, &["--chat-template", &format!("{}/other.jinja", model.path())]).await;
    let with_tools = json!({"max_tokens": 1, "tools": [{"type": "function", "function": {"name": "now"}}]});
    let warnings = |router: &Router| router.process.log().matches("ignores `tools`").count();
    chat(&router, json!({"max_tokens": 1})).await;
    assert_eq!(warnings(&router), 0);
    for _ in 0..2 {
        chat(&router, with_tools.clone()).await;
    }
    assert_eq!(warnings(&router), 1);

    let model = Model::tiny();
    let router = start(&model, &[]).await;
    chat(&router, with_tools).await;
    assert_eq!(warnings(&router), 0);
}

#[tokio::test]
async fn a_mean_pooled_embedding_covers_every_chunk_and_every_cached_page() {
    let modules = json!([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]);
    let model = with_file(Model::tiny(), "modules.json", modules);
    let model = with_file(model, "1_Pooling/config.json", json!({"pooling_mode_mean_tokens": true}));
    let router = Router::serve(&model, &["--max-prefill-tokens=20", "--disaggregate=always"]).await;

    let token_ids = prompt(1, 70);
    let ask = Ask::new(token_ids.clone()).tokens(1).output(|output| output.hidden_states = true);
    let states = router.generate(&ask).await.prompt.unwrap().hidden_states;
    assert_eq!(states.len(), token_ids.len());
    let sum = |column: usize| states.iter().map(|state| state.values[column]).sum::<f32>();
    let sums: Vec<f32> = (0..states[0].values.len()).map(sum).collect();
    let length = sums.iter().map(|sum| sum * sum).sum::<f32>().sqrt();

    let request = EmbedRequest { inputs: vec![Input { token_ids }], ..Default::default() };
    let found = router.grpc.clone().embed(request).await.unwrap().into_inner().embeddings.remove(0).values;
    assert_eq!(found.len(), sums.len());
    assert!(found.iter().zip(&sums).all(|(found, sum)| (found - sum / length).abs() < 1e-5), "{found:?}");
    router.settle().await;
}

#[tokio::test]
async fn an_image_marker_in_a_users_text_is_only_text() {
    const PIXEL: &str = "data:image/png;base64,\
                         iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC";
    let router = start(&Model::at(Fixture::named("llava").folder), &[]).await;
    let prompt_tokens = async |text: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": PIXEL}}, {"type": "text", "text": text}]);
        let body = json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
        router.post("/v1/chat/completions", &body).await.ok()["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert_eq!(prompt_tokens("the <image> tag").await, prompt_tokens("the <frame> tag").await);

    let body =
        json!({"messages": [{"role": "user", "content": "<image>"}], "max_tokens": 1, "return_prompt_text": true});
    assert_eq!(router.post("/v1/chat/completions", &body).await.ok()["prompt_text"], "<image>");
}
