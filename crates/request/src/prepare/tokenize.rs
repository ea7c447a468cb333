//! The first step of preparation: it turns a text or a conversation into token ids, and checks ids that were given.

use baton_protocol::MediaKind;
use baton_text::{EncodedInput, Error};
use bytes::Bytes;

use super::chat::render;
use super::context::Preparation;
use super::tokenized::{BatchPlace, TokenizedPrompt};
use super::video;
use crate::error::{ApiError, text_error};
use crate::heavy_work::BRIEF_BYTES;
use crate::model::ResolvedModel;
use crate::request::{PooledOutput, Prompt, RequestItem};
use crate::require;
use crate::sampling::check_ids;
use crate::sandbox::{EncodedTask, SandboxTask, TextEncoding};

/// A batch gives up its thread after prompts of about this size, so that other requests get a turn.
const TURN_BYTES: usize = 64 << 10;

/// What becomes of the marker that stands for a video in a prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VideoMarkers {
    /// The video is decoded, and what the model is told of it takes the marker's place.
    Replaced,
    /// The ids can be sent back with the video, which needs one marker for it.
    Kept,
}

/// Refuses a prompt of more than `limit` tokens, or a batch of more than `batch_limit`, without tokenizing all of it.
pub async fn tokenize_all(
    preparation: Preparation<'_>,
    items: Vec<RequestItem>,
    limit: usize,
    batch_limit: usize,
    markers: VideoMarkers,
) -> Result<Vec<TokenizedPrompt>, ApiError> {
    let is_query = |item: &RequestItem| item.outputs.pooled == Some(PooledOutput::Query);
    let (mut index, count) = (0, items.iter().filter(|item| !is_query(item)).count());
    let mut waiting = Vec::with_capacity(items.len());
    for mut item in items {
        let given = std::mem::take(&mut item.prompt);
        let place = BatchPlace { index, count, is_query: is_query(&item) };
        index += usize::from(!place.is_query);
        let mut prompt = TokenizedPrompt { item, place, ..TokenizedPrompt::default() };
        match given {
            Prompt::Tokens(ids) => prompt.ids = ids,
            Prompt::Text(text) => prompt.text = Some(text),
            Prompt::Pair(query, document) => {
                (prompt.text, prompt.document_start) = (Some([&*query, &*document].concat()), Some(query.len()));
                // Copying a large batch's queries would otherwise hold this thread for long.
                tokio::task::coop::consume_budget().await;
            }
            Prompt::Chat(conversation) => Box::pin(render(preparation, *conversation, &mut prompt)).await?,
        }
        waiting.push(prompt);
    }

    // A model without a token for a video has no marker that could be kept.
    if waiting.iter().any(|prompt| !prompt.item.videos.is_empty())
        && (markers == VideoMarkers::Replaced || preparation.model.media_token(MediaKind::Video).is_none())
    {
        Box::pin(video::load_all(preparation, &mut waiting, limit)).await?;
    }

    let places: Vec<_> = waiting.iter().map(|prompt| prompt.place).collect();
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
            let prompt = result.map_err(|error| places[done.len()].blame(error))?;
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
    let add_special = prompt.item.settings.add_special_tokens.unwrap_or(!is_chat);
    TextEncoding {
        is_chat,
        add_special,
        limit,
        document_start: prompt.document_start,
        truncation: prompt.item.truncation,
    }
}

fn tokenize(mut prompt: TokenizedPrompt, limit: usize, model: &ResolvedModel) -> Result<TokenizedPrompt, ApiError> {
    let ids = match &prompt.text {
        Some(text) => encoding_of(&prompt, limit).apply(model.tokenizer_for(field_of(&prompt))?, text),
        None => {
            let cut = prompt.item.truncation;
            let ids =
                cut.shorten(std::mem::take(&mut prompt.ids), cut.tokens.map_or(usize::MAX, |most| most.min(limit)));
            if ids.len() > limit {
                Err(Error::TooLong { limit })
            } else {
                // Yi-VL's placeholder lies beyond its vocabulary, and is gone once the prompt is expanded.
                let placeholder =
                    if prompt.item.images.is_empty() { None } else { model.media_token(MediaKind::Image) };
                let others: Vec<_> = ids.iter().filter(|&&id| Some(id) != placeholder).collect();
                check_ids("prompt", others.into_iter(), limit, &model.info)?;
                Ok(EncodedInput { ids, second_segment: None })
            }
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
    ids: baton_text::Result<EncodedInput>,
    model: &ResolvedModel,
) -> Result<TokenizedPrompt, ApiError> {
    let field = field_of(&prompt);
    EncodedInput { ids: prompt.ids, second_segment: prompt.second_segment } = ids.map_err(|error| match error {
        Error::TooLong { limit } if limit > model.max_length as usize => {
            ApiError::invalid(field, format_args!("has more than {limit} tokens"))
        }
        error => text_error(field, error),
    })?;
    // A reply repeats only the document of a pair.
    if let Some(start) = prompt.document_start.take() {
        prompt.text = prompt.text.map(|pair| pair[start..].to_owned());
    }
    // Markers of media in a conversation's own text were hidden from the tokenizer. A reply that repeats it shows them
    // again.
    if let (Some(_), Some(tokenizer)) = (prompt.parsing, &model.tokenizer) {
        prompt.text = prompt.text.map(|text| tokenizer.show_media_markers(text));
    }
    Ok(prompt)
}
