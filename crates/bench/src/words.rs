//! Invents the text of a prompt, with no tokenizer.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::PromptBlock;

/// After a space, each of these words is one token in the vocabularies of common models. Reports give the server's own
/// count.
#[rustfmt::skip]
const WORDS: [&str; 96] = [
    "the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by", "on", "not",
    "this", "are", "or", "from", "at", "which", "but", "have", "they", "you", "were", "all", "there", "would", "we", "been",
    "when", "who", "will", "more", "if", "out", "so", "what", "up", "about", "into", "than", "can", "only", "other", "new",
    "some", "time", "two", "may", "then", "first", "any", "now", "such", "like", "over", "even", "most", "made", "after", "many",
    "back", "where", "much", "way", "well", "down", "each", "people", "how", "little", "good", "very", "make", "world", "still", "see",
    "work", "long", "here", "life", "under", "day", "same", "know", "last", "great", "old", "year", "water", "house", "light", "small",
];

pub(crate) fn prompt_text(blocks: &[PromptBlock], salt: u64) -> String {
    let mut text = String::new();
    for block in blocks {
        let mut seed = [0; 32];
        seed[..16].copy_from_slice(&(u128::from(salt) << 64 | u128::from(block.id)).to_le_bytes());
        let mut rng = StdRng::from_seed(seed);
        for _ in 0..block.tokens {
            text.extend([" ", WORDS[rng.random_range(0..WORDS.len())]]);
        }
    }
    text
}
