//! The routes that look at or change the cluster.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::Uri;
use baton_dialects::{HttpResult, RequestBody, named_model, read_fields};
use baton_request::ApiError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cluster::{ClusterView, RecentRequest, RolloutChange, RolloutView, Rollouts};
use crate::state::RouterState;

type SharedState = State<Arc<RouterState>>;

#[derive(Serialize, JsonSchema)]
pub struct RecentRequests {
    /// Newest first.
    requests: Vec<RecentRequest>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "RoleChange")]
pub struct RoleFields {
    /// `prefill`, `decode` or `both`.
    role: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Cordon {
    cordoned: bool,
}

/// The names are those of vLLM and SGLang.
#[derive(Deserialize, JsonSchema)]
pub struct LoadAdapter {
    /// What requests will give as their `model`.
    lora_name: String,
    /// Relative to the workers' adapter folder.
    lora_path: String,
    /// The model to adapt. Optional when one is served.
    model: Option<String>,
    /// Replace the adapter of this name, if there is one. On the path without `/v1`, this is the default.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct UnloadAdapter {
    lora_name: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Success {
    success: bool,
}

pub async fn cluster(State(state): SharedState) -> Json<ClusterView> {
    Json(ClusterView { keys_error: state.keys.refusal(), ..state.cluster.view().await })
}

pub async fn recent_requests(State(state): SharedState) -> Json<RecentRequests> {
    Json(RecentRequests { requests: state.cluster.recent_requests() })
}

pub async fn rollouts(State(state): SharedState, uri: Uri) -> HttpResult<Json<Rollouts>> {
    let rollouts = state.cluster.rollouts(named_model(&uri)?.as_deref()).map_err(ApiError::of_model)?;
    Ok(Json(Rollouts { rollouts }))
}

pub async fn change_rollout(State(state): SharedState, body: RequestBody) -> HttpResult<Json<RolloutView>> {
    let change: RolloutChange = read_fields(&state.api, body).await?;
    Ok(Json(state.cluster.change_rollout(&change).await?))
}

/// Flushes every model's cache, or with `?model=` only that model's.
pub async fn flush_cache(State(state): SharedState, uri: Uri) -> HttpResult<&'static str> {
    let model =
        named_model(&uri)?.map(|name| state.cluster.resolve(Some(&name))).transpose().map_err(ApiError::of_model)?;
    state.cluster.flush_cache(model.as_ref()).await?;
    Ok("Cache flushed.\n")
}

pub async fn set_role(
    State(state): SharedState,
    worker: Result<Path<String>, PathRejection>,
    body: RequestBody,
) -> HttpResult<Json<RoleFields>> {
    let Path(worker) = worker.map_err(|rejection| ApiError::invalid("id", rejection))?;
    let change: RoleFields = read_fields(&state.api, body).await?;
    let role = change.role.parse().map_err(|error| ApiError::invalid("role", error))?;
    state.cluster.set_role(&worker, role).await?;
    Ok(Json(change))
}

pub async fn set_cordon<const CORDONED: bool>(
    State(state): SharedState,
    worker: Result<Path<String>, PathRejection>,
) -> HttpResult<Json<Cordon>> {
    let Path(worker) = worker.map_err(|rejection| ApiError::invalid("id", rejection))?;
    state.cluster.set_cordon(&worker, CORDONED).await?;
    Ok(Json(Cordon { cordoned: CORDONED }))
}

pub async fn load_adapter(State(state): SharedState, uri: Uri, body: RequestBody) -> HttpResult<Json<Success>> {
    let adapter: LoadAdapter = read_fields(&state.api, body).await?;
    let (model, name, path) = (adapter.model.as_deref(), &adapter.lora_name, &adapter.lora_path);
    // prime-rl loads each step's adapter under one name, and expects this path to replace it unasked.
    if adapter.load_inplace.unwrap_or(uri.path() == "/load_lora_adapter") {
        state.cluster.replace_adapter(model, name, path).await?;
    } else {
        state.cluster.load_adapter(model, name, path).await?;
    }
    Ok(Json(Success { success: true }))
}

pub async fn unload_adapter(State(state): SharedState, body: RequestBody) -> HttpResult<Json<Success>> {
    let adapter: UnloadAdapter = read_fields(&state.api, body).await?;
    state.cluster.unload_adapter(&adapter.lora_name).await?;
    Ok(Json(Success { success: true }))
}
