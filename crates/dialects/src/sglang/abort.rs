//! SGLang's `POST /abort_request`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::Api;
use crate::http::{HttpResult, Identified, RequestBody, read_fields};

#[derive(Deserialize, JsonSchema)]
pub struct AbortRequest {
    rid: Option<String>,
    /// Needs the admin key.
    abort_all: Option<bool>,
}

pub async fn abort_request(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    body: RequestBody,
) -> HttpResult<()> {
    let fields: AbortRequest = read_fields(&api, body).await?;
    api.requests.abort(fields.rid.as_slice(), fields.abort_all == Some(true), &identity).await?;
    Ok(())
}
