//! Translates the rollout calls of `baton.v1.Admin`.

use baton_request::ApiError;
use baton_wire::v1::{self, change_rollout_request::Step};

use crate::cluster::{RolloutAction, RolloutChange, RolloutView, VersionView};

pub fn read_change(message: v1::ChangeRolloutRequest) -> Result<RolloutChange, ApiError> {
    let step = match message.step() {
        Step::Unspecified => return Err(ApiError::invalid("step", "is missing or unknown")),
        Step::Hold => RolloutAction::Hold,
        Step::Canary => RolloutAction::Canary,
        Step::Promote => RolloutAction::Promote,
        Step::Rollback => RolloutAction::Rollback,
        Step::Reset => RolloutAction::Reset,
    };
    let v1::ChangeRolloutRequest { model, version, percent, if_revision, .. } = message;
    Ok(RolloutChange { step, model: Some(model), version: Some(version), percent, if_revision })
}

pub fn rollout_message(RolloutView { model, revision, versions }: RolloutView) -> v1::Rollout {
    let version = |VersionView { name, id, standing, percent, workers, source, digest }| v1::rollout::Version {
        name,
        id,
        standing,
        percent,
        workers: workers as u32,
        source,
        digest,
    };
    v1::Rollout { model, revision, versions: versions.into_iter().map(version).collect() }
}
