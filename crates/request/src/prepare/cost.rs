//! The memory that a request takes between its body and its jobs.

use std::collections::BTreeMap;

use baton_text::{MAX_GRAMMAR_BYTES, Tokenizer};

use super::{Image, Item, Prompt, limits};
use crate::memory::{Charge, Shortage};

/// An array or an object starts with room for a few values, and an object with a hash table.
const CONTAINER_BYTES: usize = 400;
/// A further value, with its key, in a list that has grown by doubling.
const VALUE_BYTES: usize = 160;
/// An item and its job, without their lists.
const ITEM_BYTES: usize = 2 << 10;

/// How a JSON text is built, as far as that decides what parsing it costs.
#[derive(Default)]
pub struct JsonShape {
    pub depth: usize,
    containers: usize,
    commas: usize,
}

impl JsonShape {
    pub fn of(text: &[u8]) -> Self {
        let (mut shape, mut depth) = (Self::default(), 0_usize);
        let mut bytes = text.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => {
                    while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                        bytes.next();
                    }
                }
                b'[' | b'{' => {
                    depth += 1;
                    shape.containers += 1;
                    shape.depth = shape.depth.max(depth);
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.commas += 1,
                _ => {}
            }
        }
        shape
    }

    pub fn values(&self) -> usize {
        self.containers + self.commas
    }

    /// What its values may take once parsed, besides the text of their strings.
    pub fn parsed_bytes(&self) -> usize {
        self.containers * CONTAINER_BYTES + self.commas * VALUE_BYTES
    }
}

/// Pays for what preparing `items` adds to a body that has been paid for.
pub fn pay_for_preparing(items: &[Item], memory: &Charge) -> Result<(), Shortage> {
    pay_for_tokenizing(items.iter().map(|item| &item.prompt), memory)?;
    let constrained = items.iter().filter(|item| item.settings.grammar.is_some()).count();
    let grammars = limits::COPIED_BYTES.min(constrained * MAX_GRAMMAR_BYTES);
    memory.add(grammars + items.iter().map(item_bytes).sum::<usize>())
}

/// The prompts of a batch may share one value in the body, of which each gets its own copies.
fn item_bytes(Item { id, images, settings, report, cache_salt, .. }: &Item) -> usize {
    let sampling = &settings.sampling;
    // Lists that are past their limits are refused before they are copied.
    let biases = sampling.logit_bias.as_ref().map_or(0, BTreeMap::len).min(limits::BIASED_IDS);
    let stop_ids = sampling.stop_token_ids.as_ref().map_or(0, Vec::len).min(limits::STOP_IDS);
    let scored = report.logprobs.iter().chain(&report.prompt_logprobs);
    let scored_ids: usize = scored.map(|wanted| wanted.ids.len().min(limits::SCORED_IDS)).sum();
    let images = images.iter().map(|image| if let Image::Url(url) = image { url.len() } else { 0 });
    let ids = stop_ids + 2 * scored_ids;
    ITEM_BYTES + 2 * id.len() + cache_salt.len() + images.sum::<usize>() + biases * size_of::<(u32, f32)>() + 4 * ids
}

pub fn pay_for_tokenizing<'a>(prompts: impl IntoIterator<Item = &'a Prompt>, memory: &Charge) -> Result<(), Shortage> {
    let bytes = |prompt: &Prompt| match prompt {
        Prompt::Tokens(_) => 0,
        // A token has at least one byte.
        Prompt::Text(text) => size_of::<u32>() * text.len(),
        // A conversation is most of its body. It is copied for its template, and written out by it.
        Prompt::Chat(_) => memory.held(),
    };
    memory.add(prompts.into_iter().map(bytes).sum())
}

/// What decoding `ids` takes: their bytes in a growing list, and again as valid UTF-8.
pub fn decoded_bytes(tokenizer: &Tokenizer, ids: &[u32]) -> usize {
    ids.iter().map(|&id| 3 * (tokenizer.token_bytes(id).len() + 1)).sum()
}
