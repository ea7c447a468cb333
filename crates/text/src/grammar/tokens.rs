//! Presents our tokenizer to llguidance.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use super::refusal::invalid;
use crate::{Result, Tokenizer};

/// When this is put before a text, it takes the space that SentencePiece adds to the first word.
const LEAD: &str = "\u{2}";
/// The parser holds a few items for each key that may come next. These limits allow for the most keys that a schema may
/// have, since reaching them would end an answer that has begun.
const MAX_ITEMS_IN_ROW: usize = 40_000;
const MAX_ITEMS_IN_STEP: usize = 500_000;
/// The library has all the forced text tokenized again for every token, and only the first tokens are used. So no more
/// than this is read, or a few of the longest token if that is more.
const FORCED_WINDOW_BYTES: usize = 1024;

pub(super) fn factory(tokenizer: Tokenizer, vocab_size: usize, eos_ids: &[u32]) -> Result<ParserFactory> {
    let spell = |id: u32| match tokenizer.token_bytes(id) {
        // The marker keeps a token from matching text: only a grammar that names it may produce it.
        [] => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat(),
        bytes if tokenizer.is_special(id) || eos_ids.contains(&id) => {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
        }
        bytes => bytes.to_vec(),
    };
    let info = TokRxInfo::new(vocab_size as u32, eos_ids.first().copied().unwrap_or(INVALID_TOKEN));
    let mut trie = TokTrie::from(&info, &(0..vocab_size as u32).map(spell).collect::<Vec<_>>());
    if eos_ids.len() > 1 {
        trie = trie.with_eos_tokens(eos_ids);
    }
    let tokens: TokEnv = Arc::new(GrammarTokenizer { tokenizer, trie });
    let mut factory = ParserFactory::new_simple(&tokens).map_err(invalid)?;
    let limits = factory.quiet().limits_mut();
    // Verbose errors quote what was generated, which must stay out of logs.
    limits.verbose_errors = false;
    limits.max_items_in_row = MAX_ITEMS_IN_ROW;
    limits.step_max_items = MAX_ITEMS_IN_STEP;
    Ok(factory)
}

struct GrammarTokenizer {
    tokenizer: Tokenizer,
    trie: TokTrie,
}

impl GrammarTokenizer {
    /// The tokenizer's own ids for `text`, if they spell exactly that.
    fn exact(&self, lead: &str, text: &str) -> Option<Vec<u32>> {
        let encode = |text: &str| self.tokenizer.encode(text, false, usize::MAX).ok();
        let ids = encode(&[lead, text].concat())?.strip_prefix(encode(lead)?.as_slice())?.to_vec();
        let known = ids.iter().all(|&id| (id as usize) < self.trie.vocab_size());
        (known && ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes())).then_some(ids)
    }
}

impl TokenizerEnv for GrammarTokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let window = FORCED_WINDOW_BYTES.max(4 * self.trie.max_token_len());
        self.trie.tokenize_with_greedy_fallback(&bytes[..bytes.len().min(window)], |text| {
            let exact = self.exact("", text).or_else(|| self.exact(LEAD, text));
            exact.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
