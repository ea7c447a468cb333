//! vLLM's `GET /kv_event_sources`. The whole cluster is its data-parallel rank 0.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::state::RouterState;

pub async fn kv_event_sources(State(state): State<Arc<RouterState>>) -> Json<Value> {
    let Some(settings) = state.gateway.publisher.as_ref().map(|publisher| &publisher.settings) else {
        return Json(json!({}));
    };
    Json(json!({"0": {
        "enable_kv_cache_events": true,
        "publisher": "zmq",
        "endpoint": settings.endpoint.to_string(),
        "replay_endpoint": settings.replay_endpoint.as_ref().map(ToString::to_string),
        "buffer_steps": settings.buffer_steps,
        "topic": settings.topic,
    }}))
}
