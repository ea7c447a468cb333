//! vLLM's routes for trainers, and the one that prime-rl adds to them.

use std::sync::Arc;

use axum::Json;
use baton_dialects::{HttpResult, HttpRoute, RouteSpec};
use baton_protocol::{MemoryParts, PauseMode};
use baton_request::Access::Admin;
use baton_request::ApiError;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::call::{ONLY_FROM_DISK, TrainerCall, memory_parts};
use crate::cluster::{TrainedModel, UpdateRequest};
use crate::state::RouterState;

#[derive(Serialize, JsonSchema)]
struct CallStatus {
    status: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct IsPaused {
    is_paused: bool,
}

#[derive(Serialize, JsonSchema)]
struct IsSleeping {
    is_sleeping: bool,
}

#[derive(Serialize, JsonSchema)]
struct WeightInfo {
    weight_version: String,
}

#[derive(Serialize, JsonSchema)]
struct CacheReset {
    success: bool,
}

#[derive(Deserialize, JsonSchema)]
struct UpdateFromFolder {
    /// A checkpoint's folder within the workers' `--weights-dir`.
    weight_dir: Option<String>,
    weight_version: Option<String>,
    /// Optional when one model is served.
    model: Option<String>,
    #[schemars(skip)]
    update_info: Option<IgnoredAny>,
}

#[derive(Deserialize, JsonSchema)]
struct CollectiveRpc {
    /// `reload_weights` or `update_weights_from_path`.
    method: String,
    /// The folder, unless `kwargs` has it.
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    kwargs: ReloadArguments,
    model: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
struct ReloadArguments {
    weights_path: Option<String>,
    /// It must not be false.
    is_checkpoint_format: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct RpcResults {
    results: [(); 1],
}

pub fn routes(state: &Arc<RouterState>) -> [HttpRoute; 10] {
    [
        RouteSpec::post(Admin, &["/pause"], "Pause a model; `?mode=` is abort, wait or keep")
            .replies::<CallStatus>()
            .to(pause, state),
        RouteSpec::post(Admin, &["/resume"], "End a pause").replies::<CallStatus>().to(resume, state),
        RouteSpec::get(Admin, &["/is_paused"], "Whether a model is paused").replies::<IsPaused>().to(is_paused, state),
        RouteSpec::get(Admin, &["/weight_info"], "The version of a model's weights")
            .replies::<WeightInfo>()
            .to(weight_info, state),
        RouteSpec::post(Admin, &["/reset_prefix_cache"], "Drop a model's cached pages")
            .replies::<CacheReset>()
            .to(reset_prefix_cache, state),
        RouteSpec::post(Admin, &["/sleep"], "Pause a model and give its memory back").to(sleep, state),
        RouteSpec::post(Admin, &["/wake_up"], "Take memory again; `?tags=` is weights or kv_cache").to(wake_up, state),
        RouteSpec::get(Admin, &["/is_sleeping"], "Whether a model is asleep")
            .replies::<IsSleeping>()
            .to(is_sleeping, state),
        RouteSpec::post(Admin, &["/update_weights"], "Change a model's weights in place")
            .reads::<UpdateFromFolder>()
            .replies::<CallStatus>()
            .to(update_weights, state),
        RouteSpec::post(Admin, &["/collective_rpc"], "Change a model's weights in place")
            .reads::<CollectiveRpc>()
            .replies::<RpcResults>()
            .to(collective_rpc, state),
    ]
}

fn mode(call: &TrainerCall) -> Result<PauseMode, ApiError> {
    match call.parameter("mode") {
        None | Some("abort") => Ok(PauseMode::Abort),
        Some("wait") => Ok(PauseMode::Wait),
        Some("keep") => Ok(PauseMode::Keep),
        Some(_) => Err(ApiError::invalid("mode", "must be `abort`, `wait` or `keep`")),
    }
}

async fn pause(call: TrainerCall) -> HttpResult<Json<CallStatus>> {
    let call = call.with_fields_as_parameters().await?;
    let mode = if call.flag("wait_for_inflight_requests", false)? { PauseMode::Wait } else { mode(&call)? };
    let (model, clears_cache) = (call.model(None)?, call.flag("clear_cache", true)?);
    model.pause(mode).await?;
    if clears_cache && mode != PauseMode::Keep {
        flush(&call, &model).await?;
    }
    Ok(Json(CallStatus { status: "paused", warnings: Vec::new() }))
}

async fn resume(call: TrainerCall) -> HttpResult<Json<CallStatus>> {
    let call = call.with_fields_as_parameters().await?;
    call.model(None)?.resume().await?;
    Ok(Json(CallStatus { status: "resumed", warnings: Vec::new() }))
}

async fn is_paused(call: TrainerCall) -> HttpResult<Json<IsPaused>> {
    Ok(Json(IsPaused { is_paused: call.model(None)?.suspension().await?.mode().is_some() }))
}

async fn is_sleeping(call: TrainerCall) -> HttpResult<Json<IsSleeping>> {
    Ok(Json(IsSleeping { is_sleeping: call.model(None)?.suspension().await?.sleep.is_some() }))
}

async fn weight_info(call: TrainerCall) -> HttpResult<Json<WeightInfo>> {
    let model = call.model(None)?;
    model.suspension().await?;
    Ok(Json(WeightInfo { weight_version: model.version()? }))
}

async fn reset_prefix_cache(call: TrainerCall) -> HttpResult<Json<CacheReset>> {
    let call = call.with_fields_as_parameters().await?;
    let model = call.model(None)?;
    if call.flag("reset_running_requests", false)? {
        model.retract_requests().await?;
    }
    flush(&call, &model).await?;
    Ok(Json(CacheReset { success: true }))
}

async fn flush(call: &TrainerCall, model: &TrainedModel) -> HttpResult<()> {
    let cluster = &call.state.cluster;
    // A model without workers has nothing cached.
    let Ok(model) = cluster.resolve(Some(model.name())) else { return Ok(()) };
    Ok(cluster.flush_cache(Some(&model)).await?)
}

async fn sleep(call: TrainerCall) -> HttpResult<()> {
    let call = call.with_fields_as_parameters().await?;
    let parts = match call.parameter("level") {
        Some("0") => MemoryParts::NONE,
        None | Some("1" | "2") => MemoryParts::ALL,
        Some(_) => return Err(ApiError::invalid("level", "must be 0, 1 or 2").into()),
    };
    Ok(call.model(None)?.release_memory(parts, Some(mode(&call)?)).await?)
}

async fn wake_up(call: TrainerCall) -> HttpResult<()> {
    let call = call.with_fields_as_parameters().await?;
    let parts = memory_parts(call.parameters("tags"))?;
    Ok(call.model(None)?.resume_memory(parts).await?)
}

async fn update_weights(mut call: TrainerCall) -> HttpResult<Json<CallStatus>> {
    let UpdateFromFolder { weight_dir, weight_version, model, update_info } = call.fields().await?;
    if update_info.is_some() {
        return Err(ApiError::invalid("update_info", ONLY_FROM_DISK).into());
    }
    let warnings = load(call.model(model.as_deref())?, "weight_dir", weight_dir, weight_version).await?;
    Ok(Json(CallStatus { status: "ok", warnings }))
}

async fn collective_rpc(mut call: TrainerCall) -> HttpResult<Json<RpcResults>> {
    let CollectiveRpc { method, args, kwargs, model } = call.fields().await?;
    if !matches!(method.as_str(), "reload_weights" | "update_weights_from_path") {
        return Err(ApiError::invalid("method", "must be `reload_weights` or `update_weights_from_path`").into());
    }
    if kwargs.is_checkpoint_format == Some(false) {
        return Err(ApiError::invalid("kwargs.is_checkpoint_format", "only checkpoints can be loaded").into());
    }
    let path = kwargs.weights_path.or(args.into_iter().next());
    load(call.model(model.as_deref())?, "kwargs.weights_path", path, None).await?;
    Ok(Json(RpcResults { results: [()] }))
}

/// Gives the update's warnings. `field` is where the call has its path.
async fn load(
    model: TrainedModel,
    field: &str,
    path: Option<String>,
    label: Option<String>,
) -> Result<Vec<String>, ApiError> {
    let path = Some(path.ok_or_else(|| ApiError::invalid(field, "must name a checkpoint's folder"))?);
    let outcome = model.update(UpdateRequest { path, label, aborts_requests: false, keeps_pause: false }).await;
    Ok(outcome.map_err(|refusal| ApiError::from(refusal).respell(|name| name.replace("path", field)))?.warnings)
}
