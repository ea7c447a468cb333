//! vLLM's routes.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::server::{Generation, Server, event_stream, ids, kv_of, logprob, number};

#[derive(Deserialize)]
struct GenerateBody {
    token_ids: Vec<u32>,
    #[serde(flatten)]
    rest: Value,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/version", get(Json(json!({"version": "0.32.0"}))))
        .route("/metrics", get(metrics))
        .route("/kv_event_sources", get(event_sources))
        .route("/inference/v1/generate", post(generate))
        .route("/stand_in/block/{block}", get(pull))
}

async fn metrics(State(server): State<Arc<Server>>) -> String {
    let (size, running) = (server.args.page_tokens, server.running());
    let (blocks, bytes) = (server.args.kv_tokens / size, server.totals.lock().imported_tokens * 1024);
    format!(
        "# TYPE vllm:num_requests_running gauge\n\
         vllm:num_requests_running{{engine=\"0\"}} {running}.0\n\
         vllm:num_requests_waiting{{engine=\"0\"}} 0.0\n\
         vllm:num_requests_waiting_by_reason{{engine=\"0\",reason=\"capacity\"}} 0.0\n\
         vllm:kv_cache_usage_perc{{engine=\"0\"}} 0.0\n\
         vllm:nixl_bytes_transferred_sum{{engine=\"0\"}} {bytes}.0\n\
         vllm:cache_config_info{{hash_block_size=\"None\",block_size=\"{size}\",num_gpu_blocks=\"{blocks}\"}} 1.0\n"
    )
}

async fn event_sources(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(server.publisher.as_ref().map_or(json!({}), |publisher| {
        let settings = publisher.settings();
        let replay = settings.replay_endpoint.as_ref().map(ToString::to_string);
        json!({"0": {"endpoint": format!("tcp://*:{}", settings.endpoint.port), "replay_endpoint": replay, "topic": ""}})
    }))
}

/// A block is freed once it is pulled. Pulling it again succeeds, and gives what has been written there since.
async fn pull(State(server): State<Arc<Server>>, Path(block): Path<u64>) -> Json<u64> {
    let mut kv = None;
    server.exports.send_modify(|exports| kv = exports.remove(&block));
    server.totals.lock().spent_tickets += u64::from(kv.is_none());
    Json(kv.unwrap_or(block))
}

fn error(code: u16, message: &str) -> Value {
    json!({"error": {"message": message, "type": "Error", "param": null, "code": code}})
}

fn refuse(code: u16, message: &str) -> Response {
    (StatusCode::from_u16(code).unwrap(), Json(error(code, message))).into_response()
}

async fn generate(State(server): State<Arc<Server>>, Json(body): Json<GenerateBody>) -> Response {
    let GenerateBody { token_ids: prompt, rest: request } = body;
    let (running, sampling) = (server.begin(&request), &request["sampling_params"]);
    let mut generation = Generation {
        prompt_tokens: prompt.len(),
        seed: sampling["seed"].as_u64().unwrap_or(0),
        min_tokens: number(&sampling["min_tokens"], 0),
        max_tokens: number(&sampling["max_tokens"], 16),
        stop_ids: ids(&sampling["stop_token_ids"]),
        ..Generation::default()
    };
    if prompt.is_empty() || generation.max_tokens == 0 || prompt.len() + generation.max_tokens > server.args.context {
        return refuse(400, "the prompt or max_tokens is out of range");
    } else if generation.min_tokens > generation.max_tokens {
        return refuse(400, "min_tokens must be less than or equal to max_tokens");
    } else if sampling["temperature"].as_f64() > Some(2.0) {
        return refuse(400, "temperature must be in [0, 2]");
    } else if request["cache_salt"].as_str().is_some_and(|salt| salt.len() > 128 || salt.contains(['@', '/'])) {
        return refuse(400, "cache_salt is too long, or has a forbidden character");
    }
    if request["stream"] != true {
        let Some(cached) = prepare(&server, &prompt, &request, &mut generation).await else {
            return refuse(500, "Internal server error");
        };
        return whole(&server, &prompt, &request, generation, cached).await;
    }
    // A stream never carries a ticket, and gives the cached tokens only at its end.
    event_stream(move |frames| async move {
        let _running = running;
        let produce = async {
            let Some(cached) = prepare(&server, &prompt, &request, &mut generation).await else {
                return frames.send(error(500, "Internal server error").to_string()).await;
            };
            loop {
                let (token, finish) = server.step(&mut generation).await;
                let (reason, scores) = (Value::from(finish), scores(token, &request["sampling_params"]["logprobs"]));
                let choice = format!(
                    r#"{{"index":0,"finish_reason":{reason},"stop_reason":null,"token_ids":[{token}],"routed_experts":null,"sampling_mask":null,"weight_versions":null,"logprobs":{scores}}}"#
                );
                let start = r#""request_id":"generate-tokens-908210c12b4b45eb","usage":null,"output_mode":"tokens""#;
                frames.send(format!(r#"{{{start},"choices":[{choice}]}}"#)).await?;
                if finish.is_some() {
                    let usage = json!({"prompt_tokens_details": {"cached_tokens": cached}});
                    return frames.send(json!({"usage": usage, "choices": []}).to_string()).await;
                }
            }
        };
        tokio::select! {
            _ = produce => {}
            () = frames.closed() => {}
        }
    })
}

/// Computes or imports the prompt's KV, and gives the cached tokens. It is `None` if that fails.
async fn prepare(server: &Server, prompt: &[u32], request: &Value, generation: &mut Generation) -> Option<usize> {
    let ticket = &request["kv_transfer_params"];
    if ticket["do_remote_prefill"] == true {
        let path = format!("block/{}", ticket["remote_block_ids"][0][0]);
        generation.kv = server.import(&ticket["remote_host"], &ticket["remote_port"], &path, prompt.len()).await?;
        return Some(number(&ticket["remote_prefill_cached_tokens"], 0));
    }
    if ticket["do_remote_decode"] == true && server.export_fails().await {
        return None;
    }
    generation.kv = kv_of(prompt);
    Some(server.prefill(prompt, request["cache_salt"].as_str()).await)
}

/// The sampled token comes first and takes one of the places. Here it is always the likeliest.
fn scores(token: u32, places: &Value) -> Value {
    let Some(places) = places.as_u64() else { return Value::Null };
    let score = |rank: u32| json!({"token_id": token + rank, "logprob": logprob(token + rank), "rank": rank + 1});
    let mut own = score(0);
    own["top_logprobs"] = (0..places.max(1) as u32).map(score).collect();
    json!({"content": [own]})
}

async fn whole(
    server: &Server,
    prompt: &[u32],
    request: &Value,
    mut generation: Generation,
    cached: usize,
) -> Response {
    let mut ticket = Value::Null;
    if request["kv_transfer_params"]["do_remote_decode"] == true {
        let mut block = 0;
        server.exports.send_modify(|exports| {
            block = (0..=exports.len() as u64).find(|block| !exports.contains_key(block)).unwrap_or(0);
            exports.insert(block, generation.kv);
        });
        ticket = json!({
            "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [[block]],
            "remote_host": "127.0.0.1", "remote_port": server.args.port, "remote_prefill_cached_tokens": cached
        });
    }
    let (mut tokens, mut finish) = (Vec::new(), None);
    while finish.is_none() {
        let token;
        (token, finish) = generation.sample();
        tokens.push(token);
    }
    let prompt_logprobs = request["sampling_params"]["prompt_logprobs"].as_u64().map(|top| {
        let position = |token: u32| {
            let score =
                |rank: u32| ((token + rank).to_string(), json!({"logprob": logprob(token + rank), "rank": rank + 1}));
            Value::Object(Map::from_iter((0..top.max(1) as u32).map(score)))
        };
        Vec::from_iter([Value::Null].into_iter().chain(prompt[1..].iter().copied().map(position)))
    });
    Json(json!({
        "usage": {"prompt_tokens": prompt.len(), "prompt_tokens_details": {"cached_tokens": cached}},
        "prompt_logprobs": prompt_logprobs, "prompt_token_ids": null, "kv_transfer_params": ticket,
        "choices": [{"index": 0, "finish_reason": finish, "token_ids": tokens}]
    }))
    .into_response()
}
