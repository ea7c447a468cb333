//! Rewrites the tokenizers that come in other forms as a `tokenizer.json`, so that routers know only that one.
//!
//! Such a file holds only the tokens. The rest is in its maker's Python code, and so goes with the name of the file or
//! of the tokenizer's class.

mod chats;
mod protobuf;
mod sentencepiece;
mod tiktoken;
mod tokens;

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Value, json};

use self::sentencepiece::PieceModel;
use self::tokens::AddedTokens;
use crate::files::{TOKENIZER, TOKENIZER_CONFIG};
use crate::{Error, RawFiles, Result};

const KIMI_RANKS: &str = "tiktoken.model";
const QWEN_RANKS: &str = "qwen.tiktoken";
const GROK_RANKS: &str = "tokenizer.tok.json";
/// This is SentencePiece's file, except that GLM-4 keeps ranks in it.
const MODEL: &str = "tokenizer.model";
const ADDED: &str = "added_tokens.json";
const LLAMA_CLASSES: [&str; 2] = ["LlamaTokenizer", "LlamaTokenizerFast"];

/// Tells whether the model must start even if its tokenizer cannot be converted. Earlier releases served Llama and its
/// relatives without one, and their users may have relied on token ids alone.
pub(crate) fn is_optional(files: &RawFiles) -> bool {
    files.json(TOKENIZER_CONFIG).is_ok_and(|config| LLAMA_CLASSES.iter().any(|name| config["tokenizer_class"] == *name))
}

/// Returns the files to add or to replace, which are none if the folder has no tokenizer of a known kind.
pub(crate) fn converted_files(folder: &Path, files: &RawFiles) -> Result<Vec<(String, Vec<u8>)>> {
    let mut others = Vec::new();
    for name in [KIMI_RANKS, QWEN_RANKS, GROK_RANKS, MODEL, ADDED] {
        match std::fs::read(folder.join(name)) {
            Ok(bytes) => others.push((name.to_owned(), bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(Error::file(name, error)),
        }
    }
    let saved = files.json(TOKENIZER_CONFIG)?;
    let mut config = if saved.is_object() { saved.clone() } else { json!({}) };
    let Some(tokenizer) = convert(&RawFiles::from_pieces(others), files, &mut config)? else { return Ok(Vec::new()) };
    let changed = (config != saved).then_some((TOKENIZER_CONFIG, config));
    let converted = [(TOKENIZER, tokenizer)].into_iter().chain(changed);
    Ok(converted.map(|(name, contents)| (name.to_owned(), contents.to_string().into_bytes())).collect())
}

/// Also adds to the tokenizer's `config` what only the maker's code has.
fn convert(others: &RawFiles, files: &RawFiles, config: &mut Value) -> Result<Option<Value>> {
    let class = config["tokenizer_class"].as_str().unwrap_or_default().to_owned();
    if let Some(text) = others.text(QWEN_RANKS)? {
        chats::offer(config, chats::QWEN);
        return tiktoken::qwen(QWEN_RANKS, text).map(Some);
    }
    if let Some(text) = others.text(GROK_RANKS)? {
        chats::offer(config, chats::GROK);
        return tiktoken::grok(GROK_RANKS, text).map(Some);
    }
    let pieces = || others.get(MODEL).map(|bytes| PieceModel::read(MODEL, bytes)).transpose();
    let is_grok = |model: Value| model["architectures"][0].as_str().is_some_and(|name| name.starts_with("Grok1"));
    let starts_with_bos = match class.as_str() {
        "TikTokenTokenizer" => {
            return others.text(KIMI_RANKS)?.map(|text| tiktoken::kimi(KIMI_RANKS, text, config)).transpose();
        }
        "ChatGLM4Tokenizer" => return others.text(MODEL)?.map(|text| tiktoken::glm4(MODEL, text, config)).transpose(),
        "ChatGLMTokenizer" => return pieces()?.map(|model| chatglm(&model, config)).transpose(),
        name if LLAMA_CLASSES.contains(&name) => config["add_bos_token"] != false,
        "Ernie4_5_Tokenizer" => false,
        "" if is_grok(files.json("config.json")?) => false,
        _ => return Ok(None),
    };
    let Some(model) = pieces()? else { return Ok(None) };
    let mut added = AddedTokens::configured(config);
    added.add_older(&others.json(ADDED)?);
    let named = files.special_tokens()?;
    let maps = [config.clone(), files.json("special_tokens_map.json")?];
    let listed = maps.iter().filter_map(|map| map["additional_special_tokens"].as_array()).flatten();
    for name in named.values().chain(listed).filter_map(|token| token.get("content").unwrap_or(token).as_str()) {
        added.make_special(name, model.id(name));
    }
    let marker = |key: &str, usual, is_wanted: bool| {
        Vec::from_iter(is_wanted.then(|| named.get(key).and_then(Value::as_str).unwrap_or(usual)))
    };
    let before = marker("bos_token", "<s>", starts_with_bos);
    let after = marker("eos_token", "</s>", config["add_eos_token"] == true);
    model.tokenizer(added, [&before, &after], config["legacy"] != false).map(Some)
}

/// ChatGLM2 and ChatGLM3 have nine tokens after SentencePiece's. Their code calls two of them `sop` and `eop`, and under
/// those names they would be found inside "philosophy" and "people". So they get the brackets that they have in GLM-4.
fn chatglm(model: &PieceModel, config: &mut Value) -> Result<Value> {
    let names = "[MASK] [gMASK] [sMASK] <sop> <eop> <|system|> <|user|> <|assistant|> <|observation|>";
    let added = AddedTokens::numbered(model.count(), names.split(' ').map(String::from));
    config["added_tokens_decoder"] = json!({});
    if let Some(template) = config["chat_template"].as_str() {
        config["chat_template"] = template.replace("[gMASK]sop", "[gMASK]<sop>").into();
    }
    // The two generations have the same files and settings, so only the name tells their formats apart.
    let name = config["name_or_path"].as_str().unwrap_or_default().to_lowercase();
    if name.contains("chatglm2") {
        chats::offer(config, chats::CHATGLM2);
    } else if name.contains("chatglm3") {
        chats::offer(config, chats::CHATGLM3);
    }
    model.tokenizer(added, [&["[gMASK]", "<sop>"], &[]], true)
}
