//! `GET /v1/models`.

use std::sync::{Arc, LazyLock};

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::Serialize;

use crate::cluster::ServedModel;
use crate::front::{ApiError, Front};
use crate::http::Identified;
use crate::http::options::unix_time;

static FIRST_LISTED: LazyLock<u64> = LazyLock::new(unix_time);

#[derive(Serialize, JsonSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<ModelCard>,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct ModelCard {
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

impl ModelCard {
    fn of(model: &ServedModel) -> Self {
        Self {
            id: model.name().to_owned(),
            object: "model",
            created: *FIRST_LISTED,
            owned_by: "baton",
            root: model.info().source.clone(),
            parent: model.adapter().map(|_| model.info().served_name.clone()),
            max_model_len: Some(model.max_length()),
        }
    }

    fn absent(name: String) -> Self {
        let (created, root) = (*FIRST_LISTED, name.clone());
        Self { id: name, object: "model", created, owned_by: "baton", root, parent: None, max_model_len: None }
    }
}

pub async fn list(State(front): State<Arc<Front>>, Extension(identity): Identified) -> Json<ModelList> {
    let mut data = Vec::new();
    for model in identity.models.served(&front.cluster) {
        let card = ModelCard::of(&model);
        data.push(card.clone());
        data.extend(model.aliases().into_iter().map(|id| ModelCard { id, ..card.clone() }));
    }
    let absent = front.cluster.declared_but_absent().into_iter().filter(|name| identity.models.lists(name));
    data.extend(absent.map(ModelCard::absent));
    Json(ModelList { object: "list", data })
}

pub async fn retrieve(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelCard>, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection))?;
    if front.cluster.declared_but_absent().contains(&name) && identity.models.lists(&name) {
        return Ok(Json(ModelCard::absent(name)));
    }
    let card = ModelCard::of(&front.resolve(&identity, Some(&name))?);
    Ok(Json(ModelCard { id: name, ..card }))
}
