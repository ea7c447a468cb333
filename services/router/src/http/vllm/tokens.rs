//! `POST /tokenize` and `POST /detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::front::{ApiError, Front};
use crate::http::body::{Received, read_fields};
use crate::http::json::Document;
use crate::http::openai::conversation::read_conversation;
use crate::request::{Prompt, with_preparer};

/// Give `prompt` or `messages`.
#[derive(Deserialize, JsonSchema)]
pub struct TokenizeFields {
    model: Option<String>,
    prompt: Option<String>,
    /// With the other fields that a chat request has for its template.
    #[schemars(with = "Option<Vec<serde_json::Value>>")]
    messages: Option<IgnoredAny>,
    /// By default true for `prompt` and false for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenizeReply {
    count: usize,
    max_model_len: u32,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeFields {
    model: Option<String>,
    tokens: Vec<u32>,
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct DetokenizeReply {
    prompt: String,
}

fn read_prompt(document: Document) -> Result<(Prompt, TokenizeFields), ApiError> {
    let mut fields: TokenizeFields = document.read()?;
    let prompt = match (fields.prompt.take(), fields.messages) {
        (Some(text), None) => Prompt::Text(text),
        (None, Some(_)) => Prompt::Chat(Box::new(read_conversation(document)?)),
        _ => return Err(ApiError::invalid("prompt", "give either `prompt` or `messages`")),
    };
    Ok((prompt, fields))
}

pub async fn tokenize(State(front): State<Arc<Front>>, body: Body) -> Result<Json<TokenizeReply>, ApiError> {
    let mut body = Received::read(&front, body).await?;
    let (prompt, fields) = body.parse(&front, read_prompt).await?;
    let model = front.resolve(fields.model.as_deref())?;
    let reply = with_preparer(&front, &model, true, move |preparer| {
        let tokens = preparer.tokenize(prompt, fields.add_special_tokens)?;
        let tokenizer = preparer.front.tokenizer_for("prompt", preparer.text)?;
        let names = || tokens.iter().map(|&id| tokenizer.token_name(id).unwrap_or_default()).collect();
        let token_strs = (fields.return_token_strs == Some(true)).then(names);
        Ok(TokenizeReply { count: tokens.len(), max_model_len: preparer.context, tokens, token_strs })
    });
    reply.await.map(Json)
}

pub async fn detokenize(State(front): State<Arc<Front>>, body: Body) -> Result<Json<DetokenizeReply>, ApiError> {
    let fields: DetokenizeFields = read_fields(&front, body).await?;
    let model = front.resolve(fields.model.as_deref())?;
    let prompt = with_preparer(&front, &model, true, move |preparer| {
        preparer.detokenize("tokens", &fields.tokens, fields.skip_special_tokens == Some(true))
    });
    Ok(Json(DetokenizeReply { prompt: prompt.await? }))
}
