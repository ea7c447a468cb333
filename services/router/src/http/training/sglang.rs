//! SGLang's routes for trainers.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use baton_dialects::{HttpError, HttpResult, HttpRoute, RouteSpec};
use baton_protocol::{MemoryParts, PauseMode};
use baton_request::Access::Admin;
use baton_request::{ApiError, require};
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::call::{TrainerCall, memory_parts};
use crate::cluster::{UpdateOutcome, UpdateRequest};
use crate::state::RouterState;

#[derive(Deserialize, JsonSchema)]
struct PauseGeneration {
    /// `abort` (the default), `retract` or `in_place`.
    mode: Option<String>,
    /// Optional when one model is served.
    model: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct ContinueGeneration {
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct GenerationStatus {
    message: &'static str,
    status: &'static str,
}

/// `flush_cache` is accepted and makes no difference, since no page of other weights is ever found.
#[derive(Deserialize, JsonSchema)]
struct UpdateFromDisk {
    /// A checkpoint's folder within the workers' `--weights-dir`.
    model_path: String,
    weight_version: Option<String>,
    /// Without this or a pause, running requests first finish on the old weights.
    abort_all_requests: Option<bool>,
    keep_pause: Option<bool>,
    /// `auto` or `safetensors`.
    load_format: Option<String>,
    #[schemars(skip)]
    manifest: Option<IgnoredAny>,
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct UpdatedFromDisk {
    success: bool,
    message: String,
    num_paused_requests: u32,
}

#[derive(Deserialize, JsonSchema)]
struct VersionChange {
    new_version: String,
    /// The default is true.
    abort_all_requests: Option<bool>,
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct VersionChanged {
    success: bool,
    message: String,
    new_version: String,
}

#[derive(Deserialize, JsonSchema)]
struct MemoryOccupation {
    /// `weights` and `kv_cache`. The default is both.
    tags: Option<Vec<String>>,
    model: Option<String>,
}

impl MemoryOccupation {
    fn parts(&self, call: &TrainerCall) -> Result<MemoryParts, ApiError> {
        memory_parts(self.tags.iter().flatten().map(String::as_str).chain(call.parameters("tags")))
    }
}

pub fn routes(state: &Arc<RouterState>) -> [HttpRoute; 6] {
    [
        RouteSpec::post(Admin, &["/pause_generation"], "Pause a model")
            .reads::<PauseGeneration>()
            .replies::<GenerationStatus>()
            .to(pause, state),
        RouteSpec::post(Admin, &["/continue_generation"], "End a pause")
            .reads::<ContinueGeneration>()
            .replies::<GenerationStatus>()
            .to(resume, state),
        RouteSpec::post(Admin, &["/update_weights_from_disk"], "Change a model's weights in place")
            .reads::<UpdateFromDisk>()
            .replies::<UpdatedFromDisk>()
            .to(update_from_disk, state),
        RouteSpec::post(Admin, &["/update_weight_version"], "Give the weights another name")
            .reads::<VersionChange>()
            .replies::<VersionChanged>()
            .to(change_version, state),
        RouteSpec::post(Admin, &["/release_memory_occupation"], "Give memory back")
            .reads::<MemoryOccupation>()
            .to(release_memory, state),
        RouteSpec::post(Admin, &["/resume_memory_occupation"], "Take it again")
            .reads::<MemoryOccupation>()
            .to(resume_memory, state),
    ]
}

async fn pause(mut call: TrainerCall) -> HttpResult<Json<GenerationStatus>> {
    let PauseGeneration { mode, model } = call.fields().await?;
    let mode = match mode.as_deref().or(call.parameter("mode")) {
        None | Some("abort") => PauseMode::Abort,
        Some("retract") => PauseMode::Retract,
        Some("in_place") => PauseMode::Keep,
        Some(_) => return Err(ApiError::invalid("mode", "must be `abort`, `retract` or `in_place`").into()),
    };
    call.model(model.as_deref())?.pause(mode).await?;
    Ok(Json(GenerationStatus { message: "Generation paused successfully.", status: "ok" }))
}

async fn resume(mut call: TrainerCall) -> HttpResult<Json<GenerationStatus>> {
    let ContinueGeneration { model } = call.fields().await?;
    call.model(model.as_deref())?.resume().await?;
    Ok(Json(GenerationStatus { message: "Generation continued successfully.", status: "ok" }))
}

async fn update_from_disk(mut call: TrainerCall) -> Response {
    let update = async {
        let fields: UpdateFromDisk = call.fields().await?;
        let is_known = matches!(fields.load_format.as_deref(), None | Some("auto" | "safetensors"));
        require!(is_known, "load_format", "only `safetensors` can be loaded");
        require!(fields.manifest.is_none(), "manifest", "is not supported; save a whole checkpoint");
        let request = UpdateRequest {
            path: Some(fields.model_path),
            label: fields.weight_version,
            aborts_requests: fields.abort_all_requests.unwrap_or(false),
            keeps_pause: fields.keep_pause.unwrap_or(false),
        };
        let outcome = call.model(fields.model.as_deref())?.update(request).await;
        outcome.map_err(|refusal| ApiError::from(refusal).respell(|field| field.replace("path", "model_path")))
    };
    match update.await {
        Ok(outcome) => {
            let message = with_warnings(format!("Workers updated: {}.", outcome.workers), &outcome);
            Json(UpdatedFromDisk { success: true, message, num_paused_requests: outcome.paused_requests })
                .into_response()
        }
        Err(error) => HttpError::from(error).into_response_as(failure_body),
    }
}

async fn change_version(mut call: TrainerCall) -> Response {
    let change = async {
        let VersionChange { new_version, abort_all_requests, model } = call.fields().await?;
        let (label, aborts_requests) = (Some(new_version.clone()), abort_all_requests.unwrap_or(true));
        let request = UpdateRequest { path: None, label, aborts_requests, keeps_pause: false };
        let outcome = call.model(model.as_deref())?.update(request).await;
        let outcome = outcome.map_err(|refusal| ApiError::from(refusal).respell(|_| "new_version".into()))?;
        let message = with_warnings(format!("The version is now {new_version}."), &outcome);
        Ok::<_, ApiError>(Json(VersionChanged { success: true, message, new_version }))
    };
    change.await.map_err(|error| HttpError::from(error).into_response_as(failure_body)).into_response()
}

async fn release_memory(mut call: TrainerCall) -> HttpResult<Json<()>> {
    let fields: MemoryOccupation = call.fields().await?;
    Ok(Json(call.model(fields.model.as_deref())?.release_memory(fields.parts(&call)?, None).await?))
}

async fn resume_memory(mut call: TrainerCall) -> HttpResult<Json<()>> {
    let fields: MemoryOccupation = call.fields().await?;
    Ok(Json(call.model(fields.model.as_deref())?.resume_memory(fields.parts(&call)?).await?))
}

fn with_warnings(message: String, outcome: &UpdateOutcome) -> String {
    outcome.warnings.iter().fold(message, |message, warning| format!("{message} Warning: {warning}."))
}

/// Clients of these two routes read `success` whatever the status is, so it is added to the usual error.
fn failure_body(error: &ApiError) -> String {
    let mut body: serde_json::Value = serde_json::from_str(&baton_dialects::error_json(error)).unwrap_or_default();
    (body["success"], body["num_paused_requests"]) = (false.into(), 0.into());
    body.to_string()
}
