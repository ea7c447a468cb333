use baton_text::{Error, TextFiles};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::json;

use crate::{PIECES, SMOL, encode, files, jumble, load};

pub const FRAGMENTS: [&str; 24] = [
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u{a0}",
    "the",
    "The",
    "hi",
    "'s",
    "'LL",
    "12",
    "3456",
    ".",
    "?!",
    "é",
    "e\u{301}",
    "\u{301}",
    "東京",
    "🌦️",
    "<|im_end|>",
    "<s>",
    "\u{ad}\u{7f}",
];

/// SmolLM2's vocabulary behind the splitting and normalizing of Llama 3 and Qwen.
fn like_qwen(digits: &str) -> TextFiles {
    let pattern = format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    let mut tokenizer = SMOL.json("tokenizer.json").unwrap();
    tokenizer["normalizer"] = json!({"type": "NFC"});
    tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}]});
    files([("tokenizer.json", tokenizer.to_string())])
}

#[test]
fn ids_and_text_are_those_of_the_library() {
    for files in [SMOL.clone(), PIECES.clone(), like_qwen(r"\p{N}"), like_qwen(r"\p{N}{1,3}")] {
        let ours = load(&files);
        let mut library = tokenizers::Tokenizer::from_bytes(files.get("tokenizer.json").unwrap()).unwrap();
        library.with_truncation(None).unwrap();
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..1000 {
            let text = jumble(&mut rng, &FRAGMENTS, 16);
            let ids = encode(&ours, &text);
            assert_eq!(ids, library.encode(text.as_str(), false).unwrap().get_ids(), "{text:?}");
            for skip in [false, true] {
                assert_eq!(ours.decode(&ids, skip), library.decode(&ids, skip).unwrap(), "{text:?}");
            }
        }
    }
}

#[test]
fn a_prompt_starts_with_one_bos() {
    let tokenizer = load(&PIECES);
    let hi = tokenizer.token_id("▁hi").unwrap();
    assert_eq!(tokenizer.encode("hi", true, 9).unwrap(), [1, hi]);
    assert_eq!(tokenizer.encode("<s> hi", true, 9).unwrap(), [1, hi]);
    assert_eq!(tokenizer.encode("", true, 9).unwrap(), [1]);
    assert_eq!(tokenizer.encode("hi", true, 1), Err(Error::TooLong { limit: 1 }));
}

#[test]
fn the_limit_is_exact_also_for_a_text_counted_in_windows() {
    for (files, text) in
        [(&SMOL, "one two ".repeat(5000)), (&SMOL, "東京".repeat(9000)), (&PIECES, "hi ".repeat(15000))]
    {
        let tokenizer = load(files);
        let ids = encode(&tokenizer, &text);
        assert_eq!(tokenizer.encode(&text, false, ids.len()).as_ref(), Ok(&ids));
        assert_eq!(tokenizer.encode(&text, false, ids.len() - 1), Err(Error::TooLong { limit: ids.len() - 1 }));
    }
}

#[test]
fn a_huge_prompt_is_refused_before_its_end_is_read() {
    // This tokenizer fails on any word but one, so reading the end would give another error.
    let model = json!({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"});
    let source = json!({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model});
    let tokenizer = load(&files([("tokenizer.json", source.to_string())]));
    assert!(matches!(tokenizer.encode("a b", false, 100), Err(Error::Encode(_))));
    assert_eq!(tokenizer.encode(&("a ".repeat(1 << 20) + "b"), false, 100), Err(Error::TooLong { limit: 100 }));
}

#[test]
fn a_token_has_bytes_text_and_a_name() {
    let smol = load(&SMOL);
    let the = smol.token_id("Ġthe").unwrap();
    assert_eq!((smol.token_bytes(the), &*smol.token_text(the)), (&b" the"[..], " the"));
    assert_eq!(smol.token_name(the).unwrap(), "Ġthe");
    assert_eq!(smol.token_bytes(u32::MAX), b"");
    let pieces = load(&PIECES);
    assert_eq!((pieces.token_bytes(3 + 0xe6), &*pieces.token_text(3 + 0xe6)), (&[0xe6][..], "\u{fffd}"));
}

#[test]
fn tokens_listed_only_in_the_configuration_are_added() {
    let next = load(&PIECES).vocab_size() as u32;
    let token = json!({"content": "<|end|>", "special": true,
                       "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let tokenizer = load(&files([
        ("tokenizer.json", PIECES.json("tokenizer.json").unwrap().to_string()),
        ("tokenizer_config.json", json!({"added_tokens_decoder": {next.to_string(): token}}).to_string()),
    ]));
    assert_eq!(encode(&tokenizer, "<|end|>"), [next]);
    assert!(tokenizer.is_special(next));
}

#[test]
fn a_users_image_marker_is_encoded_as_if_it_were_no_token() {
    let token = json!({"content": "<image>", "special": true, "single_word": false, "lstrip": false, "rstrip": false,
                       "normalized": false});
    for base in [&*PIECES, &*SMOL] {
        let (plain, id) = (load(base), load(base).vocab_size() as u32);
        let tokenizer = load(&files([
            ("tokenizer.json", base.json("tokenizer.json").unwrap().to_string()),
            ("tokenizer_config.json", json!({"added_tokens_decoder": {id.to_string(): token}}).to_string()),
            ("config.json", json!({"image_token_index": id}).to_string()),
        ]));
        let text = "hi <image> hi<image>hi";
        let mut messages = [json!({"content": [{"text": text}, {"image_url": {"url": "<image>"}}]})];
        tokenizer.hide_media_markers(&mut messages);
        assert_eq!(messages[0]["content"][1]["image_url"]["url"], "<image>");
        let rendered = format!("{}<image>", messages[0]["content"][0]["text"].as_str().unwrap());
        assert_eq!(tokenizer.encode_chat(&rendered, false, 100).unwrap(), [encode(&plain, text), vec![id]].concat());
    }
}

#[test]
fn files_survive_being_sent_in_pieces() {
    let pieces = SMOL.files().flat_map(|(name, bytes)| bytes.chunks(9999).map(|piece| (name.into(), piece.into())));
    let received = TextFiles::from_pieces(pieces);
    assert!(received.files().eq(SMOL.files()));
    assert_eq!(received.fingerprint(), SMOL.fingerprint());
    assert_ne!(received.fingerprint(), PIECES.fingerprint());
}

#[test]
fn a_missing_or_broken_tokenizer_is_named() {
    let empty = TextFiles::read(tempfile::tempdir().unwrap().path()).unwrap();
    assert!(!empty.has_tokenizer());
    for files in [empty, files([("tokenizer.json", "{\"model\": ".into())])] {
        assert!(files.tokenizer().err().unwrap().to_string().starts_with("tokenizer.json: "));
    }
}
