//! Encoders and classifiers, through the routes that embed, rerank, score and classify.

use std::fs;

use baton_fixtures::{downloaded, path};
use baton_tests::{Cluster, Model, Router};
use futures::future::join_all;
use serde_json::{Value, json};

fn read(file: &str) -> Value {
    serde_json::from_slice(&fs::read(path(file)).unwrap()).unwrap()
}

fn fixture(name: &str) -> Model {
    Model::at(path("encoders").join(name))
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// Takes one field of each entry.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

fn cosine(first: &Value, second: &Value) -> f64 {
    let dot = |first, second| numbers(first).iter().zip(numbers(second)).map(|(a, b)| a * b).sum::<f64>();
    dot(first, second) / (dot(first, first) * dot(second, second)).sqrt()
}

#[track_caller]
fn assert_near(found: &Value, wanted: &[f64], most: f64) {
    let found = numbers(found);
    let is_near = found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= most);
    assert!(is_near, "{found:?} is not within {most} of {wanted:?}");
}

async fn assert_refused(router: &Router, route: &str, body: Value, param: &str, words: &str) {
    let reply = router.post(route, &body).await;
    let is_named = reply.json()["error"]["param"] == param && reply.text.contains(words);
    assert!(reply.status == 400 && is_named, "{route} {body}: {} {}", reply.status, reply.text);
}

#[tokio::test]
async fn minilm_embeds_as_sentence_transformers_does() {
    let model = Model::at(downloaded("sentence-transformers/all-MiniLM-L6-v2", "BATON_TEST_EMBEDDING_MODEL"));
    let (router, recorded) = (Router::serve(&model, &[]).await, read("reference/retrieval.json"));
    let (query, documents) = (&recorded["query"], recorded["documents"].as_array().unwrap());
    let input: Vec<_> = [query].into_iter().chain(documents).collect();
    assert_eq!(router.workers().await.len(), 1);
    assert_refused(&router, "/v1/embeddings", json!({"input": input}), "input[5]", "256 tokens").await;

    let reply = router.post("/v1/embeddings", &json!({"input": input, "truncate_prompt_tokens": -1})).await.ok();
    let embeddings = column(&reply["data"], "embedding");
    for index in 0..input.len() {
        let likeness = cosine(&embeddings[index], &recorded["embeddings"][index]);
        println!("cosine {likeness:.6}");
        assert!(likeness >= 0.9995, "input {index} has a cosine of {likeness}");
    }
    let alone = router.post("/v1/embeddings", &json!({"input": input[2]})).await.ok();
    assert_eq!(alone["data"][0]["embedding"], embeddings[2]);
    assert_eq!(alone["usage"]["prompt_tokens_details"]["cached_tokens"], 0);

    let cosines: Vec<_> = (1..5).map(|index| cosine(&embeddings[0], &embeddings[index])).collect();
    let scored = router.post("/v1/score", &json!({"text_1": query, "text_2": documents[..4]})).await.ok();
    assert_near(&column(&scored["data"], "score"), &cosines, 1e-5);
    let ranked = router.post("/rerank", &json!({"query": query, "documents": documents[..4], "top_n": 1})).await.ok();
    let best = json!({"index": 1, "relevance_score": scored["data"][1]["score"], "document": {"text": documents[1]}});
    assert_eq!(ranked["results"], json!([best]));

    let long = &documents[4];
    assert_refused(&router, "/rerank", json!({"query": long, "documents": ["a", "b"]}), "query", "256").await;
    assert_refused(&router, "/rerank", json!({"query": "a", "documents": ["b", long]}), "documents[1]", "256").await;
    let chat = json!({"messages": [{"role": "user", "content": "Hello"}]});
    assert_refused(&router, "/v1/chat/completions", chat, "model", "cannot generate").await;
    assert_refused(&router, "/classify", json!({"input": "a"}), "model", "no classification head").await;
    assert_eq!(router.get("/model_info").await.ok()["is_generation"], false);
    assert_eq!(router.status("/health_generate").await, Some(200));
    let tokens = router.post("/tokenize", &json!({"prompt": "Unbelievably, it works."})).await.ok()["tokens"].take();
    let text = router.post("/detokenize", &json!({"tokens": tokens})).await.ok();
    assert_eq!(text["prompt"], "[CLS] unbelievably, it works. [SEP]");
    router.settle().await;
}

#[tokio::test]
async fn a_cross_encoder_ranks_as_sentence_transformers_does() {
    let model = Model::at(downloaded("cross-encoder/ms-marco-MiniLM-L6-v2", "BATON_TEST_RERANKING_MODEL"));
    let (router, recorded) = (Router::serve(&model, &[]).await, read("reference/retrieval.json"));
    let mut wanted: Vec<_> = numbers(&recorded["scores"]).into_iter().enumerate().collect();
    wanted.sort_by(|first, second| second.1.total_cmp(&first.1));
    let (order, scores): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();

    let body = json!({"query": recorded["query"], "documents": recorded["documents"], "truncate_prompt_tokens": 512});
    let results = router.post("/v1/rerank", &body).await.ok()["results"].take();
    println!("{} against {scores:?}", column(&results, "relevance_score"));
    assert_eq!(column(&results, "index"), json!(order));
    assert_near(&column(&results, "relevance_score"), &scores, 0.05);
    assert_eq!(results[0]["document"]["text"], recorded["documents"][order[0]]);
    assert_refused(&router, "/v1/embeddings", json!({"input": "a"}), "model", "no embeddings").await;
    router.settle().await;
}

#[tokio::test]
async fn pairs_are_framed_and_cut_as_transformers_does_and_keep_their_bits_in_a_group() {
    let (model, expected) = (fixture("xlm_roberta"), read("encoders/xlm_roberta/expected.json"));
    let cluster = Cluster::split(&model).await;
    let _workers = cluster.pair(&["--max-prefill-tokens=8"]).await;
    let (router, group) = (&cluster.router, Router::serve(&model, &["--tp=2"]).await);
    let most_error = 2.0 * expected["bfloat16_errors"]["logits"].as_f64().unwrap();
    for case in &expected["cases"].as_array().unwrap()[1..] {
        let (texts, most) = (&case["texts"], &case["most"]);
        let mut body = json!({"queries": texts[0], "documents": texts[1], "truncate_prompt_tokens": most});
        let activated = column(&router.post("/score", &body).await.ok()["data"], "score");
        body["use_activation"] = json!(false);
        let reply = router.post("/v1/score", &body).await.ok();
        assert_eq!(reply["usage"]["prompt_tokens"], case["ids"].as_array().unwrap().len());
        let logits = column(&reply["data"], "score");
        assert_near(&logits, &numbers(&case["logits"]), most_error);
        assert_near(&activated, &[1.0 / (1.0 + (-numbers(&logits)[0]).exp())], 1e-6);
        let of_ids = router.post("/classify", &json!({"input": case["ids"]})).await.ok();
        assert_eq!(of_ids["data"][0]["probs"], activated);
        for together in join_all((0..6).map(|_| group.post("/v1/score", &body))).await {
            assert_eq!(together.ok()["data"], reply["data"]);
        }
    }

    // The first two texts are long enough to be tokenized only in part, and in the sandbox.
    let (start, end) = ("the cat sat on a mat and slept ", " and then a dog came by at dawn");
    let long = [start, &"x y ".repeat(100_000), end].concat();
    let score = async |document: &str, mut body: Value| {
        (body["query"], body["documents"]) = (json!("who?"), json!([{"text": document}]));
        (body["return_documents"], body["max_tokens_per_doc"]) = (json!(false), json!(12));
        router.post("/v2/rerank", &body).await.ok()["results"].take()
    };
    let left = || json!({"truncation_side": "left"});
    let (of_start, of_end) = (score(&long, json!({})).await, score(&long, left()).await);
    assert_eq!((&of_start, &of_end), (&score(start, json!({})).await, &score(end, left()).await));
    assert!(of_start != of_end && of_start[0].get("document").is_none());

    for (body, param, words) in [
        (json!({"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}), "text_1", "one for each"),
        (json!({"text_1": "a"}), "documents", "required"),
        (json!({"text_1": "a", "text_2": []}), "text_2", "2048"),
        (json!({"text_1": "a", "text_2": ["b", "c ".repeat(40)]}), "text_2[1]", "46 tokens"),
        (json!({"text_1": "a", "text_2": "b", "truncate_prompt_tokens": 47}), "truncate_prompt_tokens", "46"),
        (json!({"text_1": "a", "text_2": "b", "truncate_prompt_tokens": 2}), "truncate_prompt_tokens", "no room"),
        (json!({"text_1": "a", "text_2": "b", "instruction": "c"}), "instruction", "not supported"),
    ] {
        assert_refused(router, "/v1/score", body, param, words).await;
    }
    let pictured = json!({"query": "a", "documents": [{"text": "b", "image": "data:,"}]});
    assert_eq!(router.post("/v1/rerank", &pictured).await.status, 400);
    group.settle().await;
    cluster.finish().await;
}

#[tokio::test]
async fn classifiers_give_their_labels_in_the_shapes_of_vllm_and_sglang() {
    for (name, labels) in [("bert", &["no", "maybe", "yes"][..]), ("qwen3_classifier", &["LABEL_0", "LABEL_1"])] {
        let (model, expected) = (fixture(name), read(&format!("encoders/{name}/expected.json")));
        let router = Router::serve(&model, &[]).await;
        let most_error = 2.0 * expected["bfloat16_errors"]["logits"].as_f64().unwrap();
        for case in expected["cases"].as_array().unwrap().iter().filter(|case| case["second_segment"].is_null()) {
            let logits = router.post("/classify", &json!({"input_ids": case["ids"]})).await.ok()["embedding"].take();
            assert_near(&logits, &numbers(&case["logits"]), most_error);
            let weights: Vec<_> = numbers(&logits).into_iter().map(f64::exp).collect();
            let probabilities: Vec<_> = weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect();
            let best = (0..labels.len()).max_by(|&a, &b| weights[a].total_cmp(&weights[b])).unwrap();

            let input = case.get("texts").unwrap_or(&case["ids"]);
            let entry = router.post("/v1/classify", &json!({"input": input})).await.ok()["data"][0].take();
            assert_near(&entry["probs"], &probabilities, 1e-6);
            assert_eq!((&entry["label"], &entry["num_classes"]), (&json!(labels[best]), &json!(labels.len())));
            let (query, item) = case["ids"].as_array().unwrap().split_at(1);
            let joined = router.post("/v1/score", &json!({"query": query, "items": [item]})).await.ok();
            assert_eq!(joined["scores"], json!([logits]));
        }
        assert_refused(&router, "/rerank", json!({"query": "a", "documents": ["b"]}), "model", "labels").await;
        assert_refused(&router, "/v1/completions", json!({"prompt": [1]}), "model", "cannot generate").await;
        router.settle().await;
    }
}

#[tokio::test]
async fn a_model_that_generates_scores_label_tokens_as_sglang_does() {
    let model = Model::tiny();
    let router = Router::serve(&model, &[]).await;
    let body =
        json!({"prompt": "is it so", "max_tokens": 1, "temperature": 0, "logprobs": 0, "return_token_ids": true});
    let choice = router.post("/v1/completions", &body).await.ok()["choices"][0].take();
    let labels = json!([choice["token_ids"][0], 5]);
    let mut body = json!({"query": " so", "items": ["is it", "or"], "item_first": true, "label_token_ids": labels});
    let plain = numbers(&router.post("/v1/score", &body).await.ok()["scores"][0]);
    assert!((plain[0].ln() - numbers(&choice["logprobs"]["token_logprobs"])[0]).abs() < 1e-5);
    body["apply_softmax"] = json!(true);
    let shares = [plain[0] / (plain[0] + plain[1]), plain[1] / (plain[0] + plain[1])];
    assert_near(&router.post("/v1/score", &body).await.ok()["scores"][0], &shares, 1e-5);
    router.settle().await;
}
