//! Validation: the steps that turn a request's items into jobs that any worker can run.
//!
//! The steps are awaited one after another. So a request holds one thread or child process at most, and a hang-up ends
//! it between two steps.

mod chat;
mod context;
mod cost;
mod fetch;
mod foreign;
mod grammar;
mod job;
mod media;
mod outputs;
mod pooled;
mod templates;
mod thinking;
mod tokenize;
mod tokenized;
mod tools;
mod video;
mod words;

use baton_protocol::Job;
pub use context::{Preparation, Preparer};
pub use cost::{charge_for_preparing, charge_for_tokenizing};
pub use media::count_with_media;
pub use tokenize::{VideoMarkers, tokenize_all};

use crate::answer::AnswerFormat;
use crate::error::ApiError;
use crate::heavy_work::BRIEF_BYTES;
use crate::request::RequestItem;

pub async fn prepare_jobs(
    preparation: Preparation<'_>,
    items: Vec<RequestItem>,
) -> Result<Vec<(Job, AnswerFormat)>, ApiError> {
    let Preparation { preparer, model, .. } = preparation;
    items.iter().try_for_each(|item| pooled::check_task(item, model))?;
    let items = pooled::embed_pairs_apart(items, &model.info);
    let mut prompts =
        tokenize_all(preparation, items, model.max_length as usize, usize::MAX, VideoMarkers::Replaced).await?;
    if let Some(empty) = prompts.iter().find(|prompt| prompt.ids.is_empty()) {
        return Err(empty.place.blame(ApiError::invalid("prompt", "must have at least one token")));
    }
    if model.info.is_foreign {
        prompts.iter().try_for_each(foreign::check_prompt)?;
    }
    // Nothing is fetched for a model that could not use it.
    let has_media = media::check_all(&prompts, model)?;

    words::prepare_all(preparation, &mut prompts).await?;
    thinking::plan_all(preparation, &mut prompts).await?;
    let mut bytes = preparation.bytes + grammar::compile_all(preparation, &mut prompts).await?;
    if has_media {
        Box::pin(media::load_all(preparation, &mut prompts)).await?;
        // An image can stand for thousands of tokens, however small its file is.
        bytes = bytes.max(BRIEF_BYTES);
    }

    let flags = outputs::OutputFlags {
        max_logprobs: preparer.args.max_logprobs.0,
        logprobs_mode: preparer.args.logprobs_mode,
        routed_experts: preparer.args.enable_return_routed_experts,
    };
    preparation.run(bytes, move |model| job::validate_all(prompts, model, flags)).await
}
