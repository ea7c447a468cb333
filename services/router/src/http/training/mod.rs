//! The routes by which trainers pause a model and change its weights, as SGLang and vLLM spell them.

mod call;
mod sglang;
mod vllm;

use std::sync::Arc;

use axum::Json;
use axum::http::Method;
use baton_dialects::{HttpError, HttpResult, HttpRoute, RequestBody, RouteSpec};
use baton_request::Access::Admin;
use baton_request::ErrorKind;
use call::{ONLY_FROM_DISK, TrainerCall};
use schemars::JsonSchema;
use serde::Serialize;

use crate::state::RouterState;

const BROADCAST_PATHS: &[&str] = &[
    "/update_weights_from_distributed",
    "/update_weights_from_tensor",
    "/update_weights_from_ipc",
    "/init_weights_update_group",
    "/destroy_weights_update_group",
    "/begin_weight_update",
    "/end_weight_update",
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/finish_weight_update",
    "/init_broadcaster",
];

#[derive(Serialize, JsonSchema)]
struct Forgotten {
    forgotten: bool,
}

pub fn routes(state: &Arc<RouterState>) -> impl Iterator<Item = HttpRoute> {
    let own = [
        RouteSpec::post(Admin, &["/v1/cluster/update"], "Forget the last update of the weights")
            .methods(&[Method::DELETE])
            .replies::<Forgotten>()
            .to(forget_update, state),
        RouteSpec::post(Admin, BROADCAST_PATHS, "Refused: weights come only from a folder").to(refuse_broadcast, state),
    ];
    sglang::routes(state).into_iter().chain(vllm::routes(state)).chain(own)
}

async fn forget_update(call: TrainerCall) -> HttpResult<Json<Forgotten>> {
    let call = call.with_fields_as_parameters().await?;
    call.model(None)?.forget_update().await?;
    Ok(Json(Forgotten { forgotten: true }))
}

/// It takes the body, since a client that is still sending one would not see the refusal.
async fn refuse_broadcast(_: RequestBody) -> HttpError {
    HttpError::new(ErrorKind::Invalid, ONLY_FROM_DISK)
}
