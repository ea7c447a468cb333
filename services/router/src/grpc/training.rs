//! Translates the messages of the `Admin` service's calls for trainers.

use baton_dialects::{GrpcResult, grpc_status};
use baton_protocol::{MemoryParts, PauseMode};
use baton_request::ApiError;
use baton_routing::Refusal;
use baton_wire::v1;
use baton_wire::v1::pause_request::Mode;
use tonic::{Response, Status};

use crate::cluster::TrainedModel;

pub fn pause_mode(number: i32) -> Result<PauseMode, Status> {
    Ok(match Mode::try_from(number).map_err(|unknown| grpc_status(ApiError::invalid("mode", unknown)))? {
        Mode::Wait => PauseMode::Wait,
        Mode::Abort => PauseMode::Abort,
        Mode::Retract => PauseMode::Retract,
        Mode::Keep => PauseMode::Keep,
    })
}

pub fn memory_parts(message: &v1::MemoryRequest) -> MemoryParts {
    let parts = MemoryParts { weights: message.weights, kv: message.kv_cache };
    if parts == MemoryParts::NONE { MemoryParts::ALL } else { parts }
}

pub fn training_status(refusal: Refusal) -> Status {
    grpc_status(refusal.into())
}

/// Replies with the model's state, unless the call's `outcome` is a refusal.
pub async fn training_state(model: &TrainedModel, outcome: Result<(), Refusal>) -> GrpcResult<v1::TrainingState> {
    outcome.map_err(training_status)?;
    let suspension = model.suspension().await.map_err(training_status)?;
    Ok(Response::new(v1::TrainingState {
        paused: suspension.mode().is_some(),
        sleeping: suspension.sleep.is_some(),
        weight_version: model.version().unwrap_or_default(),
    }))
}
