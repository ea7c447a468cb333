//! SGLang's routes.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::server::{Generation, Running, Server, event_stream, ids, kv_of, logprob, number};

/// A request runs on for this long after its client has left.
const DISCONNECT_DELAY: Duration = Duration::from_secs(4);
/// The real server sends these in every frame too.
const OTHER_META: &str = r#""weight_version":"default","num_retractions":0,"forward_entry_time":1798201627.260881,"queue_time":0.0001937129995894793,"reasoning_tokens":0,"cached_tokens_details":null,"dp_rank":null"#;

#[derive(Deserialize)]
struct GenerateBody {
    input_ids: Option<Vec<u32>>,
    text: Option<String>,
    #[serde(flatten)]
    rest: Value,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/server_info", get(server_info))
        .route("/get_server_info", get(server_info))
        .route("/model_info", get(model_info))
        .route("/get_model_info", get(model_info))
        .route("/v1/loads", get(loads))
        .route("/generate", post(generate))
        .route("/abort_request", post(abort))
        .route("/flush_cache", post(flush))
        .route("/stand_in/room/{room}", get(pull))
}

async fn server_info(State(server): State<Arc<Server>>) -> Json<Value> {
    let args = &server.args;
    let events = server.publisher.as_ref().map(|publisher| {
        let settings = publisher.settings();
        let replay = settings.replay_endpoint.as_ref().map(|endpoint| endpoint.port);
        json!({"endpoint_host": "*", "endpoint_port_base": settings.endpoint.port, "topic": "", "replay_endpoint_port_base": replay})
    });
    Json(json!({
        "version": "0.5.23", "served_model_name": args.model, "model_path": args.tokenizer, "dp_size": 1, "tp_size": 1,
        "disaggregation_mode": if args.role == "both" { "null" } else { args.role.as_str() },
        "disaggregation_bootstrap_port": args.port, "disaggregation_transfer_backend": "mooncake",
        "page_size": args.page_tokens, "max_total_num_tokens": args.kv_tokens, "max_req_input_len": args.context - 6,
        "kv_events": events, "incremental_streaming_output": args.incremental, "enable_deterministic_inference": false
    }))
}

async fn model_info(State(server): State<Arc<Server>>) -> Json<Value> {
    let (name, path) = (&server.args.model, &server.args.tokenizer);
    Json(json!({"model_path": path, "tokenizer_path": path, "served_model_name": name, "is_generation": true}))
}

async fn loads(State(server): State<Arc<Server>>) -> Json<Value> {
    Json(json!({"version": "0.5.23", "loads": [{
        "dp_rank": 0, "num_running_reqs": server.running(), "num_waiting_reqs": 0, "token_usage": 0.0, "max_running_requests": 256
    }]}))
}

async fn flush(State(server): State<Arc<Server>>) {
    server.flush().await;
}

/// It matches ids by prefix.
async fn abort(State(server): State<Arc<Server>>, Json(body): Json<Value>) {
    for (id, abort) in server.aborts.lock().iter() {
        if body["rid"].as_str().is_some_and(|prefix| id.starts_with(prefix)) {
            abort.send_replace(true);
        }
    }
}

/// Waits for the room's prefill leg, for ever if there is none. Nothing checks that the two prompts are equal.
async fn pull(State(server): State<Arc<Server>>, Path(room): Path<u64>) -> Json<Option<u64>> {
    let _ = server.exports.subscribe().wait_for(|rooms| rooms.contains_key(&room)).await;
    let mut kv = None;
    server.exports.send_modify(|rooms| kv = rooms.remove(&room));
    Json(kv)
}

async fn generate(State(server): State<Arc<Server>>, Json(body): Json<GenerateBody>) -> Response {
    let refuse =
        |message: &str| (StatusCode::BAD_REQUEST, Json(json!({"error": {"message": message}}))).into_response();
    let GenerateBody { input_ids, text, rest: request } = body;
    let Some(prompt) = input_ids.or_else(|| server.encode(&text?)).filter(|prompt| !prompt.is_empty()) else {
        return refuse("there is no prompt");
    };
    if server.args.role != "both" && !request["bootstrap_room"].is_i64() {
        return refuse("Disaggregated request received without bootstrap room id");
    }
    let (running, is_streamed) = (server.begin(&request), request["stream"] == true);
    if is_streamed {
        return event_stream(move |frames| serve(server, prompt, request, frames, running));
    }
    let (frames, mut reply) = mpsc::channel(1);
    tokio::spawn(serve(server, prompt, request, frames, running));
    let reply = reply.recv().await.unwrap_or_default();
    if reply.contains(r#""status_code":500"#) {
        let error = json!({"object": "error", "message": "the transfer failed", "type": "500", "code": 500});
        return (StatusCode::INTERNAL_SERVER_ERROR, Json(error)).into_response();
    }
    ([(CONTENT_TYPE, "application/json")], reply).into_response()
}

async fn serve(server: Arc<Server>, prompt: Vec<u32>, request: Value, frames: mpsc::Sender<String>, _running: Running) {
    let (id, (abort, mut aborted)) = (request["rid"].as_str().map(String::from), watch::channel(false));
    server.aborts.lock().extend(id.clone().map(|id| (id, abort.clone())));
    let failure = tokio::select! {
        is_done = produce(&server, &prompt, &request, &frames) => is_done.is_none().then(|| json!(500)),
        _ = async { aborted.wait_for(|&is_aborted| is_aborted).await.is_ok() } => {
            server.totals.lock().aborted += 1;
            Some(Value::Null)
        }
        () = async { frames.closed().await; sleep(DISCONNECT_DELAY).await } => None,
    };
    server.aborts.lock().remove(&id.unwrap_or_default());
    if let Some(status) = failure {
        let finish = json!({"type": "abort", "message": "the transfer failed", "status_code": status});
        let _ = frames
            .send(json!({"text": "", "output_ids": [], "meta_info": {"finish_reason": finish}}).to_string())
            .await;
    }
}

/// Gives `None` if the handoff fails.
async fn produce(server: &Server, prompt: &[u32], request: &Value, frames: &mpsc::Sender<String>) -> Option<()> {
    let (sampling, room) = (&request["sampling_params"], request["bootstrap_room"].as_u64().unwrap_or(0));
    // It ignores seeds, and with `ignore_eos` also the stop ids.
    let mut generation = Generation {
        kv: kv_of(prompt),
        prompt_tokens: prompt.len(),
        min_tokens: number(&sampling["min_new_tokens"], 0),
        max_tokens: number(&sampling["max_new_tokens"], 128),
        stop_ids: ids(&sampling["stop_token_ids"]),
        ignores_stops: sampling["ignore_eos"] == true,
        ..Generation::default()
    };
    let (role, mut cached) = (server.args.role.as_str(), 0);
    if role == "decode" {
        let (host, port) = (&request["bootstrap_host"], &request["bootstrap_port"]);
        generation.kv = server.import(host, port, &format!("room/{room}"), prompt.len()).await?;
    } else {
        if server.export_fails().await {
            return None;
        }
        cached = server.prefill(prompt, request["cache_salt"].as_str()).await;
    }
    if role == "prefill" {
        server.exports.send_modify(|rooms| _ = rooms.insert(room, generation.kv));
        let _ = server.exports.subscribe().wait_for(|rooms| !rooms.contains_key(&room)).await;
        generation.max_tokens = 1;
    }

    let is_streamed = request["stream"] == true;
    let (mut tokens, mut text, mut listed) = (Vec::new(), String::new(), String::new());
    loop {
        let (token, finish) = if role == "prefill" { generation.sample() } else { server.step(&mut generation).await };
        if server.args.incremental && is_streamed {
            (tokens, text, listed) = Default::default();
        }
        tokens.push(token);
        text += &server.text(token);
        write!(listed, "{}{token}", if listed.is_empty() { "" } else { "," }).ok()?;
        if is_streamed || finish.is_some() {
            let mut scores = String::new();
            if request["return_logprob"] == true {
                // Only the server that computes the prompt scores it.
                let start = number(&request["logprob_start_len"], prompt.len());
                let scored = if role == "decode" { &[][..] } else { &prompt[start..] };
                let top = number(&request["top_logprobs_num"], 0) as u32;
                scores = score_fields("input", scored, top) + &score_fields("output", &tokens, top);
            }
            let reason = finish.map_or(Value::Null, |finish| json!({"type": finish}));
            let (prompt_tokens, count) = (prompt.len(), generation.count);
            let counts =
                format!(r#""prompt_tokens":{prompt_tokens},"completion_tokens":{count},"cached_tokens":{cached}"#);
            let meta = format!(r#"{{"finish_reason":{reason},{scores}{counts},{OTHER_META}}}"#);
            let _ = frames.send(format!(r#"{{"text":"{text}","output_ids":[{listed}],"meta_info":{meta}}}"#)).await;
        }
        if finish.is_some() {
            return Some(());
        }
    }
}

/// The first position of the input has no score.
fn score_fields(side: &str, tokens: &[u32], top: u32) -> String {
    let score = |token: u32| json!([logprob(token), token, null]);
    let mut own = Vec::from_iter(tokens.iter().map(|&token| score(token)));
    let mut tops: Vec<Value> = tokens.iter().map(|&token| (token..token + top).map(score).collect()).collect();
    if side == "input" && !tokens.is_empty() {
        (own[0][0], tops[0]) = (Value::Null, Value::Null);
    }
    let own = format!(r#""{side}_token_logprobs":{},"#, json!(own));
    if top == 0 { own } else { format!(r#"{own}"{side}_top_logprobs":{},"#, json!(tops)) }
}
