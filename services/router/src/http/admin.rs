//! The routes that look at or change the cluster, and those that abort requests.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::Uri;
use axum::{Extension, Json};
use baton_protocol::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Identified;
use super::body::{Received, read_fields};
use super::sglang::info::named_model;
use crate::cluster::{ClusterView, RecentRequest};
use crate::front::{ApiError, Front};

type Shared = State<Arc<Front>>;

#[derive(Serialize, JsonSchema)]
pub struct RecentRequests {
    /// Newest first.
    requests: Vec<RecentRequest>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct RoleChange {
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
    /// Replace the adapter of this name, if there is one.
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

#[derive(Deserialize, JsonSchema)]
pub struct AbortRequests {
    request_ids: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
pub struct AbortRequest {
    rid: Option<String>,
    /// Needs the admin key.
    abort_all: Option<bool>,
}

pub async fn cluster(State(front): Shared) -> Json<ClusterView> {
    Json(ClusterView { keys_error: front.keys.refusal(), ..front.cluster.view().await })
}

pub async fn recent_requests(State(front): Shared) -> Json<RecentRequests> {
    Json(RecentRequests { requests: front.cluster.recent_requests() })
}

/// With `?model=`, only that model's cache.
pub async fn flush_cache(State(front): Shared, uri: Uri) -> Result<&'static str, ApiError> {
    let model =
        named_model(&uri)?.map(|name| front.cluster.resolve(Some(&name))).transpose().map_err(ApiError::of_model)?;
    front.cluster.flush_cache(model.as_ref()).await?;
    Ok("Cache flushed.\n")
}

pub async fn set_role(
    State(front): Shared,
    worker: Result<Path<String>, PathRejection>,
    body: Received,
) -> Result<Json<RoleChange>, ApiError> {
    let Path(worker) = worker.map_err(|rejection| ApiError::invalid("id", rejection))?;
    let change: RoleChange = read_fields(&front, body).await?;
    let role: Role = change.role.parse().map_err(|error| ApiError::invalid("role", error))?;
    front.cluster.set_role(&worker, role).await?;
    Ok(Json(change))
}

pub async fn set_cordon<const CORDONED: bool>(
    State(front): Shared,
    worker: Result<Path<String>, PathRejection>,
) -> Result<Json<Cordon>, ApiError> {
    let Path(worker) = worker.map_err(|rejection| ApiError::invalid("id", rejection))?;
    front.cluster.set_cordon(&worker, CORDONED).await?;
    Ok(Json(Cordon { cordoned: CORDONED }))
}

pub async fn load_adapter(State(front): Shared, body: Received) -> Result<Json<Success>, ApiError> {
    let adapter: LoadAdapter = read_fields(&front, body).await?;
    let (model, name, path) = (adapter.model.as_deref(), &adapter.lora_name, &adapter.lora_path);
    match adapter.load_inplace {
        Some(true) => front.cluster.replace_adapter(model, name, path).await?,
        _ => front.cluster.load_adapter(model, name, path).await?,
    }
    Ok(Json(Success { success: true }))
}

pub async fn unload_adapter(State(front): Shared, body: Received) -> Result<Json<Success>, ApiError> {
    let adapter: UnloadAdapter = read_fields(&front, body).await?;
    front.cluster.unload_adapter(&adapter.lora_name).await?;
    Ok(Json(Success { success: true }))
}

pub async fn abort_requests(
    State(front): Shared,
    Extension(identity): Identified,
    body: Received,
) -> Result<(), ApiError> {
    let abort: AbortRequests = read_fields(&front, body).await?;
    front.abort(&abort.request_ids, false, &identity).await.map(drop)
}

pub async fn abort_request(
    State(front): Shared,
    Extension(identity): Identified,
    body: Received,
) -> Result<(), ApiError> {
    let abort: AbortRequest = read_fields(&front, body).await?;
    front.abort(abort.rid.as_slice(), abort.abort_all == Some(true), &identity).await.map(drop)
}
