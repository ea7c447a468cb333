//! A request for logprobs after temperature or for routed experts is refused where it cannot have them, and only there.

use baton_wire::internal::ExpertShape;
use serde_json::{Value, json};

use super::Served;

async fn generate(served: &Served, params: Value, field: &str) -> (u16, String) {
    let body = json!({"input_ids": [5, 6, 7], "sampling_params": params, field: true});
    let reply = served.post("/generate").json(&body).send().await.unwrap();
    (reply.status().as_u16(), reply.text().await.unwrap())
}

#[tokio::test]
async fn a_worker_of_an_earlier_release_gets_only_what_it_would_answer_rightly() {
    let served = Served::with_worker("--enable-return-routed-experts", |info| info.training_outputs = false).await;
    for params in [json!({"temperature": 0}), json!({"temperature": 1, "top_p": 0.5})] {
        assert_eq!(generate(&served, params, "return_logprob").await.0, 200);
    }
    assert_eq!(generate(&served, json!({"temperature": 0.7}), "return_entropy").await.0, 200);
    for params in [json!({"temperature": 0.7}), json!({"temperature": 0, "logit_bias": {"9": 1}})] {
        let (status, text) = generate(&served, params, "return_logprob").await;
        assert!(status == 400 && text.contains("raw_logprobs need a newer release"), "{text}");
    }
    let (status, text) = generate(&served, json!({}), "return_routed_experts").await;
    assert!(status == 400 && text.contains("has no routed experts"), "{text}");
    for (path, mut body) in [
        ("/encode", json!({"input_ids": [5]})),
        ("/v1/embeddings", json!({"input": [5]})),
        ("/v1/score", json!({"query": [5], "items": [[6]], "label_token_ids": [7]})),
    ] {
        body["return_routed_experts"] = true.into();
        let reply = served.post(path).json(&body).send().await.unwrap();
        assert_eq!(reply.status(), 400, "{path}");
        assert!(reply.text().await.unwrap().contains("return_routed_experts"), "{path}");
    }
    // The flag asks only models that have experts.
    let reply = served.post("/v1/completions").json(&json!({"prompt": [5, 6, 7]})).send().await.unwrap();
    assert_eq!(reply.status(), 200);
}

#[tokio::test]
async fn routed_experts_are_bounded_by_their_number_and_by_memory() {
    let served = Served::with_worker("--request-memory-bytes 16777216", |info| {
        let model = info.model.as_mut().unwrap();
        (model.experts, model.max_length) = (Some(ExpertShape { layers: 64, top_k: 8, count: 256 }), 1 << 17);
    })
    .await;
    let outcome = async |tokens: u32, n: u32| {
        generate(&served, json!({"max_new_tokens": tokens, "n": n}), "return_routed_experts").await
    };
    assert_eq!(outcome(10, 2).await.0, 200);
    let (status, text) = outcome(100_000, 8).await;
    assert!(status == 400 && text.contains("return_routed_experts"), "{text}");
    let (status, text) = outcome(4000, 1).await;
    assert!(status >= 400 && text.contains("memory"), "{text}");
}
