//! OpenAI's routes that describe models, `GET /v1/models` and `GET /v1/models/{model}`.

use std::sync::{Arc, LazyLock};

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use baton_request::{ApiError, ResolvedModel};
use schemars::JsonSchema;
use serde::Serialize;

use super::options::unix_time;
use crate::api::Api;
use crate::caller::version_options;
use crate::http::{HttpResult, Identified};

static FIRST_LISTED: LazyLock<u64> = LazyLock::new(unix_time);

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelEntry>,
}

#[derive(Clone, Serialize, JsonSchema)]
#[schemars(rename = "ModelCard")]
pub struct ModelEntry {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// The hub name or folder that it was loaded from.
    root: String,
    /// For an adapter, the model that it adapts.
    parent: Option<String>,
    /// The most tokens that a prompt and one choice may have together. Null while the model has no worker.
    max_model_len: Option<u32>,
}

impl ModelEntry {
    fn of(model: &ResolvedModel) -> Self {
        Self {
            id: model.name.clone(),
            object: "model",
            created: *FIRST_LISTED,
            owned_by: "baton",
            root: model.info.source.clone(),
            parent: model.is_adapter.then(|| model.info.served_name.clone()),
            max_model_len: Some(model.max_length),
        }
    }

    fn absent(name: String) -> Self {
        let (created, root) = (*FIRST_LISTED, name.clone());
        Self { id: name, object: "model", created, owned_by: "baton", root, parent: None, max_model_len: None }
    }
}

pub async fn list(State(api): State<Arc<Api>>, Extension(identity): Identified) -> Json<ModelList> {
    let mut data = Vec::new();
    for model in identity.models.served(&*api.requests.cluster) {
        let entry = ModelEntry::of(&model);
        data.push(entry.clone());
        if !model.is_adapter {
            data.extend(model.base_aliases.into_iter().map(|id| ModelEntry { id, ..entry.clone() }));
        }
    }
    let absent = api.requests.cluster.absent_models().into_iter().filter(|name| identity.models.lists(name));
    data.extend(absent.map(ModelEntry::absent));
    Json(ModelList { object: "list", data })
}

pub async fn retrieve(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    headers: HeaderMap,
    name: Result<Path<String>, PathRejection>,
) -> HttpResult<Json<ModelEntry>> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
    if api.requests.cluster.absent_models().contains(&name) && identity.models.lists(&name) {
        return Ok(Json(ModelEntry::absent(name)));
    }
    let entry = ModelEntry::of(&api.requests.resolve(&identity, Some(&name), &version_options(&headers)?)?);
    Ok(Json(ModelEntry { id: name, ..entry }))
}
