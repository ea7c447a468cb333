//! `POST /tokenize` and `POST /detokenize`, as both vLLM and SGLang have them.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::body::{Received, read_fields};
use super::dialect::write_json;
use super::json::{Document, Prompts};
use super::openai::conversation::read_conversation;
use super::{Identified, JSON};
use crate::front::{ApiError, Front, require};
use crate::request::{OneOrMany, Prompt, admit_tokenizing, check_batch, limits, with_preparer};

/// Give `prompt` or `messages`.
#[derive(Deserialize, JsonSchema)]
pub struct TokenizeFields {
    model: Option<String>,
    /// A list of texts gets a list for each key of the reply.
    prompt: Option<OneOrMany<String>>,
    /// With the other fields that a chat request has for its template.
    #[schemars(with = "Option<Vec<serde_json::Value>>")]
    messages: Option<IgnoredAny>,
    /// By default true for `prompt` and false for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenizeReply {
    count: OneOrMany<usize>,
    max_model_len: u32,
    tokens: OneOrMany<Vec<u32>>,
    token_strs: Option<OneOrMany<Vec<String>>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeFields {
    model: Option<String>,
    /// Token ids, or a list of such lists.
    #[schemars(with = "OneOrMany<Vec<u32>>")]
    tokens: Prompts,
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct DetokenizeReply {
    /// vLLM's key. It has the special tokens unless `skip_special_tokens` is true.
    prompt: OneOrMany<String>,
    /// SGLang's key. It has them only if `skip_special_tokens` is false.
    text: OneOrMany<String>,
}

fn read_prompts(document: Document) -> Result<(OneOrMany<Prompt>, TokenizeFields), ApiError> {
    let mut fields: TokenizeFields = document.read()?;
    let prompts = match (fields.prompt.take(), fields.messages) {
        (Some(texts), None) => texts.map(Prompt::Text),
        (None, Some(_)) => OneOrMany::One(Prompt::Chat(Box::new(read_conversation(document)?))),
        _ => return Err(ApiError::invalid("prompt", "give either `prompt` or `messages`")),
    };
    check_batch(prompts.as_slice().len())?;
    Ok((prompts, fields))
}

pub async fn tokenize(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    body: Body,
) -> Result<Response, ApiError> {
    let mut body = Received::read(&front, body).await?;
    let (prompts, fields) = body.parse(&front, read_prompts).await?;
    let (model, _open) = admit_tokenizing(&front, &identity, fields.model.as_deref(), prompts.as_slice().len())?;
    let reply = with_preparer(&front, &model, true, move |preparer| {
        let (mut total, limit) = (0, limits::TOKENIZED_IN_BATCH.max(preparer.context as usize));
        let tokens = prompts.try_map(|prompt| {
            let ids = preparer.tokenize(prompt, fields.add_special_tokens)?;
            total += ids.len();
            require!(total <= limit, "prompt", "the batch has more than {limit} tokens");
            Ok(ids)
        })?;
        let tokenizer = preparer.front.tokenizer_for("prompt", preparer.text)?;
        let names = |ids: &Vec<u32>| ids.iter().map(|&id| tokenizer.token_name(id).unwrap_or_default()).collect();
        let token_strs = (fields.return_token_strs == Some(true)).then(|| tokens.each_ref().map(names));
        let count = tokens.each_ref().map(Vec::len);
        Ok(json_reply(&TokenizeReply { count, max_model_len: preparer.context, tokens, token_strs }))
    });
    reply.await
}

pub async fn detokenize(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    body: Body,
) -> Result<Response, ApiError> {
    let fields: DetokenizeFields = read_fields(&front, body).await?;
    check_batch(fields.tokens.0.as_slice().len()).map_err(|error| error.at("tokens"))?;
    let (model, _open) =
        admit_tokenizing(&front, &identity, fields.model.as_deref(), fields.tokens.0.as_slice().len())?;
    let reply = with_preparer(&front, &model, true, move |preparer| {
        let decode = |skip_by_default| {
            let skip = fields.skip_special_tokens.unwrap_or(skip_by_default);
            fields.tokens.0.each_ref().try_map(|prompt| match prompt {
                Prompt::Tokens(ids) => preparer.detokenize("tokens", ids, skip),
                _ => Err(ApiError::invalid("tokens", "must be token ids")),
            })
        };
        Ok(json_reply(&DetokenizeReply { prompt: decode(false)?, text: decode(true)? }))
    });
    reply.await
}

fn json_reply(reply: &impl Serialize) -> Response {
    let mut out = Vec::new();
    write_json(&mut out, reply);
    ([(CONTENT_TYPE, JSON)], out).into_response()
}
