//! A tokenizer like Llama 2's drops a text's first space. Only a new, free message may lose it.

use baton_tests::{Model, single_worker};
use serde_json::{Value, json};

fn spell_in_byte_tokens(tokenizer: &mut Value) {
    tokenizer["model"]["vocab"] = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte)).collect();
    tokenizer["model"]["byte_fallback"] = json!(true);
    tokenizer["pre_tokenizer"] = Value::Null;
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}, strip]});
}

#[tokio::test]
async fn the_first_space_stays_under_a_grammar_and_in_a_continued_message() {
    let router = single_worker(&Model::tiny().edited("tokenizer.json", spell_in_byte_tokens)).await;
    let answer = async |mut body: Value| {
        body["messages"] = json!([{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "In"}]);
        router.post("/v1/chat/completions", &body).await.ok()["choices"][0]["message"]["content"].take()
    };
    let mut two_spaces = json!({"logit_bias": {"32": 100}, "max_tokens": 2});
    assert_eq!(answer(two_spaces.clone()).await, " ");
    (two_spaces["continue_final_message"], two_spaces["add_generation_prompt"]) = (json!(true), json!(false));
    assert_eq!(answer(two_spaces).await, "  ");
    assert_eq!(answer(json!({"regex": " 東京"})).await, " 東京");
    router.settle().await;
}
