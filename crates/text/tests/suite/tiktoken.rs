//! Tokenizers that come as tiktoken's ranks.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_text::TextFiles;
use serde_json::json;

use crate::{encode, load};

const WORDS: [&str; 7] = ["bc", "ab", "abc", "xyz", "12", "34", "bA"];

fn read(class: &str, damage: &str) -> baton_text::Result<TextFiles> {
    let tokens = (0..=255).map(|byte| vec![byte]).chain(WORDS.map(Vec::from));
    let ranks: Vec<_> =
        tokens.enumerate().map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token))).collect();
    let named = json!({"264": {"content": "[EOS]", "special": true}, "270": {"content": "<|call|>", "special": false}});
    let config = json!({"tokenizer_class": class, "eos_token": "[EOS]", "added_tokens_decoder": named});
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tiktoken.model"), ranks.concat() + damage).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    TextFiles::read(folder.path())
}

#[test]
fn kimis_ranks_encode_as_tiktoken_does() {
    let tokenizer = load(&read("TikTokenTokenizer", "").unwrap());
    let pieces =
        |text| encode(&tokenizer, text).iter().map(|&id| tokenizer.token_text(id)).collect::<Vec<_>>().join("|");
    // A whole word needs no merges, numbers are cut after three digits, and a capital begins a word.
    assert_eq!(["abcab", "xyz", "xyzz", "1234", "bA"].map(pieces), ["abc|ab", "xyz", "x|y|z|z", "12|3|4", "b|A"]);
    assert_eq!(encode(&tokenizer, "<|call|>[EOS]<|reserved_token_263|>"), [270, 264, 263]);
    assert_eq!((tokenizer.eos_id(), tokenizer.vocab_size()), (Some(264), 263 + 256));
    let text = "東京 it's\u{ad}\u{7f}\r\n🌦<|call|>";
    assert_eq!(tokenizer.decode(&encode(&tokenizer, &format!("{text}[EOS]")), true), text);
}

#[test]
fn other_ranks_are_not_guessed_at() {
    assert!(!read("QWenTokenizer", "").unwrap().has_tokenizer());
    let error = read("TikTokenTokenizer", "YWE= 7\n").unwrap_err().to_string();
    assert!(error.starts_with("tiktoken.model: line 264"), "{error}");
}
