//! Rewrites the tokenizer of Kimi's checkpoints, which is a list of ranks for tiktoken, as a `tokenizer.json`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};

use crate::files::TOKENIZER_CONFIG;
use crate::{Error, RawFiles, Result};

const RANKS: &str = "tiktoken.model";
/// This many ids after the ranks are special tokens, whether or not the configuration names them.
const RESERVED_TOKENS: usize = 256;
const MAX_RESERVED_TOKENS: usize = 1 << 16;
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";

/// The checkpoint has this pattern only in its Python code, so it goes with the name of the tokenizer's class.
fn word_pattern() -> String {
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|case| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]"));
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}{CONTRACTION}");
    let words = [word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*"))].join("|");
    format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// Returns `None` if the folder has no such tokenizer.
pub(crate) fn as_tokenizer_json(folder: &Path, files: &RawFiles) -> Result<Option<Vec<u8>>> {
    let text = match std::fs::read_to_string(folder.join(RANKS)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.map_err(|error| Error::file(RANKS, error))?,
    };
    let config = files.json(TOKENIZER_CONFIG)?;
    if config["tokenizer_class"] != "TikTokenTokenizer" {
        return Ok(None);
    }
    let tokens = read_ranks(&text)?;
    let mut vocabulary: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (spell(token), id.into())).collect();
    let added = added_tokens(&config, tokens.len())?;
    // The library would give an added token the next free id, unless the vocabulary has one for it.
    vocabulary.extend(added.iter().map(|it| (it["content"].as_str().unwrap_or_default().into(), it["id"].clone())));
    if vocabulary.len() != tokens.len() + added.len() {
        return Err(Error::file(RANKS, format!("a token comes twice, in it or in {TOKENIZER_CONFIG}")));
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let words = json!({"type": "Split", "pattern": {"Regex": word_pattern()}, "behavior": "Isolated", "invert": false});
    let mut tokenizer = json!({
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "ignore_merges": true},
    });
    (tokenizer["model"]["vocab"], tokenizer["model"]["merges"]) = (vocabulary.into(), merges(&tokens).into());
    Ok(Some(tokenizer.to_string().into_bytes()))
}

/// Each line has a token in Base64, and then its rank.
fn read_ranks(text: &str) -> Result<Vec<Vec<u8>>> {
    let token = |(rank, line): (usize, &str)| {
        let token = line.split_once(' ').filter(|(_, given)| given.trim().parse() == Ok(rank));
        let token = token.and_then(|(token, _)| BASE64_STANDARD.decode(token).ok());
        token.ok_or_else(|| {
            Error::file(RANKS, format!("line {} is not a token in Base64 and the rank {rank}", rank + 1))
        })
    };
    let tokens: Vec<_> = text.lines().filter(|line| !line.is_empty()).enumerate().map(token).collect::<Result<_>>()?;
    if tokens.iter().filter(|token| token.len() == 1).count() < 256 {
        return Err(Error::file(RANKS, "some bytes have no token"));
    }
    Ok(tokens)
}

fn added_tokens(config: &Value, first: usize) -> Result<Vec<Value>> {
    let named = &config["added_tokens_decoder"];
    let ids = named.as_object().into_iter().flatten().filter_map(|(id, _)| id.parse::<usize>().ok());
    let mut end = first + RESERVED_TOKENS;
    for id in ids {
        if !(first..first + MAX_RESERVED_TOKENS).contains(&id) {
            return Err(Error::file(TOKENIZER_CONFIG, format!("token {id} does not follow the {first} of {RANKS}")));
        }
        end = end.max(id + 1);
    }
    let token = |id: usize| {
        let given = &named[id.to_string()];
        let name = given["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), String::from);
        json!({"id": id, "content": name, "special": given["special"] != false,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    Ok((first..end).map(token).collect())
}

/// tiktoken joins any two neighbours that make a token, the lowest rank first.
fn merges(tokens: &[Vec<u8>]) -> Vec<Value> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let mut merges = Vec::new();
    for token in tokens {
        let halves = (1..token.len()).map(|at| token.split_at(at));
        let mut pairs: Vec<_> =
            halves.filter_map(|(left, right)| Some((*ranks.get(left)?, *ranks.get(right)?))).collect();
        pairs.sort_unstable();
        merges.extend(pairs.into_iter().map(|(left, right)| json!([spell(&tokens[left]), spell(&tokens[right])])));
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
