//! Tests that a worker's refusal reaches the client, and that a request's scheduling fields reach the worker.

use baton_wire::internal::Outcome;
use baton_wire::v1::GenerateRequest;
use serde_json::{Value, json};

use super::Served;

#[tokio::test]
async fn a_full_queue_is_a_status_even_for_a_stream() {
    let mut served = Served::start("").await;
    served.controls.lock().refusals = vec![Outcome::Overloaded; 100];
    for stream in [false, true] {
        let reply =
            served.post("/v1/completions").json(&json!({ "prompt": [5], "stream": stream })).send().await.unwrap();
        assert_eq!(reply.status(), 429);
        assert!(reply.headers()["retry-after"].to_str().unwrap().parse::<u32>().unwrap() >= 1);
        assert_eq!(reply.json::<Value>().await.unwrap()["error"]["type"], "rate_limit_error");
    }
    let call = served.grpc.generate(GenerateRequest { token_ids: vec![5], ..Default::default() }).await;
    let status = call.unwrap().into_inner().message().await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    assert!(status.metadata().contains_key("retry-after"));
}

#[tokio::test]
async fn a_request_that_was_given_up_is_not_to_be_sent_again() {
    let served = Served::start("").await;
    served.controls.lock().refusals = vec![Outcome::Failed; 100];
    let reply = served.post("/v1/completions").json(&json!({ "prompt": [5] })).send().await.unwrap();
    assert_eq!(reply.status(), 500);
    assert_eq!(reply.headers()["x-should-retry"], "false");
}

#[tokio::test]
async fn priority_and_deadline_reach_the_worker() {
    let served = Served::start("").await;
    for (path, priority) in [("/v1/completions", 3), ("/generate", -3)] {
        let body = json!({ "prompt": [5], "input_ids": [5], "priority": 3 });
        let reply = served.post(path).header("x-baton-queue-timeout-ms", 50_000).json(&body).send().await.unwrap();
        assert_eq!(reply.status(), 200);
        let start = served.controls.lock().starts.as_mut().unwrap().pop().unwrap();
        assert_eq!(start.job.unwrap().priority, priority);
        assert!((1..=50_000).contains(&start.queue_ms));
    }
}

#[tokio::test]
async fn a_priority_in_the_header_wins_over_the_body() {
    let served = Served::start("").await;
    let ask = |priority| served.post("/v1/completions").header("x-vllm-priority", priority);
    let body = json!({ "prompt": [5], "priority": 3 });
    assert_eq!(ask("high").json(&body).send().await.unwrap().status(), 400);
    assert_eq!(ask("-2").json(&body).send().await.unwrap().status(), 200);
    let start = served.controls.lock().starts.as_mut().unwrap().pop().unwrap();
    assert_eq!(start.job.unwrap().priority, -2);
}
