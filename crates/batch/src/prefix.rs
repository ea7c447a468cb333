//! A short key under which requests with a shared prefix sort together, so that the prefix is still cached when the
//! next one needs it.

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::request::LineRequest;

/// Requests share cached pages only if these are equal.
const CACHE_FIELDS: [&str; 4] = ["model", "lora_path", "cache_salt", "extra_key"];
/// The fields that make up a prompt on some route. Those that a file usually repeats are first.
const PROMPT_FIELDS: [&str; 12] = [
    "instructions",
    "system",
    "tools",
    "query",
    "text_1",
    "messages",
    "input",
    "prompt",
    "text",
    "token_ids",
    "input_ids",
    "documents",
];
/// This is about the text of one KV page, and sharing less than a page saves nothing.
const BLOCK_BYTES: usize = 64;
const MAX_BLOCKS: usize = 8192;

/// Gives two bytes for each whole block of the prompt's JSON. A collision only mixes two groups until their next block.
/// The key is never empty.
pub fn prefix_key(request: &LineRequest) -> Vec<u8> {
    let field = |name: &str| request.body.get(name).map_or(&[][..], |value| value.get().as_bytes());
    let mut cache = Xxh3::new();
    CACHE_FIELDS.into_iter().for_each(|name| cache.update(field(name)));
    let mut prompt = Vec::new();
    for text in PROMPT_FIELDS.map(field) {
        prompt.extend_from_slice(&text[..text.len().min(MAX_BLOCKS * BLOCK_BYTES - prompt.len())]);
    }
    let hashes = [cache.digest()].into_iter().chain(prompt.chunks_exact(BLOCK_BYTES).map(xxh3_64));
    hashes.flat_map(|hash| (hash as u16).to_be_bytes()).collect()
}
