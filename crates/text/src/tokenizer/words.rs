//! Encodes word by word from a cache. The library tracks offsets through every stage, which would otherwise be most of
//! what a router spends on a request.

use std::collections::HashMap;

use parking_lot::RwLock;
use serde_json::{Value, json};

use super::steps::steps;
use crate::{Error, Result};

/// With these two bounds the cache stays under about 10 MB. When full it starts again.
const MAX_WORDS: usize = 50_000;
const MAX_WORD_BYTES: usize = 48;

/// The split pattern of Llama 3, GLM and StableLM.
pub(crate) const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// The split pattern of Qwen and Grok 2.
pub(crate) const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// No match of these runs from a visible character into a space.
const WORD_PATTERNS: [&str; 2] = [LLAMA3_WORDS, QWEN_WORDS];

#[derive(Default)]
pub(super) struct WordCache(RwLock<HashMap<Box<str>, Box<[u32]>>>);

impl WordCache {
    /// Returns a cache only for a tokenizer that is known to encode each of `words(text)` without regard to the others.
    pub fn for_encoder(encoder: &tokenizers::Tokenizer) -> Option<Self> {
        let splits_words = |step: &Value| match step["type"].as_str() {
            Some("ByteLevel") => step["use_regex"] == true,
            Some("Split") => {
                step["behavior"] == "Isolated" && WORD_PATTERNS.iter().any(|known| step["pattern"]["Regex"] == *known)
            }
            _ => false,
        };
        let is_local = |step: &Value| match step["type"].as_str() {
            Some("ByteLevel") => step["add_prefix_space"] == false,
            Some("Digits") => true,
            _ => splits_words(step),
        };
        let splitters = steps(json!(encoder.get_pre_tokenizer()));
        let mut added = encoder.get_added_vocabulary().get_added_tokens_decoder().values();
        let safe = splitters.iter().any(splits_words)
            && splitters.iter().all(is_local)
            && steps(json!(encoder.get_normalizer())).iter().all(|step| step["type"] == "NFC")
            && added.all(|token| !token.rstrip && !token.single_word && words(&token.content).count() == 1);
        safe.then(Self::default)
    }

    pub fn encode(
        &self,
        text: &str,
        limit: usize,
        ids: &mut Vec<u32>,
        encode: impl Fn(&str, &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        for word in words(text) {
            let cached = self.0.read().get(word).map(|known| ids.extend_from_slice(known)).is_some();
            if !cached {
                let start = ids.len();
                encode(word, ids)?;
                self.remember(word, &ids[start..]);
            }
            if ids.len() > limit {
                return Err(Error::TooLong { limit });
            }
        }
        Ok(())
    }

    fn remember(&self, word: &str, ids: &[u32]) {
        if word.len() <= MAX_WORD_BYTES {
            let mut cache = self.0.write();
            if cache.len() == MAX_WORDS {
                cache.clear();
            }
            cache.insert(word.into(), ids.into());
        }
    }
}

/// Cuts before each space that follows a visible ASCII character.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let cut = text.as_bytes().windows(2).position(|pair| pair[1] == b' ' && pair[0].is_ascii_graphic());
        let word;
        (word, text) = text.split_at(cut.map_or(text.len(), |at| at + 1));
        (!word.is_empty()).then_some(word)
    })
}
