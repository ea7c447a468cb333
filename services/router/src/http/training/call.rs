//! What all of a trainer's routes read: a query, a body that may be empty, and the model that either names.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{FromRequest, Query, Request};
use axum::http::Method;
use baton_dialects::{HttpError, HttpResult, RequestBody, read_fields};
use baton_protocol::MemoryParts;
use baton_request::{ApiError, ErrorKind};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::cluster::TrainedModel;
use crate::state::RouterState;

pub const ONLY_FROM_DISK: &str = "weights cannot be sent over NCCL, by IPC or as tensors; save a checkpoint under the \
                                  workers' --weights-dir, and POST its path to /update_weights_from_disk";

pub struct TrainerCall {
    pub state: Arc<RouterState>,
    query: Vec<(String, String)>,
    body: Option<RequestBody>,
}

impl FromRequest<Arc<RouterState>> for TrainerCall {
    type Rejection = HttpError;

    async fn from_request(request: Request, state: &Arc<RouterState>) -> HttpResult<Self> {
        let Query(query) = Query::try_from_uri(request.uri()).map_err(|why| HttpError::new(ErrorKind::Invalid, why))?;
        let body = match *request.method() {
            Method::GET => None,
            _ => Some(RequestBody::from_request(request, state).await?),
        };
        Ok(Self { state: state.clone(), query, body: body.filter(|body| body.size() > 0) })
    }
}

impl TrainerCall {
    /// An empty body counts as one without fields.
    pub async fn fields<T: DeserializeOwned + Send + 'static>(&mut self) -> Result<T, ApiError> {
        match self.body.take() {
            Some(body) => read_fields(&self.state.api, body).await,
            None => serde_json::from_value(serde_json::json!({})).map_err(|why| ApiError::new(ErrorKind::Invalid, why)),
        }
    }

    /// For a route whose options belong in the query. One that only the body has counts too, since ignoring it could abort
    /// requests that the caller meant to keep.
    pub async fn with_fields_as_parameters(mut self) -> Result<Self, ApiError> {
        for (name, value) in self.fields::<BTreeMap<String, Value>>().await? {
            let values = match value {
                _ if name != "model" && self.parameter(&name).is_some() => continue,
                Value::Null => continue,
                Value::Array(values) => values,
                value => vec![value],
            };
            let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
            self.query.extend(values.iter().map(|value| (name.clone(), text(value))));
        }
        Ok(self)
    }

    pub fn parameters<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn parameter<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.parameters(name).last()
    }

    /// Python's clients write `True` as often as `true`.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool, ApiError> {
        match self.parameter(name).map(str::to_lowercase).as_deref() {
            None => Ok(default),
            Some("true" | "1" | "yes" | "on") => Ok(true),
            Some("false" | "0" | "no" | "off") => Ok(false),
            Some(_) => Err(ApiError::invalid(name, "must be true or false")),
        }
    }

    /// `field` is the body's `model`.
    pub fn model(&self, field: Option<&str>) -> Result<TrainedModel, ApiError> {
        let name = field.or(self.parameter("model"));
        if self.parameters("model").any(|other| Some(other) != name) {
            return Err(ApiError::invalid("model", "the call names several models"));
        }
        self.state.cluster.training(name).map_err(ApiError::of_model)
    }
}

/// No tag at all means every part.
pub fn memory_parts<'a>(tags: impl Iterator<Item = &'a str>) -> Result<MemoryParts, ApiError> {
    let mut parts = None;
    for tag in tags {
        let parts = parts.get_or_insert(MemoryParts::NONE);
        match tag {
            "weights" => parts.weights = true,
            "kv_cache" => parts.kv = true,
            // These name nothing that holds much memory here.
            "cuda_graph" | "scheduling" => {}
            _ => return Err(ApiError::invalid("tags", "a tag is `weights` or `kv_cache`")),
        }
    }
    Ok(parts.unwrap_or(MemoryParts::ALL))
}
