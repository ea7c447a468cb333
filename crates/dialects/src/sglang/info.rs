//! `GET /model_info` and `GET /server_info`.

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::Uri;
use axum::{Extension, Json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::front::{ApiError, Front};
use crate::http::Identified;

#[derive(Serialize, JsonSchema)]
pub struct ModelInfo {
    model_path: String,
    tokenizer_path: String,
    served_model_name: String,
    is_generation: bool,
    /// Always null: the model's own generation config applies.
    preferred_sampling_params: (),
    weight_version: &'static str,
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
    model: ModelInfo,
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

#[derive(Deserialize)]
struct Choice {
    model: Option<String>,
}

/// With several models, `?model=` picks one.
pub fn named_model(uri: &Uri) -> Result<Option<String>, ApiError> {
    let Query(choice) = Query::<Choice>::try_from_uri(uri).map_err(|error| ApiError::invalid("model", error))?;
    Ok(choice.model)
}

pub async fn model_info(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    uri: Uri,
) -> Result<Json<ModelInfo>, ApiError> {
    let model = front.resolve(&identity, named_model(&uri)?.as_deref())?;
    let info = model.info();
    let replacement = front.templates.replacement_for(&info.served_name);
    let formats = replacement.map_or(model.text().formats, |source| baton_text::Formats::of_source(&source));
    let reasoning = front.args.reasoning_parser_of(&info.served_name).or(formats.reasoning);
    let tools = front.args.tool_call_parser_of(&info.served_name).or(formats.tools);
    Ok(Json(ModelInfo {
        model_path: info.source.clone(),
        tokenizer_path: info.source.clone(),
        served_model_name: model.name().to_owned(),
        is_generation: true,
        preferred_sampling_params: (),
        weight_version: "default",
        model_type: info.model_type.clone(),
        architectures: info.architectures.clone(),
        reasoning_parser: reasoning.map(|format| format.to_string()),
        tool_call_parser: tools.map(|format| format.to_string()),
        context_length: model.max_length(),
        vocab_size: info.vocab_size,
        skip_tokenizer_init: front.tokenizer(model.text()).is_none(),
    }))
}

pub async fn server_info(
    front: State<Arc<Front>>,
    identity: Identified,
    uri: Uri,
) -> Result<Json<ServerInfo>, ApiError> {
    let Json(model) = model_info(front, identity, uri).await?;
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
