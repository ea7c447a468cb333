//! Estimates the memory that a request takes between its body and its jobs.

use std::collections::BTreeMap;

use baton_text::MAX_GRAMMAR_BYTES;

use crate::limits;
use crate::media_source::MediaSource;
use crate::memory::{Charge, Shortage};
use crate::request::{Prompt, RequestItem};

/// An item and its job take about this much, without their lists.
const ITEM_BYTES: usize = 2 << 10;

/// Charges the memory that preparing `items` takes. Their body has been charged already.
pub fn charge_for_preparing(items: &[RequestItem], memory: &Charge) -> Result<(), Shortage> {
    charge_for_tokenizing(items.iter().map(|item| &item.prompt), memory)?;
    let constrained = items.iter().filter(|item| item.settings.grammar.is_some()).count();
    let grammars = limits::COPIED_BYTES.min(constrained * MAX_GRAMMAR_BYTES);
    memory.add(grammars + items.iter().map(item_bytes).sum::<usize>())
}

/// The prompts of a batch may share one value in the body, but each of them gets its own copy of it.
fn item_bytes(RequestItem { id, images, videos, audio, settings, outputs, cache_salt, .. }: &RequestItem) -> usize {
    let sampling = &settings.sampling;
    // Lists that are past their limits are refused before they are copied.
    let biases = sampling.logit_bias.as_ref().map_or(0, BTreeMap::len).min(limits::BIASED_IDS);
    let stop_ids = sampling.stop_token_ids.as_ref().map_or(0, Vec::len).min(limits::STOP_IDS);
    let scored = outputs.logprobs.iter().chain(&outputs.prompt_logprobs);
    let scored_ids: usize = scored.map(|wanted| wanted.ids.len().min(limits::SCORED_IDS)).sum();
    let sources = images.iter().chain(audio).chain(videos.iter().flat_map(|video| &video.files));
    let media = sources.map(|source| if let MediaSource::Url(url) = source { url.len() } else { 0 });
    let ids = stop_ids + 2 * scored_ids;
    ITEM_BYTES + 2 * id.len() + cache_salt.len() + media.sum::<usize>() + biases * size_of::<(u32, f32)>() + 4 * ids
}

pub fn charge_for_tokenizing<'a>(
    prompts: impl IntoIterator<Item = &'a Prompt>,
    memory: &Charge,
) -> Result<(), Shortage> {
    let bytes = |prompt: &Prompt| match prompt {
        Prompt::Tokens(_) => 0,
        // A token has at least one byte.
        Prompt::Text(text) => size_of::<u32>() * text.len(),
        // Each pair gets a copy of its query, and may become two items.
        Prompt::Pair(query, document) => ITEM_BYTES + (1 + size_of::<u32>()) * (query.len() + document.len()),
        // A conversation is most of its body, and is copied for the template and again by it. So the charge so far is
        // doubled.
        Prompt::Chat(_) => memory.held(),
    };
    memory.add(prompts.into_iter().map(bytes).sum())
}
