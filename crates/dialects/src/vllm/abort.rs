//! vLLM's `POST /abort_requests`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::Api;
use crate::http::{HttpResult, Identified, RequestBody, read_fields};

#[derive(Deserialize, JsonSchema)]
pub struct AbortRequests {
    request_ids: Vec<String>,
}

pub async fn abort_requests(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    body: RequestBody,
) -> HttpResult<()> {
    let fields: AbortRequests = read_fields(&api, body).await?;
    api.requests.abort(&fields.request_ids, false, &identity).await?;
    Ok(())
}
