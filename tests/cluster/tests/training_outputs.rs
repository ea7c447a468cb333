//! What trainers read beside tokens: logprobs in each mode, the scores of a sampled answer, and routed experts.

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_tests::{Answer, Ask, Cluster, Model, Router, prompt, single_worker_answers};
use baton_wire::v1::{GetModelInfoRequest, LogprobsMode, TokenLogprobs};
use serde_json::{Value, json};

const PROMPT_TOKENS: usize = 50;
const TOKENS: u32 = 24;
/// The model has a dense layer, and then one that sorts its two experts.
const WIDTH: usize = 4;

fn model() -> Model {
    Model::trained("deepseek_v3")
}

/// The model knows only lower-case letters.
fn letters(seed: u64) -> Vec<u32> {
    prompt(seed, PROMPT_TOKENS).into_iter().map(|id| u32::from(b'a') + id % 26).collect()
}

fn in_mode(ask: Ask, mode: LogprobsMode) -> Ask {
    ask.output(|output| output.set_logprobs_mode(mode))
}

fn routed(ask: Ask) -> Ask {
    ask.output(|output| output.routed_experts = true)
}

/// It is hot enough to leave the likeliest token now and then.
fn rollout(seed: u64) -> Ask {
    let ask = Ask::new(letters(seed)).tokens(TOKENS).seeded(seed);
    routed(ask.sampling(|sampling| (sampling.temperature, sampling.top_k) = (Some(1.7), Some(5))))
}

fn experts(answer: &Answer, choice: usize) -> Vec<u32> {
    [&answer.prompt.as_ref().unwrap().routed_experts[..], &answer.choices[choice].routed_experts].concat()
}

fn values(scores: &[TokenLogprobs]) -> Vec<f32> {
    scores.iter().map(|score| score.logprob).collect()
}

/// Samples in each mode, and has the same settings score the answer. Returns the answers.
async fn assert_scoring_gives_the_bits_of_sampling(router: &Router, ask: &Ask) -> Vec<Answer> {
    let modes = [LogprobsMode::Raw, LogprobsMode::Scaled, LogprobsMode::Processed];
    let asks = modes.map(|mode| in_mode(ask.clone(), mode));
    let answers = router.generate_all(&asks).await;
    for (mut ask, answer) in asks.into_iter().zip(&answers) {
        let choice = &answer.choices[0];
        assert_eq!(choice.ids, answers[0].choices[0].ids, "the mode changes no token");
        ask.0.token_ids.extend(&choice.ids);
        let ask = ask.tokens(0).output(|output| {
            (output.prompt_logprobs, output.prompt_logprobs_start) = (output.logprobs.take(), PROMPT_TOKENS as u32)
        });
        let scored = router.generate(&ask).await.prompt.unwrap();
        assert_eq!(scored.logprobs, choice.logprobs);
        assert_eq!(scored.routed_experts, experts(answer, 0));
    }
    let [raw, scaled, processed] = [0, 1, 2].map(|mode| values(&answers[mode].choices[0].logprobs));
    assert!(raw != scaled && scaled != processed);
    assert!(scaled.iter().zip(&processed).all(|(scaled, processed)| *scaled <= processed + 1e-6));
    answers
}

fn floats(list: &Value, pointer: &str) -> Vec<f32> {
    let numbers = list.as_array().unwrap().iter().filter_map(|entry| entry.pointer(pointer)?.as_f64());
    numbers.map(|number| number as f32).collect()
}

fn int32_values(encoded: &Value) -> Vec<u32> {
    let bytes = BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap();
    bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number)).collect()
}

fn npy_values(encoded: &Value) -> Vec<u32> {
    let file = BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap();
    let (header, data) = file.split_at(10 + usize::from(file[8]));
    let shape = format!("'<u1', 'fortran_order': False, 'shape': ({}, 2, 2)", data.len() / WIDTH);
    assert!(header.starts_with(b"\x93NUMPY") && String::from_utf8_lossy(header).contains(&shape));
    data.iter().map(|&number| number.into()).collect()
}

fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// [`rollout`] with the seed 1, as the three kinds of route spell it.
fn bodies() -> [Value; 3] {
    let shared = json!({"temperature": 1.7, "top_k": 5, "top_p": 0.95, "ignore_eos": true});
    let sglang = with(shared.clone(), json!({"sampling_seed": 1, "max_new_tokens": TOKENS}));
    let vllm = with(shared, json!({"seed": 1, "max_tokens": TOKENS, "logprobs": 0}));
    [
        json!({"input_ids": letters(1), "sampling_params": sglang, "return_logprob": true}),
        with(vllm.clone(), json!({"prompt": letters(1)})),
        json!({"token_ids": letters(1), "sampling_params": vllm}),
    ]
}

#[tokio::test]
async fn every_route_gives_its_mode_and_scoring_repeats_it_across_the_split() {
    let cluster = Cluster::split(&model()).await;
    let (workers, raw_router, processed_router) = tokio::join!(
        cluster.pair(&["--max-prefill-tokens", "20"]),
        cluster.another_router(&["--logprobs-mode", "raw_logprobs"]),
        cluster.another_router(&["--logprobs-mode", "processed_logprobs"]),
    );
    let router = &cluster.router;
    let adjusted = rollout(2).penalized().sampling(|sampling| sampling.logit_bias = [(u32::from(b'e'), 2.5)].into());
    assert_scoring_gives_the_bits_of_sampling(router, &adjusted).await;
    let answers = assert_scoring_gives_the_bits_of_sampling(router, &rollout(1)).await;
    assert!(router.figure(&workers.1, "/transfer/bytes_received").await > 0);
    let [raw, scaled, processed] = [0, 1, 2].map(|mode| values(&answers[mode].choices[0].logprobs));

    let [sglang, openai, vllm] = bodies();
    let mut scoring = with(sglang.clone(), json!({"logprob_start_len": PROMPT_TOKENS - 1}));
    scoring["input_ids"] = json!([&letters(1)[..], &answers[0].choices[0].ids].concat());
    scoring["sampling_params"]["max_new_tokens"] = json!(0);
    let input_logprobs = async |router: &Router, body: &Value| {
        floats(&router.client.post("/generate", body).await.ok()["meta_info"]["input_token_logprobs"], "/0")
    };
    for (router, on_generate, elsewhere) in
        [(router, &scaled, &raw), (&raw_router, &raw, &raw), (&processed_router, &processed, &processed)]
    {
        router.sees(&workers.1).await;
        let reply = router.client.post("/generate", &sglang).await.ok();
        assert_eq!(&floats(&reply["meta_info"]["output_token_logprobs"], "/0"), on_generate);
        assert_eq!(&input_logprobs(router, &scoring).await, on_generate);
        let reply = router.client.post("/v1/completions", &openai).await.ok();
        assert_eq!(&floats(&reply["choices"][0]["logprobs"]["token_logprobs"], ""), elsewhere);
        let reply = router.client.post("/inference/v1/generate", &vllm).await.ok();
        assert_eq!(&floats(&reply["choices"][0]["logprobs"]["content"], "/logprob"), elsewhere);
        assert_eq!(&values(&router.generate(&rollout(1)).await.choices[0].logprobs), elsewhere);
    }

    // A prompt's scores stay raw in a request that generates, and in one that states no temperature.
    for params in [json!({"temperature": 1.7, "max_new_tokens": 1}), json!({"max_new_tokens": 0})] {
        let body = with(scoring.clone(), json!({"sampling_params": params}));
        assert_eq!(input_logprobs(&processed_router, &body).await, raw);
    }
    scoring["sampling_params"]["regex"] = json!("[a-z]+");
    let refusal = router.client.post("/generate", &scoring).await;
    assert!(refusal.status == 400 && refusal.text.contains("sampling_params.temperature"), "{}", refusal.text);
    cluster.finish().await;
}

#[tokio::test]
async fn routed_experts_come_in_each_format_and_spare_the_cached_pages_before_their_start() {
    let flags = ["--disaggregate", "always", "--enable-return-routed-experts"];
    let router = Router::serve(&model(), &flags).await;
    let info = router.grpc.clone().get_model_info(GetModelInfoRequest::default()).await.unwrap().into_inner();
    assert_eq!(info.experts.map(|shape| (shape.layers, shape.top_k, shape.count)), Some((2, 2, 2)));
    let expected = experts(&router.generate(&rollout(1)).await, 0);
    assert_eq!(expected.len(), (PROMPT_TOKENS + TOKENS as usize - 1) * WIDTH);
    let mut rows: Vec<_> = expected.chunks(WIDTH).collect();
    rows.sort_unstable();
    rows.dedup();
    assert_eq!(rows, [[0, 0, 0, 1], [0, 0, 1, 0]]);

    for (start, cached) in [(0, 0), (37, 32), (PROMPT_TOKENS - 1, 48), (PROMPT_TOKENS, 48)] {
        let answer = router.generate(&rollout(1).output(|output| output.routed_experts_start = start as u32)).await;
        assert_eq!((&experts(&answer, 0)[..], answer.usage.cached_tokens), (&expected[start * WIDTH..], cached));
    }
    let whole = router.grpc.clone().generate_unary(rollout(1).0).await.unwrap().into_inner();
    assert_eq!([whole.prompt.unwrap().routed_experts, whole.choices[0].routed_experts.clone()].concat(), expected);
    let in_pieces = rollout(1).output(|output| output.prompt_positions_per_message = 20);
    let (mut messages, mut pieces) = (router.grpc.clone().generate(in_pieces.0).await.unwrap().into_inner(), vec![]);
    while let Some(message) = messages.message().await.unwrap() {
        pieces.extend(message.prompt.map(|piece| piece.routed_experts));
    }
    assert_eq!(pieces, Vec::from_iter(expected[..(PROMPT_TOKENS - 1) * WIDTH].chunks(20 * WIDTH)));

    let (client, [sglang, openai, mut vllm]) = (&router.client, bodies());
    assert_eq!(client.post("/generate", &sglang).await.ok()["meta_info"].get("routed_experts"), None);
    let sglang = with(sglang, json!({"return_routed_experts": true, "routed_experts_start_len": 3}));
    let reply = client.post("/generate", &sglang).await.ok();
    assert_eq!(int32_values(&reply["meta_info"]["routed_experts"]), expected[3 * WIDTH..]);

    let reply = client.post("/v1/completions", &openai).await.ok();
    assert_eq!((npy_values(&reply["choices"][0]["routed_experts"]), reply.get("sglext")), (expected.clone(), None));
    let streamed = with(openai.clone(), json!({"return_routed_experts": true, "stream": true}));
    let events = client.events("/v1/completions", &streamed).await.rest().await;
    let (last, earlier) = events.split_last().unwrap();
    assert!(earlier.iter().all(|event| !event.to_string().contains("routed_experts")));
    assert_eq!(npy_values(&last["choices"][0]["routed_experts"]), expected);
    assert_eq!(int32_values(&last["sglext"]["routed_experts"]), expected);
    let declined = client.post("/v1/completions", &with(openai, json!({"return_routed_experts": false}))).await;
    assert!(declined.ok()["choices"][0].get("routed_experts").is_none());

    vllm["sampling_params"]["routed_experts_prompt_start"] = json!(7);
    let reply = client.post("/inference/v1/generate", &vllm).await.ok();
    assert_eq!(npy_values(&reply["choices"][0]["routed_experts"]), expected[7 * WIDTH..]);
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3});
    let reply = client.post("/v1/chat/completions", &chat).await.ok();
    let positions = reply["usage"]["total_tokens"].as_u64().unwrap() as usize - 1;
    assert_eq!(npy_values(&reply["choices"][0]["routed_experts"]).len(), positions * WIDTH);

    let late = with(sglang, json!({"routed_experts_start_len": PROMPT_TOKENS + 1}));
    let placeless = with(chat, json!({"return_routed_experts": true}));
    for (path, body, field) in
        [("/generate", late, "routed_experts_start_len"), ("/v1/messages", placeless, "return_routed_experts")]
    {
        let refusal = client.post(path, &body).await;
        assert!(refusal.status == 400 && refusal.text.contains(field), "{}", refusal.text);
    }
    router.settle().await;
}

#[tokio::test]
async fn groups_speculation_preemption_and_failover_change_no_logprob_and_no_expert() {
    let long = |seed, tokens| routed(Ask::new(letters(seed)).tokens(tokens).seeded(seed));
    let asks = [
        in_mode(long(1, 120), LogprobsMode::Scaled),
        in_mode(long(2, 120).penalized().choices(2), LogprobsMode::Processed),
        in_mode(long(3, 120).matching("([a-z]{9}--){90}"), LogprobsMode::Processed),
        in_mode(long(4, 190), LogprobsMode::Processed),
    ];
    let cluster = Cluster::split(&model()).await;
    let speculating = ["--speculate", "mtp", "--speculate-tokens", "3"];
    let grouped = [&speculating[..], &["--tp", "2", "--pp", "2", "--max-prefill-tokens", "24"]].concat();
    let cramped = [&speculating[..], &["--kv-tokens", "256"]].concat();
    let (expected, _prefill, decode) = tokio::join!(
        single_worker_answers(&cluster.model, &asks),
        cluster.worker("prefill", &grouped),
        cluster.worker("decode", &cramped),
    );
    let answers = cluster.router.generate_all(&asks[..3]).await;
    Answer::assert_all_same(&answers, &expected[..3]);
    assert!(answers.iter().any(|answer| answer.usage.accepted_draft_tokens > 0));
    assert!(decode.probes.metric("baton_worker_preemptions_total").await > 0.0);

    let doomed = cluster.worker("decode", &speculating).await;
    let pinned = asks[3].clone().pinned(&cluster.router.id_of(&doomed).await);
    let begin = async {
        let mut stream = cluster.router.open(&pinned).await;
        stream.read(3).await;
        stream
    };
    let stream = doomed.crawl(begin).await;
    doomed.kill();
    stream.finish().await.assert_same(&expected[3]);
    assert!(cluster.router.failovers().await > 0);
    cluster.finish().await;
}

#[tokio::test]
async fn scoring_gives_the_bits_of_sampling_on_a_gpu() {
    let router = Router::serve(&model().on_gpu(), &["--disaggregate", "always"]).await;
    assert_scoring_gives_the_bits_of_sampling(&router, &rollout(1).tokens(6)).await;
    router.settle().await;
}
