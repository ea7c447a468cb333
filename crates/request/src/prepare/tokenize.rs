//! The first step of preparation: it turns a text or a conversation into token ids, and checks ids that were given.

use baton_text::Error;
use bytes::Bytes;

use super::chat::render;
use super::context::Preparation;
use super::tokenized::TokenizedPrompt;
use crate::error::{ApiError, text_error};
use crate::heavy_work::BRIEF_BYTES;
use crate::model::ResolvedModel;
use crate::request::{Prompt, RequestItem};
use crate::require;
use crate::sampling::check_ids;
use crate::sandbox::{EncodedTask, SandboxTask, TextEncoding};

/// A batch gives up its thread after prompts of about this size, so that other requests get a turn.
const TURN_BYTES: usize = 64 << 10;

/// Refuses a prompt of more than `limit` tokens, or a batch of more than `batch_limit`, without tokenizing all of it.
pub async fn tokenize_all(
    preparation: Preparation<'_>,
    items: Vec<RequestItem>,
    limit: usize,
    batch_limit: usize,
) -> Result<Vec<TokenizedPrompt>, ApiError> {
    let count = items.len();
    let mut waiting = Vec::with_capacity(count);
    for mut item in items {
        let given = std::mem::take(&mut item.prompt);
        let mut prompt = TokenizedPrompt { item, ..TokenizedPrompt::default() };
        match given {
            Prompt::Tokens(ids) => prompt.ids = ids,
            Prompt::Text(text) => prompt.text = Some(text),
            Prompt::Chat(conversation) => Box::pin(render(preparation, *conversation, &mut prompt)).await?,
        }
        waiting.push(prompt);
    }

    let (mut waiting, mut done, mut tokens) = (waiting.into_iter().peekable(), Vec::with_capacity(count), 0);
    while let Some(first) = waiting.next() {
        // One word of a megabyte takes the tokenizer seconds and hundreds of megabytes, and cannot be interrupted.
        let results = if first.text.is_some() && size(&first) > BRIEF_BYTES {
            vec![Box::pin(tokenize_in_sandbox(preparation, first, limit)).await]
        } else {
            let (mut bytes, mut turn) = (size(&first), vec![first]);
            while let Some(next) = waiting.next_if(|next| bytes + size(next) <= TURN_BYTES) {
                bytes += size(&next);
                turn.push(next);
            }
            // A large batch could otherwise alternate long prompts with light turns, which would add up on this thread.
            let bytes = bytes.max(preparation.bytes.min(TURN_BYTES));
            let work = move |model: &ResolvedModel| Ok(turn.into_iter().map(|it| tokenize(it, limit, model)).collect());
            preparation.run(bytes, work).await?
        };
        for result in results {
            let prompt = result.map_err(|error| error.in_batch(done.len(), count))?;
            tokens += prompt.ids.len();
            require!(tokens <= batch_limit, "prompt", "the batch has more than {batch_limit} tokens");
            done.push(prompt);
        }
    }
    Ok(done)
}

fn size(prompt: &TokenizedPrompt) -> usize {
    prompt.text.as_ref().map_or(prompt.ids.len(), String::len)
}

/// Names the request field that an error in this prompt is blamed on.
fn field_of(prompt: &TokenizedPrompt) -> &'static str {
    if prompt.parsing.is_some() { "messages" } else { "prompt" }
}

fn encoding_of(prompt: &TokenizedPrompt, limit: usize) -> TextEncoding {
    let is_chat = prompt.parsing.is_some();
    TextEncoding { is_chat, add_special: prompt.item.settings.add_special_tokens.unwrap_or(!is_chat), limit }
}

fn tokenize(mut prompt: TokenizedPrompt, limit: usize, model: &ResolvedModel) -> Result<TokenizedPrompt, ApiError> {
    let ids = match &prompt.text {
        Some(text) => encoding_of(&prompt, limit).apply(model.tokenizer_for(field_of(&prompt))?, text),
        None if prompt.ids.len() > limit => Err(Error::TooLong { limit }),
        None => {
            check_ids("prompt", prompt.ids.iter(), limit, &model.info)?;
            Ok(std::mem::take(&mut prompt.ids))
        }
    };
    with_ids(prompt, ids, model)
}

async fn tokenize_in_sandbox(
    preparation: Preparation<'_>,
    mut prompt: TokenizedPrompt,
    limit: usize,
) -> Result<TokenizedPrompt, ApiError> {
    let field = field_of(&prompt);
    preparation.model.tokenizer_for(field)?;
    let text = Bytes::from(prompt.text.take().unwrap_or_default());
    let task = SandboxTask::Encode { model: preparation.model.text.id, encoding: encoding_of(&prompt, limit) };
    let ids = preparation.run_sandboxed(field, EncodedTask::new(&task, Some(text.clone()))).await?;
    let finish = move |model: &ResolvedModel| {
        prompt.text = String::from_utf8(text.into()).ok();
        with_ids(prompt, ids, model)
    };
    preparation.run(BRIEF_BYTES, finish).await
}

fn with_ids(
    mut prompt: TokenizedPrompt,
    ids: baton_text::Result<Vec<u32>>,
    model: &ResolvedModel,
) -> Result<TokenizedPrompt, ApiError> {
    let field = field_of(&prompt);
    prompt.ids = ids.map_err(|error| match error {
        Error::TooLong { limit } if limit > model.max_length as usize => {
            ApiError::invalid(field, format_args!("has more than {limit} tokens"))
        }
        error => text_error(field, error),
    })?;
    // Image markers in a conversation's own text were hidden from the tokenizer. A reply that repeats it shows them
    // again.
    if let (Some(_), Some(tokenizer)) = (prompt.parsing, &model.tokenizer) {
        prompt.text = prompt.text.map(|text| tokenizer.show_image_markers(text));
    }
    Ok(prompt)
}
