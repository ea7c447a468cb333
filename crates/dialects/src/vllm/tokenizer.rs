//! `POST /tokenize` and `POST /detokenize`, as both vLLM and SGLang have them.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::Identified;
use super::body::{Received, read_fields};
use super::json::{Document, Prompts};
use super::lazy::Lazy;
use super::openai::conversation::read_conversation;
use crate::front::{ApiError, Front};
use crate::request::{OneOrMany, Preparation, Prompt, TOKEN_BYTES, admit_tokenizing, check_batch, pay_for_tokenizing};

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
    token_strs: Option<OneOrMany<Lazy<'a, String>>>,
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
    body: Received,
) -> Result<Response, ApiError> {
    let (bytes, memory) = (body.size(), body.memory.clone());
    let (prompts, fields) = body.parse(&front, read_prompts).await?;
    let (model, _open) = admit_tokenizing(&front, &identity, fields.model.as_deref(), prompts.as_slice().len())?;
    pay_for_tokenizing(prompts.as_slice(), &memory)?;
    let preparation = Preparation { front: &front, model: &model, tenant: &identity.tenant, memory: &memory, bytes };
    let is_batch = matches!(prompts, OneOrMany::Many(_));
    let mut ids = preparation.tokenize(prompts.into_vec(), fields.add_special_tokens).await?;
    let tokens = if is_batch { OneOrMany::Many(ids) } else { OneOrMany::One(ids.remove(0)) };
    let max_model_len = model.max_length();
    let tokenizer = front.tokenizer_for("prompt", model.text())?.clone();
    front.writers.reply(&memory, move |out| {
        let name = |&id: &u32| tokenizer.token_name(id).unwrap_or_default();
        let names = || tokens.each_ref().map(|ids| Lazy::new(ids.iter().map(name)));
        let token_strs = (fields.return_token_strs == Some(true)).then(names);
        let count = tokens.each_ref().map(Vec::len);
        out.json(&TokenizeReply { count, max_model_len, tokens: tokens.each_ref(), token_strs })
    })
}

pub async fn detokenize(
    State(front): State<Arc<Front>>,
    Extension(identity): Identified,
    body: Received,
) -> Result<Response, ApiError> {
    let (bytes, memory) = (body.size(), body.memory.clone());
    let fields: DetokenizeFields = read_fields(&front, body).await?;
    check_batch(fields.tokens.0.as_slice().len()).map_err(|error| error.at("tokens"))?;
    let (model, _open) =
        admit_tokenizing(&front, &identity, fields.model.as_deref(), fields.tokens.0.as_slice().len())?;
    let payer = memory.clone();
    let preparation = Preparation { front: &front, model: &model, tenant: &identity.tenant, memory: &memory, bytes };
    let reply = preparation.run(TOKEN_BYTES * bytes, move |preparer| {
        let decode = |skip_by_default| {
            let skip = fields.skip_special_tokens.unwrap_or(skip_by_default);
            fields.tokens.0.each_ref().try_map(|prompt| match prompt {
                Prompt::Tokens(ids) => preparer.detokenize("tokens", ids, skip, &payer),
                _ => Err(ApiError::invalid("tokens", "must be token ids")),
            })
        };
        Ok(DetokenizeReply { prompt: decode(false)?, text: decode(true)? })
    });
    let reply = reply.await?;
    front.writers.reply(&memory, move |out| out.json(&reply))
}
