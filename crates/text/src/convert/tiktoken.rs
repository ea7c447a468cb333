//! Rewrites the tokenizers that are lists of ranks for tiktoken as a `tokenizer.json`.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use super::tokens::AddedTokens;
use crate::files::TOKENIZER_CONFIG;
use crate::tokenizer::{LLAMA3_WORDS, QWEN_WORDS};
use crate::{Error, Result};

/// This many ids after Kimi's ranks are special tokens, whether or not the configuration names them.
const KIMI_RESERVED_TOKENS: usize = 256;
const MAX_RESERVED_TOKENS: usize = 1 << 16;
const QWEN_EXTRA_TOKENS: usize = 205;
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";

/// Each token's bytes, by its rank, which is also its id.
type RankedTokens = BTreeMap<usize, Vec<u8>>;

pub fn kimi(file: &str, text: &str, config: &Value) -> Result<Value> {
    let tokens = read_ranks(file, text)?;
    let mut added = following(file, config, tokens.len())?;
    let end = added.0.keys().map(|id| id + 1).fold(tokens.len() + KIMI_RESERVED_TOKENS, usize::max);
    for id in tokens.len()..end {
        added.0.entry(id).or_insert_with(|| (format!("<|reserved_token_{id}|>"), true));
    }
    tokenizer(file, &tokens, &added, &kimi_pattern())
}

fn kimi_pattern() -> String {
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|case| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]"));
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}{CONTRACTION}");
    let words = [word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*"))].join("|");
    format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

pub fn qwen(file: &str, text: &str) -> Result<Value> {
    let tokens = read_ranks(file, text)?;
    let extras = (0..QWEN_EXTRA_TOKENS).map(|number| format!("<|extra_{number}|>"));
    let names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from).into_iter().chain(extras);
    let mut tokenizer = tokenizer(file, &tokens, &AddedTokens::numbered(tokens.len(), names), QWEN_WORDS)?;
    tokenizer["normalizer"] = json!({"type": "NFC"});
    Ok(tokenizer)
}

pub fn glm4(file: &str, text: &str, config: &Value) -> Result<Value> {
    let tokens = read_ranks(file, text)?;
    let added = following(file, config, tokens.len())?;
    let mut tokenizer = tokenizer(file, &tokens, &added, LLAMA3_WORDS)?;
    tokenizer["post_processor"] = added.framing([&["[gMASK]", "<sop>"], &[]])?;
    Ok(tokenizer)
}

#[derive(Deserialize)]
struct GrokTokenizer {
    regular_tokens: Vec<GrokToken>,
    special_tokens: Vec<GrokToken>,
    word_split: String,
    pat_str: Option<String>,
}

#[derive(Deserialize)]
struct GrokToken {
    bytes: Vec<u8>,
    token: usize,
}

pub fn grok(file: &str, text: &str) -> Result<Value> {
    let GrokTokenizer { regular_tokens, special_tokens, word_split, pat_str } =
        serde_json::from_str(text).map_err(|error| Error::file(file, error))?;
    if word_split != "V1" {
        return Err(Error::file(file, format!("word_split = {word_split:?} is not supported")));
    }
    let tokens = regular_tokens.into_iter().map(|it| (it.token, it.bytes)).collect();
    let added = special_tokens.iter().map(|it| (it.token, (String::from_utf8_lossy(&it.bytes).into_owned(), true)));
    tokenizer(file, &tokens, &AddedTokens(added.collect()), pat_str.as_deref().unwrap_or(QWEN_WORDS))
}

/// A change to these bytes changes the tokenizer's fingerprint, and so parts new workers from old ones.
fn tokenizer(file: &str, tokens: &RankedTokens, added: &AddedTokens, pattern: &str) -> Result<Value> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(|(rank, token)| (token.as_slice(), *rank)).collect();
    // The other bytes never occur in UTF-8.
    if !(0..0xc0).chain(0xc2..0xf5).all(|byte: u8| ranks.contains_key([byte].as_slice())) {
        return Err(Error::file(file, "some bytes have no token"));
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let mut tokenizer = json!({
        "version": "1.0",
        "added_tokens": added.as_json(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "ignore_merges": true},
    });
    tokenizer["model"]["vocab"] = added.vocabulary(file, tokens.iter().map(|(id, token)| (*id, spell(token))))?;
    tokenizer["model"]["merges"] = merges(tokens, &ranks).into();
    Ok(tokenizer)
}

/// Each line has a token in Base64, and then its rank.
fn read_ranks(file: &str, text: &str) -> Result<RankedTokens> {
    let token = |(rank, line): (usize, &str)| {
        let token = line.split_once(' ').filter(|(_, given)| given.trim().parse() == Ok(rank));
        let token = token.and_then(|(token, _)| Some((rank, BASE64_STANDARD.decode(token).ok()?)));
        token
            .ok_or_else(|| Error::file(file, format!("line {} is not a token in Base64 and the rank {rank}", rank + 1)))
    };
    text.lines().filter(|line| !line.is_empty()).enumerate().map(token).collect()
}

/// Returns the configuration's tokens, which must follow the `count` that the file has.
fn following(file: &str, config: &Value, count: usize) -> Result<AddedTokens> {
    let added = AddedTokens::configured(config);
    if let Some(id) = added.0.keys().find(|id| !(count..count + MAX_RESERVED_TOKENS).contains(*id)) {
        return Err(Error::file(TOKENIZER_CONFIG, format!("token {id} does not follow the {count} of {file}")));
    }
    Ok(added)
}

/// tiktoken joins any two neighbours that make a token, the lowest rank first.
fn merges(tokens: &RankedTokens, ranks: &HashMap<&[u8], usize>) -> Vec<Value> {
    let mut merges = Vec::new();
    for token in tokens.values() {
        let halves = (1..token.len()).map(|at| token.split_at(at));
        let mut pairs: Vec<_> =
            halves.filter_map(|(left, right)| Some((*ranks.get(left)?, *ranks.get(right)?))).collect();
        pairs.sort_unstable();
        merges.extend(pairs.into_iter().map(|(left, right)| json!([spell(&tokens[&left]), spell(&tokens[&right])])));
    }
    merges
}

/// GPT-2's alphabet: printable Latin-1 bytes stand for themselves, and the other 68 follow U+0100 in order.
fn spell(token: &[u8]) -> String {
    let letter = |byte: &u8| match u32::from(*byte) {
        code @ 0..=0x20 => char::from_u32(0x100 + code),
        code @ 0x7f..=0xa0 => char::from_u32(0x121 + code - 0x7f),
        0xad => Some('\u{143}'),
        code => char::from_u32(code),
    };
    token.iter().filter_map(letter).collect()
}
