//! OpenAI's completions, which other routers pass on to an engine as they are.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::server::{Generation, Server, event_stream, ids, kv_of, number};

pub async fn complete(State(server): State<Arc<Server>>, Json(mut request): Json<Value>) -> Response {
    let prompt = match request.get_mut("prompt").map(Value::take).unwrap_or_default() {
        Value::String(text) => server.encode(&text).unwrap_or_default(),
        list => ids(&list),
    };
    if prompt.is_empty() {
        return (StatusCode::BAD_REQUEST, "a prompt is a list of ids, or text if there is a --tokenizer")
            .into_response();
    }
    let (running, prompt_tokens) = (server.begin(&request), prompt.len());
    let max_tokens = number(&request["max_tokens"], 16).max(1);
    let mut generation = Generation { kv: kv_of(&prompt), prompt_tokens, max_tokens, ..Generation::default() };
    let start = format!(
        r#""id":"cb7aaaf880ab49ae85428254a83d6530","object":"text_completion","created":1798201733,"model":{}"#,
        json!(server.args.model)
    );
    let choice = |text: &str, finish: Option<&str>| {
        format!(
            r#"{{"index":0,"text":"{text}","logprobs":null,"finish_reason":{},"matched_stop":null}}"#,
            json!(finish)
        )
    };
    let usage = move |cached: usize| {
        json!({
            "prompt_tokens": prompt_tokens, "completion_tokens": max_tokens, "total_tokens": prompt_tokens + max_tokens,
            "prompt_tokens_details": {"cached_tokens": cached}
        })
    };
    if request["stream"] != true {
        let (cached, mut text) = (server.prefill(&prompt, None).await, String::new());
        for _ in 0..max_tokens {
            text += &server.text(server.step(&mut generation).await.0);
        }
        let reply = format!(r#"{{{start},"choices":[{}],"usage":{}}}"#, choice(&text, Some("length")), usage(cached));
        return ([("content-type", "application/json")], reply).into_response();
    }
    event_stream(move |frames| async move {
        let (_running, cached) = (running, server.prefill(&prompt, None).await);
        for _ in 0..max_tokens {
            let (token, finish) = server.step(&mut generation).await;
            let frame = format!(r#"{{{start},"choices":[{}],"usage":null}}"#, choice(&server.text(token), finish));
            if frames.send(frame).await.is_err() {
                return;
            }
        }
        let _ = frames.send(format!(r#"{{{start},"choices":[],"usage":{}}}"#, usage(cached))).await;
    })
}
