//! The route `POST /v1/messages/count_tokens`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use baton_request::{ApiError, Identity};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conversation::{read_conversation, spell};
use super::error::error_body;
use crate::api::Api;
use crate::caller::version_options;
use crate::http::{HttpResult, Identified, RequestBody};

#[derive(Deserialize, JsonSchema)]
pub struct CountTokensFields {
    /// Optional when one model is served.
    model: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct CountTokensReply {
    input_tokens: usize,
}

pub async fn count_tokens(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    headers: HeaderMap,
    body: HttpResult<RequestBody>,
) -> Response {
    let counted = async { HttpResult::Ok(count(&api, &identity, &headers, body?).await?) };
    counted.await.unwrap_or_else(|error| error.into_response_as(error_body))
}

async fn count(api: &Api, identity: &Identity, headers: &HeaderMap, body: RequestBody) -> Result<Response, ApiError> {
    let (bytes, memory) = (body.size(), body.memory.clone());
    let parsed = body.parse(api, |document| Ok((read_conversation(document)?, document.read::<CountTokensFields>()?)));
    let (conversation, fields) = parsed.await?;
    let options = version_options(headers)?;
    let conversion = api.requests.begin_conversion(identity, fields.model.as_deref(), &options, 1, &memory)?;
    let input_tokens = conversion.count_tokens(conversation, bytes).await.map_err(|error| error.respell(spell))?;
    api.writers.reply(&memory, move |out| out.json(&CountTokensReply { input_tokens }))
}
