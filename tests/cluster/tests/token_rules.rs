//! Thinking budgets, bad words and stop regexes, on a model that has one token for each byte.

use baton_tests::{Cluster, Model, Router};
use futures::future::join_all;
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";
const TRUSTING: &str = "--trust-request-chat-template";

/// The model opens its reasoning in the prompt, and would never close it.
fn thinking(model: Model) -> Model {
    model.edited("tokenizer_config.json", |config| config["chat_template"] = json!(format!("{MESSAGES}<think>")))
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// Gives a bias under which the model writes only these letters.
async fn only(router: &Router, letters: &str) -> Value {
    let ids = router.post("/tokenize", &json!({"prompt": letters, "add_special_tokens": false})).await.ok();
    ids["tokens"].as_array().unwrap().iter().map(|id| (id.to_string(), 100)).collect()
}

async fn chat_body(router: &Router, more: Value) -> Value {
    let body = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 120, "temperature": 1, "seed": 1,
                      "logit_bias": only(router, "abc").await});
    with(body, more)
}

/// The reasoning and the content of each of `n` choices.
fn texts(events: &[Value], n: usize) -> Vec<[String; 2]> {
    let mut texts = vec![[String::new(), String::new()]; n];
    for choice in events.iter().flat_map(|event| event["choices"].as_array().unwrap()) {
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        for (text, key) in texts[choice["index"].as_u64().unwrap() as usize].iter_mut().zip(["reasoning", "content"]) {
            *text += message[key].as_str().unwrap_or_default();
        }
    }
    texts
}

#[tokio::test]
async fn each_option_works_in_each_spelling() {
    let router =
        Router::serve(&thinking(Model::tiny()), &["--prefill", "0", "--decode", "0", "--both", "1", TRUSTING]).await;
    let chat = async |more: Value| {
        let reply = router.post(CHAT, &chat_body(&router, more).await).await.ok();
        texts(&[reply], 1).remove(0)
    };
    for (budget, tokens) in [
        (json!({"thinking_token_budget": 0}), 0),
        (json!({"thinking_token_budget": -1}), 120),
        (json!({"custom_params": {"thinking_budget": 5}}), 5),
        (json!({"max_thinking_tokens": 6, "thinking_token_budget": 9}), 6),
        (json!({"thinking": {"type": "enabled", "budget_tokens": 7}}), 7),
        (json!({"reasoning": {"max_tokens": 8}}), 8),
    ] {
        let lengths = chat(budget.clone()).await.map(|text| text.len());
        assert_eq!(lengths, [tokens, 120usize.saturating_sub(tokens + "</think>".len())], "{budget}");
    }
    // The bias makes the model choose the channel `analysis`.
    let harmony = format!("{MESSAGES}{{# <|channel|><|message|> #}}<|start|>assistant");
    let more = json!({"chat_template": harmony, "thinking_token_budget": 4, "regex": "yes", "logit_bias": only(&router, "a").await});
    assert_eq!(chat(more.clone()).await, ["aaaa", "yes"]);
    assert_eq!(chat(with(more, json!({"thinking_token_budget": 0}))).await, ["", "yes"]);

    // A grammar outranks a bad word.
    let [_, content] = chat(json!({"thinking_token_budget": 0, "regex": "ab[ac]", "bad_words": ["ab", "ba"]})).await;
    assert_eq!(content, "abc");

    let params =
        json!({"temperature": 0, "logit_bias": only(&router, "a").await, "max_new_tokens": 30, "stop_regex": ">a{3}"});
    let body = json!({"text": "<think>So", "max_thinking_tokens": 2, "sampling_params": params});
    let reply = router.post("/generate", &body).await.ok();
    assert_eq!(
        (&reply["text"], &reply["meta_info"]["finish_reason"]["matched"]),
        (&json!("aa</think"), &json!(">a{3}"))
    );

    let params =
        json!({"logit_bias": only(&router, "ab").await, "max_tokens": 9, "bad_words": ["aa", "bb"], "seed": 1});
    let body = json!({"token_ids": [5], "output_mode": "text", "sampling_params": params});
    let reply = router.post("/inference/v1/generate", &body).await.ok();
    assert!(reply["choices"][0]["text"].as_str().unwrap().contains("abababab"), "{reply}");
}

#[tokio::test]
async fn answers_stay_the_same_when_split_speculated_and_failed_over() {
    let (model, drafter) = (thinking(Model::tiny_deepened()), Model::tiny());
    let cluster = Cluster::split(&model).await;
    let router = &cluster.router;
    let _heir = cluster.worker("prefill", &[]).await;
    let rules = json!({"n": 2, "max_tokens": 400, "thinking_token_budget": 200, "bad_words": ["aa", "bcb"]});
    let (mut bodies, mut expected) = (Vec::new(), Vec::new());
    for more in [
        json!({"thinking_token_budget": 3}),
        json!({"bad_words": []}),
        json!({"regex": "[abc]{99}!"}),
        json!({"stop_regex": "</think>[abc]{50}", "include_stop_str_in_output": true}),
    ] {
        let body = chat_body(router, with(rules.clone(), more)).await;
        expected.push(texts(&[router.post(CHAT, &body).await.ok()], 2));
        bodies.push(with(body, json!({"stream": true})));
    }
    let lengths = |case: &Vec<[String; 2]>| case[1].each_ref().map(String::len);
    assert_eq!(Vec::from_iter(expected.iter().map(lengths)), [[3, 389], [200, 192], [200, 100], [200, 50]]);
    let has_bad_word =
        |case: &Vec<[String; 2]>| case.iter().flatten().any(|it| it.contains("aa") || it.contains("bcb"));
    assert_eq!(Vec::from_iter(expected.iter().map(has_bad_word)), [false, true, false, false]);

    let doomed = cluster.worker("decode", &["--speculate", drafter.path(), "--speculate-tokens", "4"]).await;
    let streams = || join_all(bodies.iter().map(|body| router.events(CHAT, body)));
    for (stream, expected) in streams().await.into_iter().zip(&expected) {
        assert_eq!(&texts(&stream.rest().await, 2), expected);
    }
    assert!(router.figure(&doomed, "/transfer/bytes_received").await > 0);
    let running = doomed.crawl(streams()).await;
    doomed.kill();
    for (stream, expected) in running.into_iter().zip(&expected) {
        assert_eq!(&texts(&stream.rest().await, 2), expected);
    }
    assert!(router.failovers().await > 0);
    cluster.finish().await;
}
