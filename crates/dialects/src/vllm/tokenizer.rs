//! The routes `POST /tokenize` and `POST /detokenize`. Their replies have the keys of both vLLM and SGLang.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use baton_request::{ApiError, OneOrMany, Prompt, check_batch};
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::api::Api;
use crate::caller::version_options;
use crate::http::{HttpResult, Identified, RequestBody, read_fields};
use crate::json::{JsonDocument, LazyList, Prompts};
use crate::openai::conversation::read_conversation;
use crate::writer::ReplyWriter;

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
pub struct TokenizeReply<'a> {
    count: OneOrMany<usize>,
    max_model_len: u32,
    tokens: OneOrMany<&'a Vec<u32>>,
    token_strs: Option<OneOrMany<LazyList<'a, String>>>,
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

fn read_prompts(document: JsonDocument) -> Result<(OneOrMany<Prompt>, TokenizeFields), ApiError> {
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
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    headers: HeaderMap,
    body: RequestBody,
) -> HttpResult<Response> {
    let (bytes, memory) = (body.size(), body.memory.clone());
    let (prompts, fields) = body.parse(&api, read_prompts).await?;
    let (count, is_batch) = (prompts.as_slice().len(), matches!(prompts, OneOrMany::Many(_)));
    let options = version_options(&headers)?;
    let conversion = api.requests.begin_conversion(&identity, fields.model.as_deref(), &options, count, &memory)?;
    let mut ids = conversion.tokenize(prompts.into_vec(), fields.add_special_tokens, bytes).await?;
    let tokens = if is_batch { OneOrMany::Many(ids) } else { OneOrMany::One(ids.remove(0)) };
    let (max_model_len, tokenizer) = (conversion.model.max_length, conversion.model.tokenizer_for("prompt")?.clone());
    let write = move |out: &mut ReplyWriter| {
        let name = |&id: &u32| tokenizer.token_name(id).unwrap_or_default();
        let names = || tokens.each_ref().map(|ids| LazyList::new(ids.iter().map(name)));
        let token_strs = (fields.return_token_strs == Some(true)).then(names);
        let count = tokens.each_ref().map(Vec::len);
        out.json(&TokenizeReply { count, max_model_len, tokens: tokens.each_ref(), token_strs })
    };
    Ok(api.writers.reply(&memory, write)?)
}

pub async fn detokenize(
    State(api): State<Arc<Api>>,
    Extension(identity): Identified,
    headers: HeaderMap,
    body: RequestBody,
) -> HttpResult<Response> {
    let (bytes, memory) = (body.size(), body.memory.clone());
    let fields: DetokenizeFields = read_fields(&api, body).await?;
    let count = fields.tokens.0.as_slice().len();
    check_batch(count).map_err(|error| error.at("tokens"))?;
    let options = version_options(&headers)?;
    let conversion = api.requests.begin_conversion(&identity, fields.model.as_deref(), &options, count, &memory)?;
    // A body cannot hold more ids than it has bytes.
    let reply = conversion.detokenize(bytes, move |detokenizer| {
        let decode = |skip_by_default| {
            let skip = fields.skip_special_tokens.unwrap_or(skip_by_default);
            fields.tokens.0.each_ref().try_map(|prompt| match prompt {
                Prompt::Tokens(ids) => detokenizer.decode("tokens", ids, skip),
                _ => Err(ApiError::invalid("tokens", "must be token ids")),
            })
        };
        Ok(DetokenizeReply { prompt: decode(false)?, text: decode(true)? })
    });
    let reply = reply.await?;
    Ok(api.writers.reply(&memory, move |out| out.json(&reply))?)
}
