//! Tests that every damaged request gets an answer or a 4xx, and that only valid jobs reach a worker.
//!
//! `BATON_FUZZ_SEEDS` sets how many are tried.

use baton_wire::internal::Job;
use baton_wire::v1;
use prost::Message;
use rand::prelude::*;
use serde_json::{Value, json};

use super::{CONTEXT, Served, VOCABULARY};

fn seeds() -> u64 {
    std::env::var("BATON_FUZZ_SEEDS").map_or(2000, |seeds| seeds.parse().unwrap())
}

fn good_requests() -> Vec<(&'static str, Value)> {
    let schema = json!({ "type": "object", "properties": { "a": { "enum": [1, "é"] } }, "required": ["a"] });
    let sampling = json!({
        "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "frequency_penalty": 1, "presence_penalty": -1,
        "repetition_penalty": 1.1, "logit_bias": { "7": 2 }, "n": 2, "stop": ["ab", "é"], "stop_token_ids": [9],
        "ignore_eos": true, "skip_special_tokens": false, "no_stop_trim": true,
    });
    let with_sampling = |mut fields: Value| {
        fields.as_object_mut().unwrap().extend(sampling.as_object().unwrap().clone());
        fields
    };
    let messages = json!([
        { "role": "user", "content": [{ "type": "text", "text": "hi" }] },
        { "role": "assistant", "content": "so", "tool_calls": [{ "function": { "name": "f", "arguments": "{}" } }] },
    ]);
    let tools = json!([{ "type": "function", "function": { "name": "f", "parameters": schema } }]);
    let stream_options = json!({ "include_usage": true, "continuous_usage_stats": true });
    let chat = json!({
        "model": "m", "messages": messages, "tools": tools, "tool_choice": "required", "max_completion_tokens": 3,
        "logprobs": true, "top_logprobs": 2, "stream": true, "stream_options": stream_options, "seed": 1,
        "chat_template_kwargs": { "a": 1 }, "continue_final_message": false, "request_id": "r", "priority": 1,
    });
    let completions = json!({
        "prompt": ["a", [5, 6]], "echo": true, "logprobs": 1, "max_tokens": 3, "min_tokens": 1, "stream": false,
        "response_format": { "type": "json_schema", "json_schema": { "schema": schema } }, "cache_salt": "s",
    });
    let params = json!({ "max_tokens": 3, "prompt_logprobs": 1, "structured_outputs": { "choice": ["a", "b"] } });
    let vllm = json!({ "token_ids": [5, 6], "sampling_params": with_sampling(params), "output_mode": "text" });
    let sglang = json!({
        "text": ["ab", "cd"], "sampling_params": [with_sampling(json!({ "max_new_tokens": 3 })), { "regex": "a+" }],
        "return_logprob": [true, false], "logprob_start_len": 1, "top_logprobs_num": [1, 0], "rid": ["a", "b"],
        "token_ids_logprob": [[5], [6]], "return_text_in_logprobs": true, "return_hidden_states": true,
        "image_data": [null, []], "lora_path": [null, null], "stream": false,
    });
    let answer = json!([
        { "type": "thinking", "thinking": "hm", "signature": "BatonThinkV1aG0=" }, { "type": "text", "text": "so" },
        { "type": "tool_use", "id": "t", "name": "f", "input": { "a": 1 } },
    ]);
    let result = json!([
        { "type": "tool_result", "tool_use_id": "t", "is_error": true, "content": [{ "type": "text", "text": "no" }] },
        { "type": "document", "title": "d", "source": { "type": "content", "content": "e" } },
    ]);
    let blocks = json!({
        "system": [{ "type": "text", "text": "x-anthropic-billing-header: a\nb" }], "max_tokens": 3, "stream": true,
        "messages": [{ "role": "user", "content": "hi" }, { "role": "assistant", "content": answer },
                     { "role": "user", "content": result }, { "role": "system", "content": "now" }],
        "tools": [{ "name": "f", "input_schema": schema }], "tool_choice": { "type": "tool", "name": "f" },
        "stop_sequences": ["ab"], "thinking": { "type": "adaptive", "display": "omitted" },
        "output_config": { "effort": "low" },
    });
    vec![
        ("/v1/chat/completions", with_sampling(chat)),
        ("/v1/messages", blocks.clone()),
        ("/v1/messages/count_tokens", blocks),
        ("/v1/completions", with_sampling(completions)),
        ("/inference/v1/generate", vllm),
        ("/generate", sglang),
        (
            "/v1/rerank",
            json!({ "query": "a", "documents": ["b", { "text": "c" }], "top_n": 1, "max_tokens_per_doc": 3 }),
        ),
        ("/v1/score", json!({ "text_1": "a", "text_2": ["b", "c"], "truncate_prompt_tokens": 4 })),
        ("/v1/embeddings", json!({ "input": [[5], [6, 7]], "encoding_format": "base64" })),
        ("/encode", json!({ "input_ids": [[5], [6, 7]], "rid": "r" })),
        ("/tokenize", json!({ "messages": messages, "tools": tools, "return_token_strs": true })),
        ("/detokenize", json!({ "tokens": [5, 200, 2000] })),
    ]
}

fn odd_value(random: &mut StdRng) -> Value {
    let values = json!([
        null, true, false, 0, 1, -1, 2, 0.5, -0.0, 1e-45, 1e39, CONTEXT, VOCABULARY, i32::MAX, i32::MIN, u32::MAX,
        u64::MAX, i64::MIN, "", "a", "\0", "{", "é🚀", "<image>", "text", [], [[]], [null], [0], [""], [[0], "a"], {},
        { "": null }, { "type": "image_url", "image_url": { "url": "data:;base64,AAAA" } }, { "$ref": "#" },
    ]);
    values.as_array().unwrap().choose(random).unwrap().clone()
}

/// Replaces, removes, wraps or repeats one value somewhere inside.
fn damage(value: &mut Value, random: &mut StdRng) {
    let child = match value {
        Value::Array(items) => items.iter_mut().choose(random),
        Value::Object(fields) => fields.values_mut().choose(random),
        _ => None,
    };
    if let Some(child) = child
        && random.random_ratio(5, 6)
    {
        return damage(child, random);
    }
    match (random.random_range(0..5), &mut *value) {
        (0, Value::Object(fields)) => fields.retain(|_, _| random.random_ratio(2, 3)),
        (0, Value::Array(items)) => items.extend_from_within(..),
        (1, _) => *value = json!([value]),
        _ => *value = odd_value(random),
    }
}

fn damage_bytes(bytes: &mut Vec<u8>, random: &mut StdRng) {
    let place = random.random_range(0..bytes.len());
    match random.random_range(0..4) {
        0 => bytes.truncate(place + 1),
        1 => bytes.insert(place, random.random()),
        _ => bytes[place] = random.random(),
    }
}

/// Checks and forgets the jobs that the worker has been given.
fn check_jobs(served: &Served, seed: u64) {
    let starts = served.controls.lock().starts.replace(Vec::new()).unwrap();
    for job in starts.into_iter().map(|start| start.job.unwrap()) {
        assert!(is_valid(&job), "seed {seed}: {job:?}");
    }
}

fn is_valid(job: &Job) -> bool {
    let sampling = job.sampling.clone().unwrap_or_default();
    let scored = job.output_logprobs.iter().chain(&job.prompt_logprobs).flat_map(|wanted| &wanted.ids);
    let biased = sampling.logit_bias.iter().map(|bias| &bias.id);
    let penalties = [sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty];
    !job.prompt.is_empty()
        && job.prompt.len() + job.max_tokens as usize <= CONTEXT as usize
        && job.min_tokens <= job.max_tokens
        && job.choices.is_empty() == (job.max_tokens == 0)
        && job.prompt_logprobs_from as usize <= job.prompt.len()
        && job.prompt.iter().chain(&job.stop_ids).chain(scored).chain(biased).all(|&id| id < VOCABULARY)
        && (0.0..f32::INFINITY).contains(&sampling.temperature)
        && (0.0..=1.0).contains(&sampling.min_p)
        && (sampling.top_p > 0.0 && sampling.top_p <= 1.0)
        && sampling.repetition_penalty > 0.0
        && penalties.into_iter().chain(sampling.logit_bias.iter().map(|bias| bias.bias)).all(f32::is_finite)
}

#[tokio::test]
async fn http_requests() {
    let (served, requests) = (Served::start("").await, good_requests());
    for (path, body) in &requests {
        let reply = served.post(path).json(body).send().await.unwrap();
        assert_eq!(reply.status(), 200, "{path}: {}", reply.text().await.unwrap());
    }
    let mut accepted = 0;
    for seed in 0..seeds() {
        let mut random = StdRng::seed_from_u64(seed);
        let (path, mut body) = requests.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            damage(&mut body, &mut random);
        }
        let mut bytes = body.to_string().into_bytes();
        if random.random_ratio(1, 10) {
            damage_bytes(&mut bytes, &mut random);
        }
        let case = format!("seed {seed}: {path} {}", String::from_utf8_lossy(&bytes));
        let reply = served.post(path).body(bytes).send().await.expect(&case);
        let (status, text) = (reply.status(), reply.text().await.expect(&case));
        let documents = match text.strip_suffix("\n\ndata: [DONE]\n\n") {
            Some(events) => events.split("\n\n").map(|event| &event["data: ".len()..]).collect(),
            None if text.starts_with("event: ") => {
                text.lines().filter_map(|line| line.strip_prefix("data: ")).collect()
            }
            None => vec![&*text],
        };
        for document in documents {
            let error = &serde_json::from_str::<Value>(document).expect(&case)["error"];
            let fits = if status == 200 {
                error.is_null()
            } else if path.starts_with("/v1/messages") {
                status.is_client_error() && error["type"].is_string() && error["message"].is_string()
            } else {
                status.is_client_error() && error["code"] == status.as_u16()
            };
            assert!(fits, "{case} gave {status} {document}");
        }
        accepted += u64::from(status == 200);
        check_jobs(&served, seed);
    }
    assert!((seeds() / 20..seeds() / 2).contains(&accepted), "{accepted} were accepted: the damage is off balance");
}

#[tokio::test]
async fn grpc_requests() {
    let mut served = Served::start("").await;
    let scores = Some(v1::LogprobsOptions { top: 2, token_ids: vec![5] });
    let good = v1::GenerateRequest {
        token_ids: vec![5, 600, 7],
        sampling: Some(v1::Sampling {
            temperature: Some(0.5),
            max_tokens: Some(3),
            top_p: Some(0.9),
            min_p: Some(0.1),
            n: Some(2),
            presence_penalty: Some(1.0),
            repetition_penalty: Some(1.1),
            logit_bias: [(700, 2.0)].into(),
            min_tokens: 1,
            stop_token_ids: vec![900],
            stop: vec!["ab".into()],
            ..Default::default()
        }),
        constraint: Some(v1::Constraint {
            kind: Some(v1::constraint::Kind::Regex("a+".into())),
            whitespace_pattern: None,
        }),
        output: Some(v1::Output {
            logprobs: scores.clone(),
            prompt_logprobs: scores,
            prompt_logprobs_start: 1,
            ..Default::default()
        }),
        ..Default::default()
    };
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..seeds() {
        let mut bytes = good.encode_to_vec();
        damage_bytes(&mut bytes, &mut StdRng::seed_from_u64(seed));
        let Ok(request) = v1::GenerateRequest::decode(&*bytes) else { continue };
        match served.grpc.generate(request).await {
            Ok(mut stream) => {
                while stream
                    .get_mut()
                    .message()
                    .await
                    .unwrap_or_else(|status| panic!("seed {seed}: {status}"))
                    .is_some()
                {}
                accepted += 1;
            }
            Err(status) => {
                assert!(
                    matches!(status.code(), tonic::Code::InvalidArgument | tonic::Code::NotFound),
                    "seed {seed}: {status}"
                );
                refused += 1;
            }
        }
        check_jobs(&served, seed);
    }
    assert!(accepted > seeds() / 50 && refused > seeds() / 50, "{accepted} were accepted and {refused} refused");
}
