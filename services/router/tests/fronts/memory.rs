//! Tests what requests pay from `--request-memory-bytes`, and what becomes of those that cannot pay.

use std::io::Write;
use std::time::Duration;

use baton_wire::v1;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::{Served, TIMEOUT};

const MIB: usize = 1 << 20;
const COMPLETIONS: &str = "/v1/completions";
const FLAG: &str = "--request-memory-bytes";

impl Served {
    async fn with_budget(mebibytes: usize) -> Self {
        Self::with_context(&format!("{FLAG} {}", mebibytes * MIB), 1 << 17).await
    }

    async fn paid(&self) -> usize {
        let metrics = self.client.get(format!("http://{}/metrics", self.http)).send().await.unwrap();
        let metrics = metrics.text().await.unwrap();
        metrics.lines().find_map(|line| line.strip_prefix("baton_request_memory_bytes ")).unwrap().parse().unwrap()
    }

    async fn wait_until_paid(&self, is_reached: impl Fn(usize) -> bool) {
        let reached = async {
            while !is_reached(self.paid().await) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        timeout(TIMEOUT, reached).await.expect("the memory in use never came to that");
    }

    async fn ask(&self, path: &str, body: &Value) -> reqwest::Response {
        self.post(path).json(body).send().await.unwrap()
    }

    fn jobs_started(&self) -> usize {
        self.controls.lock().starts.as_ref().unwrap().len()
    }
}

async fn events(reply: reqwest::Response) -> Vec<Value> {
    let text = reply.text().await.unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

#[tokio::test]
async fn what_could_never_fit_is_refused_before_any_work() {
    let mut served = Served::with_budget(16).await;
    let biases: serde_json::Map<_, _> = (0..2000).map(|id| (id.to_string(), json!(1))).collect();
    let schema = json!({ "enum": vec![[[0]]; 500] }).to_string();
    let costly = [
        (COMPLETIONS, json!({ "prompt": [5], "user": " ".repeat(5 * MIB) })),
        (COMPLETIONS, json!({ "prompt": [5], "metadata": vec![[[0]]; 20_000] })),
        (COMPLETIONS, json!({ "prompt": vec![[5]; 600], "logit_bias": biases })),
        (COMPLETIONS, json!({ "prompt": [5], "n": 128, "max_tokens": 100, "logprobs": 100 })),
        (COMPLETIONS, json!({ "prompt": [5], "n": 128, "max_tokens": 10_000, "ignore_eos": true })),
        ("/inference/v1/generate", json!({ "token_ids": vec![5; 5000], "sampling_params": { "prompt_logprobs": 99 } })),
        ("/generate", json!({ "input_ids": vec![5; 10_000], "return_hidden_states": true })),
        ("/generate", json!({ "text": vec!["a"; 30], "sampling_params": vec![json!({ "json_schema": schema }); 30] })),
        ("/generate", json!({ "text": vec!["a"; 32], "image_data": "A".repeat(MIB / 2) })),
        ("/tokenize", json!({ "prompt": vec!["a".repeat(1000); 1500] })),
        ("/abort_requests", json!({ "request_ids": vec![""; 100_000] })),
    ];
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(&vec![b' '; 5 * MIB]).unwrap();
    let packed = served.post(COMPLETIONS).header("content-encoding", "gzip").body(packed.finish().unwrap());
    for (index, request) in costly.iter().map(|(path, body)| served.post(path).json(body)).chain([packed]).enumerate() {
        let reply = request.send().await.unwrap();
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        assert!(status == 413 && text.contains(FLAG), "request {index}: {status} {text:.300}");
    }
    let sampling = Some(v1::Sampling { stop: vec![String::new(); 300_000], ..Default::default() });
    let call = served.grpc.generate(v1::GenerateRequest { token_ids: vec![5], sampling, ..Default::default() });
    let status = call.await.unwrap_err();
    assert!(status.code() == tonic::Code::InvalidArgument && status.message().contains(FLAG), "{status}");
    assert_eq!(served.jobs_started(), 0);
    served.wait_until_paid(|bytes| bytes == 0).await;
}

#[tokio::test]
async fn large_requests_keep_out_only_other_large_ones() {
    let served = Served::with_budget(16).await;
    let padded = |bytes| json!({ "prompt": [5], "max_tokens": 1, "user": " ".repeat(bytes) });
    let unfinished = format!("POST /tokenize HTTP/1.1\r\ncontent-length: {}\r\n\r\n{}", MIB + 1, " ".repeat(MIB));
    let mut senders = Vec::new();
    for count in 1..=4 {
        let mut sender = TcpStream::connect(served.http).await.unwrap();
        sender.write_all(unfinished.as_bytes()).await.unwrap();
        served.wait_until_paid(|bytes| bytes > count * 2 * MIB).await;
        senders.push(sender);
    }
    let refused = served.ask(COMPLETIONS, &padded(MIB)).await;
    assert_eq!((refused.status().as_u16(), refused.headers()["retry-after"].to_str().unwrap()), (429, "1"));
    assert_eq!(served.ask(COMPLETIONS, &padded(0)).await.status(), 200);
    drop(senders);
    served.wait_until_paid(|bytes| bytes == 0).await;
    assert_eq!(served.ask(COMPLETIONS, &padded(MIB)).await.status(), 200);
}

#[tokio::test]
async fn one_key_cannot_take_all_of_the_budget() {
    let keys = format!("{}/memory-keys-{}.yaml", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::write(&keys, "[{name: one, key: first-secret}, {name: two, key: second-secret}]").unwrap();
    let served = Served::with_context(&format!("{FLAG} {} --keys {keys}", 32 * MIB), 1 << 17).await;
    served.controls.lock().hold_at = Some(1);
    let body = json!({ "prompt": [5], "n": 2, "max_tokens": 100_000, "ignore_eos": true, "stream": true });
    let mut open = Vec::new();
    for (key, fitting) in [("first-secret", 12), ("second-secret", 3)] {
        for count in 0..=fitting {
            let reply = served.post(COMPLETIONS).bearer_auth(key).json(&body).send().await.unwrap();
            assert_eq!(reply.status(), if count < fitting { 200 } else { 429 }, "{key} {count}");
            open.push(reply);
        }
    }
    std::fs::remove_file(keys).unwrap();
}

#[tokio::test]
async fn unread_views_are_bounded_and_keep_out_no_request() {
    let served = Served::start("").await;
    let socket = TcpStream::connect(served.http).await.unwrap();
    let handshake = h2::client::Builder::new().initial_window_size(0).handshake::<_, &[u8]>(socket);
    let (mut client, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let mut unread = Vec::new();
    loop {
        client = client.ready().await.unwrap();
        let request = hyper::Request::get(format!("http://{}/openapi.json", served.http)).body(()).unwrap();
        let reply = client.send_request(request, true).unwrap().0.await.unwrap();
        if reply.status() == 429 {
            break;
        }
        let length: usize = reply.headers()["content-length"].to_str().unwrap().parse().unwrap();
        assert!(unread.len() * length <= 64 * MIB);
        unread.push(reply);
    }
    assert_eq!(served.ask(COMPLETIONS, &json!({ "prompt": [5] })).await.status(), 200);
}

#[tokio::test]
async fn open_requests_hold_little_and_give_it_back_at_a_hang_up() {
    let served = Served::with_budget(1024).await;
    served.controls.lock().hold_at = Some(1);
    let stops: Vec<_> = (0..64).map(|index| format!("{index:1024}")).collect();
    let one_of_each = vec![json!({ "n": 128, "stop": stops }); 7];
    let requests = [
        ("/v1/chat/completions", json!({ "messages": [{ "role": "user", "content": "Hi" }] }), 1, MIB / 4),
        // A table for each choice would take 280 MiB.
        (COMPLETIONS, json!({ "prompt": vec![[5]; 7], "n": 128, "stop": stops }), 7, 18 * MIB),
        ("/generate", json!({ "input_ids": vec![[5]; 7], "sampling_params": one_of_each }), 7, 20 * MIB),
    ];
    for (path, body, jobs, most) in requests {
        let before = served.jobs_started();
        let call = tokio::spawn(served.post(path).json(&body).send());
        served.wait_until_paid(|_| served.jobs_started() == before + jobs).await;
        let paid = served.paid().await;
        assert!((most / 5..most).contains(&paid), "{path}: {paid}");
        call.abort();
        served.wait_until_paid(|bytes| bytes == 0).await;
    }
}

#[tokio::test]
async fn a_reply_may_be_larger_than_what_a_request_may_hold() {
    let served = Served::with_budget(16).await;
    let ask = |stream, n| {
        json!({ "prompt": vec![1005; 2000], "echo": true, "logprobs": 5, "max_tokens": 2, "seed": 1, "n": n,
                "stream": stream })
    };
    let whole = served.ask(COMPLETIONS, &ask(false, 128)).await.bytes().await.unwrap();
    assert!(whole.len() > 8 * MIB, "{}", whole.len());
    let whole: Value = serde_json::from_slice(&whole).unwrap();
    assert_eq!(whole["choices"].as_array().unwrap().len(), 128);

    let mut scores = [Vec::new(), Vec::new(), Vec::new()];
    for event in events(served.ask(COMPLETIONS, &ask(true, 3)).await).await {
        let choice = &event["choices"][0];
        let listed = choice["logprobs"]["top_logprobs"].as_array().unwrap().clone();
        scores[choice["index"].as_u64().unwrap() as usize].extend(listed);
    }
    for (index, streamed) in scores.iter().enumerate() {
        assert_eq!(streamed.len(), 2002);
        assert!(whole["choices"][index]["logprobs"]["top_logprobs"].as_array() == Some(streamed));
    }

    served.wait_until_paid(|bytes| bytes == 0).await;
    let unread = served.ask(COMPLETIONS, &ask(false, 128)).await;
    assert!(served.paid().await > MIB);
    drop(unread);
    served.wait_until_paid(|bytes| bytes == 0).await;
}

#[tokio::test]
async fn an_answer_that_outgrows_its_charge_pays_as_it_goes() {
    let served = Served::with_budget(16).await;
    let open_ended = |stream| json!({ "prompt": [5], "max_tokens": null, "logprobs": 100, "stream": stream });
    let whole = served.ask(COMPLETIONS, &open_ended(false)).await;
    assert_eq!(whole.status(), 413);
    assert_eq!(served.jobs_started(), 1);
    served.wait_until_paid(|bytes| bytes == 0).await;

    // In a stream, the memory goes to the tokens that wait for the client.
    let unread = served.ask(COMPLETIONS, &open_ended(true)).await;
    served.wait_until_paid(|bytes| bytes > 8 * MIB - (16 << 10)).await;
    let last = events(unread).await.pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains(FLAG), "{last}");
    served.wait_until_paid(|bytes| bytes == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn large_grpc_messages_pass_both_ways() {
    let mut served = Served::with_budget(256).await;
    let output = Some(v1::Output { prompt_logprobs: Some(Default::default()), ..Default::default() });
    let sampling = Some(v1::Sampling { max_tokens: Some(1), ..Default::default() });
    let request = v1::GenerateRequest { token_ids: vec![1005; 40_000], sampling, output, ..Default::default() };
    let mut replies = served.grpc.generate(request).await.unwrap().into_inner();
    assert_eq!(replies.message().await.unwrap().unwrap().prompt.unwrap().logprobs.len(), 39_999);
    assert_eq!(replies.message().await.unwrap().unwrap().token_ids.len(), 1);
    assert!(replies.message().await.unwrap().is_none());
    served.wait_until_paid(|bytes| bytes == 0).await;
}

#[tokio::test]
async fn what_a_client_sent_is_not_repeated_at_length() {
    let served = Served::start("").await;
    let long = "\u{7f}".repeat(100_000);
    for field in ["n", "stop_token_ids", "logit_bias", "stream_options"] {
        let reply = served.ask(COMPLETIONS, &json!({ "prompt": [5], field: long })).await;
        let error = &reply.json::<Value>().await.unwrap()["error"];
        assert_eq!(error["param"], field);
        // The end of the message shows that the text was cut before it was quoted.
        assert!(error["message"].as_str().unwrap().contains(", expected "), "{error}");
    }
    let pinned = served.post(COMPLETIONS).header("x-baton-worker", "a".repeat(1000)).json(&json!({ "prompt": [5] }));
    assert!(pinned.send().await.unwrap().text().await.unwrap().contains("longer than 256 bytes"));
}
