//! SGLang's routes that describe the model and the server, `GET /model_info` and `GET /server_info`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, Uri};
use axum::{Extension, Json};
use baton_protocol::ModelTask;
use baton_text::Formats;
use schemars::JsonSchema;
use serde::Serialize;

use crate::api::Api;
use crate::caller::version_options;
use crate::http::{HttpResult, Identified, named_model};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ModelInfo")]
pub struct SglangModelInfo {
    model_path: String,
    tokenizer_path: String,
    served_model_name: String,
    is_generation: bool,
    /// Always null: the model's own generation config applies.
    preferred_sampling_params: (),
    /// The name of the version that the headers ask for, or else of the one that gets most requests.
    weight_version: String,
    model_type: String,
    architectures: Vec<String>,
    reasoning_parser: Option<String>,
    tool_call_parser: Option<String>,
    context_length: u32,
    vocab_size: u32,
    skip_tokenizer_init: bool,
}

/// To an SGLang client or gateway, the whole cluster is one ordinary server.
#[derive(Serialize, JsonSchema)]
pub struct ServerInfo {
    #[serde(flatten)]
    model: SglangModelInfo,
    version: &'static str,
    disaggregation_mode: &'static str,
    dp_size: u32,
    max_req_input_len: u32,
    /// The most tokens that one sequence can have.
    max_total_num_tokens: u32,
    internal_states: [InternalState; 1],
}

#[derive(Serialize, JsonSchema)]
struct InternalState {}

pub async fn model_info(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    headers: HeaderMap,
    uri: Uri,
) -> HttpResult<Json<SglangModelInfo>> {
    let model = api.requests.resolve(&identity, named_model(&uri)?.as_deref(), &version_options(&headers)?)?;
    let info = &model.info;
    let Formats { reasoning, tools } = api.requests.formats(&model);
    Ok(Json(SglangModelInfo {
        model_path: info.source.clone(),
        tokenizer_path: info.source.clone(),
        served_model_name: model.name.clone(),
        is_generation: info.task == ModelTask::Generate,
        preferred_sampling_params: (),
        weight_version: model.version.to_string(),
        model_type: info.model_type.clone(),
        architectures: info.architectures.clone(),
        reasoning_parser: reasoning.map(|format| format.to_string()),
        tool_call_parser: tools.map(|format| format.to_string()),
        context_length: model.max_length,
        vocab_size: info.vocab_size,
        skip_tokenizer_init: model.tokenizer.is_none(),
    }))
}

pub async fn server_info(
    api: State<Arc<Api>>,
    identity: Identified,
    headers: HeaderMap,
    uri: Uri,
) -> HttpResult<Json<ServerInfo>> {
    let Json(model) = model_info(api, identity, headers, uri).await?;
    Ok(Json(ServerInfo {
        version: env!("CARGO_PKG_VERSION"),
        disaggregation_mode: "null",
        dp_size: 1,
        max_req_input_len: model.context_length.saturating_sub(1),
        max_total_num_tokens: model.context_length,
        internal_states: [InternalState {}],
        model,
    }))
}
